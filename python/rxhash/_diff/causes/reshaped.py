"""The actual tensor holds the expected elements in another shape, or with its axes in another order."""

from __future__ import annotations

import itertools

from ..._base.dtypes import BITS
from ..._tensor.views import Permuted
from .. import contents
from .examination import ExaminedPair, Explanation

#: With more axes than this, there are too many orders to try.
_MAX_AXES = 4


def explain(pair: ExaminedPair) -> Explanation | None:
    old, new = pair.ours.entry, pair.theirs.entry
    if old.dtype != new.dtype or old.nbytes != new.nbytes:
        return None
    if old.shape != new.shape and has_same_bytes(pair):
        return Explanation(f"{list(old.shape)} to {list(new.shape)}")
    return Explanation("transposed") if old.nbytes and _is_transposed(pair) else None


def has_same_bytes(pair: ExaminedPair) -> bool:
    ours, theirs = pair.ours, pair.theirs
    if pair.shared.scheme != "strict":
        return ours.entry.digest == theirs.entry.digest
    # A `strict` digest covers the shape, so only the bytes themselves can tell.
    return bool(ours.data and theirs.data and contents.same_bytes(ours.data, theirs.data))


def _is_transposed(pair: ExaminedPair) -> bool:
    source, target = pair.readable_first
    shape = source.entry.shape
    has_whole_bytes = BITS.get(source.entry.dtype, 1) % 8 == 0
    if source.data is None or not 2 <= len(shape) <= _MAX_AXES or not has_whole_bytes:
        return False
    width = BITS[source.entry.dtype] // 8
    if target.data is not None and source.data.read(0, width) != target.data.read(0, width):
        return False  # No order of the axes moves the first element.
    for order in itertools.permutations(range(len(shape))):
        # Moving an axis of length 1 moves no element.
        long_axes = [axis for axis in order if shape[axis] > 1]
        if long_axes == sorted(long_axes) or tuple(shape[axis] for axis in order) != target.entry.shape:
            continue
        guess = Permuted(source.data, order)
        is_worth_trying = target.data is None or contents.may_be_equal(guess, target.data)
        if is_worth_trying and pair.confirms(guess, target, is_likely=shape != target.entry.shape):
            return True
    return False
