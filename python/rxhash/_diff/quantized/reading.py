"""Reads a weight's values a few rows at a time, with the range of numbers that each may have been."""

from __future__ import annotations

import copy
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..._tensor.base import Tensor
from ..._tensor.numbers import ROUNDINGS, Array, Matrix, elements, numbers, words
from ..contents import NibblesExchanged
from ..sides import Side
from .formats.bitsandbytes import BOOKS
from .layout import EXPONENTS, PLAIN, AbsmaxLayout, Layout, NestedScales, Shape

# The numbers that a format's codes stand for, and the range of numbers that round to each.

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
def _grid_of(code_type: str, bits: int, is_packed: bool) -> CodeGrid:
    codes = np.arange(256, dtype=np.uint8)
    if code_type == "F4":
        value = np.array([*_E2M1, *(-each for each in _E2M1)])
    elif code_type in BOOKS:
        value = np.array(BOOKS[code_type])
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


#: The smallest normal number of E4M3, in which NVFP4 keeps its scales.
_E4M3_NORMAL = 2.0**-6


class Rows(NamedTuple):
    """Some rows of a weight. Each element stands for a number between `low` and `high`."""

    value: Array
    low: Array
    high: Array
    #: The codes as numbers, and the scale of each. A plain weight has neither.
    code: Array | None = None
    scale: Array | None = None
    #: Where a scale is subnormal, the further share by which it may have been rounded. None if none is.
    doubt: Array | None = None

    def widened(self) -> Rows:
        """With the ranges that the elements have under any scale that rounds to the stored one."""
        if self.doubt is None:
            return self
        low = self.low - self.doubt * np.abs(self.low)
        high = self.high + self.doubt * np.abs(self.high)
        return self._replace(low=low, high=high, doubt=None)


def _floats(tensor: Tensor, height: int, start: int, stop: int) -> Array:
    """Rows of scales or zero points, among which U8 stands for an exponent."""
    dtype = "F8_E8M0" if tensor.dtype == "U8" else tensor.dtype
    return np.asarray(Matrix(tensor, height).numbers(start, stop, dtype), float)


def _unpacked(data: Array, bits: int, count: int) -> Array:
    """The first `count` numbers in each row of bytes, where the lowest bits come first."""
    if bits == 4:
        return np.stack([data & 15, data >> 4], axis=-1).reshape(len(data), -1)[:, :count]
    if bits == 8:
        return data[:, :count]
    stream = np.unpackbits(data, axis=1, count=count * bits, bitorder="little")
    return np.packbits(stream.reshape(len(data), count, bits), axis=2, bitorder="little")[..., 0]


def _as_rows(flat: Array, width: int, filler: float) -> Array:
    if flat.size % width:
        flat = np.pad(flat, (0, -flat.size % width), constant_values=filler)
    return flat.reshape(-1, width)


class PlainWeight:
    """A weight that is not quantised. With `transposed`, its last two axes change places.

    It is read in the `shape` of the quantised weight, and filled up with zeros if that has more elements.
    """

    def __init__(self, tensor: Tensor, transposed: bool, shape: Shape) -> None:
        self._tensor = tensor
        self.is_transposed = transposed
        self.shape = shape
        self.rounding = ROUNDINGS[tensor.dtype].relative
        self._matrix: tuple[int, Array] | None = None

    def rows(self, start: int, stop: int) -> Rows:
        if not self.is_transposed:
            width = self.shape[-1]
            value = _as_rows(elements(self._tensor, start * width, stop * width), width, 0.0)
            return Rows(value, value, value)
        number, first = divmod(start, self.shape[-2])
        if self._matrix is None or self._matrix[0] != number:
            data = Matrix(self._tensor, math.prod(self.shape[:-2])).read(number, number + 1)
            self._matrix = number, words(self._tensor.dtype, data).reshape(self._tensor.shape[-2:]).T
        bits = np.ascontiguousarray(self._matrix[1][first : first + stop - start])
        value = numbers(self._tensor.dtype, bits.ravel().view(np.uint8).data).reshape(bits.shape)
        return Rows(value, value, value)


