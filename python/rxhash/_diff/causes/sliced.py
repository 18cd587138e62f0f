"""The actual tensor is one block of the expected one, such as one rank's shard."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from ..._base.dtypes import BITS
from ..._tensor.base import Tensor
from ..._tensor.views import part_of
from . import axes
from .examination import ExaminedPair, Explanation

#: The most shards that are tried, and the most other places.
_MAX_SHARDS, _MAX_PLACES = 1024, 8


def explain(pair: ExaminedPair) -> Explanation | None:
    old, new = pair.ours.entry.shape, pair.theirs.entry.shape
    cut = axes.resized_axes(pair)
    if not cut or any(new[axis] > old[axis] for axis in cut) or (source := axes.source_of(pair)) is None:
        return None
    for starts in _places(pair, source, cut):
        guess = source
        for axis, start in zip(cut, starts, strict=True):
            guess = part_of(guess, source.name, axis, start, new[axis])
        if pair.confirms(guess, pair.theirs, is_likely=False):
            places = (
                f"{_describe(start, new[axis], old[axis])} on axis {axis}"
                for axis, start in zip(cut, starts, strict=True)
            )
            return (
                axes.explained(pair, "sliced", " and ".join(places)) if axes.is_distinctive(guess) else None
            )
    return None


def _places(pair: ExaminedPair, source: Tensor, cut: list[int]) -> Iterator[tuple[int, ...]]:
    """Where the block may start on each axis that was cut."""
    old, new = source.shape, pair.theirs.entry.shape
    shards = (
        dict.fromkeys([*range(0, old[axis] - new[axis], new[axis])[:_MAX_SHARDS], old[axis] - new[axis]])
        for axis in cut
    )
    yield from itertools.islice(itertools.product(*shards), _MAX_SHARDS)
    axis, theirs = cut[0], pair.theirs.data
    if len(cut) > 1 or theirs is None or old[axis] > axes.MAX_SLICES:
        return
    whole, part, at = axes.line(source, axis, 0), axes.line(theirs, axis, 0), -1
    for _ in range(_MAX_PLACES):
        if (at := whole.find(part, at + 1)) < 0:
            return
        yield (at * 8 // BITS[source.dtype],)


def _describe(start: int, size: int, length: int) -> str:
    if length % size == start % size == 0:
        return f"shard {start // size} of {length // size}"
    return f"slice {start}:{start + size}"
