"""Says which part of a tensor differs, and what is there now. Importing this module loads NumPy."""

from __future__ import annotations

import functools
import itertools
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from .. import _native
from .._base.dtypes import BITS
from .._hashing.workers import Workers
from .._tensor.base import PIECE, Tensor
from .._tensor.views import Outline, Strided
from . import contents
from .findings import Where

Runs = list[tuple[int, int]]
#: A sample takes this many elements from each cell of a long row.
_WINDOW = 256
#: `Finding.where` lists at most this many runs of indices.
_MOST_RUNS = 64
_MOST_SHARDS = 64
#: So many elements at the ends of some rows may be equal by chance.
_BY_CHANCE = 3
#: A part's origin is looked for by this many bytes, and where all differs only this many elements away.
_PROBE, _NEAR = 32, 4096
_EXPERTS = re.compile(r"expert|moe|(^|\.)w(1?3|2)_weight")


class Location(NamedTuple):
    """What the core has found. The shape is the tensor's or, where its elements are no whole bytes, that of those."""

    shape: tuple[int, ...]
    width: int
    #: None if a sample has shown that it differs everywhere.
    differing: int | None
    flat: tuple[int, int]
    runs: list[Runs]
    map: list[str]
    is_zeros: bool = False
    has_same_elements: bool = False
    has_same_nibbles: bool = False

    @property
    def box(self) -> Runs:
        return [(runs[0][0], runs[-1][1]) for runs in self.runs]

    @property
    def is_everywhere(self) -> bool:
        return self.box == [(0, length) for length in self.shape] and "." not in "".join(self.map)


def _elements_of(tensor: Tensor) -> tuple[tuple[int, ...], int]:
    bits = BITS.get(tensor.dtype, 1)
    if bits % 8 == 0:
        return tensor.shape or (1,), bits // 8
    row, odd = divmod(tensor.nbytes, math.prod(tensor.shape[:-1]))
    return (tensor.nbytes,) if odd else (*tensor.shape[:-1], row), 1


