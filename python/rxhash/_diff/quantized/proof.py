"""Decides whether two forms of one weight agree, and words the outcome. Importing this module loads NumPy."""

from __future__ import annotations

import copy
import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

import numpy as np

from ..._tensor.numbers import ROUNDINGS, Array, row_ranges
from ..findings import Statistics
from ..sides import Side, are_equal, describe_dtype
from .layout import NEEDS_BYTES, PLAIN, AbsmaxLayout, Layout, Quantized, Shape, Unknown
from .reading import AbsmaxWeight, BlockMaxima, PlainWeight, QuantizedWeight, Rows

# Tests every element of two weights, at least one of them quantised, against the format's own bound.

_Weight: TypeAlias = PlainWeight | QuantizedWeight
#: How many elements are worked on at a time. Their dozen arrays of float64 then stay in the cache.
_ELEMENTS = 1 << 15
#: Writers put a floor under the scale of a block that is all but zero. That is accepted while the error
#: stays below this share of the weight's root mean square.
_NEGLIGIBLE = 2.0**-10


def _rows_of_both(ours: _Weight, theirs: _Weight) -> Iterator[tuple[int, int, Rows, Rows]]:
    transposes = any(isinstance(each, PlainWeight) and each.is_transposed for each in (ours, theirs))
    height = math.prod(ours.shape[:-1])
    run = ours.shape[-2] if transposes else height  # A transposed weight gives rows of one matrix at a time.
    for first in range(0, height, run):
        for start, stop in row_ranges(first, first + run, ours.shape[-1], _ELEMENTS):
            yield start, stop, ours.rows(start, stop), theirs.rows(start, stop)


def _arithmetic_error(ours: _Weight, theirs: _Weight) -> float:
    """The relative error that a writer adds by dividing in the model's dtype and by rounding the scale."""
    error = ours.rounding + theirs.rounding + 8 * ROUNDINGS["F32"].relative
    if isinstance(ours, QuantizedWeight) and isinstance(theirs, QuantizedWeight):
        # The weight that both were made from is not at hand, so it may have had the coarsest dtype.
        error += 2 * ROUNDINGS["BF16"].relative
    return error


def are_stored_alike(ours: _Weight, theirs: _Weight) -> bool:
    return (
        isinstance(ours, QuantizedWeight)
        and isinstance(theirs, QuantizedWeight)
        and ours.grid is theirs.grid
        and (ours.scale_dtype, ours.block) == (theirs.scale_dtype, theirs.block)
    )


def _fitting_factors(own: Rows, target: Rows, error: float) -> tuple[Array, Array]:
    """For each element, the least and the greatest factor on its scale under which its code fits the target."""
    slack = error * np.abs(target.value)
    # A factor fits an element if `factor * own.low <= target.high` and `factor * own.high >= target.low`.
    by_low = (target.high + slack) / own.low
    by_high = (target.low - slack) / own.high
    least = np.fmax(np.where(own.low < 0, by_low, 0.0), np.where(own.high > 0, by_high, 0.0))
    most = np.fmin(np.where(own.low > 0, by_low, np.inf), np.where(own.high < 0, by_high, np.inf))
    return least, most


def _unrounded(weight: _Weight, own: Rows, target: Rows, error: float) -> Rows:
    """The ranges under the scales that fit the target best, of those that round to the stored ones.

    A writer may choose the codes before it rounds the scale or after, but a block has one scale for them all.
    """
    if not isinstance(weight, QuantizedWeight) or own.doubt is None or own.code is None or own.scale is None:
        return own
    # Under a scale that was rounded down, the last codes also take what only the unrounded scale reached.
    code = own.code * np.sign(own.scale)
    low = np.where(code <= -weight.grid.top, -np.inf, own.low)
    high = np.where(code >= weight.grid.top, np.inf, own.high)
    least, most = _fitting_factors(own._replace(low=low, high=high), target, error)
    least = weight.spread(weight.block_maxima(np.fmax(least, 1 - own.doubt)))
    most = -weight.spread(weight.block_maxima(-np.fmin(most, 1 + own.doubt)))
    factor = np.clip((least + most) / 2, 1 - own.doubt, 1 + own.doubt)
    widest = own.widened()
    return own._replace(low=np.maximum(factor * low, widest.low), high=np.minimum(factor * high, widest.high))


