"""How the work of one call is shared out: its threads, devices and progress, and the pieces that they hash."""

from __future__ import annotations

import operator
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from .. import _native
from .._base.text import shown
from .._errors import FormatError, WrongTypeError
from .._tensor.base import Tensor

# The threads, devices and progress of one call, which every step of the call shares.

#: Takes the bytes done and the bytes known of so far.
Progress: TypeAlias = Callable[[int, int], object]


class Workers:
    def __init__(
        self, threads: int | None = None, progress: Progress | None = None, on_device: bool = False
    ) -> None:
        if threads is None:
            threads = _native.default_threads()
        elif not hasattr(threads, "__index__") or threads < 1:
            raise FormatError(f"threads is {shown(threads)}. Give 1 or more, or None for all cores.")
        if progress is not None and not callable(progress):
            raise WrongTypeError("progress must be a function that takes the bytes done and the total.")
        self.threads = min(operator.index(threads), 1 << 20)
        self.progress, self.on_device = progress, on_device
        #: Whether the digest's pass also looks at the values, so that its table has clues.
        self.takes_clues = False
        self.done = self.total = 0
        #: Set when one of several threads has failed, so that the others stop too.
        self.abandoned = False

    def expect(self, nbytes: int) -> None:
        self.total += nbytes

    def advance(self, nbytes: int) -> None:
        self.done += nbytes
        self._report(0)

    def _report(self, more: int) -> None:
        if self.abandoned:
            raise KeyboardInterrupt
        if self.progress:
            self.progress(self.done + more, max(self.total, self.done + more))

    @property
    def run(self) -> _native.Run:
        """The settings for one call of the core. Call `advance` when it returns."""
        return self.threads, self._report if self.progress else None

    def sha256_each(self, spans: Sequence[_native.Span], nbytes: int) -> list[str]:
        digests = _native.sha256_each(spans, self.run)
        self.advance(nbytes)
        return digests


# Cuts tensors into pieces, and packs those into batches of bounded size.

#: Pieces start on a cache line of their batch, which also suits every dtype.
ALIGN = 64


class Piece(NamedTuple):
    #: The number under which the receiver knows the tensor.
    slot: int
    tensor: Tensor
    start: int
    stop: int


#: Pieces, and the bytes of each. They stay valid only until the next batch is asked for.
Batch: TypeAlias = tuple[Sequence[Piece], Sequence["_native.Span"]]


def padded(nbytes: int) -> int:
    return -(-nbytes // ALIGN) * ALIGN


def size_of_pieces(pieces: Iterable[Piece]) -> int:
    return sum(piece.stop - piece.start for piece in pieces)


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


def by_piece(batch: Sequence[Piece], leaves: bytes) -> Iterator[tuple[Piece, bytes]]:
    """Share out the digests of a batch's leaves."""
    end = 0
    for piece in batch:
        start, end = end, end + 32 * -(-(piece.stop - piece.start) // _native.LEAF)
        yield piece, leaves[start:end]
