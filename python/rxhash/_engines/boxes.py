"""Arithmetic on parts of tensors, in time and memory that don't depend on the number of elements."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

#: For each axis of a tensor, the first index and the one past the last.
Box: TypeAlias = tuple[tuple[int, int], ...]
#: One copy may fall into this many boxes, as when a loader sorts rows by attention head.
MAX_BOXES = 2048


class TooIrregular(Exception):
    """The elements form no boxes, or too many."""


class Axis(NamedTuple):
    size: int
    #: The steps, in elements, from one index to the next.
    here: int
    there: int


class BlockLink(NamedTuple):
    """Pairs elements of one block of memory, here, with as many of another, there. It has no axis of size 1."""

    here: int
    there: int
    axes: tuple[Axis, ...]

    @classmethod
    def between(cls, here: int, there: int, axes: Sequence[Axis]) -> BlockLink:
        """The link with the fewest axes, ordered by their steps here."""
        joined: list[Axis] = []
        for axis in sorted((each for each in axes if each.size != 1), key=lambda each: -each.here):
            if joined and joined[-1][1:] == (axis.size * axis.here, axis.size * axis.there):
                axis = axis._replace(size=joined.pop().size * axis.size)
            joined.append(axis)
        return cls(here, there, tuple(joined))

    def turned(self) -> BlockLink:
        return BlockLink.between(
            self.there, self.here, [Axis(size, there, here) for size, here, there in self.axes]
        )

    def part(self, number: int, start: int, stop: int) -> BlockLink:
        """A range of one of its axes."""
        axis = self.axes[number]
        kept = (axis._replace(size=stop - start),) if stop - start > 1 else ()
        axes = (*self.axes[:number], *kept, *self.axes[number + 1 :])
        return BlockLink(self.here + start * axis.here, self.there + start * axis.there, axes)


def whole_box(shape: Sequence[int]) -> Box:
    return tuple((0, size) for size in shape)


def steps_of(shape: Sequence[int]) -> list[int]:
    """The steps of a row-major tensor."""
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def _misfit(link: BlockLink, shape: Sequence[int], steps: Sequence[int]) -> list[BlockLink] | None:
    """None if the link's elements here are a box of that shape. Otherwise links that come closer to boxes."""
    taken = set()
    for number, axis in enumerate(link.axes):
        level = next((at for at, step in enumerate(steps) if step == axis.here and shape[at] > 1), None)
        if level is None or level in taken:
            if axis.size > MAX_BOXES:
                raise TooIrregular
            return [link.part(number, index, index + 1) for index in range(axis.size)]
        taken.add(level)
        length, start = shape[level], link.here // axis.here % shape[level]
        if start + axis.size <= length:
            continue
        if start or axis.size % length:
            cut = length - start if start else axis.size // length * length
            return [link.part(number, 0, cut), link.part(number, cut, axis.size)]
        outer = Axis(axis.size // length, axis.here * length, axis.there * length)
        axes = (*link.axes[:number], outer, axis._replace(size=length), *link.axes[number + 1 :])
        return [link._replace(axes=axes)]
    return None


def as_boxes(link: BlockLink, shape: Sequence[int]) -> list[tuple[Box, BlockLink]]:
    """Cut a link so that each part is a box of a row-major tensor here, with its axes in the box's order."""
    steps, waiting, found = steps_of(shape), [link], list[tuple[Box, BlockLink]]()
    if link.here + sum((axis.size - 1) * axis.here for axis in link.axes) >= math.prod(shape):
        raise TooIrregular
    while waiting:
        if len(found) + len(waiting) > MAX_BOXES:
            raise TooIrregular
        link = waiting.pop()
        if (parts := _misfit(link, shape, steps)) is not None:
            waiting += parts
            continue
        sizes = {axis.here: axis.size for axis in link.axes}
        starts = (link.here // step % length for step, length in zip(steps, shape, strict=True))
        box = tuple(
            (start, start + (sizes.get(step, 1) if length > 1 else 1))
            for start, step, length in zip(starts, steps, shape, strict=True)
        )
        found.append((box, link._replace(axes=tuple(sorted(link.axes, key=lambda axis: -axis.here)))))
    return found


def shared_shape(links: Sequence[BlockLink], count: int) -> list[int]:
    """A shape for a block of `count` elements in which these links' places here fall into few boxes."""
    steps = [count]
    for step in sorted({axis.here for link in links for axis in link.axes if axis.here} | {1}, reverse=True):
        if step < steps[-1] and steps[-1] % step == 0:
            steps.append(step)
    return [outer // inner for outer, inner in itertools.pairwise(steps)]


def _within(link: BlockLink, box: Box, part: Box, shape: Sequence[int]) -> tuple[int, list[int]]:
    """Where a part of a link's box starts there, and the step there for each axis of the box."""
    there = {axis.here: axis.there for axis in link.axes}
    steps = [there.get(step, 0) for step in steps_of(shape)]
    offsets = (step * (inner[0] - outer[0]) for step, inner, outer in zip(steps, part, box, strict=True))
    return link.there + sum(offsets), steps


def overlap(first: Box, second: Box) -> Box | None:
    box = tuple((max(a[0], b[0]), min(a[1], b[1])) for a, b in zip(first, second, strict=True))
    return box if all(start < stop for start, stop in box) else None


def chained(first: BlockLink, second: BlockLink, count: int) -> Iterator[BlockLink]:
    """Two links start in one block of `count` elements. Where they meet, link the first's far end to the second's."""
    shape = shared_shape((first, second), count)
    pairs = itertools.product(as_boxes(first, shape), as_boxes(second, shape))
    for (box, link), (other_box, other) in pairs:
        if (part := overlap(box, other_box)) is not None:
            (here, near), (there, far) = (
                _within(link, box, part, shape),
                _within(other, other_box, part, shape),
            )
            sizes = (stop - start for start, stop in part)
            yield BlockLink.between(here, there, list(map(Axis, sizes, near, far)))


def without(link: BlockLink, hole: BlockLink, count: int) -> list[BlockLink]:
    """What remains of a link's places here, once those of another are taken out. The far ends are lost."""
    shape = shared_shape((link, hole), count)
    boxes = [box for box, _ in as_boxes(link, shape)]
    for taken, _ in as_boxes(hole, shape):
        boxes = [rest for box in boxes for rest in _around(box, taken)]
    steps = steps_of(shape)
    return [
        BlockLink.between(
            sum(start * step for (start, _), step in zip(box, steps, strict=True)),
            0,
            [Axis(stop - start, step, 0) for (start, stop), step in zip(box, steps, strict=True)],
        )
        for box in boxes
    ]


def _around(box: Box, hole: Box) -> Iterator[Box]:
    if (part := overlap(box, hole)) is None:
        yield box
        return
    for axis, ((start, stop), (first, last)) in enumerate(zip(box, part, strict=True)):
        for rest in ((start, first), (last, stop)):
            if rest[0] < rest[1]:
                yield (*part[:axis], rest, *box[axis + 1 :])


def volume(boxes: Sequence[Box]) -> int:
    """How many elements lie in at least one of the boxes."""
    if not boxes or not boxes[0]:
        return int(bool(boxes))
    waiting, total = sorted(set(boxes), reverse=True), 0
    cuts, crossing = sorted({end for box in waiting for end in box[0]}), list[Box]()
    for start, stop in itertools.pairwise(cuts):
        crossing = [box for box in crossing if box[0][1] > start]
        while waiting and waiting[-1][0][0] <= start:
            crossing.append(waiting.pop())
        total += (stop - start) * volume([box[1:] for box in crossing])
    return total


def covered(links: Sequence[BlockLink], count: int) -> int:
    """How many elements of a block the links' places here reach."""
    shape = shared_shape(links, count)
    return volume([box for link in links for box, _ in as_boxes(link, shape)])
