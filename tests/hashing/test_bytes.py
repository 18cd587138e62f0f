"""`tensor_digest`, `sha256_many`, `Hasher`, `tap`, and the quick path of `digest`."""

import copy
import hashlib
import io
import operator
import pickle
import random
import weakref

import numpy as np
import pytest
import torch
from support import SCHEMES, reference_digest, weights
from support import tensor_digest as reference

from rxhash import FormatError, Hasher, diff, digest, sha256_many, tap, tensor_digest
from rxhash._manifest import to_json

SIZES = (0, 1, 55, 56, 64, 4096, 65535, 65536, 65537, 3_000_001)
DATA = random.Random(0).randbytes(5_000_000)


def awkward_values():
    """Pairs of a value and its bytes."""
    array = np.frombuffer(DATA[:4800], np.int32).reshape(30, 40).copy()
    tensor, pairs = torch.from_numpy(array), torch.tensor([1 + 2j, 3 - 4j])
    yield from (
        (each, array.tobytes())
        for each in (array, tensor, array.astype(">i4"), array.data, array.astype(">i4").data)
    )
    yield from ((each, array.T.tobytes()) for each in (array.T, tensor.t()))
    yield array[::-1, ::3], array[::-1, ::3].tobytes()
    yield tensor[3:5], array[3:5].tobytes()
    yield tensor[0, :1].expand(9), array[0, :1].tobytes() * 9
    yield pairs.conj(), np.conj(pairs.numpy()).tobytes()
    yield pairs[:1].conj().imag, np.float32(-2).tobytes()
    yield torch.tensor(1.0, dtype=torch.bfloat16), b"\x80\x3f"
    yield from ((each, b"") for each in (torch.empty(0, 3), np.empty((3, 0)), bytearray()))
    yield np.array(7, np.uint8), b"\x07"


@pytest.mark.parametrize("scheme", ["tree", "flat"])
def test_tensor_digest(scheme):
    for value, data in (*awkward_values(), *((DATA[:size],) * 2 for size in SIZES)):
        assert tensor_digest(value, scheme=scheme) == reference(scheme, data).hex()


def test_tensor_digest_under_strict_has_an_empty_name():
    expected = reference("strict", bytes(8), "", "torch.float32", (2,))
    assert tensor_digest(torch.zeros(2), scheme="strict") == expected.hex()


def test_sha256_many():
    values, data = zip(*awkward_values(), strict=True)
    assert sha256_many(iter(values)) == [hashlib.sha256(each).hexdigest() for each in data]
    buffers = [DATA[number : number + size] for number in range(5) for size in SIZES]
    for kind in (bytes, bytearray, memoryview, lambda each: np.frombuffer(each, np.uint8)):
        assert sha256_many(map(kind, buffers)) == [hashlib.sha256(each).hexdigest() for each in buffers]
    assert sha256_many([]) == []


@pytest.mark.parametrize("call", [tensor_digest, lambda each: sha256_many([each]), digest])
def test_what_has_no_bytes_is_refused(call):
    freed = torch.ones(9)
    freed.untyped_storage().resize_(0)
    for value in (
        freed,
        torch._efficientzerotensor(5),
        np.array([{}]).data,
        torch.ones(2, device="meta"),
        torch.eye(2).to_sparse(),
        np.array([{}]),
        None,
    ):
        with pytest.raises(FormatError):
            call(value)


@pytest.mark.parametrize("seed", range(4))
def test_hasher_ignores_how_the_bytes_are_cut(seed):
    rng, hasher, done = random.Random(seed), Hasher(DATA[:3]), 3
    while done < len(DATA):
        twin, before = hasher.copy(), done
        done += rng.choice(SIZES[: len(SIZES) - seed % 2])
        hasher.update(DATA[before:done])
        if rng.random() < 0.1:
            assert twin.digest() == reference("tree", DATA[:before])
    assert hasher.hexdigest() == hasher.hexdigest() == reference("tree", DATA).hex()


def test_hasher_in_file_digest(tmp_path):
    (tmp_path / "f").write_bytes(DATA)
    with open(tmp_path / "f", "rb") as file:
        for source in (file, io.BytesIO(DATA)):
            assert hashlib.file_digest(source, Hasher).digest() == reference("tree", DATA)
    assert Hasher().digest() == reference("tree", b"")


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("size", [6, 600_000])
def test_both_sides_of_a_tap_may_reuse_the_memory(scheme, size):
    arrays, buffer = weights(shape=(size,)), np.empty(size, np.float32)

    def send():
        for name, array in arrays.items():
            buffer[:] = array
            yield name, buffer

    for name, array in (passing := tap(send(), scheme=scheme)):
        assert array is buffer
        assert np.array_equal(array, arrays[name])
        buffer[:] = 0
    assert passing.manifest.digest == reference_digest(scheme, arrays)


def test_a_tap_lets_go_of_a_tensor_before_it_asks_for_the_next():
    def send():
        for name in "abc":
            tensor = torch.ones(1 << 20)
            alive = weakref.ref(tensor)
            yield name, tensor
            del tensor
            assert alive() is None

    assert list(map(operator.itemgetter(0), tap(send()))) == list("abc")


def test_a_taps_options_shape_only_its_manifest():
    arrays, options = weights(), {"cast": "bf16", "exclude": "a", "rename": {"b": "x"}}
    passing = tap(arrays.items(), **options)
    assert all(array is arrays[name] for name, array in passing)
    assert passing.manifest == digest(arrays, **options)
    assert list(passing.manifest.tensors) == ["c", "x"]


def test_a_part_of_a_tap_has_no_manifest():
    def broken():
        yield "a", np.ones(2)
        raise OSError

    unfinished, failed = tap(weights().items()), tap(broken())
    next(unfinished)
    with pytest.raises(OSError):  # noqa: PT011
        list(failed)
    assert not list(failed)
    for passing in (unfinished, failed):
        with pytest.raises(RuntimeError, match="to its end"):
            passing.manifest  # noqa: B018
    for items in ([], [("a", np.ones(1))] * 2):
        with pytest.raises(FormatError):
            list(tap(items))


@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_quick_path_gives_the_manifest_of_the_general_one(scheme):
    tensor, array = torch.arange(6.0), np.arange(6)
    values = [value for value, _ in awkward_values()]
    pairs = [(tensor, tensor), (tensor, tensor.view(6)), (tensor, array), (array, array), (array, array[:])]
    for source in (*values, *({"w": each} for each in values), *({"b": b, "a": a} for a, b in pairs)):
        quick, general = (digest(source, scheme=scheme, progress=each) for each in (None, min))
        assert to_json(quick) == to_json(general)


def test_a_hasher_refuses_what_is_no_bytes():
    for value in ("text", torch.ones(2), np.array([[1], None], object)):
        with pytest.raises(TypeError, match="ive a"):
            Hasher(value)


def test_a_tap_given_for_its_manifest():
    list(passing := tap(weights().items()))
    with pytest.raises(FormatError, match=r"its \.manifest"):
        diff(passing, weights())


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_of_a_hasher_is_independent(duplicate):
    first = Hasher(b"abc")
    second = duplicate(first)
    second.update(b"XY")
    first.update(b"de")
    assert first.digest() == Hasher(b"abcde").digest()
    assert second.digest() == Hasher(b"abcXY").digest()
    with pytest.raises(TypeError):
        pickle.dumps(first)
