"""Works out the whole model from what each rank holds, and checks that replicas agree.

A model has tens of layouts and may have thousands of ranks, so nothing is done for each tensor of each rank.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from .._base.text import listed, quoted
from .._errors import FormatError, MismatchError
from .._tensor.mosaic import Tile, tiles_exactly
from .._tensor.views import Outline


class TensorOnRank(NamedTuple):
    """A tensor without its name, as one rank describes it to the others."""

    dtype: str
    #: The whole shape, or the local one if `axis` is set.
    shape: tuple[int, ...]
    nbytes: int
    from_numpy: bool
    tiles: tuple[Tile, ...]
    #: The axis on which the ranks' plain tensors are joined.
    axis: int | None = None


class Roster(NamedTuple):
    """A rank's names, each with a position in that rank's list of layouts. Most ranks have the same roster."""

    kinds: dict[str, int]
    aliases: dict[str, str]


class GlobalTensor(NamedTuple):
    """One tensor of the whole model, with the ranks that hold its parts."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    nbytes: int
    from_numpy: bool
    #: Each tile, with the ranks that hold it. The first rank's bytes are hashed, and the others are replicas.
    #: Tensors of one layout share this very dict.
    holders: dict[Tile, list[int]]

    def outline(self) -> Outline:
        return Outline(self.name, self.dtype, self.shape, self.nbytes, self.from_numpy)


def _join(name: str, on_ranks: dict[int, TensorOnRank], axis: int) -> GlobalTensor:
    """The tensor that the ranks' plain shards make when they are joined on an axis, in rank order."""
    first = next(iter(on_ranks.values()))
    rest = {(each.dtype, each.axis, each.shape[:axis], each.shape[axis + 1 :]) for each in on_ranks.values()}
    if len(rest) > 1:
        shapes = ", ".join(
            f"{each.dtype} {list(each.shape)}" for each in itertools.islice(on_ranks.values(), 8)
        )
        raise FormatError(
            f"The shards of {quoted(name)} don't add up on axis {axis}: the ranks hold {shapes}. "
            "Check shards=."
        )
    holders, length = {}, 0
    for rank, on_rank in on_ranks.items():
        if on_rank.nbytes:
            holders[
                Tile(tuple(length * (each == axis) for each in range(len(first.shape))), on_rank.shape)
            ] = [rank]
        length += on_rank.shape[axis]
    shape = (*first.shape[:axis], length, *first.shape[axis + 1 :])
    return GlobalTensor(
        name, first.dtype, shape, sum(each.nbytes for each in on_ranks.values()), first.from_numpy, holders
    )


def _global_tensor(name: str, on_ranks: dict[int, TensorOnRank]) -> GlobalTensor:
    first = next(iter(on_ranks.values()))
    if first.axis is not None:
        return _join(name, on_ranks, first.axis)
    if other := next(
        (each for each in on_ranks.values() if (*each[:2], each.axis) != (*first[:2], None)), None
    ):
        raise FormatError(
            f"Tensor {quoted(name)} is {first.dtype} {list(first.shape)} on one rank and "
            f"{other.dtype} {list(other.shape)} on "
            "another. If the ranks hold shards of it, name its axis in shards=."
        )
    holders: dict[Tile, list[int]] = {}
    for rank, on_rank in on_ranks.items():
        for tile in on_rank.tiles:
            holders.setdefault(tile, []).append(rank)
    if not tiles_exactly(first.shape, list(holders)):
        raise FormatError(
            f"The shards of {quoted(name)} don't add up to {list(first.shape)}. Pass a group that has "
            "all its ranks."
        )
    return GlobalTensor(name, first.dtype, first.shape, first.nbytes, first.from_numpy, holders)


def global_tensors(
    rosters: Sequence[tuple[Roster, list[int]]], layouts: Sequence[Sequence[TensorOnRank]]
) -> tuple[list[GlobalTensor], dict[str, str]]:
    """The model's tensors and aliases. Each roster comes with its ranks, and each rank has a list of `layouts`.

    All ranks get the same result or error.
    """
    aliases = {alias: name for roster, _ in rosters for alias, name in roster.aliases.items()}
    places: dict[str, list[tuple[int, int]]] = {}
    for number, ((kinds, own), ranks) in enumerate(rosters):
        for name, kind in kinds.items():
            if name not in aliases:
                places.setdefault(name, []).append((number, kind))
        # A rank can't see that its empty shards are tied, so those are not held against it.
        odd = [
            name
            for name in aliases
            if name in kinds and any(layouts[rank][kinds[name]].nbytes for rank in ranks)
        ]
        odd = odd or [alias for alias, name in own.items() if aliases[alias] != name]
        if odd:
            raise MismatchError(
                f"Tensor {quoted(odd[0])} is tied to {quoted(aliases[odd[0]])} on some ranks only.", names=odd
            )
    solved: dict[Hashable, GlobalTensor] = {}
    tensors = []
    for name, where in places.items():
        key = tuple(where)
        if key not in solved:
            on_ranks = {rank: layouts[rank][kind] for number, kind in where for rank in rosters[number][1]}
            solved[key] = _global_tensor(name, dict(sorted(on_ranks.items())))
        tensors.append(GlobalTensor(name, *solved[key][1:]))
    return tensors, aliases


def require_agreement(claims: Sequence[tuple[str, Mapping[int, Hashable]]], global_ranks: list[int]) -> None:
    """Raise `MismatchError` if replicas differ, and blame the ranks that differ from the majority.

    Each claim is about one part of a tensor. It has the tensor's name, and each holder's digest of that part.
    """
    blamed: dict[int, list[str]] = {}
    undecided: dict[tuple[int, ...], list[str]] = {}
    for name, found in claims:
        value, count = Counter(found.values()).most_common(1)[0]
        if 2 * count <= len(found):
            undecided.setdefault(tuple(sorted(global_ranks[rank] for rank in found)), []).append(name)
            continue
        for rank, each in found.items():
            if each != value:
                blamed.setdefault(global_ranks[rank], []).append(name)
    if not (blamed or undecided):
        return
    lines = ["The replicas disagree."]
    for rank, names in sorted(blamed.items())[:8]:
        lines.append(f"Rank {rank} differs from the majority in {listed(sorted(set(names)))}.")
    if len(blamed) > 8:
        lines.append(f"So do {len(blamed) - 8:,} more ranks.")
    for holders, names in sorted(undecided.items())[:8]:
        which = ", ".join(map(str, holders[:8])) + (" and more" if len(holders) > 8 else "")
        lines.append(
            f"Ranks {which} differ in {listed(sorted(set(names)))}, with no majority to say which is right."
        )
    names = sorted(set(itertools.chain(*undecided.values(), *blamed.values())))
    raise MismatchError("\n".join(lines), names=names, ranks=sorted(blamed))