def _gap(first: Rows, second: Rows) -> Array:
    return np.asarray(np.maximum(first.low - second.high, second.low - first.high))


def _outside_the_bound(ours: _Weight, theirs: _Weight, first: Rows, second: Rows) -> Array:
    """For each element, whether no number rounds to what both sides hold. A NaN is always outside."""
    error = _arithmetic_error(ours, theirs)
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
    #: How many of them are in a block whose absmax is wrong.
    wrong_absmax: int = 0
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


def _clipped(weight: _Weight, own: Rows, other: Rows) -> Array | bool:
    if not isinstance(weight, QuantizedWeight) or own.code is None:
        return False
    is_beyond = (other.value * own.value > 0) & (np.abs(other.value) > np.abs(own.value))
    return np.asarray((np.abs(own.code) >= weight.grid.top) & is_beyond)


def _loosened(rows: Rows, ours: _Weight, theirs: _Weight) -> Rows:
    """A plain weight has the very numbers that a writer saw. A quantised one has been through arithmetic."""
    if rows.code is None:
        return rows
    return rows.widened()._replace(doubt=np.asarray(_arithmetic_error(ours, theirs))).widened()


def _examine(ours: _Weight, theirs: _Weight) -> BoundCheck:
    outcome, columns = BoundCheck(), ours.shape[-1]
    coarseness = [_Coarseness(each) if isinstance(each, QuantizedWeight) else None for each in (ours, theirs)]
    for start, stop, first, second in _rows_of_both(ours, theirs):
        if isinstance(ours, AbsmaxWeight):
            first = ours.rows(start, stop, _loosened(second, ours, theirs))
        if isinstance(theirs, AbsmaxWeight):
            second = theirs.rows(start, stop, _loosened(first, ours, theirs))
        error = np.abs(first.value - second.value)
        outcome.measure(start * columns, first.value, second.value, error)
        if (outside := _outside_the_bound(ours, theirs, first, second)).any():
            if not outcome.outside:
                outcome.first_outside = start * columns + int(outside.argmax())
            outcome.outside += int(np.count_nonzero(outside))
            for weight, rows in (theirs, second), (ours, first):
                if isinstance(weight, AbsmaxWeight):
                    outcome.wrong_absmax += int(np.count_nonzero(np.isnan(rows.low)))
                    break
            clipped = _clipped(ours, first, second) | _clipped(theirs, second, first)
            outcome.clipped += int(np.count_nonzero(outside & clipped))
        elif not outcome.outside:
            size = np.maximum(np.abs(first.value), np.abs(second.value))
            for each, rows in zip(coarseness, (first, second), strict=True):
                if each and rows.scale is not None:
                    each.add(start, stop, rows.scale, size, error)
    negligible = _NEGLIGIBLE * math.sqrt(outcome.squared_norm / math.prod(ours.shape))
    outcome.is_too_coarse = any(each.largest_error() > negligible for each in coarseness if each)
    for weight in ours, theirs:
        if isinstance(weight, AbsmaxWeight) and weight.has_coarse_scales():
            outcome.is_too_coarse = True
    return outcome


# Says what is wrong with the scales of a weight that is out of bound, if its codes can be shown to be right.

#: Trying the scales in another order takes all of them in memory, so it is done only up to this many.
_MOST_SCALES = 1 << 20


def _fits_with(weight: QuantizedWeight, other: _Weight, scales: Callable[[int, int], Array]) -> bool:
    guess = copy.copy(weight)
    guess.read_scales = scales
    return _fits(guess, other)


def _fits(guess: QuantizedWeight, other: _Weight) -> bool:
    pieces = _rows_of_both(other, guess)
    return not any(_outside_the_bound(other, guess, first, second).any() for _, _, first, second in pieces)


def _is_transposed(weight: QuantizedWeight, other: _Weight) -> bool:
    counts = weight.layout.scale_shape
    if len(counts) < 2 or not 1 < math.prod(counts) <= _MOST_SCALES:
        return False
    turned = weight.read_scales(0, weight.scale_rows).reshape(counts).swapaxes(-1, -2)
    if turned.shape != counts and weight.layout.zero_point:
        return False
    guess, rows = weight.with_scale_shape(turned.shape), turned.reshape(-1, counts[-2])
    return 0 not in guess.block and _fits_with(guess, other, lambda start, stop: rows[start:stop])


