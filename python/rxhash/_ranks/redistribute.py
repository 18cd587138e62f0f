"""Digests of tensors whose shards are not runs of leaves, or whose scheme is serial.

Each tensor gets an owner, which receives it a bounded piece at a time and hashes it in order.
"""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from .. import _native
from .._hashing.delivery import deliver
from .._hashing.digests import TensorHasher
from .._hashing.pieces import Piece, batches
from .._hashing.workers import Workers
from .._tensor.base import Tensor
from .._tensor.mosaic import Grid, Mosaic, Tile
from .collectives import Ranks
from .layout import Whole

#: The most that a rank receives in one round.
ROUND = 16 << 20


class _Received(Tensor):
    """The part of a tile's bytes that one round brought."""

    __slots__ = ("data", "first")

    def __init__(self, first: int, data: bytes) -> None:
        self.first, self.data = first, memoryview(data)

    def read(self, start: int, stop: int) -> memoryview:
        return self.data[start - self.first : stop - self.first]


def spread(sizes: Sequence[int], ranks: int) -> list[list[int]]:
    """Deal out the numbers of items so that each rank gets about as many bytes."""
    shares, loads = [list[int]() for _ in range(ranks)], [(0, rank) for rank in range(ranks)]
    for number in sorted(range(len(sizes)), key=lambda number: -sizes[number]):
        load, rank = loads[0]
        heapq.heapreplace(loads, (load + sizes[number], rank))
        shares[rank].append(number)
    return shares


def redistribute(
    team: Ranks,
    work: Workers,
    scheme: str,
    wholes: Sequence[Whole],
    tensors: Sequence[Tensor],
    local: dict[tuple[str, Tile], Tensor],
) -> Callable[[], list[_native.Row]]:
    """Run the rounds. The result gives the digests of the tensors that this rank owns."""
    shares = spread([whole.nbytes for whole in wholes], team.size)
    slots = {number: slot for slot, number in enumerate(shares[team.rank])}
    # One rank may be the source for every owner in a round, so large groups take smaller pieces.
    size = max(min(ROUND, 4 * ROUND // team.size) // _native.LEAF, 1) * _native.LEAF
    plans = [
        batches([Piece(n, tensors[n], 0, tensors[n].nbytes) for n in share], size, 1) for share in shares
    ]
    own_tiles = [[tile for tile, ranks in whole.holders.items() if ranks[0] == team.rank] for whole in wholes]
    hasher: TensorHasher | None = None
    arrived: tuple[Sequence[Piece], list[Any]] = ((), [])

    def hash_what_arrived() -> TensorHasher:
        nonlocal hasher
        hasher = hasher or TensorHasher(scheme, [tensors[number] for number in slots])
        tiles: dict[int, list[tuple[Tile, Tensor]]] = {}
        for number, tile, first, data in itertools.chain(*arrived[1]):
            tiles.setdefault(number, []).append((tile, _Received(first, data)))
        pieces = [
            Piece(slots[n], Mosaic(*wholes[n][:4], tiles[n]), start, stop) for n, _, start, stop in arrived[0]
        ]
        deliver(pieces, hasher, work)
        return hasher

    def message(batch: Sequence[Piece]) -> list[Any]:
        parts = []
        for number, _, start, stop in batch:
            whole = wholes[number]
            for tile in own_tiles[number]:
                if met := list(Grid(whole.shape, whole.nbytes).overlaps(tile, start, stop)):
                    first, last = met[0][3], met[-1][4]
                    parts.append((number, tile, first, bytes(local[whole.name, tile].read(first, last))))
        return parts

    work.expect(sum(tensors[number].nbytes for number in slots))
    for this_round in itertools.zip_longest(*plans, fillvalue=list[Piece]()):

        def step(planned: Sequence[Sequence[Piece]] = this_round) -> list[Any]:
            hash_what_arrived()  # Inside the step, so that its errors reach the other ranks too.
            return list(map(message, planned))

        arrived = this_round[team.rank], team.exchange(step)
    return lambda: hash_what_arrived().finish(work).rows()
