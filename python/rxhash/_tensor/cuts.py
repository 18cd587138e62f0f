"""Describes a strided view of a row-major tensor as a box of it, with the axes in some order."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from .base import Tensor
from .views import part_of, renamed


class Cut(NamedTuple):
    """A box of a tensor. `starts` and `sizes` have an entry for each of that tensor's axes."""

    starts: tuple[int, ...]
    sizes: tuple[int, ...]
    #: The tensor's axis for each axis of the view. The others have size 1, and the view drops them.
    axes: tuple[int, ...]


def cut_of(whole: Sequence[int], shape: Sequence[int], strides: Sequence[int], offset: int) -> Cut | None:
    """None if the view is no box, as when it merges two axes or takes every other row."""
    if not math.prod(whole):
        return None
    steps = [math.prod(whole[axis + 1 :]) for axis in range(len(whole))]
    starts = tuple(offset // step % length for step, length in zip(steps, whole, strict=True))
    sizes, axes = [1] * len(whole), list[int]()
    for size, stride in zip(shape, strides, strict=True):
        fitting = (
            axis
            for axis, step in enumerate(steps)
            if step == stride and axis not in axes and starts[axis] + size <= whole[axis]
        )
        if (axis := next(fitting, None)) is None:
            return None
        axes.append(axis)
        sizes[axis] = size
    return Cut(starts, tuple(sizes), tuple(axes))


def cut_out(tensor: Tensor, name: str, cut: Cut) -> Tensor:
    """The box, with its axes in the tensor's own order."""
    for axis in reversed(range(len(tensor.shape))):
        if axis not in cut.axes:
            tensor = part_of(tensor, name, axis, cut.starts[axis], None)
        elif cut.sizes[axis] != tensor.shape[axis]:
            tensor = part_of(tensor, name, axis, cut.starts[axis], cut.sizes[axis])
    return renamed(tensor, name)