class _Factors:
    """Gathers, block by block, the factors by which a scale would have to change to fit its codes."""

    def __init__(self) -> None:
        self.wrong = 0
        #: The factors that fit all blocks at once.
        self.least, self.most = 0.0, math.inf

    def add(self, maxima: Array) -> bool:
        """Whether each of these blocks has such a factor."""
        least, most = maxima[0], -maxima[1]
        self.wrong += int(np.count_nonzero((least > 1) | (most < 1)))
        self.least, self.most = least.max(initial=self.least), most.min(initial=self.most)
        are_lost = (least > 1) & np.isinf(most)  # Codes of zero fit any scale that is large enough.
        return bool(((least <= most) & (most > 0) & np.isfinite(least) & ~are_lost).all())


def _factors(weight: QuantizedWeight, other: _Weight) -> _Factors | None:
    """None if some block's codes fit under no scale at all."""
    factors, maxima, error = _Factors(), BlockMaxima(weight, 2), _arithmetic_error(weight, other)
    for start, stop, own, target in _rows_of_both(weight, other):
        if not (np.isfinite(own.value).all() and np.isfinite(target.value).all()):
            return None
        least, most = _fitting_factors(own.widened(), target.widened(), error)
        if not factors.add(maxima.add(start, stop, least, -most)):
            return None
    return factors if factors.add(maxima.rest) and factors.wrong else None


def _ratio(ratio: float) -> str:
    """With enough digits to show two of its distance from 1."""
    distance = abs(ratio - 1) or 1.0
    digits = max(3, 2 - math.floor(math.log10(distance)))
    return f"{ratio:.{digits}g}"


def _scale_fault(weight: QuantizedWeight, other: _Weight) -> str | None:
    if not isinstance(weight, AbsmaxWeight):
        if _is_transposed(weight, other):
            return "the scales are transposed"
        if _fits_with(weight, other, lambda start, stop: 1 / weight.read_scales(start, stop)):
            return "the scale is the reciprocal of what the codes need"
    if (factors := _factors(weight, other)) is None:
        return None
    if 0 < factors.least <= factors.most < math.inf:
        middle = math.sqrt(factors.least * factors.most)
        power = 2.0 ** round(math.log2(middle))
        factor = power if factors.least <= power <= factors.most else middle
        return f"the scale is {_ratio(1 / factor)} times what the codes need, so it is stale or wrong"
    count = math.prod(weight.layout.scale_shape)
    return f"the codes fit other scales: {factors.wrong:,} of {count:,} are stale or misplaced"


class QuantizationProof(NamedTuple):
    is_proved: bool
    detail: str
    statistics: Statistics | None = None


def _turned(shape: Shape, is_transposed: bool) -> Shape:
    return (*shape[:-2], shape[-1], shape[-2]) if is_transposed else shape


def _label(side: Side, form: Layout | str) -> str:
    if isinstance(form, str):
        return describe_dtype(side.entry(form).dtype)
    if form.code_type == "F4" or isinstance(form, AbsmaxLayout):
        return form.label
    block, shape = form.block, form.shape
    if block == shape:
        return f"{form.label} per tensor"
    if math.prod(block[:-1]) > 1:
        return f"{form.label} per {'x'.join(map(str, block[-2:]))} block"
    return f"{form.label} per channel" if block[-1] == shape[-1] else f"{form.label} per {block[-1]}"


def _obstacle(sides: list[tuple[Side, Layout | str]]) -> str | None:
    """Why the two forms can't be compared element by element."""
    shapes = []
    for which, (side, form) in zip(("expected", "actual"), sides, strict=True):
        if isinstance(form, str) and side.entry(form).dtype not in PLAIN:
            return f"the {which} side has no scale for its codes"
        if any(side.tensor(name).data is None for name in ([form] if isinstance(form, str) else form.parts)):
            return NEEDS_BYTES
        if isinstance(form, str):
            shapes.append(side.entry(form).shape)
        else:
            shapes.append(_turned(form.unblocked_shape or form.shape, form.is_transposed))
    if shapes[0] != shapes[1]:
        return f"the weight's shape went from {list(shapes[0])} to {list(shapes[1])}"
    if len({(form.is_transposed, form.shape) for _, form in sides if isinstance(form, Layout)}) > 1:
        return "the two are quantised along different axes, which rxhash can't compare"
    return None


