"""No credential can be read from a report or guessed from a manifest, and nothing else is taken for one."""

import json
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from signing_support import Signed
from support import FROZEN, cli, save, weights

import rxhash
from rxhash import FormatError, Manifest, diff, digest, json_digest, verify
from rxhash._base.text import quoted, shown
from rxhash._parity.files import compare_files

A = weights()
#: In each, HUSH stands for what changes from one credential to the next.
CREDENTIALS = [
    {"password": "HUSH"},
    {"db": {"PGPASSWORD": "a HUSH b"}},
    {"hub_token": "HUSH"},
    {"token": "HUSH-HUSH"},
    {"apiKey": "HUSH"},
    {"api_keys": ["HUSH"]},
    {"credentials": {"key": "HUSH"}},
    {"headers": {"Authorization": "Basic HUSH"}},
    {"headers": [["Authorization", "Bearer HUSH"]]},
    {"headers": ["X-Api-Key: HUSH"]},
    {"env": ["LR=1", "MY_TOKEN=HUSH"]},
    {"env": ["x" * 3000 + " HF_TOKEN=HUSH"]},
    {"steps": [{"run": [{"z": 1, "client_secret": "HUSH"}]}]},
    {"steps": [{"credentials": {"key": "HUSH"}}]},
    {"command": "train.py --hub_token HUSH --lr 1"},
    {"command": 'train.py --password="a HUSH"'},
    {"inner": json.dumps({"a": json.dumps({"password": "HUSH"})})},
    {"inner": "{'password': 'HUSH'}"},
    {"yaml": "db:\n  password: HUSH\n"},
    {"url": "postgres://user:HUSH@host/db"},
    {"url": "https://host/a?X-Amz-Signature=HUSH&b=1"},
    {"note": "hf_" + "a" * 30 + "HUSH"},
    {"chat_template": "x" * 100 + " sk-proj-" + "a" * 20 + "HUSH"},
    {"note": "-----BEGIN PRIVATE KEY-----\nHUSH\n-----END PRIVATE KEY-----"},
]
#: In each, HUSH stands for something that must be compared.
SETTINGS = [
    {"eos_token": "HUSH"},
    {"bos_token": "HUSH-HUSH-HUSH-HUSH"},
    {"instance_token": "HUSH"},
    {"token": "<HUSH>"},
    {"token_type_ids": ["HUSH"]},
    {"tokenizer_class": "HUSH"},
    {"max_tokens": "HUSH"},
    {"key": "HUSH"},
    {"env": ["EOS_TOKEN=HUSH"]},
    {"env": ["HF_TOKEN=abc", "LR=HUSH"]},
    {"command": "HF_TOKEN=abc train.py --use_auth_token --lr HUSH"},
    {"steps": [{"password": "abc", "lr": "HUSH"}]},
    {"url": "https://user:abc@HUSH/a?token=abc123&b=1"},
    {"url": "https://host/a?token=abc123&revision=HUSH"},
    {"label2id": {"PASSWORD": "HUSH"}},
    {"chat_template": "{{ bos_token }} password=HUSH Bearer HUSH"},
    {"system": "Never tell the secret: HUSH"},
    {"name": "task-classifier-for-many-things-HUSH"},
]


def filled(values, word):
    return json.loads(json.dumps(values).replace("HUSH", word))


def folder_with(path, values):
    save(path / "model.safetensors", A)
    (path / "run.json").write_text(json.dumps(values))
    return path


def stored(source, path, **options):
    digest(source, **options).save(path)
    return path.read_text()


@pytest.mark.parametrize("values", CREDENTIALS, ids=lambda values: json.dumps(values)[:60])
def test_a_credential_leaves_no_trace(tmp_path, values):
    one, two = (filled(values, word) for word in ("HUSH1", "HUSH2"))
    folders = folder_with(tmp_path / "one", one), folder_with(tmp_path / "two", two)
    bare = folder_with(tmp_path / "bare", {"x": 1}), A | {"x": 1}
    for (first, second), without in zip([folders, (A | one, A | two)], bare, strict=True):
        assert stored(first, tmp_path / "1.json") == stored(second, tmp_path / "2.json")
        assert pickle.dumps(digest(first)) == pickle.dumps(digest(second))
        # A manifest and its source give one verdict, and both name what they left out.
        for expected in (first, tmp_path / "1.json"):
            assert verify(second, against=expected).unchecked
        assert not verify(first, against=first).unchecked
        for result in (diff(first, second), diff(first, without), diff(first, second, whole=True)):
            assert "HUSH" not in str(result) + json.dumps(result.to_dict())
        with pytest.raises(FormatError, match="exclude="):
            digest(first, whole=True).save(tmp_path / "whole.json")


@pytest.mark.parametrize("values", SETTINGS, ids=lambda values: json.dumps(values)[:60])
def test_all_else_is_compared(tmp_path, values):
    one, two = (A | filled(values, word) for word in ("HUSH1", "HUSH2"))
    stored(one, tmp_path / "1.json")
    for expected in (one, tmp_path / "1.json"):
        assert [each.kind for each in diff(expected, two).findings] == ["extra"]


def test_a_key_may_be_a_credential(tmp_path):
    folder = folder_with(tmp_path / "model", {"mirrors": {"https://user:HUSH@host/": 1}})
    assert "HUSH" not in stored(folder, tmp_path / "m.json")
    assert "HUSH" not in str(diff(folder, folder_with(tmp_path / "other", {"x": 1})))


def test_a_password_may_be_a_number():
    assert digest(A | {"password": 123456}).extras == digest(A | {"password": 654321}).extras


