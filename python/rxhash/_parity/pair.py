"""Two batches that line up, walked a chunk at a time over the positions that count."""

from __future__ import annotations

import bisect
import math
import re
import sys
from collections.abc import Iterator
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from .._tensor.numbers import Array
from .alignment import Mask, read_aligned, read_masked
from .batches import OutputBatch, is_integer_dtype

#: Strict JSON has no infinity, so an overflow reads as this.
LARGEST = sys.float_info.max
#: The singular words count only at the end, since `token_logprobs` and `target_logits` are no ids.
_NAME_OF_IDS = re.compile(r"\b(ids?|tokens|masks?|labels|targets|indices)\b|\b(token|label|target|index)$")


class PairChunk(NamedTuple):
    """Some positions of a pair, and the values there."""

    indices: Array
    ours: Array
    theirs: Array
    #: `theirs - ours`, which is 0 only where the two are truly equal.
    difference: Array

    def where(self, chosen: Array) -> PairChunk:
        return self if chosen.all() else PairChunk(*(each[chosen] for each in self))

    def finite(self) -> PairChunk:
        """The positions where both sides are finite, with a difference that is finite too."""
        if np.isfinite(self.difference).all() and np.isfinite(self.ours).all():
            return self
        kept = self.where(np.isfinite(self.ours) & np.isfinite(self.theirs))
        return kept._replace(difference=np.clip(kept.difference, -LARGEST, LARGEST))


def subtract(ours: Array, theirs: Array) -> Array:
    with np.errstate(all="ignore"):
        difference: Array = theirs - ours
    difference[ours == theirs] = 0  # Two equal infinities have no difference.
    return difference


def is_within(chunk: PairChunk, atol: float, rtol: float) -> Array:
    with np.errstate(all="ignore"):
        is_small: Array = np.abs(chunk.difference) <= atol + rtol * np.abs(chunk.ours)
    is_small &= np.isfinite(chunk.difference)
    return is_small


def _is_integer_array(batch: OutputBatch) -> bool:
    has_integer_dtypes = bool(batch.dtypes) and all(map(is_integer_dtype, batch.dtypes))
    return has_integer_dtypes and batch.integer_runs == [0, len(batch.column)]


def _is_whole(values: Array) -> Array:
    is_whole: Array = values == np.floor(values)
    return is_whole


def is_name_of_ids(name: str) -> bool:
    """Whether the last part of a dotted name, such as `batch.input_ids.0`, speaks of ids or of a mask."""
    last_part = re.sub(r"(\.(\d+|data))+$", "", name).rpartition(".")[2]
    words = re.findall("IDs?|[A-Z]?[a-z]+|[A-Z]+", last_part)
    return bool(_NAME_OF_IDS.search(" ".join(words).lower()))


class AlignedBatches:
    """Each pass over a pair holds one chunk in memory. `kept` is the mask, as flat booleans."""

    def __init__(self, reference: OutputBatch, actual: OutputBatch, kept: Array | None = None) -> None:
        self.reference, self.actual, self.kept = reference, actual, kept
        self.count = len(reference.column) if kept is None else int(np.count_nonzero(kept))
        #: The side whose rows and axes name the positions.
        self.layout = max(reference, actual, key=lambda batch: (len(batch.rows), len(batch.shape or ())))
        #: The positions that count and whose value float64 has had to round on either side.
        self.rounded = sorted(at for at in {*reference.exact, *actual.exact} if kept is None or kept[at])
        self._row_ends = np.cumsum(self.layout.rows) if self.layout.shape is None else None
        # A gather leaves an axis of size 1 after the tokens, and a sequence runs along the axis before it.
        inner = [size for size in (self.layout.shape or ())[1:] if size != 1]
        self._row_length = inner[-1] if inner else self.layout.rows[0]
        self._true_differences: dict[int, float] = {}
        self._integer_runs = [
            np.array(side.integer_runs) for side in (reference, actual) if side.integer_runs
        ]
        #: Whether no tolerance applies to any of the values.
        self._is_exact = _is_integer_array(reference) or _is_integer_array(actual)

    def take_for_ids(self) -> None:
        """Allow no tolerance, unless both sides have fractions, as the labels of a regression do."""
        self._is_exact |= all(_is_whole(chunk.ours).all() for chunk in self.chunks())
        self._is_exact |= all(_is_whole(chunk.theirs).all() for chunk in self.chunks())

    def allows(self, chunk: PairChunk, atol: float, rtol: float) -> Array:
        """Which differences pass. Two ids are no more alike for being close, so integers must be equal."""
        is_equal: Array = chunk.difference == 0
        if self._is_exact:
            return is_equal
        is_close = is_within(chunk, atol, rtol)
        for bounds in self._integer_runs:
            is_integer = np.searchsorted(bounds, chunk.indices, "right") % 2 == 1
            # Some JSON writers spell 0.0 as 0, so an integer against a fraction is taken for a float.
            is_close &= ~(is_integer & _is_whole(chunk.ours) & _is_whole(chunk.theirs))
        return is_equal | is_close

    def rows_of(self, indices: Array) -> Array:
        if self._row_ends is None:
            return indices // self._row_length
        return np.searchsorted(self._row_ends, indices, "right")

    def _true_difference(self, index: int, ours: float, theirs: float) -> float:
        if index not in self._true_differences:
            left, right = self.reference.exact.get(index, ours), self.actual.exact.get(index, theirs)
            exact = Fraction(right) - Fraction(left)
            size = max(float(min(abs(exact), Fraction(LARGEST))), math.ulp(0)) if exact else 0.0
            self._true_differences[index] = -size if exact < 0 else size
        return self._true_differences[index]

    def chunks(self) -> Iterator[PairChunk]:
        for start, ours in self.reference.column.chunks():
            theirs = self.actual.column.read(start, stop := start + len(ours))
            difference = subtract(ours, theirs)
            first, last = (bisect.bisect_left(self.rounded, end) for end in (start, stop))
            for index in self.rounded[first:last]:
                if math.isfinite(difference[at := index - start]):
                    difference[at] = self._true_difference(index, float(ours[at]), float(theirs[at]))
            chunk = PairChunk(np.arange(start, stop), ours, theirs, difference)
            yield chunk if self.kept is None else chunk.where(self.kept[start:stop])

    def finite_chunks(self) -> Iterator[PairChunk]:
        return (kept for chunk in self.chunks() if len((kept := chunk.finite()).indices))


def read_sides(reference: object, actual: object, mask: Mask | None = None) -> AlignedBatches:
    if mask is None:
        ours, theirs = read_aligned(reference=reference, actual=actual)
        return AlignedBatches(ours, theirs)
    ours, theirs = read_masked(mask, reference=reference, actual=actual)
    return AlignedBatches(ours, theirs, mask.kept)
