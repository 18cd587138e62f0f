"""The digests of tensors under a scheme, and the digests of their leaves."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from operator import attrgetter

from .. import _native
from .._base.dtypes import LIBRARY_NAME, RAW_TORCH
from .._base.text import quoted
from .._errors import FormatError
from .._tensor.base import Tensor
from .._tensor.source import BulkRow, FileBulk, Group, MemoryBulk
from .delivery import deliver, deliver_stream
from .workers import Batch, Piece, Workers, by_piece


def new_hasher(scheme: str, rows: Iterable[BulkRow]) -> _native.Hasher:
    try:
        return _native.Hasher(scheme, rows)
    except UnicodeEncodeError as error:
        raise FormatError(f"The name {quoted(error.object)} is not valid Unicode. Rename it.") from None


def _dtype_text(tensor: Tensor) -> str | None:
    """How `strict` spells the dtype, where the core does not know."""
    if tensor.from_numpy:
        return LIBRARY_NAME[tensor.dtype]
    return f"torch.{tensor.dtype.lower()}" if tensor.dtype in RAW_TORCH else None


class TensorHasher:
    """Receives the bytes of some tensors, each known by its position, and gives their digests."""

    def __init__(self, scheme: str, tensors: Sequence[Tensor]) -> None:
        self.is_serial, strict = scheme != "tree", scheme == "strict"
        rows = ((t.name, t.dtype, t.shape, t.nbytes, _dtype_text(t) if strict else None) for t in tensors)
        self._hasher = new_hasher(scheme, rows)

    def take(self, batch: Batch, run: _native.Run) -> None:
        self._hasher.update(zip(map(attrgetter("slot"), batch[0]), batch[1], strict=True), run)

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


def _hash_bulk(
    scheme: str, bulk: Sequence[FileBulk | MemoryBulk], workers: Workers
) -> Iterator[_native.Table]:
    """Tensors in bulk are always read in place, so the core needs nothing but their listing."""
    if files := [each for each in bulk if isinstance(each, FileBulk)]:
        yield _native.digest_files(scheme, files, workers.run)
        workers.advance(sum(each.header.data_len for each in files))
    for each in bulk:
        if isinstance(each, MemoryBulk):
            hasher = new_hasher(scheme, each.rows)
            workers.advance(hasher.update(enumerate(each.spans), workers.run))
            yield hasher.finish(workers.run)


def size_of_group(group: Group) -> int:
    in_bulk = (each.header.data_len if isinstance(each, FileBulk) else each.nbytes for each in group.bulk)
    return sum(in_bulk) + sum(tensor.nbytes for tensor in group.tensors)


def joined(scheme: str, tables: Sequence[_native.Table]) -> _native.Table:
    return tables[0] if len(tables) == 1 else _native.Table.join(scheme, tables)


def hash_group(scheme: str, group: Group, workers: Workers) -> _native.Table:
    """The digests of a group's tensors, those in bulk first. The caller has announced their size."""
    if workers.on_device and scheme != "tree":
        raise FormatError(
            f"on_device=True works only with the tree scheme, because the {scheme} scheme can't be computed "
            "in parallel pieces on a GPU. Use scheme='tree', or leave out on_device=True."
        )
    tables, tensors = list(_hash_bulk(scheme, group.bulk, workers)), group.tensors
    if tensors or group.stream or not tables:
        hasher = TensorHasher(scheme, tensors)
        if group.stream and group.stream.is_worth_reading_whole(tensors):
            deliver_stream(group.stream, tensors, hasher, workers)
        else:
            deliver([Piece(slot, each, 0, each.nbytes) for slot, each in enumerate(tensors)], hasher, workers)
        tables.append(hasher.finish(workers))
    return joined(scheme, tables)


def hash_tensors(scheme: str, tensors: Sequence[Tensor], workers: Workers) -> _native.Table:
    workers.expect(size_of_group(group := Group(list(tensors))))
    return hash_group(scheme, group, workers)
