"""The digests of the leaves in ranges of tensors, wherever those live."""

from __future__ import annotations

from collections.abc import Sequence

from .. import _native
from .._work import Work
from .staging import Piece, by_piece, pull


def leaf_digests(pieces: Sequence[Piece], work: Work) -> dict[int, bytearray]:
    """For each piece's slot, its leaves' digests end to end. A piece's first leaf starts where it does."""
    digests = {piece.slot: bytearray() for piece in pieces}

    def collect(batch: Sequence[Piece], found: bytes) -> None:
        for piece, own in by_piece(batch, found):
            digests[piece.slot] += own
        work.advance(sum(piece.stop - piece.start for piece in batch))

    def consume(batch: Sequence[Piece], spans: Sequence[_native.Span]) -> None:
        collect(batch, _native.leaves(spans, (work.threads, None)))

    left = [piece for piece in pieces if piece.start < piece.stop]
    if work.on_device:
        from .._gpu import hash_on_devices

        left = hash_on_devices(left, collect)
    spans = [(piece, piece.tensor.span(piece.start, piece.stop)) for piece in left]
    consume(
        [piece for piece, span in spans if span is not None], [span for _, span in spans if span is not None]
    )
    pull([piece for piece, span in spans if span is None], 1, consume)
    return digests
