"""Gathers the elements of a strided view from bytes that must be read, and can't be mapped."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from .base import PIECE, Tensor, boxes


def _fill(target: np.ndarray[Any, Any], storage: Tensor, first: int, steps: Sequence[int]) -> None:
    reaches = [(size - 1) * step for size, step in zip(target.shape, steps, strict=True)]
    extent = sum(reaches) + target.itemsize
    if extent <= PIECE:
        target[...] = np.ndarray(
            target.shape, target.dtype, storage.read(first, first + extent), strides=steps
        )
        return
    # Halving the axis that reaches furthest keeps each read bounded.
    axis = reaches.index(max(reaches))
    half = target.shape[axis] // 2
    low, high = np.split(target, [half], axis)
    _fill(low, storage, first, steps)
    _fill(high, storage, first + half * steps[axis], steps)


def gather(
    storage: Tensor,
    first: int,
    shape: Sequence[int],
    strides: Sequence[int],
    width: int,
    start: int,
    stop: int,
) -> memoryview:
    """A range of the row-major bytes of a view, which starts at byte `first`. Strides count elements."""
    out, filled = np.empty((stop - start) // width, f"u{width}" if width <= 8 else f"V{width}"), 0
    steps = [stride * width for stride in strides]
    for box in boxes(shape, start // width, stop // width):
        sizes = [*(each.stop - each.start for each in box), *shape[len(box) :]]
        target = out[filled : filled + int(np.prod(sizes))].reshape(sizes)
        _fill(
            target,
            storage,
            first + sum(each.start * step for each, step in zip(box, steps, strict=False)),
            steps,
        )
        filled += target.size
    return out.view(np.uint8).data
