"""The parser: each diagnosis, and agreement with the `safetensors` library."""

import json
import random
import struct

import numpy as np
import pytest
from support import (
    PUBLIC_DATA,
    SCHEMES,
    Pipe,
    aggregate,
    entry,
    raw_file,
    save,
    tar_of,
    tensor_digest,
    weights,
)

import safetensors
from rxhash import FormatError, digest, scan
from rxhash._errors import NeedsOptionError

HEADER = {"a": entry(0, 8, "F32", [2]), "b": entry(8, 16)}
TEXT = json.dumps(HEADER).encode()
DATA = bytes(range(16))
GOOD = raw_file(HEADER, DATA)


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        (tmp_path / "m.safetensors").write_bytes(content)
        return digest(tmp_path / "m.safetensors", **options)

    return read


FAULTS = {
    "truncated by 5 bytes, inside tensor 'b'": GOOD[:-5],
    "truncated inside its header": GOOD[:20],
    "only 3 bytes": GOOD[:3],
    "16 bytes of trailing data.*intact": GOOD + bytes(16),
    "NUL bytes.*intact": raw_file(TEXT + bytes(3), DATA),
    "Git LFS pointer.*git lfs pull": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n",
    "HTML page": b"\n<!DOCTYPE html><html>Sign in</html>",
    "empty": b"",
    "zip archive": b"PK\x03\x04" + bytes(40),
    "JSON text": b'{"error": "not found"}',
    "zero bytes": bytes(4096),
    "limit is 100000000": struct.pack("<Q", 100_000_001) + b"{}",
    "byte order mark": raw_file(b"\xef\xbb\xbf" + TEXT, DATA),
    "not UTF-8": raw_file(b'{"\xff": 1}'),
    "not valid JSON": raw_file(b'{"\\ud800": 1}'),
    "repeats the name 'a'": raw_file(TEXT.replace(b'"b"', b'"a"'), DATA),
    "'b' follows a gap": raw_file(HEADER | {"b": entry(9, 17)}, DATA + b"x"),
    "'b' overlaps": raw_file(HEADER | {"b": entry(7, 16)}, DATA),
    "ends before it starts": raw_file({"a": entry(8, 0, shape=[0])}),
    "overflows": raw_file({"a": entry(0, 0, shape=[2**40, 2**40])}),
    "whole number of bytes": raw_file({"a": entry(0, 2, "F4", [3])}, b"ab"),
    "needs 8 bytes": raw_file({"a": entry(0, 4, "F32", [2])}, b"abcd"),
    "'__metadata__' is not valid": raw_file(HEADER | {"__metadata__": {"n": 1}}, DATA),
    "slices of tensors": raw_file(HEADER | {"__metadata__": {"DCP_SHARDING_INFO": "{}"}}, DATA),
    r"'x\\u\{1b\}\[2J\\n' is not valid": raw_file({"x\x1b[2J\n": 1}),
    "no tensors": raw_file({}),
}


@pytest.mark.parametrize("says", FAULTS)
def test_each_fault_is_named(read, says):
    with pytest.raises(FormatError, match=says) as caught:
        read(FAULTS[says])
    assert "m.safetensors" in str(caught.value)
    assert str(caught.value).isprintable()


@pytest.mark.parametrize("content", [GOOD + bytes(16), raw_file(TEXT + bytes(3), DATA)])
def test_lenient_reads_intact_tensors(read, content):
    with pytest.warns(UserWarning, match="m.safetensors"):
        assert read(content, lenient=True) == read(GOOD)
    with pytest.raises(FormatError, match="truncated"):
        read(content[:-17] if content.endswith(bytes(16)) else content[:-1], lenient=True)


def with_gaps(arrays, gaps):
    header = {}
    data = b""
    for (name, array), gap in zip(arrays.items(), gaps, strict=True):
        data += b"\xff" * gap  # As floats these would be NaN, which a scan would report.
        header[name] = entry(len(data), len(data) + array.nbytes, "F32", list(array.shape))
        data += array.tobytes()
    return raw_file(header, data)


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("gaps", [(0, 52, 0, 0), (7, 0, 1, 0), (3 << 20, 0, (2 << 20) + 1, 5), (0, 0, 0, 64)])
def test_lenient_reads_tensors_with_gaps_between_them(tmp_path, store, scheme, gaps):
    rng = np.random.default_rng(0)
    sizes = {"a": 3, "b": 400_001, "c": 70_000, "empty": 0}
    arrays = {name: rng.random(size, np.float32) for name, size in sizes.items()}
    expected = digest(save(tmp_path / "packed.safetensors", arrays), scheme=scheme)
    content = with_gaps(arrays, gaps)
    (tmp_path / "gaps.safetensors").write_bytes(content)
    for source in (
        lambda: tmp_path / "gaps.safetensors",
        lambda: store.put("gaps.safetensors", content),
        lambda: Pipe(content),
        lambda: Pipe(tar_of({"model.safetensors": content})),
    ):
        with pytest.raises(NeedsOptionError):
            digest(source())
        with pytest.warns(UserWarning, match="gap"):
            assert digest(source(), scheme=scheme, lenient=True) == expected
        with pytest.warns(UserWarning, match="gap"):
            assert scan(source(), lenient=True).healthy


