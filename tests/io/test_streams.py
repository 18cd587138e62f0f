"""File objects, pipes, archives and URLs."""

import gzip
import io
import json
import tarfile
import tempfile
import traceback

import numpy as np
import pytest
from safetensors.numpy import save as to_bytes
from support import (
    EXPECTED,
    SCHEMES,
    VECTORS,
    Pipe,
    cli,
    entry,
    extra_memory,
    raw_file,
    sparse_file,
    tar_of,
    weights,
)

from rxhash import FormatError, RxhashError, digest, verify

MIXED = (VECTORS / "mixed.safetensors").read_bytes()
A, B = weights(), weights(seed=1)
LARGE = weights("a", "b", "c", shape=(1001, 1499)) | {"empty": np.ones(0), "odd": np.ones(7, np.uint8)}


@pytest.fixture(autouse=True)
def no_temporary_files(monkeypatch):
    monkeypatch.delattr(tempfile, "TemporaryFile")


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_stream_has_the_digest_of_its_file(scheme, store):
    expected = EXPECTED["mixed.safetensors"][scheme]["digest"]
    archive = tar_of({"./model/config.json": b"{}", "./model/model.safetensors": MIXED}, "w:gz")
    for source in (
        io.BytesIO(MIXED),
        Pipe(MIXED, 7),
        Pipe(archive),
        store.put("m", MIXED),
        store.put("t", archive),
    ):
        assert digest(source, scheme=scheme).digest == expected


@pytest.mark.parametrize("scheme", ["tree", "flat"])
def test_tensors_that_cross_windows(scheme):
    assert digest(Pipe(to_bytes(LARGE)), scheme=scheme) == digest(LARGE, scheme=scheme)
    assert digest(Pipe(to_bytes(LARGE)), scheme=scheme, exclude="b") == digest(
        LARGE, scheme=scheme, exclude="b"
    )


def test_standard_input_and_named_pipes():
    for name in ("-", "/dev/stdin"):
        assert (
            cli("hash", name, input=MIXED, text=False).stdout.decode()
            == f"{digest(io.BytesIO(MIXED))}  {name}\n"
        )


def test_a_stream_takes_bounded_memory(tmp_path):
    path = sparse_file(tmp_path / "m.safetensors", 1 << 30)
    assert extra_memory("from rxhash import digest", f"digest(open({str(path)!r}, 'rb'))") < 40


@pytest.mark.parametrize(
    ("source", "says"),
    [
        (Pipe(MIXED[:-5]), "truncated by"),
        (Pipe(MIXED[:100]), "inside its header"),
        (Pipe(MIXED + bytes(16)), "16 bytes of trailing"),
        (Pipe(b""), "empty"),
        (Pipe(raw_file({"w": entry(0, 2**60)}, b"x")), "truncated by"),
        (Pipe(b"PK\3\4" + bytes(99)), "Save it to disk"),
        (io.StringIO("text"), "text mode"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_faulty_stream(source, says):
    with pytest.raises(FormatError, match=says):
        digest(source)


def test_a_seekable_file_object_may_hold_any_format():
    np.savez(buffer := io.BytesIO(), **A)
    buffer.seek(0)
    assert digest(buffer) == digest(A)


@pytest.mark.parametrize("style", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_an_archive_follows_the_rules_of_a_folder(tmp_path, style):
    index = {"weight_map": {"a": "1.safetensors", "b": "2.safetensors", "c": "2.safetensors"}}
    files = {
        "consolidated.safetensors": to_bytes(B),
        "2.safetensors": to_bytes({"b": A["b"], "c": A["c"]}),
        "._1.safetensors": b"attributes",
        "1.safetensors": to_bytes({"a": A["a"]}),
        "model.safetensors.index.json": json.dumps(index).encode(),
    }
    (tmp_path / "m.tar").write_bytes(
        tar_of({f"{'é' * 99}/{name}": data for name, data in files.items()}, format=style)
    )
    assert digest(tmp_path / "m.tar") == digest(A)
    with pytest.raises(FormatError, match="more than one checkpoint"):
        digest(Pipe(tar_of(files | {"model.safetensors": to_bytes(B)})))


def test_a_cut_or_damaged_archive_never_has_a_digest():
    files = {"model.safetensors": to_bytes(A), "notes.txt": b"x"}
    plain, packed = tar_of(files), tar_of(files, "w:gz")
    second = plain.index(b"notes.txt")
    faults = [
        plain[:700],
        plain[:second],
        plain[: second + 9],
        plain.replace(b"notes", b"nodes"),
        plain + b"more",
    ]
    for content in (*faults, packed[:-4], packed[:-8] + bytes(8), packed[:40]):
        with pytest.raises(FormatError, match="truncated or damaged"):
            digest(Pipe(content))


def test_an_archive_of_several_gzip_members_with_padding():
    plain = tar_of({"model.safetensors": to_bytes(LARGE)})
    packed = gzip.compress(plain[:999], 1) + bytes(70_000) + gzip.compress(plain[999:], 1) + bytes(9)
    assert digest(Pipe(packed)) == digest(LARGE)
    with pytest.raises(FormatError, match="truncated or damaged"):
        digest(Pipe(packed + b"more"))


def test_a_broken_download_resumes(store):
    store.cuts = [3, 100_000, 0, 100_000]
    assert digest(store.put("m", MIXED)) == digest(io.BytesIO(MIXED))
    assert [request["Range"] for request in store.requests] == [
        None,
        "bytes=3-",
        *["bytes=100003-"] * 2,
        "bytes=200003-",
    ]


@pytest.mark.parametrize(
    ("fault", "says"),
    [
        (lambda store: setattr(store, "etags", False), "no ETag"),
        (lambda store: setattr(store, "ranges", False), "byte ranges"),
        (lambda store: setattr(store, "after_reply", lambda: store.put("m", MIXED[:-1] + b"!")), "changed"),
        (lambda store: store.cuts.extend([0] * 9), "ended early"),
        (lambda store: store.files.clear(), "404"),
    ],
)
def test_a_download_that_cannot_be_trusted(store, fault, says):
    url, store.cuts = store.put("m", MIXED).replace("//", "//user:SECRET@"), [100_000]
    fault(store)
    with pytest.raises(RxhashError, match=says) as caught:
        digest(url)
    assert "SECRET" not in "".join(traceback.format_exception(caught.value, limit=0))


def test_the_command_never_prints_a_signature(store):
    url = store.put("m", MIXED)
    for arguments in (
        ["hash", url, url.replace("/m?", "/gone?")],
        ["lora", url],
        ["diff", url, url, url],
        ["sum", url],
    ):
        done = cli(*arguments)
        assert "127.0.0.1" in done.stdout + done.stderr
        assert "SECRET" not in done.stdout + done.stderr


def test_a_manifest_at_a_url(store, tmp_path):
    digest(A).save(tmp_path / "m.json")
    assert verify(A, against=store.put("m.json", (tmp_path / "m.json").read_bytes())).identical
