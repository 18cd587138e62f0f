"""The views that need NumPy: slices of one axis in any order, and floats cast by rounding toward zero.

They are apart from the other views because importing this module loads NumPy.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

import numpy as np

from .. import _native
from .base import PIECE, Tensor
from .numbers import Array, numbers, words
from .views import Cast, View, cast_bytes

#: In the place of an index, this stands for a slice of zeros.
ZEROS = -1


def around(tensor: Tensor, axis: int) -> tuple[int, int, int]:
    """The tensor as three axes: how many indices come before this axis, its length, and the bytes after it."""
    outer, length = math.prod(tensor.shape[:axis]), tensor.shape[axis]
    return outer, length, tensor.nbytes // (outer * length)


class Rearranged(View):
    """Slice `i` of the axis is slice `index[i]` of its base, which is not empty and has whole-byte elements."""

    __slots__ = ("index", "inner", "length")

    def __init__(self, base: Tensor, axis: int, index: Array) -> None:
        outer, self.length, self.inner = around(base, axis)
        shape = (*base.shape[:axis], len(index), *base.shape[axis + 1 :])
        super().__init__(base, base.name, base.dtype, shape, outer * len(index) * self.inner)
        self.index = index

    def read(self, start: int, stop: int) -> memoryview:
        old, new = self.length * self.inner, len(self.index) * self.inner
        parts = []
        while start < stop:
            row, inside = divmod(start, new)
            # Whole rows are picked from in memory if they fit a piece, unless little of one is wanted.
            count = min(-(-stop // new) - row, PIECE // max(old, new))
            if count and 256 * (stop - start) > min(old, 4096 * self.inner):
                part = self._rows(row, count)[inside : inside + stop - start]
            else:
                part = memoryview(b"".join(self._runs(row * old, inside, min(inside + stop - start, new))))
            parts.append(part)
            start += len(part)
        return parts[0] if len(parts) == 1 else memoryview(b"".join(parts))

    def _rows(self, first: int, count: int) -> memoryview:
        size = self.length * self.inner
        data = np.frombuffer(self.base.read(first * size, (first + count) * size), np.uint8)
        picked = data.reshape(count, self.length, self.inner).take(self.index, axis=1)
        picked[:, self.index == ZEROS] = 0
        return picked.reshape(-1).data

    def _runs(self, origin: int, start: int, stop: int) -> Iterator[bytes | memoryview]:
        """A range of one row, with one read for each run of neighbouring slices."""
        first = start // self.inner
        index = self.index[first : -(-stop // self.inner)]
        is_zero = index == ZEROS
        goes_on = np.where(is_zero[:-1], is_zero[1:], np.diff(index) == 1)
        for left, right in itertools.pairwise([0, *(np.flatnonzero(~goes_on) + 1).tolist(), len(index)]):
            low, high = max(start, (first + left) * self.inner), min(stop, (first + right) * self.inner)
            shift = origin + (int(index[left]) - first - left) * self.inner
            yield bytes(high - low) if is_zero[left] else self.base.read(low + shift, high + shift)


class Truncated(Cast):
    """Its base in a floating dtype that has a sign bit, with no value further from zero than it was."""

    __slots__ = ()

    def span(self, start: int, stop: int) -> _native.Span | None:
        return None

    def convert(self, data: memoryview) -> memoryview:
        nearest = memoryview(cast_bytes(data, self.base.dtype, self.dtype))
        has_grown = np.abs(numbers(self.dtype, nearest)) > np.abs(numbers(self.base.dtype, data))
        # Of a float's two neighbours, the one whose bits are less by one is nearer to zero.
        return memoryview((words(self.dtype, nearest) - has_grown).tobytes())
