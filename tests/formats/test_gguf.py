"""GGUF files that llama.cpp's tools and the gguf package wrote, and damaged copies of them."""

import hashlib
import json
import shutil
import struct
import subprocess

import gguf
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from servers import FakeHub, serving
from support import VECTORS, Pipe, cli, finish_gguf, kinds, reference_digest, save, weights

import rxhash
from rxhash import FormatError, diff, digest

FILES = VECTORS / "gguf"
EXPECTED = json.loads((FILES / "expected.json").read_text())
PLAIN = (FILES / "plain.gguf").read_bytes()
PARTS = [f"mixtral-split-{number:05}-of-00004.gguf" for number in range(1, 5)]


def write(path, arrays, prepare=lambda writer: None, **options):
    writer = gguf.GGUFWriter(path, "test", **options)
    prepare(writer)
    for name, array in arrays.items():
        writer.add_tensor(name, array)
    finish_gguf(writer)
    return path


def by_hand(*tensors, keys=(), data=b""):
    """Each tensor is a name, its axes as the file lists them, a type and an offset."""
    text = lambda name: struct.pack("<Q", len(name)) + name  # noqa: E731
    header = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(keys))
    header += b"".join(text(key) + value for key, value in keys)
    for name, axes, kind, offset in tensors:
        header += text(name) + struct.pack(f"<I{len(axes)}QIQ", len(axes), *axes, kind, offset)
    return header + bytes(-len(header) % 32) + data


def listing(manifest):
    return {name: [each.dtype, list(each.shape), each.digest] for name, each in manifest.tensors.items()}


@pytest.fixture
def parts(tmp_path):
    for name in PARTS:
        shutil.copy(FILES / name, tmp_path)
    return tmp_path


@pytest.mark.parametrize("name", sorted(set(EXPECTED["gguf"]) - {"big-endian.gguf", *PARTS}))
def test_types_shapes_and_digests_from_a_file_and_from_a_pipe(name):
    for source in (FILES / name, Pipe((FILES / name).read_bytes(), 97)):
        assert listing(digest(source, scheme="flat")) == EXPECTED["gguf"][name]["tensors"]


@pytest.mark.parametrize("stem", ["llama-bf16", "llama-q8_0"])
def test_flat_is_what_llama_gguf_hash_printed(stem):
    lines = [line.split() for line in (FILES / f"{stem}.sha256.txt").read_text().splitlines()]
    theirs = {place.partition(":")[2]: text for _, text, place in lines if ":" in place}
    ours = digest(FILES / f"{stem}.gguf", scheme="flat").tensors
    assert {name: each.digest for name, each in ours.items()} == theirs


def test_every_type_and_its_manifest(tmp_path):
    tensors, data, expected = [], b"", {}
    for number, kind in EXPECTED["ggml_types"].items():
        own = np.random.default_rng(int(number)).bytes(6 * kind["block_bytes"])
        tensors.append((number.encode(), [2 * kind["block_elements"], 3], int(number), len(data)))
        expected[number] = [kind["name"], [3, 2 * kind["block_elements"]], hashlib.sha256(own).hexdigest()]
        data += own + bytes(-len(own) % 32)
    (path := tmp_path / "all.gguf").write_bytes(by_hand(*tensors, data=data))
    manifest = digest(path, scheme="flat")
    assert listing(manifest) == expected
    manifest.save(tmp_path / "m.json")
    rxhash.verify(path, against=tmp_path / "m.json")
    # Every option and every cause must cope with elements that have no width of their own.
    changed = np.frombuffer(data, np.uint8) ^ 1
    (other := tmp_path / "other.gguf").write_bytes(by_hand(*tensors, data=changed.tobytes()))
    assert set(kinds(diff(path, other, values=True))) == set(expected)
    assert digest(path, cast="bf16").tensors["8"] == digest(path).tensors["8"]
    for options in ({"scheme": "strict"}, {"split": {"8": (1, [("x", 16), ("y", 48)])}}):
        with pytest.raises(FormatError):
            digest(path, **options)


