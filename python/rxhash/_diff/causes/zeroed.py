"""Every byte of the actual tensor is zero, and that is not so for the expected one."""

from __future__ import annotations

from ..._base.dtypes import LIBRARY_NAME
from ..._hashing.zeros import tree_of_zeros
from ..._tensor.base import Tensor
from .. import contents
from ..sides import SideTensor
from .examination import Budget, Examination, ExaminedPair, Explanation
from .respelled import Respelled

#: Hashing this many bytes is cheap enough to do even when the budget is spent.
_CHEAP = 1 << 20
#: The `tree` digest of zeros repeats one leaf's digest, so it takes this many times less hashing.
_TREE_SAVING = 2048


class _Zeros(Tensor):
    __slots__ = ()

    def read(self, start: int, stop: int) -> memoryview:
        return memoryview(bytes(stop - start))


def explain(pair: ExaminedPair) -> Explanation | None:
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
            digest = shared.expected.digest_as(Respelled(zeros), entry.name)
    if scheme != "strict":  # A `strict` digest covers the name, so it serves no other tensor.
        shared.zero_digests[entry.nbytes] = digest
    if digest != entry.digest:
        shared.budget.charge(cost)
    return digest == entry.digest
