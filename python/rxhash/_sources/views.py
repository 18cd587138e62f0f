"""Tensors that are computed from another as they are read, so that no second model is built."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from .. import _native
from .._dtypes import BITS, LIBRARY_NAME
from .._errors import FormatError
from .._text import quoted
from .arrays import as_bytes
from .base import PIECE, Tensor, boxes
from .staging import Copier


class _View(Tensor):
    __slots__ = ("base", "from_numpy")

    def __init__(self, base: Tensor, name: str, dtype: str, shape: tuple[int, ...], nbytes: int) -> None:
        super().__init__(name, dtype, shape, nbytes)
        self.base, self.from_numpy = base, base.from_numpy

    @property
    def root(self) -> Tensor:
        return self.base.root

    def copier(self) -> Copier:
        copier = self.base.copier()
        return copier if copier.takes_views else Copier()


class Cast(_View):
    """Between floating dtypes, or between integer ones."""

    __slots__ = ()

    def __init__(self, base: Tensor, dtype: str) -> None:
        super().__init__(base, base.name, dtype, base.shape, base.nbytes * BITS[dtype] // BITS[base.dtype])

    def before_cast(self) -> Tensor:
        return self.base

    def position(self, offset: int) -> int:
        return self.base.position(offset) * BITS[self.dtype] // BITS[self.base.dtype]

    def read(self, start: int, stop: int) -> memoryview:
        old, new = self.base.dtype, self.dtype
        data = self.base.read(start * BITS[old] // BITS[new], stop * BITS[old] // BITS[new])
        if new in _native.FLOATS:
            return memoryview(_native.cast(data, old, new))
        return as_bytes(np.frombuffer(data, LIBRARY_NAME[old]).astype(LIBRARY_NAME[new]))


class Part(_View):
    """A range of one axis: `width` bytes, `first` bytes into every `stride` bytes of its base."""

    __slots__ = ("first", "stride", "width")

    def __init__(self, base: Tensor, name: str, axis: int, start: int, size: int | None) -> None:
        """With no size, it takes the one index `start` and drops the axis."""
        self.stride = base.nbytes // math.prod(base.shape[:axis]) if base.nbytes else 0
        length, count = base.shape[axis] or 1, 1 if size is None else size
        (self.first, odd_start), (self.width, odd_size) = (
            divmod(self.stride * n, length) for n in (start, count)
        )
        if odd_start or odd_size:
            raise FormatError(
                f"The part {quoted(name)} does not start and end on whole bytes. Split it elsewhere."
            )
        shape = (*base.shape[:axis], *(() if size is None else (size,)), *base.shape[axis + 1 :])
        super().__init__(base, name, base.dtype, shape, base.nbytes * count // length)

    def position(self, offset: int) -> int:
        rows, inside = divmod(self.base.position(offset), self.stride or 1)
        return rows * self.width + min(max(inside - self.first, 0), self.width)

    def span(self, start: int, stop: int) -> _native.Span | None:
        return self.base.span(self.first + start, self.first + stop) if self._is_one_range() else None

    def _is_one_range(self) -> bool:
        return self.width in (self.nbytes, self.stride)

    def read(self, start: int, stop: int) -> memoryview:
        if self._is_one_range() or start == stop:
            return self.base.read(self.first + start, self.first + stop) if start < stop else memoryview(b"")
        out, filled, step = np.empty(stop - start, np.uint8), 0, PIECE // self.stride or 1
        for rows, *inner in boxes((self.nbytes // self.width, self.width), start, stop):
            columns = inner[0] if inner else slice(0, self.width)
            width = columns.stop - columns.start
            for row in range(rows.start, rows.stop, step):
                count, first = min(step, rows.stop - row), row * self.stride + self.first + columns.start
                data = self.base.read(first, first + (count - 1) * self.stride + width)
                block: Any = np.ndarray((count, width), np.uint8, data, strides=(self.stride, 1))
                out[filled : filled + block.size].reshape(block.shape)[...] = block
                filled += block.size
        return out.data


class Permuted(_View):
    """Its base with the axes in another order. Each read scans the base, so reads should be large."""

    __slots__ = ("order",)
    READ = 64 << 20

    def __init__(self, base: Tensor, order: tuple[int, ...]) -> None:
        super().__init__(base, base.name, base.dtype, tuple(base.shape[axis] for axis in order), base.nbytes)
        self.order = order

    def copier(self) -> Copier:
        return Copier(batch=self.READ)

    def read(self, start: int, stop: int) -> memoryview:
        base, width = self.base, BITS[self.dtype] // 8
        kind, row = np.dtype(f"u{width}" if width <= 8 else f"V{width}"), base.nbytes // base.shape[0]
        out, filled, step = np.empty((stop - start) // width, kind), 0, PIECE // row or 1
        for box in boxes(self.shape, start // width, stop // width):
            whole = [*box, *(slice(0, size) for size in self.shape[len(box) :])]
            sizes = [each.stop - each.start for each in whole]
            target = out[filled : filled + math.prod(sizes)].reshape(sizes).transpose(np.argsort(self.order))
            rows, *inner = (whole[self.order.index(axis)] for axis in range(len(whole)))
            for first in range(rows.start, rows.stop, step):
                last = min(first + step, rows.stop)
                block = np.frombuffer(base.read(first * row, last * row), kind).reshape(-1, *base.shape[1:])
                target[first - rows.start : last - rows.start] = block[(slice(None), *inner)]
            filled += target.size
        return as_bytes(out)
