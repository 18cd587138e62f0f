"""Cuts tensors into pieces, and packs those into batches of bounded size."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from .. import _native
from .._tensor.base import Tensor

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
