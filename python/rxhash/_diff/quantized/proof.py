"""Tests every element of two weights, at least one of them quantised, against the format's own bound."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator
from typing import TypeAlias

import numpy as np

from ..._tensor.numbers import ROUNDINGS, Array, row_ranges
from ..findings import Statistics
from .reading import BlockMaxima, PlainWeight, QuantizedWeight, Rows

Weight: TypeAlias = PlainWeight | QuantizedWeight
#: How many elements are worked on at a time. Their dozen arrays of float64 then stay in the cache.
_ELEMENTS = 1 << 15
#: Writers put a floor under the scale of a block that is all but zero. That is accepted while the error
#: stays below this share of the weight's root mean square.
_NEGLIGIBLE = 2.0**-10


def rows_of_both(ours: Weight, theirs: Weight) -> Iterator[tuple[int, int, Rows, Rows]]:
    transposes = any(isinstance(each, PlainWeight) and each.is_transposed for each in (ours, theirs))
    height = math.prod(ours.shape[:-1])
    run = ours.shape[-2] if transposes else height  # A transposed weight gives rows of one matrix at a time.
    for first in range(0, height, run):
        for start, stop in row_ranges(first, first + run, ours.shape[-1], _ELEMENTS):
            yield start, stop, ours.rows(start, stop), theirs.rows(start, stop)


def arithmetic_error(ours: Weight, theirs: Weight) -> float:
    """The relative error that a writer adds by dividing in the model's dtype and by rounding the scale."""
    error = ours.rounding + theirs.rounding + 8 * ROUNDINGS["F32"].relative
    if isinstance(ours, QuantizedWeight) and isinstance(theirs, QuantizedWeight):
        # The weight that both were made from is not at hand, so it may have had the coarsest dtype.
        error += 2 * ROUNDINGS["BF16"].relative
    return error


def are_stored_alike(ours: Weight, theirs: Weight) -> bool:
    return (
        isinstance(ours, QuantizedWeight)
        and isinstance(theirs, QuantizedWeight)
        and ours.grid is theirs.grid
        and (ours.scale_dtype, ours.block) == (theirs.scale_dtype, theirs.block)
    )


def fitting_factors(own: Rows, target: Rows, error: float) -> tuple[Array, Array]:
    """For each element, the least and the greatest factor on its scale under which its code fits the target."""
    slack = error * np.abs(target.value)
    # A factor fits an element if `factor * own.low <= target.high` and `factor * own.high >= target.low`.
    by_low = (target.high + slack) / own.low
    by_high = (target.low - slack) / own.high
    least = np.fmax(np.where(own.low < 0, by_low, 0.0), np.where(own.high > 0, by_high, 0.0))
    most = np.fmin(np.where(own.low > 0, by_low, np.inf), np.where(own.high < 0, by_high, np.inf))
    return least, most


def _unrounded(weight: Weight, own: Rows, target: Rows, error: float) -> Rows:
    """The ranges under the scales that fit the target best, of those that round to the stored ones.

    A writer may choose the codes before it rounds the scale or after, but a block has one scale for them all.
    """
    if not isinstance(weight, QuantizedWeight) or own.doubt is None or own.code is None or own.scale is None:
        return own
    # Under a scale that was rounded down, the last codes also take what only the unrounded scale reached.
    code = own.code * np.sign(own.scale)
    low = np.where(code <= -weight.grid.top, -np.inf, own.low)
    high = np.where(code >= weight.grid.top, np.inf, own.high)
    least, most = fitting_factors(own._replace(low=low, high=high), target, error)
    least = weight.spread(weight.block_maxima(np.fmax(least, 1 - own.doubt)))
    most = -weight.spread(weight.block_maxima(-np.fmin(most, 1 + own.doubt)))
    factor = np.clip((least + most) / 2, 1 - own.doubt, 1 + own.doubt)
    widest = own.widened()
    return own._replace(low=np.maximum(factor * low, widest.low), high=np.minimum(factor * high, widest.high))


def _gap(first: Rows, second: Rows) -> Array:
    return np.asarray(np.maximum(first.low - second.high, second.low - first.high))


def outside_the_bound(ours: Weight, theirs: Weight, first: Rows, second: Rows) -> Array:
    """For each element, whether no number rounds to what both sides hold. A NaN is always outside."""
    error = arithmetic_error(ours, theirs)
    gap = _gap(first.widened(), second.widened())
    for weight, own, other in ((ours, first, second), (theirs, second, first)):
        if own.doubt is not None:
            target = other.widened()
            gap = np.maximum(gap, _gap(_unrounded(weight, own, target, error), target))
    size = np.maximum(np.abs(first.value), np.abs(second.value))
    inside = (gap <= error * size) & np.isfinite(size)
    if are_stored_alike(ours, theirs):
        # The ranges of neighbouring codes touch, but one number under one scale has only one code.
        inside &= (first.scale != second.scale) | (first.value == second.value)
    return np.asarray(~inside)


