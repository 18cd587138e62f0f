"""Input past a limit is refused before the work that the limit guards against.

The oversized files are sparse and a terabyte long, so a reader that tried them would never finish.
"""

import os
import struct
import tarfile
import threading

import numpy as np
import pytest
from support import VECTORS, Pipe, cli, raw_file, save, tar_of, weights

import rxhash
from rxhash import FormatError, Manifest, digest, lora, parity, tokens

pytestmark = pytest.mark.timeout(60)


def huge(path, start=b"{"):
    path.write_bytes(start)
    os.truncate(path, 1 << 40)
    return path


def nested(depth, inner, wrap=lambda value: [value]):
    for _ in range(depth):
        inner = wrap(inner)
    return inner


class Endless:
    def __init__(self, start, filler):
        self.start, self.filler = Pipe(start), filler

    def read(self, size):
        return self.start.read(size) or self.filler * size


@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("m.json", Manifest.load),
        ("m.json", tokens.WindowManifest.load),
        ("model.safetensors.index.json", lambda path: digest(path.parent)),
        ("t.txt", lambda path: tokens.pin(path, [0], 1, tokenizer=VECTORS / "expected.json")),
        ("tokenizer.json", lambda path: tokens.pin(VECTORS / "README.md", [0], 1, tokenizer=path)),
        ("adapter_config.json", lambda path: lora.inspect(path.parent)),
        (".metadata", lambda path: (path.with_name("0.distcp").touch(), digest(path.parent))),
    ],
)
def test_a_huge_file(tmp_path, name, read):
    with pytest.raises(FormatError, match=f"{name}: the file is over the limit"):
        read(huge(tmp_path / name))


@pytest.mark.parametrize(
    "command", [["sum", "-c", "F"], ["log", "F", "F"], ["parity", "F", "F"]], ids=lambda each: each[0]
)
def test_a_huge_file_on_the_command_line(tmp_path, command):
    path = huge(tmp_path / "f.json")
    done = cli(*(path if each == "F" else each for each in command))
    assert (done.returncode, "over the limit of 256 MiB" in done.stderr) == (2, True)


def test_huge_headers(tmp_path):
    with pytest.raises(FormatError, match="limit is 100000000"):
        digest(huge(tmp_path / "m.safetensors", struct.pack("<Q", 1 << 39) + b"{"))
    with pytest.raises(FormatError, match=r"m\.npy"):
        digest(huge(tmp_path / "m.npy", b"\x93NUMPY\2\0" + struct.pack("<I", 2**32 - 1)))
    member = tarfile.TarInfo("x")
    member.type, member.size = tarfile.XHDTYPE, 1 << 32
    with pytest.raises(FormatError, match="impossible size"):
        digest(Endless(member.tobuf(), b"x"))


def test_endless_streams(tmp_path):
    content = save(tmp_path / "m.safetensors", weights()).read_bytes()
    for start, filler, says in (
        (content, b"\0", "64 MiB"),
        (tar_of({"m.safetensors": content}), b"\0", "end marker"),
        (tar_of({"m.safetensors": content}, "w:gz"), b"\0", "end marker"),
        (b"{", b" ", "over the limit"),
    ):
        for lenient in (False, True):
            with pytest.raises(FormatError, match=says):
                digest(Endless(start, filler), lenient=lenient)


def test_lenient_takes_any_trailing_data_where_the_length_is_known(tmp_path):
    path = save(tmp_path / "m.safetensors", weights())
    os.truncate(path, 65 << 20)
    with path.open("rb") as file, pytest.warns(UserWarning, match="trailing"):
        assert digest(file, lenient=True) == digest(weights())


def test_extended_headers_are_not_members(tmp_path):
    note = tarfile.TarInfo("folder")
    note.type, note.mtime = tarfile.DIRTYPE, 0.5  # As for any real file, `tarfile` adds a PAX header.
    model = tar_of({"m.safetensors": save(tmp_path / "m.safetensors", weights()).read_bytes()})
    assert digest(Pipe(note.tobuf() * 50_000 + model)) == digest(weights())
    with pytest.raises(FormatError, match="impossible size"):
        digest(Pipe(note.tobuf()[:1024] * 2000 + model))


def test_the_most_members(tmp_path):
    model = tar_of({"m.safetensors": save(tmp_path / "m.safetensors", weights()).read_bytes()})
    folder = tarfile.TarInfo("folder")
    folder.type = tarfile.DIRTYPE
    assert digest(Pipe(folder.tobuf() * 99_999 + model)) == digest(weights())
    with pytest.raises(FormatError, match="100,000 members"):
        digest(Pipe(folder.tobuf() * 100_000 + model))


def test_deep_nesting(tmp_path):
    (tmp_path / "m.json").write_text("[" * 1_000_000)
    (tmp_path / "m.safetensors").write_bytes(raw_file(b'{"a":{"dtype":' + b"[" * 1_000_000))
    for read in (
        lambda: Manifest.load(tmp_path / "m.json"),
        lambda: digest(tmp_path / "m.safetensors"),
        lambda: digest(nested(101, np.ones(1), lambda value: {"a": value})),
        lambda: parity.parity_errors(nested(34, 1.0), [1.0]),
        lambda: rxhash.token_digest(nested(34, 1)),
        lambda: tokens.pin([1], {str(n): [0] for n in range(257)}, 1),
    ):
        with pytest.raises(FormatError):
            read()
    assert len(digest(nested(100, np.ones(1), lambda value: {"a": value})).tensors) == 1


def test_a_manifest_that_claims_an_enormous_tensor():
    from rxhash._manifest import build

    first, second = (build("flat", [("w", "U8", (1 << 60,), 1 << 60, digit * 64)]) for digit in "01")
    assert [finding.kind for finding in rxhash.diff(first, second).findings] == ["changed"]


def test_a_named_pipe_needs_a_writer(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with pytest.raises(FormatError, match="no writer"):
        digest(pipe)
    writer = threading.Timer(
        0.1, pipe.write_bytes, [save(tmp_path / "m.safetensors", weights()).read_bytes()]
    )
    writer.start()
    assert digest(pipe) == digest(weights())
