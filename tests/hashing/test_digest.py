"""Digests of arrays and files against the vectors and the reference."""

import array
import hashlib
import json
import pickle

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from support import (
    EXPECTED,
    SCHEMES,
    SMOL,
    VECTORS,
    aggregate,
    reference_digest,
    save,
    sparse_file,
    tensor_digest,
    weights,
)

import rxhash
from rxhash import FormatError, digest

MIXED = VECTORS / "mixed.safetensors"


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("options", [{}, {"include": "*"}], ids=["in the core", "through Python"])
def test_the_vectors(kernel, scheme, options):
    manifest, expected = digest(MIXED, scheme=scheme, **options), EXPECTED["mixed.safetensors"][scheme]
    assert {name: tensor.digest for name, tensor in manifest.tensors.items()} == expected["tensors"]
    assert str(manifest) == f"{scheme}:{expected['digest']}"


@pytest.mark.parametrize("scheme", ["tree", "flat"])
def test_the_reference_in_the_docs_gives_the_vectors(scheme):
    from safetensors import deserialize

    tensors = {
        name: (tensor["dtype"], tensor["shape"], tensor_digest(scheme, bytes(tensor["data"])))
        for name, tensor in deserialize(MIXED.read_bytes())
    }
    assert aggregate(scheme, tensors) == EXPECTED["mixed.safetensors"][scheme]["digest"]


def test_plain_digests(kernel):
    assert rxhash.sha256_file(MIXED) == EXPECTED["mixed.safetensors"]["sha256_file"]
    for case in EXPECTED["json_digest"]:
        assert rxhash.json_digest(case["value"], canonical=case["canonical"]) == case["digest"]


@pytest.mark.parametrize("value", [float("nan"), {"a": object()}, {1: 0, "a": 0}])
def test_json_digest_refuses_what_has_no_canonical_text(value):
    with pytest.raises(FormatError):
        rxhash.json_digest(value)


sizes = st.sampled_from([0, 64, 65536, 3 * 65536, 17 * 65536]).flatmap(
    lambda n: st.integers(max(n - 9, 0), n + 9)
)


@settings(max_examples=15)
@given(
    st.dictionaries(
        st.text(max_size=4).filter(lambda name: name != "__metadata__"), sizes, min_size=1, max_size=20
    )
)
def test_memory_and_files_agree_with_the_reference(kernel, tmp_path, lengths):
    arrays = {
        name: ((np.arange(size) + at) % 251).astype(np.uint8)
        for at, (name, size) in enumerate(lengths.items())
    }
    path = save(tmp_path / "m.safetensors", arrays)
    for scheme in SCHEMES:
        expected = reference_digest(scheme, arrays)
        for threads in (1, 2, 7):
            assert digest(arrays, scheme=scheme, threads=threads).digest == expected
            assert scheme == "strict" or digest(path, scheme=scheme, threads=threads).digest == expected


numeric = st.one_of(
    hnp.integer_dtypes(), hnp.floating_dtypes(), hnp.complex_number_dtypes(), hnp.boolean_dtypes()
)


@given(hnp.arrays(numeric, hnp.array_shapes(min_dims=0, min_side=0, max_dims=4)), st.sampled_from(SCHEMES))
def test_any_layout_and_byte_order(values, scheme):
    views = {"as is": values, "transposed": values.T}
    if values.ndim:
        views |= {"reversed": values[::-1], "strided": values[..., ::2]}
    assert digest(views, scheme=scheme).digest == reference_digest(scheme, views)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_strided_arrays_larger_than_a_batch(scheme):
    base = np.arange(7 * 1013 * 1511, dtype=np.int32).reshape(7, 1013, 1511)
    views = {"t": base.transpose(2, 0, 1), "s": base[:, ::3], "b": np.broadcast_to(base[0, 0], (999, 1511))}
    assert digest(views, scheme=scheme).digest == reference_digest(scheme, views)


def test_buffers_and_lone_arrays():
    expected = reference_digest("tree", {"": np.frombuffer(b"abcd", np.uint8)})
    for source in (
        b"abcd",
        bytearray(b"abcd"),
        memoryview(b"aabbccdd")[::2],
        np.frombuffer(b"abcd", np.uint8),
    ):
        assert digest(source).digest == expected
    assert digest(array.array("f", [1, 2])) == digest(np.array([1, 2], np.float32))
    assert digest(np.ones(2, ml_dtypes.bfloat16)).tensors[""].dtype == "BF16"


@pytest.mark.parametrize("size", [3, 100_000])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_sender_may_reuse_its_buffer(size, scheme):
    def sender():
        buffer = np.empty(size, np.int64)
        for n in range(5):
            buffer[:] = n
            yield f"w{n}", buffer

    arrays = {f"w{n}": np.full(size, n, np.int64) for n in range(5)}
    assert digest(sender(), scheme=scheme).digest == reference_digest(scheme, arrays)


