"""The digests of tensors under a scheme, and the digests of their leaves."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import attrgetter
from typing import TypeAlias

from .. import _native
from .._base.dtypes import LIBRARY_NAME, RAW_TORCH
from .._base.text import quoted
from .._errors import FormatError
from .._frameworks.table import unpacked
from .._tensor.base import Tensor
from .._tensor.source import Group
from .delivery import deliver, deliver_stream
from .workers import Batch, Piece, Workers, by_piece


@contextlib.contextmanager
def valid_names() -> Iterator[None]:
    """Around whatever passes names to the core."""
    try:
        yield
    except UnicodeEncodeError as error:
        raise FormatError(f"The name {quoted(error.object)} is not valid Unicode. Rename it.") from None


def _dtype_text(tensor: Tensor) -> str | None:
    """How `strict` spells the dtype, where the core does not know."""
    if tensor.from_numpy:
        return LIBRARY_NAME[tensor.dtype]
    return f"torch.{tensor.dtype.lower()}" if tensor.dtype in RAW_TORCH else None


class TensorHasher:
    """Receives the bytes of some tensors, each known by its position, and gives their digests."""

    def __init__(self, scheme: str, tensors: Sequence[Tensor], takes_clues: bool = False) -> None:
        self.is_serial, strict = scheme != "tree", scheme == "strict"
        rows = ((t.name, t.dtype, t.shape, t.nbytes, _dtype_text(t) if strict else None) for t in tensors)
        with valid_names():
            self._hasher = _native.Hasher(scheme, rows, takes_clues)

    def take(self, batch: Batch, run: _native.Run) -> None:
        self._hasher.update(zip(map(attrgetter("slot"), batch[0]), batch[1], strict=True), run)

    def update(self, pieces: Iterable[tuple[int, _native.Span]], workers: Workers) -> None:
        """Each is a tensor's position and its next bytes."""
        workers.advance(self._hasher.update(pieces, workers.run))

    def take_leaves(self, piece: Piece, digests: bytes) -> None:
        self._hasher.add_leaves(piece.slot, digests, piece.stop - piece.start)

    def finish(self, workers: Workers) -> _native.Table:
        return self._hasher.finish(workers.run)


class _LeafCollector:
    is_serial = False

    def __init__(self, pieces: Sequence[Piece]) -> None:
        self.digests = {piece.slot: bytearray() for piece in pieces}

    def take(self, batch: Batch, run: _native.Run) -> None:
        for piece, digests in by_piece(batch[0], _native.leaves(batch[1], run)):
            self.take_leaves(piece, digests)

    def take_leaves(self, piece: Piece, digests: bytes) -> None:
        self.digests[piece.slot] += digests


def leaf_digests(pieces: Sequence[Piece], workers: Workers) -> dict[int, bytearray]:
    """For each piece's slot, its leaves' digests end to end. A piece's first leaf starts where it does."""
    collector = _LeafCollector(pieces)
    deliver(pieces, collector, workers)
    return collector.digests


def joined(scheme: str, tables: Sequence[_native.Table]) -> _native.Table:
    return tables[0] if len(tables) == 1 else _native.Table.join(scheme, tables)


#: Gives digests that another thread or a GPU may still be taking. It holds none of the tensors.
Promise: TypeAlias = Callable[[], _native.Table]


def _kept(table: _native.Table) -> Promise:
    return lambda: table


def _begin_columns(
    scheme: str, columns: _native.Columns, workers: Workers
) -> tuple[list[Promise], list[Tensor]]:
    """The digests of the rows that are hashed where they lie, and an object for each of the others."""
    promises: list[Promise] = []
    left: list[Tensor] = []
    if columns.on_devices():
        from .gpu import begin_rows  # It imports torch.

        promises, rows = begin_rows(columns, workers)
        left = [tensor for _, tensor in unpacked(rows)]
    nbytes = columns.nbytes
    later = None if workers.takes_clues else columns.digest_later(scheme, workers.threads)
    promises.append(later or _kept(columns.digest(scheme, workers.run, workers.takes_clues)))
    workers.advance(nbytes)
    return promises, left


def begin_group(scheme: str, group: Group, workers: Workers) -> Promise:
    """The digests of a group's tensors, those in columns first. The caller has announced their size.

    Once it has returned, the tensors' memory may change.
    """
    if workers.on_device and scheme != "tree":
        raise FormatError(
            f"on_device=True works only with the tree scheme, because the {scheme} scheme can't be computed "
            "in parallel pieces on a GPU. Use scheme='tree', or leave out on_device=True."
        )
    with group.queue():
        promises, tensors = _begin_columns(scheme, group.columns, workers) if group.columns else ([], [])
        tensors += group.tensors
        if tensors or group.stream or not promises:
            hasher = TensorHasher(scheme, tensors, workers.takes_clues)
            if group.stream and group.stream.is_worth_reading_whole(tensors):
                deliver_stream(group.stream, tensors, hasher, workers)
            else:
                deliver(
                    [Piece(slot, each, 0, each.nbytes) for slot, each in enumerate(tensors)], hasher, workers
                )
            promises.append(_kept(hasher.finish(workers)))
    return lambda: joined(scheme, [each() for each in promises])


def hash_group(scheme: str, group: Group, workers: Workers) -> _native.Table:
    return begin_group(scheme, group, workers)()


def hash_tensors(scheme: str, tensors: Sequence[Tensor], workers: Workers) -> _native.Table:
    if not tensors:
        return _native.Table(scheme, [])
    group = Group(tensors)
    workers.expect(group.nbytes)
    return hash_group(scheme, group, workers)
