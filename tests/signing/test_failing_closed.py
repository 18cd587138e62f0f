"""Whatever is not as signed fails, and no option or other reader gets around that."""

import json
import os
import pickle

import pytest
from signing_support import ARRAYS, Keys, Signed, verdict
from support import cli, kinds, save, tar_of

import rxhash


@pytest.fixture
def signed(tmp_path):
    return Signed(tmp_path)


def test_no_reader_takes_a_signature_without_its_key(signed):
    for call in (
        lambda: rxhash.verify(signed.source, against=signed.sig),
        lambda: rxhash.verify(signed.source, against=json.loads(signed.sig.read_text())),
        lambda: rxhash.diff(signed.sig, signed.source),
        lambda: rxhash.diff(signed.source, signed.sig),
        lambda: rxhash.digest(signed.sig),
        lambda: rxhash.digest(signed.sig, whole=True),
        lambda: rxhash.scan(signed.sig),
        lambda: rxhash.Manifest.load(signed.sig),
    ):
        with pytest.raises(rxhash.FormatError, match="this is a signature"):
            call()


def test_a_key_with_something_unsigned(signed, tmp_path):
    signed.manifest.save(tmp_path / "m.json")
    file = signed.source / "model.safetensors"
    for against in (tmp_path / "m.json", signed.manifest, str(signed.manifest), signed.source, file, ARRAYS):
        with pytest.raises(rxhash.FormatError, match="not a signature"):
            rxhash.verify(signed.source, against=against, key=signed.keys.public)
    with pytest.raises(rxhash.FormatError, match="path of a key"):
        rxhash.verify(signed.source, against=signed.manifest, key="")


def test_a_wrong_key(signed, tmp_path):
    signed.keys = Keys(tmp_path, name="other")
    assert "another key" in str(signed.failure())


@pytest.mark.parametrize("statement", [{"_type": "x"}, [], None])
def test_an_altered_payload_is_never_looked_at(signed, statement):
    signed.restate(statement or signed.statement() | {"more": statement}, signs=False)
    assert "altered after it was signed" in str(signed.failure())


@pytest.mark.parametrize(
    "change",
    [
        {"signatures": []},
        {"signatures": [{"sig": ""}]},
        {"signatures": 3},
        {"payload": "!"},
        {"payloadType": "x"},
    ],
)
def test_a_damaged_envelope(signed, change):
    bundle = json.loads(signed.sig.read_text())
    bundle["dsseEnvelope"] |= change
    signed.sig.write_text(json.dumps(bundle))
    with pytest.raises(rxhash.RxhashError, match=r"model\.sig"):
        signed.verify()


def test_each_file_and_tensor_at_fault_is_named(signed):
    save(signed.source / "model.safetensors", ARRAYS | {"b": ARRAYS["b"] + 1})
    (signed.source / "config.json").write_text('{"rope_theta":  10000}')
    (signed.source / "sub/a.txt").unlink()
    (signed.source / "sub/.code.py").write_text("")
    error = signed.failure()
    assert kinds(error.diff) == {
        "model.safetensors": "changed",
        "b": "changed",
        "config.json": "changed",
        "sub/a.txt": "missing",
        "sub/.code.py": "unexpected",
    }
    assert verdict(error).startswith("DIFFERENT: 4 files and 1 tensor not as signed")
    assert all(name in str(error) for name in error.names)
    assert "--allow" not in str(error)
    assert str(pickle.loads(pickle.dumps(error.diff))) == str(error)


def test_weights_that_cant_be_read_are_still_a_changed_file(signed):
    os.truncate(signed.source / "model.safetensors", 300)
    assert signed.failure().names == ["model.safetensors"]


def test_a_changed_header_fails_though_the_tensors_are_equal(signed):
    save(signed.source / "model.safetensors", ARRAYS, metadata={"a": "b"})
    assert signed.failure().names == ["model.safetensors"]


@pytest.mark.parametrize(
    "name", ["../outside.txt", "/outside.txt", "sub/../../outside.txt", "..\\outside.txt", ""]
)
def test_a_signed_path_cant_leave_the_folder(signed, name):
    statement = signed.statement()
    statement["predicate"]["resources"][0]["name"] = name
    signed.restate(statement)
    with pytest.raises(rxhash.FormatError, match="leaves the folder"):
        signed.verify()


