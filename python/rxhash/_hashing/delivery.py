"""The one path by which the bytes of tensors reach the core.

The core reads a range in place wherever a tensor can name one. All other bytes are staged in bounded
batches: read, fetched ahead on threads, pulled from a GPU, or taken from a stream as it goes by.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Generator, Hashable, Sequence
from typing import Protocol

from .. import _native
from .._io.inputs import ahead
from .._tensor.base import Access, Tensor
from .._tensor.source import Stream
from .._tensor.views import origin_of, position_in
from .workers import Batch, Piece, Workers, batches, size_of_pieces

#: How many windows of a stream are in memory, being read or hashed.
WINDOWS = 6
#: How much memory each thread hashes between two calls of a progress function.
BETWEEN_REPORTS = 64 << 20


class Receiver(Protocol):
    """What the bytes are for."""

    #: Whether each tensor is one serial stream, so that only several at once fill the lanes.
    is_serial: bool

    def take(self, batch: Batch, run: _native.Run) -> None:
        """Hash the next piece of some tensors."""

    def take_leaves(self, piece: Piece, digests: bytes) -> None:
        """Take the digests of a piece's leaves, which were hashed elsewhere."""


def _read(pieces: Sequence[Piece]) -> Batch:
    spans = [tensor.span(start, stop) or tensor.read(start, stop) for _, tensor, start, stop in pieces]
    return pieces, spans


def _staged(
    pieces: list[Piece], access: Access, receiver: Receiver, workers: Workers
) -> Generator[Batch, None, None]:
    width = 1
    if receiver.is_serial:
        width = min(workers.threads * _native.kernel()[1], 256)
        pieces.sort(key=lambda piece: piece.start - piece.stop)
    if access.device:
        from .gpu import from_device  # It imports torch.

        yield from from_device(pieces, access.device, width, receiver.take_leaves, workers)
    elif access.background:
        yield from access.background.map(_read, batches(pieces, access.batch, width), access.depth)
    else:
        yield from map(_read, batches(pieces, access.batch, width))


def deliver(pieces: Sequence[Piece], receiver: Receiver, workers: Workers) -> None:
    """Give the receiver all bytes of the pieces."""
    in_place, spans, staged = list[Piece](), list["_native.Span"](), dict[Access, list[Piece]]()
    for piece in pieces:
        _, tensor, start, stop = piece
        if start == stop:
            continue
        span = tensor.span(start, stop)
        if span is None:
            staged.setdefault(tensor.access(), []).append(piece)
        elif workers.progress and tensor.access().is_borrowed:
            # The progress function could free this memory, so it is called only between batches.
            staged.setdefault(Access(BETWEEN_REPORTS * workers.threads), []).append(piece)
        else:
            in_place.append(piece)
            spans.append(span)
    if in_place:
        receiver.take((in_place, spans), workers.run)
        workers.advance(size_of_pieces(in_place))
    for access, own in staged.items():
        with contextlib.closing(_staged(own, access, receiver, workers)) as arriving:
            for batch in arriving:
                receiver.take(batch, (workers.threads, None))
                workers.advance(size_of_pieces(batch[0]))


def deliver_stream(stream: Stream, tensors: Sequence[Tensor], receiver: Receiver, workers: Workers) -> None:
    """Give the receiver the bytes of `tensors`, which are the stream's or views of them, as they go by."""
    from concurrent.futures import ThreadPoolExecutor  # It is slow to import, and only streams need it.

    users: dict[Hashable, list[tuple[int, Tensor]]] = {}
    for slot, tensor in enumerate(tensors):
        users.setdefault(origin_of(tensor), []).append((slot, tensor))
    run = max(workers.threads - len(stream.stages), 1), None

    def start(data: memoryview) -> Callable[[], int]:
        pieces = [
            Piece(slot, tensor, position_in(tensor, first), position_in(tensor, last))
            for stored, first, last in stream.in_window()
            for slot, tensor in users.get(origin_of(stored), ())
        ]
        jobs: list[Callable[[], object]] = [
            functools.partial(receiver.take, _read(pieces), run),
            *(stage(data) for stage in stream.stages),
        ]
        running = [thread.submit(job) for thread, job in zip(threads, jobs, strict=True)]

        def wait() -> int:
            for job in running:
                job.result()
            return size_of_pieces(pieces)

        return wait

    # The stream is read on the caller's thread, where Ctrl-C can interrupt a read that blocks. Each
    # job has a thread, which keeps its windows in order.
    with contextlib.ExitStack() as stack:
        threads = [stack.enter_context(ThreadPoolExecutor(1)) for _ in range(1 + len(stream.stages))]
        for nbytes in ahead(map(start, stream.windows(WINDOWS)), WINDOWS):
            workers.advance(nbytes)
