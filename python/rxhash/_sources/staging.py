"""Hashes tensors that the core can't read in place, a bounded batch at a time.

Batches go through a ring: while one is hashed, the next ones are being copied.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, TypeAlias

from .. import _native
from .._threads import background
from .._work import Work
from .base import Tensor

BATCH = 32 << 20
#: Pieces start on a cache line of their batch, which also suits every dtype.
ALIGN = 64


class Piece(NamedTuple):
    slot: int
    tensor: Tensor
    start: int
    stop: int


#: Waits until a batch has arrived, and returns the bytes of each piece.
Arrival: TypeAlias = Callable[[], Sequence["_native.Span"]]
#: Starts to copy a batch into a position of the ring.
Start: TypeAlias = Callable[[Sequence[Piece], int], Arrival]


@dataclass(frozen=True)
class Copier:
    """Copies on the calling thread. Subclasses copy in the background, and say how far ahead."""

    depth: int = 1
    batch: int = BATCH // 2
    #: Whether it works through `read`, and so also serves parts and casts of its tensors.
    takes_views: ClassVar[bool] = True

    @contextlib.contextmanager
    def session(self, size: int) -> Iterator[Start]:
        """Yield the function that starts a batch of up to `size` bytes. No copy outlives the block."""

        def start(pieces: Sequence[Piece], position: int) -> Arrival:
            return lambda: [piece.tensor.read(piece.start, piece.stop) for piece in pieces]

        yield start


@dataclass(frozen=True)
class Fetcher(Copier):
    """Has several batches under way, each read on a thread of its own."""

    depth: int = 8

    @contextlib.contextmanager
    def session(self, size: int) -> Iterator[Start]:
        def start(pieces: Sequence[Piece], position: int) -> Arrival:
            return background(lambda: [piece.tensor.read(piece.start, piece.stop) for piece in pieces]).result

        yield start


def padded(nbytes: int) -> int:
    return -(-nbytes // ALIGN) * ALIGN


def batches(pieces: Sequence[Piece], size: int, width: int) -> Iterator[list[Piece]]:
    """Pack pieces into batches of at most `size`, cutting large ones at leaf boundaries.

    `width` tensors advance side by side, and each has at most one piece in a batch.
    """
    waiting = deque(pieces)
    while waiting:
        share = max(size // min(width, len(waiting)), _native.LEAF)
        batch, unfinished, room = [], [], size
        while waiting:
            slot, tensor, start, stop = waiting[0]
            most = min(share, room)
            count = stop - start if padded(stop - start) <= most else most - most % _native.LEAF
            if not count:
                break
            waiting.popleft()
            batch.append(Piece(slot, tensor, start, start + count))
            room -= padded(count)
            if start + count < stop:
                unfinished.append(Piece(slot, tensor, start + count, stop))
        waiting.extendleft(reversed(unfinished))
        yield batch


def pull(
    pieces: Sequence[Piece], width: int, consume: Callable[[Sequence[Piece], Sequence[_native.Span]], None]
) -> None:
    """Bring the pieces to the host, and pass each batch to `consume`, which must not keep its bytes."""
    by_copier: dict[Copier, list[Piece]] = {}
    for piece in pieces:
        by_copier.setdefault(piece.tensor.copier(), []).append(piece)
    for copier, own in by_copier.items():
        size = min(copier.batch, sum(padded(piece.stop - piece.start) for piece in own))
        ring: deque[tuple[list[Piece], Arrival]] = deque()
        with copier.session(size) as start:
            for number, batch in enumerate(batches(own, size, width)):
                ring.append((batch, start(batch, number % copier.depth)))
                if len(ring) == copier.depth:
                    oldest, arrival = ring.popleft()
                    consume(oldest, arrival())
            for batch, arrival in ring:
                consume(batch, arrival())


def by_piece(batch: Sequence[Piece], leaves: bytes) -> Iterator[tuple[Piece, bytes]]:
    """Share out the digests of a batch's leaves."""
    end = 0
    for piece in batch:
        start, end = end, end + 32 * -(-(piece.stop - piece.start) // _native.LEAF)
        yield piece, leaves[start:end]


def _add_leaves(hasher: _native.Hasher, work: Work, batch: Sequence[Piece], leaves: bytes) -> None:
    for piece, own in by_piece(batch, leaves):
        hasher.add_leaves(piece.slot, own, piece.stop - piece.start)
    work.advance(sum(piece.stop - piece.start for piece in batch))


def hash_between_reports(
    hasher: _native.Hasher, tensors: Sequence[tuple[int, Tensor]], serial: bool, work: Work
) -> None:
    """Call the progress function only while no thread reads, since it could free a tensor's memory."""
    pieces = [Piece(slot, tensor, 0, tensor.nbytes) for slot, tensor in tensors]
    for batch in batches(pieces, 2 * BATCH * work.threads, _width(serial, work)):
        spans = [(slot, tensor.span(start, stop)) for slot, tensor, start, stop in batch]
        work.advance(hasher.update(spans, (work.threads, None)))


def _width(serial: bool, work: Work) -> int:
    return min(work.threads * _native.kernel()[1], 256) if serial else 1


def stage(hasher: _native.Hasher, tensors: Sequence[tuple[int, Tensor]], serial: bool, work: Work) -> None:
    pieces = [Piece(slot, tensor, 0, tensor.nbytes) for slot, tensor in tensors]
    if work.on_device and "torch" in sys.modules:
        from .._gpu import hash_on_devices

        pieces = hash_on_devices(pieces, functools.partial(_add_leaves, hasher, work))
    if serial:
        pieces.sort(key=lambda piece: -piece.stop)

    def consume(batch: Sequence[Piece], spans: Sequence[_native.Span]) -> None:
        work.advance(hasher.update(zip((piece.slot for piece in batch), spans, strict=True), work.run))

    pull(pieces, _width(serial, work), consume)
