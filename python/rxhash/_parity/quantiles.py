"""Exact quantiles of more numbers than should be in memory at once."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

import numpy as np

from .._tensor.numbers import Array

#: Up to this many numbers are simply put in one array.
FEW = 1 << 19
_DIGIT = 16

#: Gives the same chunks of float64 at each call. None of the numbers is negative or NaN.
Chunks: TypeAlias = Callable[[], Iterable[Array]]


def _at_ranks(chunks: Chunks, ranks: Sequence[int]) -> Array:
    """The numbers that sorting would put at these indices.

    Such numbers sort as their bits do, so each pass finds 16 more bits of each by counting.
    """
    prefixes, within = [0] * len(ranks), list(ranks)
    for shift in range(64 - _DIGIT, -1, -_DIGIT):
        counts = {prefix: np.zeros(1 << _DIGIT, np.int64) for prefix in prefixes}
        for chunk in chunks():
            bits = chunk.view(np.int64) >> shift
            known = bits >> _DIGIT
            for prefix, tally in counts.items():
                found = np.bincount(bits[known == prefix] - (prefix << _DIGIT))
                tally[: len(found)] += found
        for at, prefix in enumerate(prefixes):
            digit = int(np.searchsorted(counts[prefix].cumsum(), within[at], "right"))
            within[at] -= int(counts[prefix][:digit].sum())
            prefixes[at] = prefix << _DIGIT | digit
    return np.array(prefixes, np.uint64).view(np.float64)


def quantiles(chunks: Chunks, count: int, levels: Sequence[float]) -> list[float]:
    """What `np.quantile` gives for all `count` numbers."""
    if count <= FEW:
        return list(map(float, np.quantile(np.concatenate(list(chunks())), levels, overwrite_input=True)))
    places = [(count - 1) * level for level in levels]
    ranks = [min(int(place) + step, count - 1) for place in places for step in (0, 1)]
    neighbours = _at_ranks(chunks, ranks).reshape(-1, 2)
    return [float(np.quantile(pair, place % 1)) for pair, place in zip(neighbours, places, strict=True)]
