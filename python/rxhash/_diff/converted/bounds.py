"""Tests the blocks of ggml's quantised types against the values that they were made from.

llama-quantize searches for each block's scale, so the scale can't be predicted. But it then gives every
element the nearest code under that scale, and this can be tested whatever the search found.
"""

from __future__ import annotations

from typing import NamedTuple

import gguf
import numpy as np

from ..._tensor.numbers import ROUNDINGS, Array


class BlockType(NamedTuple):
    #: Which bytes of a block hold codes. The others hold scales.
    codes: slice
    #: How many values a code can have.
    levels: int
    #: The largest error, as a share of the block's largest element, without and with an importance matrix.
    share: float
    weighted_share: float
    #: In a block of 256, the largest second scale that a part of it can have.
    second_scale: int = 1
    #: Whether an importance matrix makes the writer fit the scale once more, after it has chosen the codes.
    is_refitted: bool = False
    has_minimum: bool = False


#: An importance matrix may let the writer clip an element away, or even to a small value of the other sign.
_CLIPPED = 1.25
BLOCK_TYPES = {
    "Q8_0": BlockType(slice(2, 34), 255, 0.005, 0.005),
    "Q5_0": BlockType(slice(2, 22), 32, 0.07, 0.7, is_refitted=True),
    "Q5_1": BlockType(slice(4, 24), 32, 0.04, _CLIPPED, is_refitted=True, has_minimum=True),
    "Q4_0": BlockType(slice(2, 18), 16, 0.13, 0.7, is_refitted=True),
    "Q4_1": BlockType(slice(4, 20), 16, 0.07, _CLIPPED, is_refitted=True, has_minimum=True),
    "Q6_K": BlockType(slice(0, 192), 64, 0.08, _CLIPPED, 128),
    "Q5_K": BlockType(slice(16, 176), 32, 0.12, _CLIPPED, 64),
    "Q4_K": BlockType(slice(16, 144), 16, 0.2, _CLIPPED, 64),
    "Q3_K": BlockType(slice(0, 96), 8, 0.45, _CLIPPED, 32),
    "Q2_K": BlockType(slice(16, 80), 4, 0.7, _CLIPPED, 16),
    "IQ4_NL": BlockType(slice(2, 18), 16, 0.3, _CLIPPED),
    "IQ4_XS": BlockType(slice(8, 136), 16, 0.3, _CLIPPED, 32),
}
#: Some writers choose the codes before they round the scale to f16. That moves a value by this share of it.
_F16_ROUNDING = ROUNDINGS["F16"].relative
#: Half of f16's smallest step, which is the error of a scale that is too small for a normal f16.
_F16_FLOOR = ROUNDINGS["F16"].floor


def dequantized(blocks: Array, dtype: str) -> Array:
    """The float32 values of rows of bytes."""
    # The package loops in Python over groups of rows, so it is given one long row.
    values = gguf.quants.dequantize(blocks.reshape(1, -1), gguf.GGMLQuantizationType[dtype])
    return np.asarray(values).reshape(len(blocks), -1)


def _ends(blocks: Array, dtype: str) -> tuple[Array, Array]:
    """For each element, the values that its first and its last code stand for."""
    ends, filled = [], blocks.copy()
    for byte in (0x81, 0x7F) if dtype == "Q8_0" else (0x00, 0xFF):  # Only Q8_0's codes are signed.
        filled[:, BLOCK_TYPES[dtype].codes] = byte
        ends.append(dequantized(filled, dtype))
    return ends[0], ends[1]


def _nearest(source: Array, first: Array, last: Array, dtype: str) -> Array:
    """For each element, the nearest value that a code can give it."""
    span, steps = last - first, BLOCK_TYPES[dtype].levels - 1
    place = np.divide(source - first, span, out=np.zeros_like(span), where=span != 0).clip(0, 1)
    if not dtype.startswith("IQ4"):
        return np.asarray(first + np.rint(place * steps) / steps * span)
    table = np.array(gguf.quants.IQ4_NL.kvalues, np.float32)
    table = (table - table[0]) / (table[-1] - table[0])
    return np.asarray(first + table[np.searchsorted((table[1:] + table[:-1]) / 2, place)] * span)


def _is_one_sided(errors: Array, counts: Array | bool, slack: Array) -> Array:
    above, below = (np.all(each > slack, 1, keepdims=True, where=counts) for each in (errors, -errors))
    return np.asarray(above | below)


def _unlike_a_fit(source: Array, values: Array, slack: Array, has_minimum: bool) -> Array:
    """Codes that were chosen under another scale still keep the elements' order.

    And the stored scale is then a least-squares fit, which can't leave all errors on one side.
    """
    order = np.argsort(source, axis=1)
    ascending, found = (np.take_along_axis(each, order, 1) for each in (source, values))
    falls, steps = np.zeros(source.shape, bool), np.diff(found)
    np.put_along_axis(falls, order[:, 1:], (steps < 0) | ((steps > 0) & (np.diff(ascending) == 0)), 1)
    errors, is_set = source - values, values != 0
    falls |= _is_one_sided(errors * np.sign(values), is_set, slack) & is_set
    return np.asarray(falls | _is_one_sided(errors, True, slack) if has_minimum else falls)


def outside_the_bound(source: Array, blocks: Array, values: Array, dtype: str, is_weighted: bool) -> Array:
    """For each element, whether llama-quantize can't have made its value. Each row is one block."""
    kind, (first, last) = BLOCK_TYPES[dtype], _ends(blocks, dtype)
    error, largest = np.abs(source - values), np.abs(source).max(1, keepdims=True)
    most = 127 if dtype.startswith("IQ4") else kind.levels
    floor = np.float32(_F16_FLOOR * most * kind.second_scale)
    is_small = error <= kind.share * largest + floor
    if is_weighted:
        # A block whose scale was lost has one value in each group of 16, which no clipping explains.
        groups = values.reshape(len(values), -1, 16)
        has_scale = (groups != groups[..., :1]).any((1, 2))[:, None]
        has_scale |= largest <= 4 * floor  # A scale that small may round to zero.
        is_small |= has_scale & (error <= kind.weighted_share * largest + floor)
    nearest = _nearest(source, first, last, dtype)
    if dtype.endswith("_K"):  # These choose their codes under the scales as they are stored.
        slack = 2.0**-18 * (np.abs(first) + np.abs(last))
    else:
        size = np.maximum(np.abs(values), np.abs(nearest)) + 2 * kind.has_minimum * np.abs(first)
        slack = 2 * (_F16_ROUNDING * size + floor)
        slack += 2.0**-18 * largest
    if is_weighted and kind.is_refitted:
        return np.asarray(~is_small | _unlike_a_fit(source, values, slack, kind.has_minimum))
    is_nearest = error <= np.abs(source - nearest) + slack
    return np.asarray(~(is_small & is_nearest))