@pytest.mark.parametrize(
    "change",
    [
        lambda statement: statement["predicate"]["resources"].clear(),
        lambda statement: statement["predicate"]["resources"].pop(),
        lambda statement: statement["subject"].append({}),
        lambda statement: statement.update(predicateType="https://slsa.dev/provenance/v1"),
        lambda statement: statement["predicate"].update(serialization=[]),
    ],
)
def test_a_good_signature_of_a_bad_statement(signed, change):
    change(statement := signed.statement())
    signed.restate(statement)
    with pytest.raises(rxhash.FormatError, match="the signature is good, but"):
        signed.verify()


def test_links_and_special_files(signed, tmp_path):
    (signed.source / "config.json").rename(tmp_path / "config.json")
    os.symlink(tmp_path / "config.json", signed.source / "config.json")
    os.symlink(tmp_path, signed.source / "up")
    os.symlink(signed.sig, signed.source / "adapter_config.json")
    os.symlink("nowhere", signed.source / "broken")
    os.mkfifo(signed.source / "pipe")
    assert set(signed.failure().names) == {"config.json", "up", "adapter_config.json", "broken", "pipe"}
    with pytest.raises(rxhash.FormatError, match="'broken' is a broken link"):
        rxhash.sign(signed.source, key=signed.keys.private, out=signed.sig)


@pytest.mark.parametrize(
    "options",
    [
        {"allow": "changed"},
        {"include": "a"},
        {"exclude": "b"},
        {"cast": "bfloat16"},
        {"variant": "fp16"},
        {"lenient": True},
        {"whole": True},
        {"adapter": "adapter"},
    ],
)
def test_no_option_narrows_the_check(signed, options):
    for source in (signed.source, ARRAYS):
        with pytest.raises(rxhash.FormatError, match=f"Leave out these options: '{next(iter(options))}'"):
            signed.verify(source, **options)


def test_a_stored_manifest_does_not_stand_for_weights(signed, tmp_path):
    signed.manifest.save(tmp_path / "m.json")
    with pytest.raises(rxhash.FormatError, match="anyone can write"):
        signed.verify(tmp_path / "m.json")


def test_an_archive_or_a_store_is_checked_file_by_file(signed, tmp_path):
    import fsspec

    paths = [path for path in signed.source.rglob("*") if path.is_file()]
    files = {str(path.relative_to(tmp_path)): path.read_bytes() for path in paths}
    archive, top = tmp_path / "model.tgz", f"memory://{tmp_path.name}"
    for content in (files, files | {"model/sub/a.txt": b"b"}):
        archive.write_bytes(tar_of(content, "w:gz"))
        fsspec.filesystem("memory").pipe({f"{top}/{name}": data for name, data in content.items()})
        for source in (archive, f"{top}/model"):
            if content is files:
                assert "(4 files compared)" in verdict(signed.verify(source))
            else:
                assert signed.failure(source).names == ["sub/a.txt"]


def test_the_commands(signed, tmp_path):
    done = cli("sign", signed.source, "--key", signed.keys.private, "-o", signed.sig)
    assert (done.returncode, done.stdout.split()[0]) == (0, str(signed.manifest))
    check = ("--against", signed.sig, "--key", signed.keys.public)
    assert cli("verify", signed.source, *check[:2]).returncode == 2
    with open(signed.source / "model.safetensors", "rb") as file:
        done = cli("verify", "-", *check, "--html", tmp_path / "page.html", stdin=file)
    assert (done.returncode, done.stderr) == (0, "")
    assert f">{verdict(done.stdout)}</h1>" in (tmp_path / "page.html").read_text()
    (signed.source / "x\x1b[2J.py").write_text("")
    done = cli("verify", signed.source, *check, "--html", tmp_path / "page.html")
    assert (done.returncode, "x\\x1b[2J.py" in done.stdout) == (1, True)
    done = cli("verify", signed.source, *check[:3], Keys(tmp_path, name="other").public, "--json")
    assert (done.returncode, json.loads(done.stdout)["passed"]) == (1, False)