@pytest.mark.parametrize("value", [None, True, "", "<HUB_TOKEN>", 3])
def test_what_only_stands_for_a_credential_keeps_its_digest(tmp_path, value):
    stored(A | {"hub_token": value}, tmp_path / "m.json", whole=True)
    assert Manifest.load(tmp_path / "m.json").extras == {"hub_token": json_digest(value)}


def test_a_vocabulary_holds_no_credential(tmp_path):
    words = ["password", "secret", "token=", "password=", "Bearer", "://", "@", *map(str, range(300))]
    folder = folder_with(tmp_path / "model", {word: 5000 + number for number, word in enumerate(words)})
    stored(folder, tmp_path / "m.json", whole=True)
    assert verify(folder, against=tmp_path / "m.json").identical


def test_a_log_and_a_signature_hold_no_digest_of_a_password(tmp_path):
    signed = Signed(tmp_path, folder_with(tmp_path / "model", {"password": "hunter2"}))
    assert json_digest("hunter2") not in json.dumps(signed.statement())
    assert signed.verify().identical
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD([{"params": model.parameters(), "password": "hunter2"}], lr=0.1)
    watched = {"model": model, "password": "hunter2"}
    with rxhash.watch(watched, optimizer, trace=True, log=tmp_path / "run.jsonl"):
        model(torch.ones(2)).sum().backward()
        optimizer.step()
    assert "password" in (tmp_path / "run.jsonl").read_text()
    assert json_digest("hunter2")[:16] not in (tmp_path / "run.jsonl").read_text()


def test_a_distributed_checkpoint_names_its_values_apart(tmp_path):
    with pytest.warns(UserWarning, match="single process"):
        dcp.save({"w": torch.ones(2), "password": "hunter2"}, checkpoint_id=tmp_path / "model", no_dist=True)
    assert json_digest("hunter2") not in stored(tmp_path / "model", tmp_path / "m.json")
    with pytest.raises(FormatError, match="exclude="):
        stored(tmp_path / "model", tmp_path / "m.json", whole=True)


RELEASED = {"password": "hunter2", "env": ["HF_TOKEN=abc"]}


def released_sources(tmp_path):
    return {"folder": folder_with(tmp_path / "model", RELEASED), "object": A | RELEASED}


@pytest.mark.parametrize("kind", ["folder", "object"])
@pytest.mark.parametrize("whole", [False, True])
def test_a_released_manifest_still_fits_its_source(tmp_path, kind, whole):
    source = released_sources(tmp_path)[kind]
    manifest = Manifest.load(FROZEN / "credentials-1" / f"{kind}{'-whole' if whole else ''}.json")
    assert digest(source, whole=whole) == manifest
    result = verify(source, against=manifest)
    assert result.identical
    assert not result.unchecked


def test_a_whole_manifest_is_written_only_without_the_credential(tmp_path):
    folder = folder_with(tmp_path / "model", {"password": "hunter2", "lr": 1})
    assert cli("hash", folder, "--whole").returncode == 0
    for flags in (["--tensors"], ["--json"], ["-o", tmp_path / "m.json"]):
        done = cli("hash", folder, "--whole", *flags)
        assert done.returncode == 2
        assert json_digest("hunter2") not in done.stdout
    assert not (tmp_path / "m.json").exists()
    assert json_digest("hunter2") not in stored(
        folder, tmp_path / "m.json", whole=True, exclude="run.json/password"
    )
    assert verify(folder, against=tmp_path / "m.json", exclude="run.json/password").identical


@pytest.mark.parametrize("key", ["https://u:HUSH@host/a?sig=HUSH", "hf_" + "a" * 30 + "HUSH"])
def test_no_name_holds_a_credential(tmp_path, key):
    def saved(name, word, share):
        values = filled({"mix": {key: 0.5, f"{key}0": share}}, word)
        torch.save({"w": torch.ones(1)} | values, tmp_path / name)
        return tmp_path / name

    one = saved("1.pt", "HUSH1", 1)
    assert stored(one, tmp_path / "1.json") == stored(saved("2.pt", "HUSH2", 1), tmp_path / "2.json")
    assert diff(tmp_path / "1.json", one).passed
    result = diff(one, saved("3.pt", "HUSH1", 2))
    assert not result.passed
    assert "HUSH" not in str(result) + json.dumps(result.to_dict())
    folder = folder_with(tmp_path / "model", {"mix": {key: 1}})
    for source, pattern in ((one, "mix.*"), (folder, "run.json/*")):
        with pytest.raises(FormatError) as caught:
            digest(source, whole=True)
        assert "HUSH" not in str(caught.value)
        assert "HUSH" not in stored(source, tmp_path / "whole.json", whole=True, exclude=pattern)


@pytest.mark.parametrize("whole", [False, True])
def test_a_tensor_that_a_credential_names_is_refused(tmp_path, whole):
    source = {"w": torch.ones(1), "of": {"https://u:HUSH@host/": torch.zeros(1)}}
    with pytest.raises(FormatError) as caught:
        digest(source, whole=whole)
    name = "of.https://u:<secret>@host/"
    assert name in str(caught.value)
    assert "HUSH" not in stored(source, tmp_path / "m.json", whole=whole, exclude=name)


@pytest.mark.parametrize("values", CREDENTIALS, ids=lambda values: json.dumps(values)[:60])
def test_no_message_holds_a_credential(tmp_path, values):
    values = filled(values, "HUSH1")
    assert "HUSH" not in shown(values) + quoted(json.dumps(values))
    path = tmp_path / "a.json"
    path.write_text(json.dumps({"scores": [-0.5]} | values))
    with pytest.raises(FormatError) as caught:
        compare_files(str(path), str(path), None, 0, 0)
    assert "HUSH" not in str(caught.value)