class QuantizedWeight:
    """A weight that has codes and scales."""

    def __init__(self, side: Side, layout: Layout) -> None:
        self._side = side
        self.layout, self.shape, self.block = layout, layout.shape, layout.block
        self.grid = _grid_of(layout.code_type, layout.bits, layout.is_packed)
        self._tensors = {name: side.data[side.names[name]] for name in layout.parts}
        self.scale_dtype = self._tensors[layout.scale].dtype
        # Under an exponent or an E4M3 scale, writers choose the codes only once the scale is rounded.
        self.rounding = ROUNDINGS[self.scale_dtype].relative if self.scale_dtype in PLAIN else 0.0
        self.scale_rows = math.prod(layout.scale_shape[:-1])
        #: Gives a range of the rows of scales. A guess at what is wrong with them puts others in their place.
        self.read_scales: Callable[[int, int], Array] = self._stored_scales

    def with_scale_shape(self, counts: Shape) -> QuantizedWeight:
        return QuantizedWeight(self._side, dataclasses.replace(self.layout, scale_shape=counts))

    def with_exchanged_nibbles(self) -> QuantizedWeight:
        other, codes = copy.copy(self), self.layout.codes
        other._tensors = self._tensors | {codes: NibblesExchanged(self._tensors[codes])}
        return other

    def scale_row_of(self, start: int, stop: int) -> Array:
        """For each row of the weight, the row of scales that applies to it."""
        if len(self.shape) == 1:
            return np.zeros(1, np.intp)
        index = np.unravel_index(np.arange(start, stop), self.shape[:-1])
        blocks = tuple(each // length for each, length in zip(index, self.block[:-1], strict=True))
        return np.asarray(np.ravel_multi_index(blocks, self.layout.scale_shape[:-1]))

    def _stored_scales(self, start: int, stop: int) -> Array:
        """Rows of scales, without the global scale."""
        tensor = self._tensors[self.layout.scale]
        if not self.layout.is_swizzled:
            return _floats(tensor, self.scale_rows, start, stop)
        first, last = start // 128, -(-stop // 128)
        tiles = _floats(tensor, -(-self.scale_rows // 128), first, last).reshape(last - first, -1, 32, 4, 4)
        bands = tiles.transpose(0, 3, 2, 1, 4).reshape((last - first) * 128, -1)
        return bands[start - first * 128 : stop - first * 128, : self.layout.scale_shape[-1]]

    def _zero_points(self, name: str, start: int, stop: int) -> Array:
        tensor, bits = self._tensors[name], self.layout.bits
        if not (self.layout.is_packed and tensor.dtype == "I32"):
            return _floats(tensor, self.scale_rows, start, stop)
        # They are packed down each column, where 32 of them fill `bits` words.
        first, last = start // 32, min(-(-stop // 32) * bits, tensor.shape[0])
        packed = Matrix(tensor, tensor.shape[0]).numbers(first * bits, last)
        columns = np.ascontiguousarray(packed.T).view(np.uint8)
        return np.asarray(
            self.grid.value[_unpacked(columns, bits, stop - first * 32).T[start - first * 32 :]]
        )

    def _global_scales(self, name: str, start: int, stop: int) -> Array:
        tensor = self._tensors[name]
        count = math.prod(tensor.shape)
        scales = _floats(tensor, count, 0, count)[
            np.arange(start, stop) * count // math.prod(self.shape[:-1])
        ]
        return np.asarray(1 / scales if self.layout.divides_by_global_scale else scales)

    def spread(self, per_block: Array) -> Array:
        if per_block.shape[1] == 1:
            return per_block
        return np.repeat(per_block, self.block[-1], axis=1)[:, : self.shape[-1]]

    def scales_of_rows(self, start: int, stop: int) -> Array:
        """For each row of the weight, its stored scales."""
        wanted = self.scale_row_of(start, stop)
        first = int(wanted.min())
        return np.asarray(self.read_scales(first, int(wanted.max()) + 1)[wanted - first])

    def is_at_floor(self, start: int, stop: int) -> Array | bool:
        """For each element, whether its scale is about as small as NVFP4's scales can be."""
        if self.scale_dtype != "F8_E4M3":
            return False
        return self.spread(np.abs(self.scales_of_rows(start, stop)) <= _E4M3_NORMAL)

    def _reach(self, stored: Array) -> Array | float | None:
        """How far the last code reaches, in the formats whose own rule for the scale can overflow it."""
        top = self.grid.top
        if self.scale_dtype in EXPONENTS and self.block[-1] == 32 and self.layout.code_type != "I8":
            # The MX standard rounds the scale down, and saturates what then lies below the next power of two.
            return float(2 ** math.ceil(math.log2(top)))
        if self.scale_dtype == "F8_E4M3":
            reach = top * (1 + np.maximum(ROUNDINGS["F8_E4M3"].relative, self._floor_share(stored)))
            if (reach > np.nanmax(self.grid.high)).any():
                return self.spread(reach)
        return None

    def _floor_share(self, stored: Array) -> Array:
        """The error of a subnormal scale, as a share of each of these scales. It is 0 for a scale of zero."""
        size = np.where(stored == 0, np.inf, np.abs(stored))
        return np.asarray(ROUNDINGS[self.scale_dtype].floor / size)

    def _doubt(self, stored: Array) -> Array | None:
        if self.scale_dtype not in PLAIN:
            return None
        doubt = np.fmax(self._floor_share(stored) - self.rounding, 0.0)
        return self.spread(doubt) if doubt.any() else None

    def _zero_points_of_rows(self, name: str, start: int, stop: int) -> Array:
        wanted = self.scale_row_of(start, stop)
        first = int(wanted.min())
        return self.spread(self._zero_points(name, first, int(wanted.max()) + 1)[wanted - first])

    def rows(self, start: int, stop: int) -> Rows:
        layout = self.layout
        grid = self.grid
        packed = Matrix(self._tensors[layout.codes], math.prod(self.shape[:-1])).bytes(start, stop)
        if layout.is_packed:
            packed = _unpacked(packed, layout.bits, self.shape[-1])
        index = packed.astype(np.intp)
        code = grid.value[index]
        low = grid.low[index]
        high = grid.high[index]
        stored = self.scales_of_rows(start, stop)
        doubt = self._doubt(stored)
        reach = self._reach(stored)
        if reach is not None:
            low = np.where(code <= -grid.top, np.minimum(low, -reach), low)
            high = np.where(code == grid.top, np.maximum(high, reach), high)
        centred = code
        if layout.zero_point:
            zero = self._zero_points_of_rows(layout.zero_point, start, stop)
            centred = code - zero
            # Writers add the zero point in the scale's dtype, which rounds once more. The ends of the range
            # also carry the three roundings that went into the zero point, each of up to the whole range.
            slack = self.rounding * np.abs(code)
            beyond: Array | float = 0.0
            if layout.code_type == "I8":
                beyond = 3 * self.rounding * 2**layout.bits
                if doubt is not None:  # `Rows.widened` adds the share of the code itself.
                    beyond = beyond + doubt * (2**layout.bits - np.abs(centred))
            low = low - zero - slack - beyond * (code < -grid.top)
            high = high - zero + slack + beyond * (code == grid.top)
        outer = self._global_scales(layout.global_scale, start, stop) if layout.global_scale else 1.0
        scale = self.spread(stored * outer)
        low = low * scale
        high = high * scale
        if (scale < 0).any():
            low, high = np.minimum(low, high), np.maximum(low, high)
        if self.scale_dtype in ROUNDINGS and not stored.all():
            # A scale that was rounded to zero leaves codes that say nothing, of elements that were this small.
            span = 2**layout.bits if layout.zero_point and layout.code_type == "I8" else np.nanmax(grid.high)
            tiny = self.spread(
                np.where(stored == 0, span * ROUNDINGS[self.scale_dtype].floor * np.abs(outer), 0)
            )
            low = low - tiny
            high = high + tiny
        return Rows(centred * scale, low, high, code, scale, doubt)

    def block_maxima(self, values: Array) -> Array:
        """In each row, the largest value among the elements that share a scale."""
        return np.asarray(np.fmax.reduceat(values, np.arange(0, self.shape[-1], self.block[-1]), axis=1))


#: On a CPU, bitsandbytes finds a nested scale's code in a table, after it has rounded the scale this far.
_NESTED_LOOK_UP = 2.0**-14
#: The book of nested scales has no wider step, and reaches to within half of one of -1 and 1.
_NESTED_STEP = 0.0142


class AbsmaxWeight(QuantizedWeight):
    """Its codes were chosen under each block's exact absmax, of which the file may hold only a rounded one."""

    def __init__(self, side: Side, layout: AbsmaxLayout) -> None:
        super().__init__(side, layout)
        self._nested = layout.nested
        is_int8 = layout.code_type == "I8"
        # A weight is cast to float16 on its way to int8. The 4-bit kernels have thresholds of six digits.
        self.rounding = ROUNDINGS["F16"].relative if is_int8 else 2.0**-20
        self._floor = ROUNDINGS["F16"].floor if is_int8 else 0.0

    def _whole(self, name: str) -> Array:
        tensor = self._tensors[name]
        return elements(tensor, 0, math.prod(tensor.shape))

    @functools.cached_property
    def _absmax(self) -> Rows:
        """For each block, the absmax that is decoded, and the range of those that are stored so."""
        stored = self._whole(self.layout.scale).reshape(self.layout.scale_shape)
        if self._nested is None:
            return Rows(stored, stored, stored)
        book = self._whole(self._nested.book)
        edges = np.concatenate([[-1.0], (book[1:] + book[:-1]) / 2, [1.0]])
        scale = self._whole(self._nested.scale)[np.arange(stored.size) // self._nested.block]
        scale = scale.reshape(stored.shape)
        offset = self._nested.offset
        slack = _NESTED_LOOK_UP * scale + self.rounding * abs(offset)
        low = edges[:-1][stored] * scale + offset - slack
        high = edges[1:][stored] * scale + offset + slack
        return Rows(book[stored] * scale + offset, np.maximum(low, 0.0), high)

    def _are_fine_enough(self, nested: NestedScales) -> bool:
        book = self._whole(nested.book)
        steps = np.diff([-1 - _NESTED_STEP / 2, *book, 1 + _NESTED_STEP / 2])
        codes = self._whole(self.layout.scale)
        peaks = np.maximum.reduceat(np.abs(book[codes]), np.arange(0, codes.size, nested.block))
        scales = self._whole(nested.scale)
        is_filled = (peaks > 1 - _NESTED_STEP / 2) & (scales > 0)
        return bool(
            ((steps > 0) & (steps <= _NESTED_STEP)).all()
            and (is_filled | (scales == 0)).all()
            and self._absmax.low.mean() <= nested.offset <= self._absmax.high.mean()
        )

    def has_coarse_scales(self) -> bool:
        """Nested scales are centred on their mean and fill their codes, or their error would have no bound."""
        return self._nested is not None and not self._are_fine_enough(self._nested)

    def _codes(self, start: int, stop: int) -> Array:
        tensor = self._tensors[self.layout.codes]
        if self.layout.code_type == "I8":
            return Matrix(tensor, self.shape[0]).bytes(start, stop)
        width = self.shape[-1]
        end = min(stop * width, math.prod(self.layout.unblocked_shape or self.shape))
        data = np.frombuffer(tensor.read(start * width // 2, -(-end // 2)), np.uint8)
        codes = np.stack([data >> 4, data & 15], axis=-1).ravel()[: end - start * width]
        return _as_rows(codes, width, BOOKS[self.layout.code_type].index(0.0))

    def rows(self, start: int, stop: int, target: Rows | None = None) -> Rows:
        """With a `target`, the ranges are under the absmax that it has, and NaN if another one is stored."""
        grid = self.grid
        least = self._absmax.low[start:stop]
        most = self._absmax.high[start:stop]
        if target is not None:
            margin = 1 + self.rounding
            nearest = np.maximum(np.maximum(target.low, -target.high), 0.0)
            farthest = np.maximum(target.high, -target.low)
            least = np.maximum(least, self.block_maxima(nearest) / margin - self._floor)
            most = np.minimum(most, self.block_maxima(farthest) * margin + self._floor)
            most = np.where(least <= most, most, np.nan)
        least = self.spread(least / grid.top)
        most = self.spread(most / grid.top)
        index = self._codes(start, stop).astype(np.intp)
        code = grid.value[index]
        low = np.maximum(grid.low, -grid.top)[index]
        high = np.minimum(grid.high, grid.top)[index]
        low = np.minimum(low * least, low * most) - 2 * self._floor
        high = np.maximum(high * least, high * most) + 2 * self._floor
        scale = self.spread(self._absmax.value[start:stop] / grid.top)
        return Rows(code * scale, low, high, code, scale)


class BlockMaxima:
    """Finds the largest of some quantities among the elements that share a scale, as their rows come by."""

    def __init__(self, weight: QuantizedWeight, quantities: int) -> None:
        self._weight = weight
        spans_rows = weight.scale_rows < math.prod(weight.shape[:-1])
        shape = (quantities, weight.scale_rows if spans_rows else 0, weight.layout.scale_shape[-1])
        #: The maxima of blocks that span several rows. They are final once all rows were added.
        self.rest = np.full(shape, -np.inf)

    def add(self, start: int, stop: int, *quantities: Array) -> Array:
        """The maxima of the blocks that lie within one of these rows."""
        maxima = np.stack([self._weight.block_maxima(each) for each in quantities])
        if not self.rest.size:
            return maxima
        np.fmax.at(self.rest.swapaxes(0, 1), self._weight.scale_row_of(start, stop), maxima.swapaxes(0, 1))
        return maxima[:, :0]
