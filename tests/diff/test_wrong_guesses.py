"""A wrong guess at a cause reads next to nothing, and the shortcuts hide no true cause."""

import ml_dtypes
import numpy as np
import pytest
import torch
from support import SCHEMES, save

from rxhash import _native, diff
from rxhash._diff import sides
from rxhash._tensor.base import FileTensor

RNG = np.random.default_rng(0)


@pytest.fixture
def reads(monkeypatch):
    """The length of everything that the causes read from torch tensors and files, or hash again."""
    lengths = []

    def count(owner, name, measure):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: lengths.append(measure(*args)) or original(*args))

    count(_native, "read", lambda span: span[-1])
    count(FileTensor, "read", lambda self, start, stop: stop - start)
    count(sides, "hash_tensors", lambda scheme, tensors, workers: sum(each.nbytes for each in tensors))
    return lengths


@pytest.mark.parametrize("scheme", ["tree", "strict"])
@pytest.mark.parametrize(
    ("old", "new", "cast"),
    [
        (torch.float32, torch.float32, None),
        (torch.float32, torch.bfloat16, None),
        (torch.bfloat16, torch.float32, None),
        (torch.float32, torch.bfloat16, "bf16"),
    ],
)
def test_wrong_guesses_read_little(reads, scheme, old, new, cast):
    ours, theirs = torch.from_numpy(RNG.standard_normal((2, 1500, 1500), np.float32))
    theirs[-100:] = ours[-100:]
    (finding,) = diff({"w": ours.to(old)}, {"w": theirs.to(new)}, scheme=scheme, cast=cast).findings
    assert finding.kind == "changed"
    # Only `tree` knows from the digest alone that a tensor is not all zeros.
    assert 0 < sum(reads) < _native.LEAF * (1 if scheme == "tree" else 2)


def test_a_small_tensor_is_read_once(tmp_path, monkeypatch):
    paths = [
        save(tmp_path / f"{n}.safetensors", {"w": RNG.standard_normal((4, 4), np.float32)}) for n in "ab"
    ]
    ranges, original = [], FileTensor.read
    monkeypatch.setattr(FileTensor, "read", lambda self, *ends: ranges.append(ends) or original(self, *ends))
    assert diff(*paths).findings[0].kind == "changed"
    assert ranges == [(0, 64), (0, 64)]


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("dtype", [np.int8, ml_dtypes.bfloat16, np.float32, np.complex128])
@pytest.mark.parametrize("shape", [(9, 5), (5000,), (300, 67), (9, 3, 7001)])
def test_equal_starts_of_rows_prove_nothing(tmp_path, scheme, dtype, shape):
    ours = RNG.integers(100, size=shape).astype(dtype)
    theirs = np.roll(ours, 1, axis=0)
    stored = ours if dtype is np.complex128 else save(tmp_path / "a.safetensors", {"w": ours})
    for expected in ({"w": ours}, {"w": ours} if stored is ours else stored):
        assert diff(expected, {"w": theirs}, scheme=scheme).findings[0].kind == "reordered"
    theirs.flat[-1] = 101
    assert diff({"w": ours}, {"w": theirs}, scheme=scheme).findings[0].kind == "changed"


def test_rows_may_move_after_a_cast():
    ours = RNG.standard_normal((300, 67), np.float32)
    theirs = ours.astype(ml_dtypes.bfloat16)[::-1].copy()
    assert diff({"w": ours}, {"w": theirs}, cast="bf16").findings[0].kind == "reordered"


@pytest.mark.parametrize("filling", [1.0, np.nan])
def test_a_filled_tensor_is_not_tried_as_copies_of_every_block(reads, filling):
    ours = torch.from_numpy(RNG.standard_normal((512, 1024), np.float32))
    (finding,) = diff({"w": ours}, {"w": torch.full_like(ours, filling)}).findings
    assert finding.cause is None
    assert len(reads) < 100
