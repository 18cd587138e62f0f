"""Works out which bytes of a sharded model one rank hashes, sends and receives. It reads no tensor.

A rank hashes the leaves that lie inside its own runs of a tensor's bytes. All other leaves make up pieces, whose
bytes go to one rank each, in rounds of bounded size. So rows move one leaf for each boundary, and columns move all.
A serial scheme has no leaves, so there all pieces of a tensor go to one rank, in order.
"""

from __future__ import annotations

import bisect
import heapq
import itertools
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from .. import _native
from .._hashing.workers import padded
from .._tensor.mosaic import ByteGrid, Tile
from .._tensor.numbers import Array
from .model import GlobalTensor

LEAF = _native.LEAF
#: About the most that a rank sends or receives in one round. It holds a few copies of that at a time.
ROUND = 8 << 20
#: The same between GPUs, where a launch for less would take as long.
ROUND_ON_DEVICES = 256 << 20
#: How many pieces a rank gets in a round. Under a serial scheme they are of as many tensors, which fills its lanes.
_PIECES = 8
#: A tile that is several runs of bytes is hashed where it lies if they are at least this long.
_SHORTEST_RUN = 16 * LEAF


def spread(sizes: Sequence[int], ranks: int) -> list[list[int]]:
    """Deal out the numbers of items so that each rank gets about as many bytes."""
    shares = [list[int]() for _ in range(ranks)]
    loads = [(0, rank) for rank in range(ranks)]
    for number in sorted(range(len(sizes)), key=lambda number: -sizes[number]):
        load, rank = loads[0]
        heapq.heapreplace(loads, (load + sizes[number], rank))
        shares[rank].append(number)
    return shares


def table_of(rows: Sequence[Sequence[int]], width: int) -> Array:
    return np.array(rows, np.int64).reshape(-1, width)


