"""Says what is wrong with the scales of a weight that is out of bound, if its codes can be shown to be right."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable

import numpy as np

from ..._tensor.numbers import Array
from .proof import Weight, arithmetic_error, fitting_factors, outside_the_bound, rows_of_both
from .reading import BlockMaxima, QuantizedWeight

#: Trying the scales in another order takes all of them in memory, so it is done only up to this many.
_MOST_SCALES = 1 << 20


def _fits_with(weight: QuantizedWeight, other: Weight, scales: Callable[[int, int], Array]) -> bool:
    guess = copy.copy(weight)
    guess.read_scales = scales
    pieces = rows_of_both(other, guess)
    return not any(outside_the_bound(other, guess, first, second).any() for _, _, first, second in pieces)


def _is_transposed(weight: QuantizedWeight, other: Weight) -> bool:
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
        return bool(((least <= most) & (most > 0) & np.isfinite(least)).all())


def _factors(weight: QuantizedWeight, other: Weight) -> _Factors | None:
    """None if some block's codes fit under no scale at all."""
    factors, maxima, error = _Factors(), BlockMaxima(weight, 2), arithmetic_error(weight, other)
    for start, stop, own, target in rows_of_both(weight, other):
        if not (np.isfinite(own.value).all() and np.isfinite(target.value).all()):
            return None
        least, most = fitting_factors(own.widened(), target.widened(), error)
        if not factors.add(maxima.add(start, stop, least, -most)):
            return None
    return factors if factors.add(maxima.rest) and factors.wrong else None


def scale_fault(weight: QuantizedWeight, other: Weight) -> str | None:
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
        return f"the scale is {1 / factor:.3g} times what the codes need, so it is stale or wrong"
    count = math.prod(weight.layout.scale_shape)
    return f"the codes fit other scales: {factors.wrong:,} of {count:,} are stale or misplaced"
