"""The two ways to hash a sharded tensor: by its rows where they lie, or after its shards have been moved.

Both exchange in rounds of bounded size, so the memory that they take does not grow with the model.
"""

from __future__ import annotations

import hashlib
import heapq
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

from .. import _native
from .._hashing.delivery import deliver
from .._hashing.digests import TensorHasher, leaf_digests
from .._hashing.workers import Piece, Workers
from .._tensor.base import Tensor
from .._tensor.mosaic import ByteGrid, Mosaic, Tile
from .collectives import Ranks
from .opening import GlobalTensor

T = TypeVar("T")

LEAF = _native.LEAF
#: The most that a rank sends and receives in one round. It holds a few copies of that at a time.
ROUND = 16 << 20
#: What a message takes beyond its bytes.
_OVERHEAD = 256


class _Schedule(Generic[T]):
    """Puts messages in rounds. Every rank adds the same ones in the same order, and so gets the same rounds."""

    def __init__(self, ranks: int) -> None:
        self.rounds: list[list[T]] = []
        self._loads: Counter[tuple[int, int]] = Counter()
        #: For each rank, the first round in which it may still have room.
        self._open = [0] * ranks

    def add(self, message: T | None, nbytes: int, ranks: set[int], earliest: int = 0) -> int:
        """Return the round that has room on all these ranks. None stands for what concerns only other ranks."""
        cost = min(nbytes + _OVERHEAD, ROUND)
        at = max(earliest, *(self._open[rank] for rank in ranks))
        while True:
            full = [rank for rank in ranks if self._loads[at, rank] + cost > ROUND]
            if not full:
                break
            for rank in full:
                if self._open[rank] == at:
                    self._open[rank] += 1
            at += 1
        for rank in ranks:
            self._loads[at, rank] += cost
        while len(self.rounds) <= at:
            self.rounds.append([])
        if message is not None:
            self.rounds[at].append(message)
        return at


def _in_rounds(
    ranks: Ranks, count: int, messages: Callable[[int], list[list[T]]], take: Callable[[int, list[T]], None]
) -> Callable[[], None]:
    """Exchange each round's messages, and return a function that takes those of the last.

    What arrives is taken within the next collective, so that an error in that reaches every rank.
    """
    waiting: list[tuple[int, list[list[T]]]] = []

    def take_waiting() -> None:
        while waiting:
            number, by_sender = waiting.pop()
            take(number, list(itertools.chain(*by_sender)))

    for number in range(count):

        def step(number: int = number) -> list[list[T]]:
            take_waiting()
            return messages(number)

        waiting.append((number, ranks.exchange(step)))
    return take_waiting


# Computes `tree` digests of tensors whose shards are ranges of their bytes, without gathering the weights.
#
# Each rank hashes the leaves that lie inside its ranges. Their digests go to the rank that finishes the tensor,
# with the bytes before the first leaf and after the last. So one leaf moves for each boundary between ranges.

#: A tile that is several runs of bytes is hashed where it lies if they are at least this long.
_SHORTEST_RUN = 16 * LEAF
#: A longer range is cut, so that the digests of its leaves fit in a round.
LONGEST_RANGE = 4 << 30