def _fault(
    ours: _Weight, theirs: _Weight, outcome: BoundCheck, first: list[int], has_same_codes: bool
) -> str:
    if not outcome.outside and not has_same_codes:
        return "a scale is far too large for its elements, so the codes have lost them"
    weight, other = (theirs, ours) if isinstance(theirs, QuantizedWeight) else (ours, theirs)
    # One element that is off says more about that element than about the scale of its block.
    suspects_scale = outcome.outside > max(1, outcome.clipped)
    if suspects_scale and isinstance(weight, QuantizedWeight) and (fault := _scale_fault(weight, other)):
        return fault
    if has_same_codes:
        return "the scale changed but the codes did not, so one of them is stale"
    if outcome.wrong_absmax == outcome.outside:
        return f"an absmax is not the size of its block's largest element, first in the block at {first}"
    count = f"{outcome.outside:,} of {math.prod(ours.shape):,} elements"
    if isinstance(weight, QuantizedWeight) and 2 * (outcome.outside - outcome.clipped) > math.prod(
        ours.shape
    ):
        if (
            weight.layout.is_packed
            and weight.layout.bits == 4
            and _fits(weight.with_exchanged_nibbles(), other)
        ):
            return "the two nibbles of each byte are exchanged"
        return f"{count} don't fit, so it is another weight, or its codes are in an order that rxhash doesn't know"
    verb = "is" if outcome.outside == 1 else "are"
    state = "clipped at the last code" if outcome.clipped == outcome.outside else "beyond the format's error"
    return f"{count} {verb} {state}, first at {first}"


def _is_nested(layout: Layout) -> bool:
    """Double quantisation changes the scales, and leaves the codes as they were."""
    return isinstance(layout, AbsmaxLayout) and layout.nested is not None


def _reader(side: Side, form: Layout | str, quantized: Layout) -> _Weight:
    if isinstance(form, str):
        return PlainWeight(side.data[side.names[form]], quantized.is_transposed, quantized.shape)
    return AbsmaxWeight(side, form) if isinstance(form, AbsmaxLayout) else QuantizedWeight(side, form)


def prove(
    expected: Side, old: Quantized | str, actual: Side, new: Quantized | str, is_repacked: bool = False
) -> QuantizationProof:
    """Each form is a quantised weight, or the name of a plain tensor. `is_repacked` says that only its codes moved."""
    if isinstance(old, Unknown):
        return QuantizationProof(False, old.reason)
    if isinstance(new, Unknown):
        return QuantizationProof(False, new.reason)
    sides = [(expected, old), (actual, new)]
    change = f"{_label(expected, old)} to {_label(actual, new)}"
    if obstacle := _obstacle(sides):
        return QuantizationProof(False, f"{change}; {obstacle}")
    layout = new if isinstance(old, str) else old
    assert isinstance(layout, Layout)
    shape = layout.unblocked_shape or layout.shape
    ours = _reader(expected, old, layout)
    theirs = _reader(actual, new, layout)

    def index_of(position: int) -> list[int]:
        return list(_turned(tuple(map(int, np.unravel_index(position, shape))), layout.is_transposed))

    # Scales of zero, infinity or NaN are data like any other here, and end as elements that are out of bound.
    with np.errstate(all="ignore"):
        outcome = _examine(ours, theirs)
        worst = None if outcome.worst is None else index_of(outcome.worst)
        statistics = outcome.statistics(math.prod(shape), worst)
        has_same_codes = (
            isinstance(old, Layout)
            and isinstance(new, Layout)
            and _is_nested(old) == _is_nested(new)
            and bool(are_equal(expected, old.codes, actual, new.codes))
        )
        if outcome.is_proved and not (has_same_codes and outcome.differing):
            return QuantizationProof(True, change, statistics)
        if is_repacked:
            return QuantizationProof(False, change, statistics)
        fault = _fault(ours, theirs, outcome, index_of(outcome.first_outside), has_same_codes)
    return QuantizationProof(False, f"{change}; {fault}", statistics)
