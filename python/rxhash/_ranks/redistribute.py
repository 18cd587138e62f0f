"""Hashes sharded tensors that `rows` can't: their shards interleave, or their scheme is serial.

Each tensor gets an owner, which receives it a bounded piece at a time and hashes it in order.
"""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from .. import _native
from .._hashing.delivery import deliver
from .._hashing.digests import TensorHasher
from .._hashing.workers import Piece, Workers, batches
from .._tensor.base import Tensor
from .._tensor.mosaic import ByteGrid, Mosaic, Tile
from .collectives import Ranks
from .layout import GlobalTensor

#: The most that a rank receives in one round.
ROUND = 16 << 20


class _TileBytes(NamedTuple):
    """A message with some bytes of one tile, from its byte `first` on. `number` says of which tensor."""

    number: int
    tile: Tile
    first: int
    data: bytes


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
    ranks: Ranks,
    workers: Workers,
    scheme: str,
    sharded: Sequence[GlobalTensor],
    local: dict[tuple[str, Tile], Tensor],
) -> Callable[[], list[_native.Row]]:
    """Send each tensor to its owner, and return a function that gives the digests of those owned here.

    The caller runs that function inside its next collective, so that an error in it reaches every rank.
    """
    tensors = [tensor.outline() for tensor in sharded]
    shares = spread([tensor.nbytes for tensor in sharded], ranks.size)
    slots = {number: slot for slot, number in enumerate(shares[ranks.rank])}
    # One rank may be the source for every owner in a round, so large groups take smaller pieces.
    size = max(min(ROUND, 4 * ROUND // ranks.size) // _native.LEAF, 1) * _native.LEAF
    batches_by_owner = [
        batches([Piece(n, tensors[n], 0, tensors[n].nbytes) for n in share], size, 1) for share in shares
    ]
    own_tiles = [
        [tile for tile, holders in tensor.holders.items() if holders[0] == ranks.rank] for tensor in sharded
    ]
    hasher: TensorHasher | None = None
    arrived: tuple[Sequence[Piece], list[list[_TileBytes]]] = ((), [])

    def hash_what_arrived() -> TensorHasher:
        nonlocal hasher
        hasher = hasher or TensorHasher(scheme, [tensors[number] for number in slots])
        tiles: dict[int, list[tuple[Tile, Tensor]]] = {}
        for number, tile, first, data in itertools.chain(*arrived[1]):
            tiles.setdefault(number, []).append((tile, _Received(first, data)))
        pieces = [
            Piece(slots[n], Mosaic(*sharded[n][:4], tiles[n]), start, stop)
            for n, _, start, stop in arrived[0]
        ]
        deliver(pieces, hasher, workers)
        return hasher

    def message(batch: Sequence[Piece]) -> list[_TileBytes]:
        parts = []
        for number, _, start, stop in batch:
            tensor = sharded[number]
            for tile in own_tiles[number]:
                if met := list(ByteGrid(tensor.shape, tensor.nbytes).overlaps(tile, start, stop)):
                    first, last = met[0][3], met[-1][4]
                    parts.append(
                        _TileBytes(number, tile, first, bytes(local[tensor.name, tile].read(first, last)))
                    )
        return parts

    workers.expect(sum(tensors[number].nbytes for number in slots))
    for this_round in itertools.zip_longest(*batches_by_owner, fillvalue=list[Piece]()):

        def step(batch_by_owner: Sequence[Sequence[Piece]] = this_round) -> list[list[_TileBytes]]:
            hash_what_arrived()  # This is part of the step, so that its errors reach the other ranks too.
            return list(map(message, batch_by_owner))

        arrived = this_round[ranks.rank], ranks.exchange(step)
    return lambda: hash_what_arrived().finish(workers).rows()