@pytest.mark.parametrize("lenient", [False, True])
def test_an_overlap_is_never_read(read, lenient):
    content = raw_file({"a": entry(4, 12), "b": entry(8, 16)}, DATA)
    for attempt in (read, lambda data, **options: digest(Pipe(data), **options)):
        with pytest.raises(FormatError, match="overlaps") as caught:
            attempt(content, lenient=lenient)
        assert not isinstance(caught.value, NeedsOptionError)


@pytest.mark.filterwarnings("ignore:.*follows a gap")
@pytest.mark.parametrize("start", [20, 2**64 - 9])
def test_a_gap_that_reaches_past_the_end(read, start):
    content = raw_file({"a": entry(0, 8), "b": entry(start, start + 8)}, DATA)
    for attempt in (read, lambda data, **options: digest(Pipe(data), **options)):
        with pytest.raises(FormatError, match="truncated"):
            attempt(content, lenient=True)


@pytest.mark.parametrize(
    "header",
    [
        b" \n" + TEXT + b"\t  ",
        HEADER | {"__metadata__": None},
        HEADER | {"__metadata__": {}},
        HEADER | {"b": entry(8, 16) | {"future": [1, {}]}},
        dict(reversed(HEADER.items())),
        TEXT.ljust(0x280),  # Its length reads as a pickle's signature.
        TEXT.ljust(0x7B),  # ...and this one as the start of JSON.
    ],
)
def test_harmless_variations(read, header):
    assert read(raw_file(header, DATA)) == read(GOOD)


def test_an_unknown_dtype_is_digested_with_a_warning(read):
    content = raw_file({"a": entry(0, 3, "F3_NEW", [8])}, b"abc")
    with pytest.warns(UserWarning, match="F3_NEW"):
        assert read(content).digest == aggregate(
            "tree", {"a": ("F3_NEW", [8], tensor_digest("tree", b"abc"))}
        )
    with pytest.raises(FormatError, match="no torch equivalent"):
        read(raw_file({"a": entry(0, 3, "F6_E2M3", [4])}, b"abc"), scheme="strict")


def test_metadata_plays_no_part(tmp_path):
    metadata = {f"key{n}": str(n) for n in range(8)}
    paths = [
        save(tmp_path / f"{n}.safetensors", weights(), metadata=metadata | {"n": str(n)}) for n in range(20)
    ]
    assert {digest(path) for path in paths} == {digest(weights())}


def test_a_header_of_many_tensors(read):
    count = 222_747
    manifest = read(raw_file({f"t{n}": entry(n, n + 1) for n in range(count)}, bytes(count)))
    one = tensor_digest("tree", b"\0")
    assert manifest.digest == aggregate("tree", {f"t{n}": ("U8", [1], one) for n in range(count)})


def by_the_library(content):
    try:
        tensors = safetensors.deserialize(content)
    except safetensors.SafetensorError:
        return None
    rows = {name: (t["dtype"], t["shape"], tensor_digest("tree", bytes(t["data"]))) for name, t in tensors}
    return aggregate("tree", rows) if rows else None


def mutate(content, rng):
    length = int.from_bytes(content[:8], "little")
    text, data = bytearray(content[8 : 8 + length]), content[8 + length :]
    at = rng.randrange(len(text))
    match rng.randrange(6):
        case 0:
            text[at] = rng.choice(b'0123456789 ,:"[]{}-.e\\\0\xffFUI')
        case 1:
            del text[at : at + rng.randrange(1, 9)]
        case 2:
            text[at:at] = rng.choice(
                [b" ", b"0", b"1", b",1", b"null", b'"x":1,', b"\\u0041", b"\n", b"9" * 20]
            )
        case 3:
            data = data[: rng.randrange(len(data) + 1)] + bytes(rng.randrange(2))
        case 4:
            return struct.pack("<Q", max(0, length + rng.randrange(-9, 9))) + content[8:]
        case 5:
            header = json.loads(text)
            target = header[rng.choice([name for name in header if name != "__metadata__"])]
            target[rng.choice(list(target))] = rng.choice(
                [[], [0], [4, 6], [24], [96, 96], [0, 0], "I32", "F16", None]
            )
            text = json.dumps(header).encode()
    return raw_file(bytes(text), data)


@pytest.mark.filterwarnings("error:.*unknown dtype")
def test_mutated_files_are_read_as_the_library_reads_them(read, tmp_path):
    arrays = weights("first", "second") | {
        "empty": np.zeros((0, 2), np.int8),
        "scalar": np.array(3, np.int16),
    }
    content, rng = save(tmp_path / "seed", arrays, metadata={"k": "v"}).read_bytes(), random.Random(0)
    accepted = 0
    for _ in range(4000):
        mutated = mutate(content, rng)
        try:
            ours = read(mutated).digest
        except (FormatError, UserWarning):  # The library refuses a dtype that it doesn't know.
            ours = None
        assert ours == by_the_library(mutated), mutated
        accepted += ours is not None
    assert 200 < accepted < 3800


@pytest.mark.skipif(not PUBLIC_DATA.exists(), reason="the public test files are not beside the checkout")
def test_files_from_other_writers():
    folder = PUBLIC_DATA / "safetensors"
    paths = list(folder.glob("*.safetensors"))
    assert paths
    for path in paths:
        assert digest(path).digest == by_the_library(path.read_bytes())
    assert digest(folder / "julia-sharded") == digest(folder / "julia-with_metadata.safetensors")
