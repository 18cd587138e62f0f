"""The causes that digests can show: a tensor was zeroed, swapped with another, or only named another way."""

from __future__ import annotations

from ..._base.dtypes import LIBRARY_NAME
from ..._base.text import quoted
from ..._hashing.zeros import tree_of_zeros
from ..._tensor.base import Tensor
from .. import contents
from ..sides import SideTensor
from .examination import Budget, Examination, ExaminedPair, Explanation

# A view for the causes that must reckon with how `strict` digests spell a dtype.


class _Respelled(Tensor):
    """A NumPy array as torch would hold it, or the reverse. Only its `strict` digest differs."""

    __slots__ = ("base",)

    def __init__(self, base: Tensor) -> None:
        super().__init__(base.name, base.dtype, base.shape, base.nbytes, not base.from_numpy)
        self.base = base

    def read(self, start: int, stop: int) -> memoryview:
        return self.base.read(start, stop)


# Two `strict` digests differ for a reason outside the bytes: they also cover a name and a spelling.


def is_only_respelled(pair: ExaminedPair) -> bool:
    """Whether the bytes are equal, and one side is a NumPy array where the other is torch's."""
    if pair.shared.scheme != "strict" or not pair.has_one_layout:
        return False
    source, target = pair.readable_first
    if source.data is None or source.entry.dtype not in LIBRARY_NAME:
        return False
    return pair.confirms(_Respelled(source.data), target, is_likely=False)


def explain_new_tie(pair: ExaminedPair) -> Explanation | None:
    old = pair.ours.entry.name
    new = pair.theirs.entry.name
    has_bytes = pair.readable_first[0].data is not None
    if pair.shared.scheme != "strict" or not pair.has_one_layout or has_bytes or old == new:
        return None
    return Explanation(f"tied to {quoted(old)}, and now to {quoted(new)}")


# Every byte of the actual tensor is zero, and that is not so for the expected one.

#: Hashing this many bytes is cheap enough to do even when the budget is spent.
_CHEAP = 1 << 20
#: The `tree` digest of zeros repeats one leaf's digest, so it takes this many times less hashing.
_TREE_SAVING = 2048


class _Zeros(Tensor):
    __slots__ = ()

    def read(self, start: int, stop: int) -> memoryview:
        return memoryview(bytes(stop - start))


def explain_zeroed(pair: ExaminedPair) -> Explanation | None:
    if pair.ours.entry.shape != pair.theirs.entry.shape:
        return None
    is_zeroed = is_zero(pair.theirs, pair.shared) and not is_zero(pair.ours, pair.shared)
    return Explanation() if is_zeroed else None


def is_zero(tensor: SideTensor, shared: Examination) -> bool:
    entry, scheme = tensor.entry, shared.scheme
    if not entry.nbytes or entry.dtype == "F8_E8M0":  # This dtype is a bare exponent, which has no zero.
        return False
    if tensor.data is not None and scheme != "tree":
        return contents.is_zero(tensor.data)
    if entry.nbytes in shared.zero_digests:
        return entry.digest == shared.zero_digests[entry.nbytes]
    # A manifest may claim any size, so the budget also bounds the hashing of zeros.
    cost = entry.nbytes // _TREE_SAVING if scheme == "tree" else entry.nbytes
    if tensor.data is None and cost > _CHEAP and (shared.budget.is_spent or cost > 4 * Budget.LIMIT):
        return False
    if scheme == "tree":
        digest = tree_of_zeros(entry.nbytes)
    elif scheme == "strict" and entry.dtype not in LIBRARY_NAME:
        return False
    else:
        zeros = _Zeros(entry.name, entry.dtype, entry.shape, entry.nbytes)
        digest = shared.expected.digest_as(zeros, entry.name)
        if scheme == "strict" and digest != entry.digest:
            digest = shared.expected.digest_as(_Respelled(zeros), entry.name)
    if scheme != "strict":  # A `strict` digest covers the name, so it serves no other tensor.
        shared.zero_digests[entry.nbytes] = digest
    if digest != entry.digest:
        shared.budget.charge(cost)
    return digest == entry.digest


# The actual tensor holds what another tensor of the expected side holds.


def explain_swapped(pair: ExaminedPair) -> Explanation | None:
    shared, expected = pair.shared, pair.shared.expected
    # A `strict` digest covers the name, so tensors of different names can be compared only by their bytes.
    if shared.scheme == "strict" and not (expected.data and shared.actual.data):
        return None
    content = shared.actual_contents.get(pair.names.other)
    owners = shared.expected_by_content.get(content, []) if content else []
    # A name that is tied to this tensor is no other tensor.
    owner = next((name for name in owners if expected.entry(name).name != pair.ours.entry.name), None)
    if owner is None:
        return None
    # Constant tensors, such as the ones of a fresh norm, are often equal by chance. So a constant
    # counts as swapped only if its owner has lost it.
    data = pair.theirs.data
    if owner not in shared.displaced and data is not None and contents.is_constant(data):
        return None
    return Explanation(f"holds {quoted(owner)}", owner)