@functools.lru_cache(256)
def _samples(rows: int, columns: int) -> Runs:
    """Some elements of each cell of the map, with the first and the last."""
    down, across = _native.MAP
    windows = [(0, columns)]
    if columns > 2 * across * _WINDOW:
        starts = [-(-cell * columns // across) for cell in range(across)] + [columns - _WINDOW]
        windows = [(start, start + _WINDOW) for start in starts]
    chosen = {min(-(-band * rows // down), rows - 1) for band in range(down - 1)} | {rows - 1}
    return [(row * columns + start, row * columns + stop) for row in chosen for start, stop in windows]


def _part(tensor: Tensor, start: int, stop: int) -> _native.Span:
    span = tensor.span(start, stop)
    return tensor.read(start, stop) if span is None else span


def locate(ours: Tensor, theirs: Tensor, workers: Workers, weighs: bool = False) -> Location | None:
    """For tensors of one length, by the actual one's elements. It is None if they are equal.

    `weighs` asks whether they hold the same elements, which always takes a look at all.
    """
    shape, width = _elements_of(theirs)
    count = math.prod(shape)

    def add(locator: _native.Locator, ranges: Iterable[tuple[int, int]]) -> None:
        parts = [
            (a, _part(ours, a * width, b * width), _part(theirs, a * width, b * width)) for a, b in ranges
        ]
        locator.add(parts, (workers.threads, None))

    if not weighs and count > _NEAR:
        add(sample := _native.Locator(shape, width, False), _samples(count // shape[-1], shape[-1]))
        if sample.is_everywhere():
            return Location(shape, width, None, (0, count), [[(0, length)] for length in shape], [])
    locator = _native.Locator(shape, width, weighs)
    is_in_place = all(each.span(0, each.nbytes) is not None for each in (ours, theirs))
    step = count if is_in_place else PIECE // 16
    for start in range(0, count, step):
        add(locator, [(start, min(start + step, count))])
    found = Location(shape, width, *locator.location())
    return found if found.differing else None


def _narrowed_axes(found: Location) -> list[int]:
    """The axes of which only some indices differ. Sparse changes miss some by chance, but leave no wide gap."""
    marked = [sum(stop - start for start, stop in runs) for runs in found.runs]
    is_sparse = 2 * (found.differing or 0) < math.prod(marked)
    axes = []
    for axis, (length, runs) in enumerate(zip(found.shape, found.runs, strict=True)):
        ends = [0, *itertools.chain(*runs), length]
        gap = max(start - stop for stop, start in zip(ends[::2], ends[1::2], strict=True))
        if gap and not (is_sparse and 2 * marked[axis] > length and 8 * gap <= length):
            axes.append(axis)
    return axes


def _along(found: Location, axis: int, name: str) -> Where:
    runs, length, rank = found.runs[axis], found.shape[axis], len(found.shape)
    part = {rank - 1: "columns", max(rank - 2, 0): "rows"}.get(axis, "slices") if rank > 1 else "run"
    if rank > 2 and not axis and _EXPERTS.search(name):
        part = "experts"
    where: Where = {"part": part, "axis": axis, "ranges": list(map(list, runs[:_MOST_RUNS]))}
    size = runs[0][1] - runs[0][0]
    if (
        len(runs) == 1
        and size > 1
        and length % size == runs[0][0] % size == 0
        and length <= _MOST_SHARDS * size
    ):
        where["shard"] = [runs[0][0] // size, length // size]
    return where


def _shape_of_damage(found: Location, name: str) -> Where:
    differing = found.differing
    if differing == 1:
        return {"part": "element"}
    if differing is None:
        return {"part": "everywhere"}
    volume = math.prod(stop - start for start, stop in found.box)
    run = found.flat[1] - found.flat[0]
    axes = _narrowed_axes(found)
    is_dense = 2 * differing > run
    is_all = found.is_everywhere and not found.is_zeros and run > 0.95 * volume
    if is_dense and not is_all and run < volume - min(_BY_CHANCE, found.shape[-1] // 16):
        return {"part": "run"}
    if found.is_everywhere:
        return {"part": "everywhere"}
    if len(found.shape) == 1:
        found = found._replace(runs=[[found.flat]])
        return _along(found, 0, name) if is_dense else {"part": "scattered"}
    if len(axes) == 1:
        return _along(found, axes[0], name)
    return {"part": "block" if axes and 2 * differing > volume else "scattered"}


def _occurrences(
    tensor: Tensor, probe: bytes, within: tuple[int, int], width: int, workers: Workers
) -> Iterator[int]:
    for first, last in contents.pieces(*within, unit=16):
        span = _part(tensor, first, min(last + len(probe) - width, within[1]))
        yield from ((first + at) // width for at in _native.find(span, probe, width, (workers.threads, None)))


def _view(tensor: Tensor, first: int, axes: Sequence[tuple[int, int]], width: int) -> Tensor:
    sizes = tuple(size for size, _ in axes)
    outline = Outline(tensor.name, tensor.dtype, sizes, math.prod(sizes) * width)
    return Strided(
        tensor, outline, first * width, [*((size, step * width) for size, step in axes), (width, 1)]
    )


def _origin(ours: Tensor, theirs: Tensor, found: Location, is_flat: bool, workers: Workers) -> Where:
    """Where the expected tensor has all that the damaged part holds now, if it has that at one distance."""
    width, count = found.width, math.prod(found.shape)
    steps = [math.prod(found.shape[axis + 1 :]) for axis in range(len(found.shape))]
    axes = [(stop - start, step) for (start, stop), step in zip(found.box, steps, strict=True)]
    first = sum(start * step for (start, _), step in zip(found.box, steps, strict=True))
    if is_flat:
        first, axes = found.flat[0], [(found.flat[1] - found.flat[0], 1)]
    # A shift leaves something else at one end, so the probe is from the middle.
    length = min(axes[-1][0], _PROBE // width)
    middle = first + sum(size // 2 * step for size, step in axes[:-1]) + (axes[-1][0] - length) // 2
    probe = bytes(theirs.read(middle * width, (middle + length) * width))
    if len(set(probe)) < 4 or length < 4:
        return {}
    reach = _NEAR if found.is_everywhere else count
    within = max(middle - reach, 0) * width, min(middle + reach, count) * width
    for at in itertools.islice(_occurrences(ours, probe, within, width, workers), 8):
        distance, start, own = at - middle, first, axes
        if is_flat:
            start = max(first, -distance)
            own = [(min(found.flat[1], count - distance) - start, 1)]
        end = start + distance + sum((size - 1) * step for size, step in own)
        if not distance or start + distance < 0 or end >= count or 2 * own[0][0] < axes[0][0]:
            continue
        if contents.same_bytes(_view(ours, start + distance, own, width), _view(theirs, start, own, width)):
            source = list(map(int, np.unravel_index(start + distance, found.shape)))
            apart = (abs(at - low) >= high - low for at, (low, high) in zip(source, found.box, strict=True))
            if abs(distance) >= axes[0][0] if is_flat else any(apart):
                return {"holds": "copy", "from": source}
            return {"holds": "shifted", "by": -distance}
    return {}


def describe(
    ours: Tensor, theirs: Tensor, found: Location, may_be_displaced: bool, workers: Workers
) -> Where:
    """The value of `Finding.where`."""
    if not theirs.shape:
        return {"part": "everywhere", "box": [], "differing": 1}
    where = _shape_of_damage(found, theirs.name)
    where |= {"box": list(map(list, found.box)), "differing": found.differing}
    if where["part"] == "run":
        where["bytes"] = [each * found.width for each in found.flat]
    if where["part"] != "everywhere":
        where["map"] = found.map
    if found.is_zeros:
        return where | {"holds": "zeros"}
    if (
        may_be_displaced
        and where["part"] not in ("element", "scattered")
        and BITS.get(theirs.dtype, 1) % 8 == 0
    ):
        return where | _origin(ours, theirs, found, where["part"] in ("run", "everywhere"), workers)
    return where


def parting(ours: Tensor, theirs: Tensor, workers: Workers) -> Where | None:
    """For sequences of unequal length, such as token ids: the index from which they differ."""
    shapes = ours.shape, theirs.shape
    if BITS.get(ours.dtype, 1) % 8 or any(not each or math.prod(each) != each[-1] for each in shapes):
        return None
    first = min(each[-1] for each in shapes)
    if first:
        width = BITS[ours.dtype] // 8
        found = locate(_view(ours, 0, [(first, 1)], width), _view(theirs, 0, [(first, 1)], width), workers)
        first = found.flat[0] if found else first
    return {"part": "tail", "box": [[first, max(each[-1] for each in shapes)]], "differing": None}
