"""Arrays in files that the core can't read in place: compressed, remote, big-endian or column-major."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from .arrays import as_bytes
from .base import PIECE, Tensor, boxes
from .spool import ReadRange
from .staging import Copier

#: Reading through a gap of this size costs about as much as starting another read after it.
_GAP = 8 << 10
#: About what Python spends in memory on each read, besides its bytes.
_READ_OVERHEAD = 128


class Layout(NamedTuple):
    shape: tuple[int, ...]
    stored: np.dtype[Any]
    is_fortran: bool
    #: Where the first element lies.
    offset: int

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.stored.itemsize


class _StoredArray(Tensor):
    __slots__ = ("layout", "source")
    from_numpy = True

    def __init__(self, name: str, dtype: str, layout: Layout, source: ReadRange) -> None:
        super().__init__(name, dtype, layout.shape, layout.nbytes)
        self.layout, self.source = layout, source


class RowMajorArray(_StoredArray):
    __slots__ = ()

    def read(self, start: int, stop: int) -> memoryview:
        stored = self.layout.stored
        values = np.frombuffer(self.source(self.layout.offset + start, stop - start), stored)
        return as_bytes(values.astype(stored.newbyteorder("<"), copy=False))


class ColumnMajorArray(_StoredArray):
    """Reads only the parts of its columns that a range needs, so a small range is cheap."""

    __slots__ = ()

    def copier(self) -> Copier:
        return Copier(batch=64 << 20)  # Each batch takes a read from every column, so few are best.

    def read(self, start: int, stop: int) -> memoryview:
        width = self.layout.stored.itemsize
        strides = [width * math.prod(self.shape[:axis]) for axis in range(len(self.shape))]
        out, filled = np.empty((stop - start) // width, self.layout.stored.newbyteorder("<")), 0
        for box in boxes(self.shape, start // width, stop // width):
            sizes = [each.stop - each.start for each in box] + list(self.shape[len(box) :])
            corner = sum(each.start * stride for each, stride in zip(box, strides, strict=False))
            block = out[filled : filled + math.prod(sizes)].reshape(sizes)
            self._gather(block.T, self.layout.offset + corner, strides[::-1])
            filled += block.size
        return as_bytes(out)

    def _gather(self, out: np.ndarray[Any, Any], corner: int, strides: list[int]) -> None:
        """Fill `out` from the block at the offset `corner`. The axes are in the file's order, widest first."""
        # One read of `length` bytes covers the inner axes, as long as the gaps between their items are small.
        outer, length = out.ndim, out.itemsize
        while outer and (out.shape[outer - 1] == 1 or strides[outer - 1] - length <= _GAP):
            outer -= 1
            length += (out.shape[outer] - 1) * strides[outer]
        if math.prod(out.shape[:outer]) * (length + _READ_OVERHEAD) > PIECE:
            axis = next(axis for axis, size in enumerate(out.shape) if size > 1)
            first, second = np.array_split(out, 2, axis)
            self._gather(first, corner, strides)
            self._gather(second, corner + first.shape[axis] * strides[axis], strides)
            return
        offsets = [corner]
        for size, stride in zip(out.shape[:outer], strides, strict=False):
            offsets = [offset + index * stride for offset in offsets for index in range(size)]
        data = b"".join([self.source(offset, length) for offset in offsets])
        packed = [length * math.prod(out.shape[axis + 1 : outer]) for axis in range(outer)]
        out[...] = np.ndarray(out.shape, self.layout.stored, data, strides=(*packed, *strides[outer:]))