class ByteRange(NamedTuple):
    """A run of a tensor's bytes that some ranks hold."""

    start: int
    stop: int
    #: The first rank's bytes go into the digest, and the others are replicas.
    ranks: list[int]
    #: On those ranks, this is a tensor that has the bytes, and `offset` is where they start in it.
    tensor: Tensor | None = None
    offset: int = 0

    def inner(self, nbytes: int) -> tuple[int, int]:
        """The part of it that is whole leaves of a tensor of that length."""
        first = min(-(-self.start // LEAF) * LEAF, self.stop)
        last = self.stop if self.stop == nbytes else max(self.stop // LEAF * LEAF, first)
        return first, last

    def parts(self) -> Iterator[ByteRange]:
        for start in range(self.start, self.stop, LONGEST_RANGE):
            stop = min(start + LONGEST_RANGE, self.stop)
            yield self._replace(start=start, stop=stop, offset=self.offset + start - self.start)


def _runs(tile: Tile, shape: tuple[int, ...]) -> tuple[int, Iterator[Tile]]:
    """How many runs of the tensor's bytes a tile consists of, and each of them in order."""
    axis = len(shape) - 1
    while axis > 0 and tile.sizes[axis] == shape[axis]:
        axis -= 1
    leading = [range(at, at + size) for at, size in zip(tile.offsets[:axis], tile.sizes[:axis], strict=True)]
    sizes = (1,) * axis + tile.sizes[axis:]
    runs = (Tile(index + tile.offsets[axis:], sizes) for index in itertools.product(*leading))
    return math.prod(tile.sizes[:axis]), runs


def byte_ranges(tensor: GlobalTensor, local: Mapping[tuple[str, Tile], Tensor]) -> list[ByteRange] | None:
    """The tensor's shards as ranges, in order. None if they interleave too finely, as columns do."""
    grid = ByteGrid(tensor.shape, tensor.nbytes)
    ranges = []
    for tile, holders in tensor.holders.items():
        data = local.get((tensor.name, tile))
        count, runs = _runs(tile, tensor.shape)
        for number, run in enumerate(runs):
            place = grid.byte_range(run)
            assert place is not None, "a run is one range"
            length = place[1] - place[0]
            if count > 1 and length < _SHORTEST_RUN:
                return None
            ranges.append(ByteRange(*place, holders, data, number * length))
    return sorted(ranges, key=lambda each: each.start)


class _Hashed(NamedTuple):
    """What the rank that finishes the tensor with this number needs of one range."""

    number: int
    start: int
    stop: int
    head: bytes
    leaves: bytes
    tail: bytes


class RowDigests:
    """Every rank calls `exchange`, and then `rows` gives its share of the digests.

    `tensors` describe the global tensors. Each has a list in `ranges`, which covers its bytes in order.
    `leaves` has the digests of this rank's ranges that are hashed already, by the tensor's number and their start.
    """

    def __init__(
        self,
        ranks: Ranks,
        workers: Workers,
        tensors: Sequence[Tensor],
        ranges: Sequence[list[ByteRange]],
        leaves: dict[tuple[int, int], bytearray],
    ) -> None:
        self._ranks = ranks
        self._workers = workers
        self._tensors = tensors
        self._leaves = leaves
        self._held: list[tuple[int, ByteRange]] = []
        self._schedule = _Schedule[tuple[int, ByteRange]](ranks.size)
        for number, own in enumerate(ranges):
            self._plan(number, own)
        self._hasher: TensorHasher | None = None
        #: The bytes so far of a leaf that lies in several ranges, by the tensor's number.
        self._open_leaves: dict[int, bytes] = {}
        self._take_last: Callable[[], None] = lambda: None
        #: A digest of each local range that has replicas, by its tensor's number and its start.
        self.replicas: dict[tuple[int, int], bytes] = {}

    def _plan(self, number: int, ranges: list[ByteRange]) -> None:
        at = 0
        for part in itertools.chain.from_iterable(map(ByteRange.parts, ranges)):
            if part.tensor is not None:
                self._held.append((number, part))
            first, last = part.inner(self._tensors[number].nbytes)
            nbytes = first - part.start + (last - first) // LEAF * 32 + part.stop - last
            sender = part.ranks[0]
            message = (number, part) if sender == self._ranks.rank else None
            at = self._schedule.add(message, nbytes, {sender, number % self._ranks.size}, at)

    def exchange(self, before: Callable[[], None] = lambda: None) -> None:
        """`before` is run within the first collective."""

        def messages(round_number: int) -> list[list[_Hashed]]:
            if round_number == 0:
                before()
                self._hash_inner_leaves()
            by_rank = [list[_Hashed]() for _ in range(self._ranks.size)]
            for number, part in self._schedule.rounds[round_number]:
                by_rank[number % self._ranks.size].append(self._hashed(number, part))
                del self._leaves[number, part.start]
            return by_rank

        self._take_last = _in_rounds(self._ranks, len(self._schedule.rounds), messages, self._take)

    def _hash_inner_leaves(self) -> None:
        pieces = []
        for slot, (number, part) in enumerate(self._held):
            assert part.tensor is not None
            first, last = part.inner(self._tensors[number].nbytes)
            shift = part.offset - part.start
            pieces.append(Piece(slot, part.tensor, first + shift, last + shift))
        self._workers.expect(sum(piece.stop - piece.start for piece in pieces))
        for slot, digests in leaf_digests(pieces, self._workers).items():
            number, part = self._held[slot]
            self._leaves[number, part.start] = digests
            if len(part.ranks) > 1:
                own = self._hashed(number, part)
                self.replicas[number, part.start] = hashlib.sha256(own.head + own.leaves + own.tail).digest()

    def _hashed(self, number: int, part: ByteRange) -> _Hashed:
        head = tail = b""
        if part.tensor is not None:
            first, last = part.inner(self._tensors[number].nbytes)
            shift = part.offset - part.start
            head = bytes(part.tensor.read(part.offset, first + shift))
            tail = bytes(part.tensor.read(last + shift, part.stop + shift))
        return _Hashed(number, part.start, part.stop, head, bytes(self._leaves[number, part.start]), tail)

    def _own_hasher(self) -> TensorHasher:
        if self._hasher is None:
            self._hasher = TensorHasher("tree", self._tensors[self._ranks.rank :: self._ranks.size])
        return self._hasher

    def _take(self, round_number: int, arrived: list[_Hashed]) -> None:
        for number, start, stop, head, leaves, tail in sorted(arrived):
            whole = self._tensors[number]
            slot = number // self._ranks.size
            first = start + len(head)
            leaf = self._open_leaves.pop(number, b"") + head
            if leaf and (len(leaf) == LEAF or first == whole.nbytes):
                piece = Piece(slot, whole, first - len(leaf), first)
                self._own_hasher().take_leaves(piece, hashlib.sha256(leaf).digest())
                leaf = b""
            if leaves:
                self._own_hasher().take_leaves(Piece(slot, whole, first, stop - len(tail)), leaves)
            self._open_leaves[number] = leaf + tail

    def rows(self) -> list[_native.Row]:
        """The digests of the tensors that this rank was given to finish. Call it within a collective."""
        self._take_last()
        return self._own_hasher().finish(self._workers).rows()


# Hashes sharded tensors that can't be hashed where they lie: their shards interleave, or their scheme is serial.
#
# Each is cut into pieces, and one rank receives each piece. Under a serial scheme that is one rank for a whole
# tensor. Under `tree` the ranks that hold a piece take turns, and `RowDigests` joins the digests of its leaves.


class _TileBytes(NamedTuple):
    """Some bytes of one tile, from its byte `first` on, for the piece of a tensor that begins at `start`."""

    number: int
    start: int
    tile: Tile
    first: int
    data: bytes


class _Received(Tensor):
    """The part of a tile's bytes that one round brought."""

    __slots__ = ("data", "first")

    def __init__(self, first: int, data: bytes) -> None:
        self.first = first
        self.data = memoryview(data)

    def read(self, start: int, stop: int) -> memoryview:
        return self.data[start - self.first : stop - self.first]


class _Move(NamedTuple):
    """A piece of the tensor with this number, its receiver, and the tiles that this rank sends of it."""

    number: int
    start: int
    stop: int
    receiver: int
    tiles: list[Tile]


def spread(sizes: Sequence[int], ranks: int) -> list[list[int]]:
    """Deal out the numbers of items so that each rank gets about as many bytes."""
    shares = [list[int]() for _ in range(ranks)]
    loads = [(0, rank) for rank in range(ranks)]
    for number in sorted(range(len(sizes)), key=lambda number: -sizes[number]):
        load, rank = loads[0]
        heapq.heapreplace(loads, (load + sizes[number], rank))
        shares[rank].append(number)
    return shares


def _pieces(tensor: GlobalTensor) -> Iterator[tuple[int, int, list[Tile]]]:
    """Each piece's range, with the tiles that begin before its end and end after its start."""
    size = max(ROUND // 8 // LEAF, 1) * LEAF
    grid = ByteGrid(tensor.shape, tensor.nbytes)
    starts = range(0, tensor.nbytes, size)
    near = [list[Tile]() for _ in starts]
    for tile in tensor.holders:
        first, last = grid.extent(tile)
        for number in range(first // size, -(-last // size)):
            near[number].append(tile)
    for start, tiles in zip(starts, near, strict=True):
        yield start, min(start + size, tensor.nbytes), tiles


class Redistribution:
    """Every rank calls `exchange`, and runs the function that it returns within its next collective."""

    def __init__(
        self,
        ranks: Ranks,
        workers: Workers,
        scheme: str,
        tensors: Sequence[GlobalTensor],
        local: Mapping[tuple[str, Tile], Tensor],
    ) -> None:
        self._ranks = ranks
        self._workers = workers
        self._scheme = scheme
        self._tensors = tensors
        self._local = local
        self._schedule = _Schedule[_Move](ranks.size)
        self._hasher: TensorHasher | None = None
        #: Under `tree`, each tensor's pieces, and the digests of the leaves of those that came here.
        self.ranges = [list[ByteRange]() for _ in tensors]
        self.leaves: dict[tuple[int, int], bytearray] = {}
        owners: dict[int, int] = {}
        if scheme != "tree":
            for rank, share in enumerate(spread([tensor.nbytes for tensor in tensors], ranks.size)):
                owners.update(dict.fromkeys(share, rank))
        owned = [number for number, rank in owners.items() if rank == ranks.rank]
        self._slots = {number: slot for slot, number in enumerate(owned)}
        for number in range(len(tensors)):
            self._plan(number, owners.get(number))

    def _plan(self, number: int, owner: int | None) -> None:
        holders = self._tensors[number].holders
        rank = self._ranks.rank
        earliest = 0
        for turn, (start, stop, tiles) in enumerate(_pieces(self._tensors[number]), number):
            senders = sorted({holders[tile][0] for tile in tiles})
            receiver = senders[turn % len(senders)] if owner is None else owner
            own = [tile for tile in tiles if holders[tile][0] == rank]
            move = _Move(number, start, stop, receiver, own) if own or receiver == rank else None
            at = self._schedule.add(move, stop - start, {receiver, *senders}, earliest)
            if owner is None:
                self.ranges[number].append(ByteRange(start, stop, [receiver]))
            else:
                earliest = at + 1
            if receiver == rank:
                self._workers.expect(stop - start)

    def exchange(self) -> Callable[[], None]:
        return _in_rounds(self._ranks, len(self._schedule.rounds), self._messages, self._take)

    def _messages(self, round_number: int) -> list[list[_TileBytes]]:
        by_rank = [list[_TileBytes]() for _ in range(self._ranks.size)]
        for number, start, stop, receiver, tiles in self._schedule.rounds[round_number]:
            tensor = self._tensors[number]
            grid = ByteGrid(tensor.shape, tensor.nbytes)
            for tile in tiles:
                met = list(grid.overlaps(tile, start, stop))
                if met:
                    first = met[0][3]
                    data = bytes(self._local[tensor.name, tile].read(first, met[-1][4]))
                    by_rank[receiver].append(_TileBytes(number, start, tile, first, data))
        return by_rank

    def _own_hasher(self) -> TensorHasher:
        if self._hasher is None:
            self._hasher = TensorHasher(self._scheme, [self._tensors[each].outline() for each in self._slots])
        return self._hasher

    def _take(self, round_number: int, arrived: list[_TileBytes]) -> None:
        tiles: dict[tuple[int, int], list[tuple[Tile, Tensor]]] = {}
        for number, start, tile, first, data in arrived:
            tiles.setdefault((number, start), []).append((tile, _Received(first, data)))
        moves = [move for move in self._schedule.rounds[round_number] if move.receiver == self._ranks.rank]
        pieces = []
        for position, (number, start, stop, _, _) in enumerate(moves):
            whole = Mosaic(*self._tensors[number][:4], tiles[number, start])
            pieces.append(Piece(self._slots.get(number, position), whole, start, stop))
        if self._scheme != "tree":
            deliver(pieces, self._own_hasher(), self._workers)
            return
        for position, digests in leaf_digests(pieces, self._workers).items():
            self.leaves[moves[position].number, moves[position].start] = digests

    def rows(self) -> list[_native.Row]:
        """Under a serial scheme, the digests of the tensors that came here."""
        return self._own_hasher().finish(self._workers).rows()
