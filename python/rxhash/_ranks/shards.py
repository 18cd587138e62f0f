"""The two ways to hash a sharded tensor: by its rows where they lie, or after its shards have been moved."""

from __future__ import annotations

import bisect
import hashlib
import heapq
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from .. import _native
from .._hashing.delivery import deliver
from .._hashing.digests import TensorHasher, leaf_digests
from .._hashing.workers import Piece, Workers, batches
from .._tensor.base import Tensor
from .._tensor.mosaic import ByteGrid, Mosaic, Tile
from .collectives import Ranks
from .opening import GlobalTensor

# Computes `tree` digests of tensors that are sharded by rows, without gathering the weights.
#
# Each rank holds one range of such a tensor's bytes, and hashes the leaves that lie inside it. The bytes
# before its first leaf boundary, its head, go to the rank on which that leaf starts. So less than one leaf
# moves for each boundary between shards.

LEAF = _native.LEAF


class ByteRange(NamedTuple):
    """The bytes of a tensor that make up one shard."""

    start: int
    stop: int
    #: The ranks that hold it. The first rank's bytes go into the digest, and the others are replicas.
    ranks: list[int]
    #: On those ranks, this is a tensor that has the bytes, and `offset` is where they start in it.
    tensor: Tensor | None = None
    offset: int = 0


class _Head(NamedTuple):
    """The first bytes of a shard, which belong to a leaf that starts in an earlier shard."""

    number: int
    earlier_start: int
    start: int
    data: bytes


class _Leaves(NamedTuple):
    """The digests of the leaves that start in one shard of the tensor with that number."""

    number: int
    start: int
    digests: bytes


class RowDigests:
    """Hashes row-sharded tensors. Every rank calls `exchange`, and then `rows` gives its share of the digests.

    `tensors` describe the global tensors. Each has a list in `shards`, which covers its bytes in order.
    """

    def __init__(
        self, ranks: Ranks, workers: Workers, tensors: Sequence[Tensor], shards: Sequence[list[ByteRange]]
    ) -> None:
        self._ranks, self._workers, self._tensors, self._shards = ranks, workers, tensors, shards
        self._own = [(n, shard) for n, own in enumerate(shards) for shard in own if shard.tensor is not None]
        self._leaves: dict[int, bytearray] = {}
        self._tails: dict[int, bytes] = {}
        self._received: list[list[_Leaves]] = []
        #: A digest of each local shard that has replicas, by its tensor's number and its start.
        self.replicas: dict[tuple[int, int], bytes] = {}

    def exchange(self) -> None:
        if self._tensors:
            heads = self._ranks.exchange(self._hash_inner_leaves)
            self._received = self._ranks.exchange(lambda: self._close_leaves(heads))

    def _hash_inner_leaves(self) -> list[list[_Head]]:
        """Hash the leaves that lie wholly on this rank, and return the heads to send to each rank."""
        pieces, heads = [], [list[_Head]() for _ in range(self._ranks.size)]
        for slot, (number, shard) in enumerate(self._own):
            assert shard.tensor is not None
            first = min(-(-shard.start // LEAF) * LEAF, shard.stop)
            last = (
                shard.stop
                if shard.stop == self._tensors[number].nbytes
                else max(shard.stop // LEAF * LEAF, first)
            )
            pieces.append(
                Piece(
                    slot, shard.tensor, shard.offset + first - shard.start, shard.offset + last - shard.start
                )
            )
        self._workers.expect(sum(piece.stop - piece.start for piece in pieces))
        self._leaves = leaf_digests(pieces, self._workers)
        for (slot, tensor, first, last), (number, shard) in zip(pieces, self._own, strict=True):
            head = bytes(tensor.read(shard.offset, first))
            self._tails[slot] = bytes(tensor.read(last, shard.offset + shard.stop - shard.start))
            if len(shard.ranks) > 1:
                self.replicas[number, shard.start] = hashlib.sha256(
                    head + self._leaves[slot] + self._tails[slot]
                ).digest()
            if head and shard.ranks[0] == self._ranks.rank:
                leaf_start, shards = shard.start // LEAF * LEAF, self._shards[number]
                opener = shards[bisect.bisect_right(shards, leaf_start, key=lambda each: each.start) - 1]
                heads[opener.ranks[0]].append(_Head(number, opener.start, shard.start, head))
        return heads

    def _close_leaves(self, heads: list[list[_Head]]) -> list[list[_Leaves]]:
        """Hash the leaves that cross into later shards, and address all leaves to the rank that finishes."""
        endings: dict[tuple[int, int], bytes] = {}
        for number, opener, _, head in sorted(each for own in heads for each in own):
            endings[number, opener] = endings.get((number, opener), b"") + head
        messages = [list[_Leaves]() for _ in range(self._ranks.size)]
        for slot, (number, shard) in enumerate(self._own):
            if shard.ranks[0] == self._ranks.rank:
                if tail := self._tails[slot]:
                    self._leaves[slot] += hashlib.sha256(
                        tail + endings.get((number, shard.start), b"")
                    ).digest()
                messages[number % self._ranks.size].append(
                    _Leaves(number, shard.start, bytes(self._leaves[slot]))
                )
        return messages

    def rows(self) -> list[_native.Row]:
        """The digests of the tensors that this rank was given to finish."""
        leaves: dict[int, list[bytes]] = {}
        for number, _, digests in sorted(each for own in self._received for each in own):
            leaves.setdefault(number, []).append(digests)
        hasher = TensorHasher("tree", [self._tensors[number] for number in leaves])
        for slot, (number, parts) in enumerate(leaves.items()):
            whole = self._tensors[number]
            hasher.take_leaves(Piece(slot, whole, 0, whole.nbytes), b"".join(parts))
        return hasher.finish(self._workers).rows()


# Hashes sharded tensors that `rows` can't: their shards interleave, or their scheme is serial.
#
# Each tensor gets an owner, which receives it a bounded piece at a time and hashes it in order.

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
