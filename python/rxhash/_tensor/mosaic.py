"""A tensor that is pieced together from rectangular tiles, as sharded tensors are."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from .. import _native
from .base import Access, Tensor
from .views import boxes


class Tile(NamedTuple):
    """A rectangle in a tensor, counted in elements."""

    offsets: tuple[int, ...]
    sizes: tuple[int, ...]


def tiles_exactly(shape: tuple[int, ...], tiles: Sequence[Tile]) -> bool:
    """Whether distinct, non-empty tiles cover every element once."""
    if len(tiles) == 1:
        return tiles[0] == ((0,) * len(shape), shape)
    for tile in tiles:
        if not len(tile.offsets) == len(tile.sizes) == len(shape):
            return False
        if any(offset < 0 or offset + size > whole for offset, size, whole in zip(*tile, shape, strict=True)):
            return False
    if sum(math.prod(tile.sizes) for tile in tiles) != math.prod(shape):
        return False

    def disjoint(group: Sequence[Tile], axis: int) -> bool:
        if len(group) < 2 or axis == len(shape):
            return len(group) < 2
        # Two tiles that overlap on this axis both hold the start of one of them.
        waiting, active = sorted(group, key=lambda tile: tile.offsets[axis]), list[Tile]()
        for start, opening in itertools.groupby(waiting, lambda tile: tile.offsets[axis]):
            active = [tile for tile in active if tile.offsets[axis] + tile.sizes[axis] > start] + list(
                opening
            )
            if not disjoint(active, axis + 1):
                return False
        return True

    return disjoint(tiles, 0)


class ByteGrid:
    """A tensor seen as bytes, so that one geometry serves every dtype."""

    def __init__(self, shape: tuple[int, ...], nbytes: int) -> None:
        self._bits = 8 * nbytes // (math.prod(shape) or 1)
        self.shape = self._in_bytes(shape or (1,))

    def _in_bytes(self, values: tuple[int, ...]) -> tuple[int, ...]:
        return (*values[:-1], values[-1] * self._bits // 8)

    def _tile(self, tile: Tile) -> Tile:
        return Tile(self._in_bytes(tile.offsets or (0,)), self._in_bytes(tile.sizes or (1,)))

    def extent(self, tile: Tile) -> tuple[int, int]:
        """The range from a tile's first byte to its last, in which other tiles may have bytes too."""
        offsets, sizes = self._tile(tile)
        last = _flat([offset + size - 1 for offset, size in zip(offsets, sizes, strict=True)], self.shape)
        return _flat(offsets, self.shape), last + 1

    def byte_range(self, tile: Tile) -> tuple[int, int] | None:
        """Where a tile lies, if it is one run of the tensor's bytes, as a shard of rows is."""
        start, stop = self.extent(tile)
        return (start, stop) if stop - start == math.prod(self._tile(tile).sizes) else None

    def overlaps(
        self, tile: Tile, start: int, stop: int
    ) -> Iterator[tuple[int, list[int], tuple[slice, ...], int, int]]:
        """How a tile meets a range of bytes, which is cut into blocks.

        For each block that it meets: the block's place in the range and its shape, the selection
        that the tile fills, and the range of the tile's own bytes that goes there.
        """
        (offsets, sizes), place = self._tile(tile), 0
        for box in boxes(self.shape, start, stop):
            block = [*box, *(slice(0, size) for size in self.shape[len(box) :])]
            shape = [each.stop - each.start for each in block]
            low = [max(each.start, offset) for each, offset in zip(block, offsets, strict=True)]
            high = [
                min(each.stop, offset + size)
                for each, offset, size in zip(block, offsets, sizes, strict=True)
            ]
            if all(a < b for a, b in zip(low, high, strict=True)):
                selection = tuple(
                    slice(a - each.start, b - each.start) for a, b, each in zip(low, high, block, strict=True)
                )
                first = _flat([a - offset for a, offset in zip(low, offsets, strict=True)], sizes)
                yield (
                    place,
                    shape,
                    selection,
                    first,
                    first + math.prod(b - a for a, b in zip(low, high, strict=True)),
                )
            place += math.prod(shape)


def _flat(index: Sequence[int], shape: Sequence[int]) -> int:
    position = 0
    for at, size in zip(index, shape, strict=True):
        position = position * size + at
    return position


class Mosaic(Tensor):
    __slots__ = ("_access", "tiles")

    def __init__(
        self,
        name: str,
        dtype: str,
        shape: tuple[int, ...],
        nbytes: int,
        tiles: list[tuple[Tile, Tensor]],
        access: Access | None = None,
    ) -> None:
        super().__init__(name, dtype, shape, nbytes)
        self.tiles, self._access = tiles, access

    def access(self) -> Access:
        return self._access or Access()

    def span(self, start: int, stop: int) -> _native.Span | None:
        for tile, tensor in self.tiles:
            is_whole = tile.sizes == self.shape
            place = (0, self.nbytes) if is_whole else ByteGrid(self.shape, self.nbytes).byte_range(tile)
            if place and place[0] <= start < stop <= place[1]:
                # Its own `access` would not tell the caller that the memory is borrowed.
                is_safe = not tensor.access().is_borrowed
                return tensor.span(start - place[0], stop - place[0]) if is_safe else None
        return None

    def read(self, start: int, stop: int) -> memoryview:
        grid, out = ByteGrid(self.shape, self.nbytes), np.empty(stop - start, np.uint8)
        for tile, tensor in self.tiles:
            for place, shape, selection, first, last in grid.overlaps(tile, start, stop):
                target = out[place : place + math.prod(shape)].reshape(shape)[selection]
                target[...] = np.frombuffer(tensor.read(first, last), np.uint8).reshape(target.shape)
        return out.data