def test_nested_values_flatten():
    one = np.ones(2)
    manifest = digest(
        {"state": {0: {"m": one}}, "list": [one], "lr": np.float32(0.5), "f": print, "none": []}
    )
    assert list(manifest.tensors) == ["list.0", "state.0.m"]
    assert manifest.extras == {"f": None, "lr": rxhash.json_digest(0.5), "none": rxhash.json_digest([])}


def _endless():
    nest = [np.ones(1)]
    for _ in range(60):
        nest = [nest, nest]
    return {"nest": nest}


@pytest.mark.parametrize(
    ("source", "says"),
    [
        ({}, "no tensors"),
        ([], "no tensors"),
        ({"lr": 0.1}, "no tensors"),
        ({"a.b": np.ones(1), "a": {"b": np.ones(1)}}, "flatten to the name 'a.b'"),
        ([("a", b"x"), ("a", b"y")], "'a' twice"),
        ([np.ones(2), ("a", b"x")], "pair"),
        (np.array([None]), "pointers"),
        (np.array(["text"]), "not a tensor type"),
        (np.ma.array([1, 2], mask=[0, 1]), "mask"),
        ({"\ud800": b"x"}, "not valid Unicode"),
        (5, "not a source"),
        (_endless(), "without end"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_has_no_digest(source, says):
    with pytest.raises(FormatError, match=says) as caught:
        digest(source)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_include_and_exclude():
    arrays = weights("a.weight", "a.bias", "b.weight", "c[0]")
    manifest = digest(arrays, include=["a.*", "c[0]"], exclude="*.bias")
    assert manifest.digest == reference_digest("tree", {name: arrays[name] for name in ("a.weight", "c[0]")})
    assert manifest.options == {"include": ["a.*", "c[0]"], "exclude": ["*.bias"]}
    for options in ({"include": "weight"}, {"exclude": ["a.*", "z*"]}, {"exclude": "*"}, {"include": []}):
        with pytest.raises(FormatError, match="nothing"):
            digest(arrays, **options)


def marks(size, *boundaries):
    """A byte of its own on each side of each boundary, so that a wrong offset shows among the zeros."""
    places = sorted({at + step for at in (0, *boundaries, size) for step in (-1, 0, 1)})
    return {at: number for number, at in enumerate(places, 1) if 0 <= at < size}


def piece_with(marked, start, stop):
    piece = bytearray(stop - start)
    for at, byte in marked.items():
        if start <= at < stop:
            piece[at - start] = byte
    return piece


def test_a_stream_longer_than_32_bits(tmp_path):
    size = 2**32 + 77
    path, expected = sparse_file(tmp_path / "long.safetensors", size), hashlib.sha256()
    header = path.stat().st_size - size
    # Here a count of bits, a signed offset, an offset in the file and one in the tensor pass 32 bits.
    marked = marks(size, 2**29, 2**31, 2**32 - header, 2**32, 2**32 + 64)
    with path.open("r+b") as file:
        for at, byte in marked.items():
            file.seek(header + at)
            file.write(bytes([byte]))
    for start in range(0, size, 1 << 20):
        expected.update(piece_with(marked, start, min(start + (1 << 20), size)))
    assert digest(path, scheme="flat").tensors["w"].digest == expected.hexdigest()


def test_a_tree_whose_leaves_are_folded_in_several_waves():
    leaf, wave = 65536, 2**34
    size = wave + leaf + 5
    marked = marks(size, leaf, 2**31, 2**32, 2**33, wave - leaf, wave, wave + leaf)
    data = np.zeros(size, np.uint8)  # Only the pages that are written take memory.
    data[list(marked)] = list(marked.values())
    leaves = [hashlib.sha256(bytes(leaf)).digest()] * (size // leaf + 1)
    for number in {at // leaf for at in marked}:
        piece = piece_with(marked, number * leaf, min((number + 1) * leaf, size))
        leaves[number] = hashlib.sha256(piece).digest()
    expected = hashlib.sha256(b"".join(leaves) + size.to_bytes(8, "little"))
    assert digest(data).tensors[""].digest == expected.hexdigest()


@pytest.mark.hub
def test_a_real_model(hub_model):
    folder = hub_model(SMOL)
    data = (folder / "model.safetensors").read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    tensors = {
        name: (
            info["dtype"],
            info["shape"],
            tensor_digest("tree", data[start + info["data_offsets"][0] : start + info["data_offsets"][1]]),
        )
        for name, info in json.loads(data[8:start]).items()
        if name != "__metadata__"
    }
    assert digest(folder).digest == digest(folder.parent.parent).digest == aggregate("tree", tensors)
