"""Works out the whole model from what each rank holds, and checks that replicas agree."""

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
    """One tensor, as one rank describes it to the others."""

    dtype: str
    #: The whole shape, or the local one if `axis` is set.
    shape: tuple[int, ...]
    nbytes: int
    from_numpy: bool
    tiles: list[Tile]
    #: The axis on which the ranks' plain tensors are joined.
    axis: int | None = None


class GlobalTensor(NamedTuple):
    """One tensor of the whole model, with the ranks that hold its parts."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    nbytes: int
    from_numpy: bool
    #: Each tile, with the ranks that hold it. The first rank's bytes are hashed, and the others are replicas.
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
    reports: list[tuple[dict[str, TensorOnRank], dict[str, str]]],
) -> tuple[list[GlobalTensor], dict[str, str]]:
    """The model's tensors and aliases, from those of each rank. All ranks get the same result or error."""
    aliases = {alias: name for _, own in reports for alias, name in own.items()}
    by_name: dict[str, dict[int, TensorOnRank]] = {}
    for rank, (on_ranks, own) in enumerate(reports):
        for name, on_rank in on_ranks.items():
            if name not in aliases:
                by_name.setdefault(name, {})[rank] = on_rank
        # A rank can't see that its empty shards are tied, so those are not held against it.
        odd = [name for name, on_rank in on_ranks.items() if name in aliases and on_rank.nbytes]
        if odd := odd or [alias for alias, name in own.items() if aliases[alias] != name]:
            raise MismatchError(
                f"Tensor {quoted(odd[0])} is tied to {quoted(aliases[odd[0]])} on some ranks only.", names=odd
            )
    return [_global_tensor(name, on_ranks) for name, on_ranks in by_name.items()], aliases


def require_agreement(claims: Sequence[tuple[str, Mapping[int, Hashable]]], global_ranks: list[int]) -> None:
    """Raise `MismatchError` if replicas differ, and blame the ranks that differ from the majority.

    Each claim is about one part of a tensor. It has the tensor's name, and each holder's digest of that part.
    """
    blamed: dict[int, list[str]] = {}
    undecided = []
    for name, found in claims:
        value, count = Counter(found.values()).most_common(1)[0]
        if 2 * count <= len(found):
            undecided.append(name)
            continue
        for rank in (rank for rank, each in found.items() if each != value):
            blamed.setdefault(global_ranks[rank], []).append(name)
    if blamed or undecided:
        lines = [
            f"Rank {rank} differs from the majority in {listed(sorted(set(names)))}."
            for rank, names in sorted(blamed.items())[:8]
        ]
        lines += [f"So do {len(blamed) - 8:,} more ranks."] * (len(blamed) > 8)
        lines += [
            f"The ranks differ in {listed(sorted(set(undecided)))}, with no majority to say which is right."
        ] * bool(undecided)
        names = sorted({*undecided, *itertools.chain(*blamed.values())})
        raise MismatchError("\n".join(["The replicas disagree.", *lines]), names=names, ranks=sorted(blamed))
