"""What each rank holds, and the picture of the whole model that every rank draws from that."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

from .._base.text import listed, quoted
from .._errors import FormatError, MismatchError
from .._tensor.mosaic import Tile, tiles_exactly


class Holding(NamedTuple):
    """One rank's account of one tensor."""

    dtype: str
    #: The whole shape, or the local one if `axis` is set.
    shape: tuple[int, ...]
    nbytes: int
    from_numpy: bool
    tiles: list[Tile]
    #: The axis on which the ranks' plain tensors are joined.
    axis: int | None = None


class Whole(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]
    nbytes: int
    from_numpy: bool
    #: Each tile, with the ranks that hold it. The first is its source, and the others are replicas.
    holders: dict[Tile, list[int]]


def _join(name: str, holdings: dict[int, Holding], axis: int) -> Whole:
    first = next(iter(holdings.values()))
    rest = {(each.dtype, each.axis, each.shape[:axis], each.shape[axis + 1 :]) for each in holdings.values()}
    if len(rest) > 1:
        shapes = ", ".join(
            f"{each.dtype} {list(each.shape)}" for each in itertools.islice(holdings.values(), 8)
        )
        raise FormatError(
            f"The shards of {quoted(name)} don't add up on axis {axis}: the ranks hold {shapes}. "
            "Check shards=."
        )
    holders, length = {}, 0
    for rank, holding in holdings.items():
        if holding.nbytes:
            holders[
                Tile(tuple(length * (each == axis) for each in range(len(first.shape))), holding.shape)
            ] = [rank]
        length += holding.shape[axis]
    shape = (*first.shape[:axis], length, *first.shape[axis + 1 :])
    return Whole(
        name, first.dtype, shape, sum(each.nbytes for each in holdings.values()), first.from_numpy, holders
    )


def _whole(name: str, holdings: dict[int, Holding]) -> Whole:
    first = next(iter(holdings.values()))
    if first.axis is not None:
        return _join(name, holdings, first.axis)
    if other := next(
        (each for each in holdings.values() if (*each[:2], each.axis) != (*first[:2], None)), None
    ):
        raise FormatError(
            f"Tensor {quoted(name)} is {first.dtype} {list(first.shape)} on one rank and "
            f"{other.dtype} {list(other.shape)} on "
            "another. If the ranks hold shards of it, name its axis in shards=."
        )
    holders: dict[Tile, list[int]] = {}
    for rank, holding in holdings.items():
        for tile in holding.tiles:
            holders.setdefault(tile, []).append(rank)
    if not tiles_exactly(first.shape, list(holders)):
        raise FormatError(
            f"The shards of {quoted(name)} don't add up to {list(first.shape)}. Pass a group that has "
            "all its ranks."
        )
    return Whole(name, first.dtype, first.shape, first.nbytes, first.from_numpy, holders)


def survey(accounts: list[tuple[dict[str, Holding], dict[str, str]]]) -> tuple[list[Whole], dict[str, str]]:
    """From each rank's tensors and aliases. Every rank computes the same, errors included."""
    aliases = {alias: name for _, own in accounts for alias, name in own.items()}
    by_name: dict[str, dict[int, Holding]] = {}
    for rank, (holdings, own) in enumerate(accounts):
        for name, holding in holdings.items():
            if name not in aliases:
                by_name.setdefault(name, {})[rank] = holding
        # An empty shard shows no tie.
        odd = [name for name, holding in holdings.items() if name in aliases and holding.nbytes]
        if odd := odd or [alias for alias, name in own.items() if aliases[alias] != name]:
            raise MismatchError(
                f"Tensor {quoted(odd[0])} is tied to {quoted(aliases[odd[0]])} on some ranks only.", names=odd
            )
    return [_whole(name, holdings) for name, holdings in by_name.items()], aliases


def require_agreement(claims: list[tuple[str, Mapping[int, Any]]], global_ranks: list[int]) -> None:
    """Each claim is a tensor's name, and what each rank that holds one and the same part of it found."""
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