def leaves_in(nbytes: Array) -> Array:
    counts: Array = -(-nbytes // LEAF)
    return counts


def numbered_from(firsts: Array, counts: Array) -> Array:
    """For each entry, that many numbers from its first on."""
    numbers: Array = np.repeat(firsts - (counts.cumsum() - counts), counts) + np.arange(counts.sum())
    return numbers


def _inner_runs(tile: Tile, tensor: GlobalTensor, grid: ByteGrid) -> Iterator[tuple[int, int, int]]:
    """Each range of whole leaves in the tile: its start and stop in the tensor, and its start in the tile."""
    axis = len(tensor.shape) - 1
    while axis > 0 and tile.sizes[axis] == tensor.shape[axis]:
        axis -= 1
    axis = max(axis, 0)
    leading = [range(at, at + size) for at, size in zip(tile.offsets[:axis], tile.sizes, strict=False)]
    for number, index in enumerate(itertools.product(*leading)):
        start, stop = grid.extent(Tile(index + tile.offsets[axis:], (1,) * axis + tile.sizes[axis:]))
        if math.prod(tile.sizes[:axis]) > 1 and stop - start < _SHORTEST_RUN:
            return
        first = -(-start // LEAF) * LEAF
        last = stop if stop == tensor.nbytes else stop // LEAF * LEAF
        if first < last:
            yield first, last, number * (stop - start) + first - start


def _gaps(ranges: list[tuple[int, int]], end: int) -> list[tuple[int, int]]:
    ends = [0, *itertools.chain(*sorted(ranges)), end]
    return [(start, stop) for start, stop in zip(ends[::2], ends[1::2], strict=True) if start < stop]


def _copies(grid: ByteGrid, tile: Tile, start: int, stop: int) -> Iterator[tuple[int, int, int, int, int]]:
    """How a tile's bytes go into a range of its tensor, as the core's `interleave` takes that."""
    for place, shape, selection, source, _ in grid.overlaps(tile, start, stop):
        axes: list[tuple[int, int]] = []
        for axis in reversed(range(len(shape))):
            size, step = selection[axis].stop - selection[axis].start, math.prod(shape[axis + 1 :])
            place += selection[axis].start * step
            if axes and math.prod(axes[-1]) == step:
                axes[-1] = size * axes[-1][0], axes[-1][1]
            elif size > 1 or not axes:
                axes.append((size, step))
        (run, _), (count, step), *outer = axes if len(axes) > 1 else [*axes, (1, 0)]
        for shifts in itertools.product(*(range(0, size * far, far) for size, far in reversed(outer))):
            yield source, place + sum(shifts), run, count, step
            source += run * count


class _Transfer(NamedTuple):
    """The bytes that one tile gives to a piece."""

    tile: Tile
    sender: int
    #: Their range among the tile's own bytes.
    start: int
    stop: int
    copies: list[tuple[int, int, int, int, int]]


class _MovedPiece:
    def __init__(self, geometry: _Geometry, start: int, stop: int) -> None:
        self._geometry = geometry
        self.start = start
        self.stop = stop
        #: The tiles that begin before its end and end after its start, by their first holders.
        self.tiles: dict[int, list[Tile]] = {}
        self.senders: list[int] = []
        self._transfers: dict[int, list[_Transfer]] = {}

    def transfers(self, sender: int) -> list[_Transfer]:
        """They are worked out only for the ranks that this one deals with."""
        if sender not in self._transfers:
            found = self._transfers[sender] = []
            for tile in self.tiles.get(sender, ()):
                copies = list(_copies(self._geometry.grid, tile, self.start, self.stop))
                if copies:
                    last, _, run, count, _ = copies[-1]
                    found.append(_Transfer(tile, sender, copies[0][0], last + run * count, copies))
        return self._transfers[sender]


class _OwnRange(NamedTuple):
    """A range of one of this rank's tiles that it hashes where it lies."""

    tile: Tile
    start: int
    stop: int
    #: The number of its first leaf in the tensor, or None if it is hashed only to be compared with its replicas.
    leaf: int | None
    #: Stands for the ranks that hold the tile, if there are several.
    replicas: Hashable | None


class _Geometry:
    """What all tensors of one layout share."""

    def __init__(self, tensor: GlobalTensor, rank: int, is_tree: bool, piece_size: int) -> None:
        self.grid = ByteGrid(tensor.shape, tensor.nbytes)
        self.own_tiles = sorted(tile for tile, holders in tensor.holders.items() if rank in holders)
        inner = {
            tile: list(_inner_runs(tile, tensor, self.grid)) if is_tree else [] for tile in tensor.holders
        }
        self.ranges = [
            each for tile in self.own_tiles for each in self._ranges(tensor, tile, inner[tile], rank)
        ]
        in_place = [(start, stop) for runs in inner.values() for start, stop, _ in runs]
        self.pieces = [
            _MovedPiece(self, at, min(at + piece_size, stop))
            for start, stop in (_gaps(in_place, tensor.nbytes) if len(tensor.holders) > 1 else ())
            for at in range(start, stop, piece_size)
        ]
        stops = [piece.stop for piece in self.pieces]
        for tile, holders in tensor.holders.items() if self.pieces else ():
            start, stop = self.grid.extent(tile)
            for at in range(bisect.bisect_right(stops, start), len(stops)):
                if self.pieces[at].start >= stop:
                    break
                self.pieces[at].tiles.setdefault(holders[0], []).append(tile)
        for piece in self.pieces:
            piece.senders = sorted(piece.tiles)
        self.crew = np.array(sorted({holders[0] for holders in tensor.holders.values()}), np.intp)
        #: Runs of about a piece for each rank of the crew, with that share and the pieces that concern this rank.
        self.bands: list[tuple[int, list[tuple[int, _MovedPiece]]]] = []
        for at in range(0, len(self.pieces), max(len(self.crew), 1)):
            band = self.pieces[at : at + len(self.crew)]
            share = sum(piece.stop - piece.start for piece in band) // len(self.crew)
            self.bands.append((share, [each for each in enumerate(band, at) if rank in each[1].tiles]))

    def _ranges(
        self, tensor: GlobalTensor, tile: Tile, inner: list[tuple[int, int, int]], rank: int
    ) -> Iterator[_OwnRange]:
        holders = tensor.holders[tile]
        replicas = (holders[0], hash(tuple(holders))) if len(holders) > 1 else None
        own = [(at, at + stop - start) for start, stop, at in inner]
        for (start, stop), (first, _, _) in zip(own, inner, strict=True):
            yield _OwnRange(tile, start, stop, first // LEAF if holders[0] == rank else None, replicas)
        nbytes = tensor.nbytes * math.prod(tile.sizes) // math.prod(tensor.shape)
        for start, stop in _gaps(own, nbytes) if replicas else ():
            yield _OwnRange(tile, start, stop, None, replicas)


class Round(NamedTuple):
    """One exchange, as this rank sees it."""

    #: Each is a row of this rank's, a start and a stop in that, and a place among the bytes that are sent.
    sends: Array
    #: How many bytes go to each rank, and come from each.
    sent: list[int]
    received: list[int]
    #: How what arrives is put together, as the core's `interleave` takes it, and how long the result is.
    copies: Array
    size: int
    #: Each is a tensor's number, a start in that, and a start and a stop in the result.
    pieces: Array


class _RoundPlan:
    def __init__(self, rank: int, size: int) -> None:
        self._rank = rank
        self._sent = [0] * size
        self._received = [0] * size
        self._size = 0
        #: The first entry of each is the other rank, within whose share the places are counted at first.
        self._sends: list[tuple[int, ...]] = []
        self._copies: list[tuple[int, ...]] = []
        self._pieces: list[tuple[int, ...]] = []

    def add(self, number: int, piece: _MovedPiece, receiver: int, rows: Mapping[Tile, int]) -> None:
        for tile, _, start, stop, _ in piece.transfers(self._rank):
            self._sends.append((receiver, rows[tile], start, stop, self._sent[receiver]))
            self._sent[receiver] += _aligned(stop - start)
        if receiver != self._rank:
            return
        for sender in piece.senders:
            for _, _, start, stop, copies in piece.transfers(sender):
                shift = self._received[sender] - start
                self._copies += ((sender, at + shift, to + self._size, *runs) for at, to, *runs in copies)
                self._received[sender] += _aligned(stop - start)
        self._pieces.append((number, piece.start, self._size, self._size + piece.stop - piece.start))
        self._size += padded(piece.stop - piece.start)

    def finish(self) -> Round:
        sends = table_of(self._sends, 5)
        copies = table_of(self._copies, 6)
        for table, column, sizes in (sends, 4, self._sent), (copies, 1, self._received):
            table[:, column] += (np.cumsum(sizes) - sizes)[table[:, 0]]
        pieces = table_of(self._pieces, 4)
        return Round(
            sends[:, 1:].copy(), self._sent, self._received, copies[:, 1:].copy(), self._size, pieces
        )


def _aligned(nbytes: int) -> int:
    """Every dtype is aligned at a multiple of 16."""
    return -(-nbytes // 16) * 16


class HashingPlan:
    """`rows` numbers this rank's tiles, by their tensors' names. A tensor's only tile may be under any key."""

    def __init__(
        self,
        tensors: Sequence[GlobalTensor],
        rows: Mapping[str, Mapping[Tile | None, int]],
        rank: int,
        size: int,
        is_tree: bool,
        on_devices: bool,
    ) -> None:
        self._rank = rank
        self._size = size
        self._round_size = ROUND_ON_DEVICES if on_devices else ROUND
        #: How much each rank has been given to move. Every rank counts alike, and so gets the same rounds.
        self._clock = np.zeros(size, np.int64)
        self._rounds: list[_RoundPlan] = []
        layouts = {id(each.holders): each for each in tensors}
        piece_size = max(self._round_size // _PIECES // LEAF, 1) * LEAF
        by_layout = {key: _Geometry(each, rank, is_tree, piece_size) for key, each in layouts.items()}
        self._geometries = [by_layout[id(each.holders)] for each in tensors]
        self._rows: list[Mapping[Tile, int]] = []
        #: The number of each row's tensor.
        self.tensor_of: dict[int, int] = {}
        for number, (tensor, geometry) in enumerate(zip(tensors, self._geometries, strict=True)):
            own = rows.get(tensor.name, {})
            tiles = geometry.own_tiles
            self._rows.append(dict(zip(tiles, own.values(), strict=False)) if len(own) == 1 else own)  # type: ignore[arg-type]
            self.tensor_of.update(dict.fromkeys(own.values(), number))
        counts = leaves_in(np.array([each.nbytes for each in tensors], np.int64))
        #: All leaves of the model are numbered, in the order of its tensors.
        self.first_leaves = np.concatenate([[0], counts.cumsum()]).astype(np.int64)
        self._plan_ranges(tensors)
        #: Under a serial scheme, the numbers of the tensors that each rank hashes.
        self.shares = [] if is_tree else self._plan_serially(tensors)
        if is_tree:
            self._plan_in_turns()
        self.rounds = [each.finish() for each in self._rounds]
        del self._rounds, self._geometries

    def row_of(self, number: int) -> int:
        """That of a tensor that this rank holds whole."""
        (row,) = self._rows[number].values()
        return row

    def _plan_ranges(self, tensors: Sequence[GlobalTensor]) -> None:
        ranges = []
        groups: dict[Hashable, int] = {None: -1}
        #: For each range, its tensor's name and its tile.
        self.parts: list[tuple[str, Tile]] = []
        firsts = self.first_leaves.tolist()
        for number, geometry in enumerate(self._geometries):
            for tile, start, stop, leaf, replicas in geometry.ranges:
                group = groups.setdefault(replicas, len(groups) - 1)
                ranges.append(
                    (
                        self._rows[number][tile],
                        start,
                        stop,
                        -1 if leaf is None else firsts[number] + leaf,
                        group,
                    )
                )
                self.parts.append((tensors[number].name, tile))
        table = table_of(ranges, 5)
        counts = leaves_in(table[:, 2] - table[:, 1])
        #: Each is a row, a start and a stop.
        self.ranges = table[:, :3].copy()
        #: Which of their leaves go into the digest, and the numbers of those.
        self.is_given = np.repeat(table[:, 3] >= 0, counts)
        self.given_leaves = numbered_from(table[:, 3], counts)[self.is_given]
        #: For each set of replicas that this rank is in, which of those leaves they have in common.
        self.replicated = {
            key: np.repeat(table[:, 4] == group, counts) for key, group in groups.items() if key
        }

    def _next_round(self, ranks: Array, loads: Array | int) -> _RoundPlan:
        clock = self._clock[ranks]
        number = int((clock + loads).max()) // self._round_size
        self._clock[ranks] = np.maximum(clock, number * self._round_size) + loads
        while len(self._rounds) <= number:
            self._rounds.append(_RoundPlan(self._rank, self._size))
        return self._rounds[number]

    def _plan_in_turns(self) -> None:
        turns: dict[_Geometry, int] = {}
        for number, geometry in enumerate(self._geometries):
            turn = turns.get(geometry, number)
            turns[geometry] = turn + (len(geometry.pieces) | 1)  # An even step would favour some ranks.
            for share, pieces in geometry.bands:
                planned = self._next_round(geometry.crew, share + 16)
                for index, piece in pieces:
                    receiver = piece.senders[(turn + index) % len(piece.senders)]
                    planned.add(number, piece, receiver, self._rows[number])

    def _plan_serially(self, tensors: Sequence[GlobalTensor]) -> list[list[int]]:
        """A rank's share has the tensors that move first, and then those of which it is the first whole holder."""
        moved = [number for number, geometry in enumerate(self._geometries) if geometry.pieces]
        shares = [
            [moved[at] for at in each] for each in spread([tensors[n].nbytes for n in moved], self._size)
        ]
        self.moved_here = len(shares[self._rank])
        for first in range(0, max(map(len, shares)), _PIECES):
            wave = [
                (number, owner)
                for owner, share in enumerate(shares)
                for number in share[first : first + _PIECES]
            ]
            for pieces in itertools.zip_longest(*(self._geometries[number].pieces for number, _ in wave)):
                for (number, owner), piece in zip(wave, pieces, strict=True):
                    if piece is not None:
                        nbytes = piece.stop - piece.start
                        loads = np.array([nbytes // len(piece.senders)] * len(piece.senders) + [nbytes])
                        planned = self._next_round(np.array([*piece.senders, owner]), loads)
                        planned.add(number, piece, owner, self._rows[number])
        for number, geometry in enumerate(self._geometries):
            if not geometry.pieces:
                shares[geometry.crew[0] if len(geometry.crew) else 0].append(number)
        return shares

    def leaves_of(self, pieces: Array) -> Array:
        """The numbers of the leaves of a round's pieces."""
        numbers, starts, first, last = pieces.T
        return numbered_from(self.first_leaves[numbers] + starts // LEAF, leaves_in(last - first))
