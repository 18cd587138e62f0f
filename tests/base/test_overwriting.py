"""What a manifest or a report may replace, and what it never does."""

import json
import os
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
from support import VECTORS, cli, python, save, sparse_file, weights

from rxhash import FormatError, Manifest, digest, sha256_file, tokens
from rxhash._base import writing

PIN = ["tokens", "pin", VECTORS / "tokens.npy", "--length", 8]
RESULTS = [digest(weights()), tokens.pin([1, 2, 3], [0], 2)]


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


KEPT = {
    "blob": (VECTORS / "mixed.safetensors").read_bytes(),
    "gguf": b"GGUF\3\0\0\0",
    "h5": b"\x89HDF\r\n\x1a\n",
    "onnx": b"\x08\x07\x12\x07pytorch",
    "raw ids": np.arange(300, 400, dtype="<u2").tobytes(),
    "model.safetensors": b"version https://git-lfs.github.com/spec/v1\n",
    "config.json": b'{"rope_theta": 10000}',
    "adapter_config.json": b'{"r": 8}',
    "merges.txt": b"a b\n",
    "an index": b'{"metadata": {}, "weight_map": {}}',
    "a tokenizer": '{"added_tokens": []}'.encode("utf-16"),
    "a1" * 20: b'{"eos_token": "</s>"}',
    "starts.txt": b"# starts\n0\n128\n",
    "log.jsonl": b'{"format": "rxhash-watch-log", "version": 1}\n',
    "corpus.txt": b"word " * 20_000,
    "train.py": b"import torch\n",
    ".env": b"A=1\n",
    "SHA256SUMS": b"0" * 64 + b"  model.safetensors\n",
    "two manifests": b'{"format": "rxhash-manifest"}\n' * 2,
    "a manifest and notes": b'{"format": "rxhash-manifest"}\nok',
    "a cut manifest and notes": b'{"format": "rxhash-manifest", "dig\nIt broke here.',
    "results.json": b"{}",
    "late text": b" " * 100_000 + b"a",
    "checksums.json": b'{"per_gpu_checksum": "00"}',
    "report.json": b'{"format": "rxhash-preflight-report"}',
    "page.html": b'<!DOCTYPE html>\n<html lang="en" data-format="rxhash-page">',
}


@pytest.mark.parametrize("name", KEPT)
def test_what_is_never_replaced(name):
    Path(name).write_bytes(KEPT[name])
    os.symlink(name, "link.json")
    for result in RESULTS:
        for path in (name, "link.json"):
            with pytest.raises(FormatError, match="would replace"):
                result.save(path)
    assert Path(name).read_bytes() == KEPT[name]
    assert sorted(os.listdir()) == sorted([name, "link.json"])


def test_what_may_be_replaced():
    digest(weights(*map(str, range(1000)))).save("large.json")
    large = Path("large.json").read_text()
    resorted = json.dumps(json.loads(large), sort_keys=True)
    for text in ("", "\n", large, large[:-99], resorted):
        Path("out").write_text(text)
        RESULTS[0].save("out")
        assert Manifest.load("out") == RESULTS[0]


def test_a_result_replaces_only_its_own_kind():
    for number, (ours, other) in enumerate([RESULTS, RESULTS[::-1]]):
        path = Path(f"{number}.json")
        ours.save(path)
        ours.save(path)
        before = path.read_text()
        with pytest.raises(FormatError):
            other.save(path)
        assert path.read_text() == before


def test_a_read_only_result_is_kept():
    RESULTS[0].save("m.json")
    Path("m.json").chmod(0o444)
    with pytest.raises(FormatError):
        digest(weights("other")).save("m.json")
    assert cli("hash", VECTORS / "mixed.safetensors", "-o", "m.json").returncode == 2
    assert Manifest.load("m.json") == RESULTS[0]


@pytest.mark.parametrize("has_unnamed_files", [True, False])
def test_a_write_keeps_the_mode_and_loses_no_race(monkeypatch, has_unnamed_files):
    if not has_unnamed_files:
        monkeypatch.setattr(writing, "_unnamed_file", lambda folder: None)
    Path("m.json").touch(0o640)
    RESULTS[0].save("m.json")
    assert os.stat("m.json").st_mode & 0o777 == 0o640
    with pytest.raises(FileExistsError), writing.atomic_file("new", overwrite=False):
        Path("new").write_text("first")
    assert Path("new").read_text() == "first"
    assert sorted(os.listdir()) == ["m.json", "new"]


SIGNAL_IN_A_WRITE = """
import os, signal, rxhash._cli, rxhash._base.writing as writing
os.fsync = lambda _: signal.raise_signal({number})
signal.signal(signal.SIGHUP, signal.SIG_DFL)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has files with no name")
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_program_that_is_killed_in_a_write_leaves_no_file(number):
    done = python("-c", SIGNAL_IN_A_WRITE.format(number=number) + "writing.write_text('out', 'text')")
    assert (done.returncode, os.listdir()) == (-number, [])


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_the_command_removes_a_temporary_file_that_has_a_name(number):
    code = SIGNAL_IN_A_WRITE.format(number=number)
    code += "writing._unnamed_file = lambda folder: None\nrxhash._cli.main()"
    done = python("-c", code, "hash", VECTORS / "mixed.safetensors", "-o", "m.json")
    assert (done.returncode, done.stderr, os.listdir()) == (-number, "", [])


@pytest.mark.parametrize("out", ["m.safetensors", "link.json", "new.gguf", "rules.json", "no/m.json", "."])
def test_the_command_refuses_before_it_hashes_for_hours(tmp_path, out):
    size = sparse_file(tmp_path / "m.safetensors", 1 << 42).stat().st_size
    os.symlink("m.safetensors", "link.json")
    Path("rules.json").write_text("{}")
    for command in (["hash", "m.safetensors", "--split", "rules.json"], [*PIN, "--starts", "rules.json"]):
        done = cli(*command, "-o", out, timeout=60)
        assert (done.returncode, done.stderr.startswith(f"rxhash: error: {out}: ")) == (2, True)
    assert (os.path.getsize("m.safetensors"), len(os.listdir())) == (size, 3)


def test_in_the_folder_of_a_source_only_a_result_is_replaced(tmp_path):
    save(tmp_path / "model" / "model.safetensors", weights())
    Path("model/README.md").write_text("A model.")
    assert cli("hash", "model", "-o", "model/README.md").returncode == 2
    assert [cli("hash", "model", "-o", "model/sums.json").returncode for _ in range(2)] == [0, 0]


def test_pin_prints_the_digest_of_what_it_wrote():
    assert cli(*PIN, "--count", 2, "-o", "m.json").stdout.endswith(f"{sha256_file('m.json')}  m.json\n")
    done = cli(*PIN, "--count", 2, "-o", "/dev/stdout", timeout=60)
    assert done.stdout.startswith(Path("m.json").read_text())
    assert sha256_file("m.json") in done.stdout


def test_pin_of_a_url_replaces_a_manifest(store):
    store.files["/tokens.npy"] = (VECTORS / "tokens.npy").read_bytes()
    RESULTS[1].save("m.json")
    done = cli("tokens", "pin", f"{store.url}/tokens.npy", "--length", 8, "--count", 2, "-o", "m.json")
    assert done.returncode == 0, done.stderr
    assert tokens.WindowManifest.load("m.json").length == 8


def test_a_preflight_checks_the_place_of_its_report_first():
    from rxhash.tinker import preflight

    os.symlink(VECTORS / "mixed.safetensors", "report.json")
    with pytest.raises(FormatError, match="would replace"):
        preflight(candidate=print, reference=print, out=".", replay="nowhere")
