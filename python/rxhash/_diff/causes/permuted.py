"""The actual tensor holds the expected slices in another order, on an axis other than the first."""

from __future__ import annotations

import math

import numpy as np

from ..._base.dtypes import BITS
from ..._tensor.base import Tensor
from ..._tensor.numbers import Array
from ..._tensor.rearranged import Rearranged, around
from .. import contents
from ..contents import byte_sum
from . import axes
from .examination import ExaminedPair, Explanation

#: A row of up to this many bytes is summed, which rules out all axes at once.
_SHORT_ROW = 64 << 10
#: Fingerprints are taken of this many words at a time.
_BATCH = 1 << 16
_ODD = np.uint64(0x9E37_79B9_7F4A_7C15)


def explain(pair: ExaminedPair) -> Explanation | None:
    shape, theirs = pair.ours.entry.shape, pair.theirs.data
    if len(shape) < 2 or theirs is None or shape != theirs.shape or (source := axes.source_of(pair)) is None:
        return None
    row = theirs.nbytes // shape[0]
    if row <= _SHORT_ROW and byte_sum(source.read(0, row)) != byte_sum(theirs.read(0, row)):
        return None
    for axis in range(1, len(shape)):
        if not 1 < shape[axis] <= axes.MAX_SLICES or not _may_be_permuted(source, theirs, axis):
            continue
        # Fingerprints only suggest the order. The proof compares the bytes.
        old, new = _fingerprints(source, axis), _fingerprints(theirs, axis)
        index, moved = np.arange(shape[axis]), np.flatnonzero(old != new)
        index[moved[np.argsort(new[moved], kind="stable")]] = moved[np.argsort(old[moved], kind="stable")]
        if np.array_equal(old[index], new) and pair.confirms(Rearranged(source, axis, index), pair.theirs):
            order = _rope_order(index) or f"{len(moved):,} of {len(index):,} slices moved"
            return axes.explained(pair, "permuted", f"{order} on axis {axis}")
    return None


def _may_be_permuted(source: Tensor, theirs: Tensor, axis: int) -> bool:
    """Whether the first line along the axis that differs, of a few, holds the same elements."""
    outer, element, varied = around(source, axis)[0], f"u{min(BITS[source.dtype] // 8, 4)}", 0
    for row in dict.fromkeys(outer * eighth // 8 for eighth in (4, 0, 7, 2)):
        old, new = axes.line(source, axis, row), axes.line(theirs, axis, row)
        if old != new:
            if byte_sum(old) != byte_sum(new):
                return False
            return np.array_equal(np.sort(np.frombuffer(old, element)), np.sort(np.frombuffer(new, element)))
        # Slices can move and leave a line as it was, if it has equal elements.
        if len(np.unique(np.frombuffer(old, element)[:256])) > 16:
            varied += 1
        if varied == 2:
            break
    return False


def _fingerprints(tensor: Tensor, axis: int) -> Array:
    """A number for each slice of the axis, which is the same for equal slices."""
    _, length, inner = around(tensor, axis)
    width = math.gcd(inner, 8)
    sums, words = np.zeros(length, np.uint64), inner // width
    unit = max(width, BITS[tensor.dtype] // 8)
    for start, stop in contents.pieces(0, tensor.nbytes, unit=unit, most=_BATCH * unit):
        run, inside = np.divmod(np.arange(start // width, stop // width), words)
        row, number = np.divmod(run, length)
        mixed = (row * words + inside).astype(np.uint64) * _ODD
        mixed += np.frombuffer(tensor.read(start, stop), f"<u{width}")
        for _ in range(2):
            mixed ^= mixed >> np.uint64(31)
            mixed *= _ODD
        np.add.at(sums, number, mixed)
    return sums


def _rope_order(index: Array) -> str | None:
    """Names the order if it is one between the two layouts of rotary embeddings."""
    for size in axes.divisors(len(index)):
        if size % 2 or size < 6:
            continue
        heads = np.arange(len(index)).reshape(-1, size)
        for inside, change in (((-1, 2), "pairs to halves"), ((2, -1), "halves to pairs")):
            if np.array_equal(index, heads.reshape(len(heads), *inside).swapaxes(1, 2).ravel()):
                return f"rope order, from {change} in heads of {size}"
    return None
