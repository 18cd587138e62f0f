"""Counts the values of a sharded model where they lie, so that none of them moves between ranks."""

from __future__ import annotations

from typing import NamedTuple

from .._base.extras import Extra
from .._hashing.statistics import ValueCounts, can_survey, survey_group
from .._hashing.workers import Workers
from .._ranks.serving import AllRanks, Joined
from .._tensor.base import Tensor
from .._tensor.mosaic import Tile
from .._tensor.source import Group
from .._tensor.views import Outline


class _RankCounts(NamedTuple):
    #: By the tensor's name and the part of it. A buffer has no parts.
    parts: dict[tuple[str, Tile | None], ValueCounts]
    buffers: list[Outline]
    extras: dict[str, Extra]


def _count_here(joined: Joined, workers: Workers) -> _RankCounts:
    buffers = joined.group.buffers
    held: dict[tuple[str, Tile | None], Tensor] = {(each.name, None): each for each in buffers}
    for name, tiles in joined.tiles.items():
        for tile, data in tiles:
            held[name, tile] = data
    held = {part: data for part, data in held.items() if can_survey(data.dtype)}
    workers.expect(sum(each.nbytes for each in held.values()))
    results = survey_group(Group(held.values()), workers, with_digests=False)
    parts = {part: counts._replace(zero_runs=()) for part, (counts, _) in zip(held, results, strict=True)}
    outlines = [Outline(each.name, each.dtype, each.shape, each.nbytes) for each in buffers]
    return _RankCounts(parts, outlines, joined.group.extras)


def count_on_all_ranks(
    team: AllRanks, joined: Joined, workers: Workers
) -> tuple[Group, dict[str, ValueCounts]]:
    """The whole model, and the figures of each of its tensors. Of several replicas, the worst counts."""
    worst: dict[tuple[str, Tile | None], ValueCounts] = {}
    buffers: dict[str, Outline] = {}
    extras: dict[str, Extra] = {}
    for rank in team.on_each_rank(lambda: _count_here(joined, workers)):
        for part, counts in rank.parts.items():
            worst[part] = max(
                worst.get(part, counts), counts
            )  # NaN is the first field, and infinity the next.
        for buffer in rank.buffers:
            if worst.get((buffer.name, None)) == rank.parts.get((buffer.name, None)):
                buffers[buffer.name] = buffer
        extras |= rank.extras
    counted = dict.fromkeys(joined.tiles, ValueCounts())
    for (name, _), counts in worst.items():
        counted[name] = counted.get(name, ValueCounts()).plus(counts)
    return Group(joined.group.tensors, buffers.values(), extras, joined.group.aliases), counted
