"""Gathers the bytes of a strided view from a tensor that must be read, and can't be mapped."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from .base import PIECE, Tensor
from .boxes import boxes

#: Reading through a gap of this size costs about as much as starting another read after it.
_GAP = 8 << 10
#: About what Python spends in memory on each read, besides its bytes.
_READ_OVERHEAD = 128


def _fill(out: np.ndarray[Any, Any], base: Tensor, corner: int, steps: Sequence[int]) -> None:
    """Fill `out` from the block that starts at the byte `corner`. The axes are ordered by step, widest first."""
    # One read of `length` bytes covers the inner axes, as long as the gaps between their items are small.
    outer, length = out.ndim, out.itemsize
    while outer and (out.shape[outer - 1] == 1 or steps[outer - 1] - length <= _GAP):
        outer -= 1
        length += (out.shape[outer] - 1) * steps[outer]
    if math.prod(out.shape[:outer]) * (length + _READ_OVERHEAD) > PIECE:
        axis = next(axis for axis, size in enumerate(out.shape) if size > 1)
        first, second = np.array_split(out, 2, axis)
        _fill(first, base, corner, steps)
        _fill(second, base, corner + first.shape[axis] * steps[axis], steps)
        return
    offsets = [corner]
    for size, step in zip(out.shape[:outer], steps, strict=False):
        offsets = [offset + index * step for offset in offsets for index in range(size)]
    parts = [base.read(offset, offset + length) for offset in offsets]
    packed = [length * math.prod(out.shape[axis + 1 : outer]) for axis in range(outer)]
    data = b"".join(parts) if len(parts) > 1 else parts[0]
    out[...] = np.ndarray(out.shape, out.dtype, data, strides=(*packed, *steps[outer:]))


def gather(base: Tensor, first: int, axes: Sequence[tuple[int, int]], start: int, stop: int) -> memoryview:
    """A range of the bytes of a view. `first` and `axes` are as in a `Placement`."""
    *outer, (width, _) = axes
    shape, steps = [size for size, _ in outer], [step for _, step in outer]
    order = sorted(range(len(steps)), key=lambda axis: -steps[axis])
    out, filled = np.empty((stop - start) // width, f"u{width}" if width <= 8 else f"V{width}"), 0
    for box in boxes(shape, start // width, stop // width):
        sizes = [*(each.stop - each.start for each in box), *shape[len(box) :]]
        corner = first + sum(each.start * step for each, step in zip(box, steps, strict=False))
        block = out[filled : filled + math.prod(sizes)].reshape(sizes)
        _fill(block.transpose(order), base, corner, [steps[axis] for axis in order])
        filled += block.size
    return out.view(np.uint8).data