@pytest.mark.parametrize("alignment", [32, 1 << 21])
def test_large_tensors_and_a_large_header_by_every_route(tmp_path, store, alignment):
    def prepare(writer):
        writer.add_custom_alignment(alignment)
        writer.add_token_list([f"token {number}" for number in range(60_000)])

    arrays = weights("a", "b", "c", shape=(701, 499)) | {"odd": np.arange(3, dtype=np.int8)} | weights("z")
    content = write(tmp_path / "m.gguf", arrays, prepare).read_bytes()
    for source in (tmp_path / "m.gguf", tmp_path, Pipe(content), store.put("m.gguf", content)):
        assert digest(source).digest == reference_digest("tree", arrays)
    assert digest(Pipe(content), cast="bf16") == digest(arrays, cast="bf16")
    store.put("blob", content)
    with serving(FakeHub(store, content, name="m.gguf")) as hub:
        done = cli("hash", "hf://org/model", env={"HF_ENDPOINT": hub.url})
    assert done.stdout.startswith(str(digest(arrays))), done.stderr


@pytest.mark.skipif(not shutil.which("llama-gguf-split"), reason="needs llama.cpp")
def test_llama_cpp_splits_and_merges(tmp_path):
    model = FILES / "llama-q8_0.gguf"
    first = tmp_path / "m-00001-of-00003.gguf"
    for arguments in (
        ("--split-max-tensors", "8", model, tmp_path / "m"),
        ("--merge", first, tmp_path / "all.gguf"),
    ):
        subprocess.run(["llama-gguf-split", *arguments], check=True, capture_output=True)
    for other in (first, tmp_path / "all.gguf"):
        assert rxhash.verify(other, against=model).unchecked == []


def test_the_first_part_or_the_folder_stands_for_all_parts(parts):
    for source in (parts, parts / PARTS[0]):
        assert rxhash.verify(source, against=FILES / "mixtral-bf16.gguf").unchecked == []
    with pytest.raises(FormatError, match="give their folder"):
        digest(parts / PARTS[0], whole=True)


def test_a_later_part_stands_for_itself_and_says_so(parts):
    with pytest.warns(UserWarning, match="part 3 of 4"):
        assert listing(digest(parts / PARTS[2], scheme="flat")) == EXPECTED["gguf"][PARTS[2]]["tensors"]
    with pytest.warns(UserWarning, match="part 3 of 4"):
        assert diff(parts / PARTS[2], FILES / PARTS[2]).unchecked == ["the other parts"]


def test_parts_that_are_missing_or_misplaced(parts):
    with pytest.raises(FormatError, match="first of 4 parts"):
        digest(Pipe((parts / PARTS[0]).read_bytes()))
    shutil.copy(parts / PARTS[1], parts / "spare")
    (parts / PARTS[1]).unlink()
    for source in (parts, parts / PARTS[0]):
        with pytest.raises(FormatError, match=f"lacks '{PARTS[1]}'"):
            digest(source)
    (parts / PARTS[2]).rename(parts / PARTS[1])
    (parts / "spare").rename(parts / PARTS[2])
    with pytest.raises(FormatError, match="named as part 2 of 4, but says that it is part 3"):
        digest(parts)
    (parts / PARTS[0]).unlink()
    with pytest.raises(FormatError, match="lacks its first part"):
        digest(parts)


def test_a_folder_of_quantisations(tmp_path):
    for seed, name in enumerate(("m-Q4_K_M", "m.Q8_0", "mmproj-m-Q8_0", "imatrix")):
        write(tmp_path / f"{name}.gguf", weights(seed=seed))
    with pytest.raises(FormatError, match=r"more than one GGUF model.*--variant"):
        digest(tmp_path)
    with pytest.raises(FormatError, match="no variant 'K_M'"):
        digest(tmp_path, variant="K_M")
    result = rxhash.verify(tmp_path, against=weights(seed=1), variant="q8_0")
    assert {"m-Q4_K_M.gguf", "mmproj-m-Q8_0.gguf"} <= set(result.unchecked)
    save(tmp_path / "model.safetensors", weights(seed=9))
    assert digest(tmp_path) == digest(weights(seed=9))


