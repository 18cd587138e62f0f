"""Gathers the bytes of a strided view from a tensor that must be read, and can't be mapped."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TypeAlias

from .. import _native
from .base import PIECE, Tensor
from .boxes import boxes

#: Reading through a gap of this size costs about as much as starting another read after it.
_GAP = 8 << 10
#: About what Python spends in memory on each read, besides its bytes.
_READ_OVERHEAD = 128

#: Each axis's length and step in bytes, as in a `Placement`.
Axes: TypeAlias = Sequence[tuple[int, int]]


def _block(base: Tensor, corner: int, axes: Axes) -> list[bytes]:
    """The bytes of a rectangular block that starts at the byte `corner`, in pieces."""
    # One read of `length` bytes covers the axes with small steps, as long as the gaps in them are small.
    far, length = (
        sorted((axis for axis, (size, _) in enumerate(axes) if size > 1), key=lambda axis: axes[axis][1]),
        1,
    )
    while far and axes[far[0]][1] - length <= _GAP:
        size, step = axes[far.pop(0)]
        length += (size - 1) * step
    nbytes = math.prod(size for size, _ in axes)
    # A block with wide gaps is halved until what is read is little, or not much more than what is wanted.
    if math.prod(axes[axis][0] for axis in far) * (length + _READ_OVERHEAD) > max(PIECE, 2 * nbytes):
        axis = next(axis for axis, (size, _) in enumerate(axes) if size > 1)
        (size, step), half = axes[axis], axes[axis][0] // 2
        return [
            *_block(base, corner, [*axes[:axis], (half, step), *axes[axis + 1 :]]),
            *_block(base, corner + half * step, [*axes[:axis], (size - half, step), *axes[axis + 1 :]]),
        ]
    offsets, packed = [corner], list(axes)
    for axis in far:
        size, step = axes[axis]
        packed[axis] = size, length * len(offsets)
        offsets = [offset + index * step for index in range(size) for offset in offsets]
    parts = [base.read(offset, offset + length) for offset in offsets]
    data = b"".join(parts) if len(parts) > 1 else parts[0]
    return [_native.read((_native.Recipe.gather(data, 0, packed), 0, nbytes))]


def gather(base: Tensor, first: int, axes: Axes, start: int, stop: int) -> memoryview:
    """A range of the bytes of a view. `first` and `axes` are as in a `Placement`."""
    pieces, width = [], axes[-1][0]
    for box in boxes([size for size, _ in axes[:-1]], start // width, stop // width):
        own = [(each.stop - each.start, step) for each, (_, step) in zip(box, axes, strict=False)]
        corner = first + sum(each.start * step for each, (_, step) in zip(box, axes, strict=False))
        pieces += _block(base, corner, [*own, *axes[len(box) :]])
    return memoryview(b"".join(pieces))
