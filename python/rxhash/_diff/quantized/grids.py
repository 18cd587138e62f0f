"""The numbers that a format's codes stand for, and the range of numbers that round to each."""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from ..._tensor.numbers import Array, numbers

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


class CodeGrid(NamedTuple):
    """Each array is indexed by a code's bits. It holds NaN for a code that is no finite number."""

    value: Array
    low: Array
    high: Array
    top: float
    #: A scale is too large for its elements if the largest of them, divided by it, stays below this.
    least_peak: float


@functools.cache
def grid_of(code_type: str, bits: int, is_packed: bool) -> CodeGrid:
    codes = np.arange(256, dtype=np.uint8)
    if code_type == "F4":
        value = np.array([*_E2M1, *(-each for each in _E2M1)])
    elif code_type == "I8":
        half = 1 << (bits - 1)
        value = codes - float(half) if is_packed else codes.view(np.int8).astype(float)
        value[(value < -half) | (value >= half)] = np.nan
    else:
        value = numbers(code_type, codes.data).copy()
        value[np.isinf(value)] = np.nan
    levels = np.unique(value[~np.isnan(value)])
    # Beyond the last code, half a step still counts as rounding. Anything further was clipped.
    outer = np.concatenate([[2 * levels[0] - levels[1]], levels, [2 * levels[-1] - levels[-2]]])
    edges = (outer[1:] + outer[:-1]) / 2
    place = np.searchsorted(levels, np.nan_to_num(value))
    low, high = (np.where(np.isnan(value), np.nan, edges[place + side]) for side in (0, 1))
    top, finest = float(levels[-1]), float(np.diff(levels).min())
    # A scale that is rounded up to a power of two leaves half of the range unused. fp8 loses nothing to a
    # large scale until its finest step is as coarse as int8's, and fused layers share one for that reason.
    return CodeGrid(value, low, high, top, min(0.4 * top, 256 * finest))