def test_metadata_is_compared_and_covered_by_whole(tmp_path):
    def model(name, base, last):
        def prepare(writer):
            writer.add_rope_freq_base(base)
            writer.add_int8("signed", -3)
            writer.add_token_list([*map(str, range(999)), last])

        return write(tmp_path / name, weights(), prepare)

    first, rope, tokens = model("a.gguf", 1e-5, "x"), model("b.gguf", 5e5, "x"), model("c.gguf", 1e-5, "y")
    assert "test.rope.freq_base (1e-05 against 500000.0)" in str(diff(first, rope, tensors_only=True))
    digest(first).save(tmp_path / "a.json")
    assert kinds(diff(tmp_path / "a.json", tokens)) == {"__metadata__/tokenizer.ggml.tokens": "setting"}
    assert kinds(diff(first, tokens, whole=True)) == {'__metadata__."tokenizer.ggml.tokens"': "extra"}
    assert digest(first, whole=True).extras["__metadata__.signed"] == rxhash.json_digest(-3)


DAMAGED = {
    "big-endian": (FILES / "big-endian.gguf").read_bytes(),
    "version 1 of GGUF": b"GGUF\1\0\0\0" + PLAIN[8:],
    "newer rxhash": b"GGUF\4\0\0\0" + PLAIN[8:],
    "inside its header": PLAIN[:50],
    "inside tensor 'c'": PLAIN[:-40],
    "40 bytes of trailing data": PLAIN + bytes(40),
    "limit is 1000000": b"GGUF" + struct.pack("<IQQ", 3, 1 << 60, 0),
    "longer than the limit": by_hand(keys=[(b"k", struct.pack("<IIQ", 9, 4, 1 << 62))]),
    "array of arrays": by_hand(keys=[(b"k", struct.pack("<IIQ", 9, 9, 1))]),
    "unknown type 13": by_hand(keys=[(b"k", struct.pack("<I", 13))]),
    "repeats the key": by_hand(keys=[(b"k", bytes(5))] * 2),
    "power of two": by_hand(keys=[(b"general.alignment", struct.pack("<II", 4, 0))]),
    "listed twice": by_hand((b"a", [8], 0, 0), (b"a", [8], 0, 32), data=bytes(64)),
    "overlaps": by_hand((b"a", [8], 0, 0), (b"b", [8], 0, 0), data=bytes(32)),
    "follows a gap": by_hand((b"a", [8], 0, 32), data=bytes(64)),
    "no whole number of Q8_0 blocks": by_hand((b"a", [8], 8, 0)),
    "ggml type 31": by_hand((b"a", [32], 31, 0)),
    "overflows": by_hand((b"a", [1 << 40, 1 << 40], 0, 0)),
    "not UTF-8": by_hand((b"\xff", [8], 0, 0)),
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n",
}


@pytest.mark.parametrize("cause", DAMAGED)
def test_a_file_that_cant_be_read_is_told_why(tmp_path, cause):
    (path := tmp_path / "m.gguf").write_bytes(DAMAGED[cause])
    for source in (path, Pipe(DAMAGED[cause])):
        with pytest.raises(FormatError, match=cause):
            digest(source)


def test_lenient_passes_over_trailing_data_and_the_last_padding_is_optional():
    with pytest.warns(UserWarning, match="trailing data"):
        assert digest(Pipe(PLAIN + bytes(40)), lenient=True) == digest(FILES / "plain.gguf")
    unpadded = by_hand((b"a", [3], 24, 0), data=b"\0\1\2")
    assert digest(Pipe(unpadded)) == digest({"a": np.arange(3, dtype=np.int8)})


@given(st.integers(0, len(PLAIN) - 1))
def test_no_cut_gives_a_digest(length):
    with pytest.raises(FormatError):
        digest(Pipe(PLAIN[:length]))