class _Coarseness:
    """Finds scales so large that the bound says nothing, as when all codes are zero."""

    def __init__(self, weight: QuantizedWeight) -> None:
        self._weight, self._maxima = weight, BlockMaxima(weight, 3)
        self._peak = self._error = self._error_at_floor = 0.0

    def add(self, start: int, stop: int, scale: Array, size: Array, error: Array) -> None:
        at_floor = self._weight.is_at_floor(start, stop)
        above_floor = error if at_floor is False else np.where(at_floor, 0.0, error)
        peak = size / np.where(scale == 0, np.inf, np.abs(scale))  # A scale of zero uses none of the range.
        self._judge(self._maxima.add(start, stop, peak, above_floor, error))

    def _judge(self, maxima: Array) -> None:
        peak, above_floor, error = maxima
        is_coarse = peak < self._weight.grid.least_peak
        self._peak = np.fmax.reduce(peak, axis=None, initial=self._peak)
        self._error = above_floor.max(where=is_coarse, initial=self._error)
        self._error_at_floor = error.max(where=is_coarse, initial=self._error_at_floor)

    def largest_error(self) -> float:
        """The largest error under a scale that is too large."""
        self._judge(self._maxima.rest)
        # If no block at all fills its codes, the scales are at their floor since the global one is too large.
        return float(self._error if self._peak >= self._weight.grid.least_peak else self._error_at_floor)


@dataclasses.dataclass
class BoundCheck:
    """What one pass over two weights found. Positions count the elements in the order of the codes."""

    outside: int = 0
    first_outside: int = 0
    #: How many of the elements outside the bound have the last code, and lie beyond it.
    clipped: int = 0
    is_too_coarse: bool = False
    differing: int = 0
    largest: float = 0.0
    worst: int | None = None
    squared_error: float = 0.0
    squared_norm: float = 0.0
    new_nan: int = 0
    new_inf: int = 0

    @property
    def is_proved(self) -> bool:
        return not self.outside and not self.is_too_coarse

    def measure(self, offset: int, old: Array, new: Array, error: Array) -> None:
        self.differing += int(np.count_nonzero(old != new))
        if not np.isfinite(error).all():
            self.new_nan += int(np.count_nonzero(np.isnan(new) & ~np.isnan(old)))
            self.new_inf += int(np.count_nonzero(np.isinf(new) & ~np.isinf(old)))
            old, error = (np.where(np.isfinite(error), each, 0.0) for each in (old, error))
        worst = int(error.argmax())
        if error.flat[worst] > self.largest:
            self.largest, self.worst = float(error.flat[worst]), offset + worst
        self.squared_error += float(np.einsum("ij,ij->", error, error))
        self.squared_norm += float(np.einsum("ij,ij->", old, old))

    def statistics(self, count: int, index: list[int] | None) -> Statistics:
        """The same keys that `values=True` gives for tensors that are not quantised."""
        relative = math.sqrt(self.squared_error / self.squared_norm) if self.squared_norm else math.inf
        return {
            "fraction": self.differing / count,
            "differing": self.differing,
            "max_abs": self.largest,
            "index": index,
            "rel_l2": 0.0 if not self.squared_error else relative if math.isfinite(relative) else None,
            "new_nan": self.new_nan,
            "new_inf": self.new_inf,
            "norm": math.sqrt(self.squared_norm) if math.isfinite(self.squared_norm) else None,
            "error_norm": math.sqrt(self.squared_error) if math.isfinite(self.squared_error) else None,
        }


def _clipped(weight: Weight, own: Rows, other: Rows) -> Array | bool:
    if not isinstance(weight, QuantizedWeight) or own.code is None:
        return False
    is_beyond = (other.value * own.value > 0) & (np.abs(other.value) > np.abs(own.value))
    return np.asarray((np.abs(own.code) >= weight.grid.top) & is_beyond)


def examine(ours: Weight, theirs: Weight) -> BoundCheck:
    outcome, columns = BoundCheck(), ours.shape[-1]
    coarseness = [_Coarseness(each) if isinstance(each, QuantizedWeight) else None for each in (ours, theirs)]
    for start, stop, first, second in rows_of_both(ours, theirs):
        error = np.abs(first.value - second.value)
        outcome.measure(start * columns, first.value, second.value, error)
        if (outside := outside_the_bound(ours, theirs, first, second)).any():
            if not outcome.outside:
                outcome.first_outside = start * columns + int(outside.argmax())
            outcome.outside += int(np.count_nonzero(outside))
            clipped = _clipped(ours, first, second) | _clipped(theirs, second, first)
            outcome.clipped += int(np.count_nonzero(outside & clipped))
        elif not outcome.outside:
            size = np.maximum(np.abs(first.value), np.abs(second.value))
            for each, rows in zip(coarseness, (first, second), strict=True):
                if each and rows.scale is not None:
                    each.add(start, stop, rows.scale, size, error)
    negligible = _NEGLIGIBLE * math.sqrt(outcome.squared_norm / math.prod(ours.shape))
    outcome.is_too_coarse = any(each.largest_error() > negligible for each in coarseness if each)
    return outcome
