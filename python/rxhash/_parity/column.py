"""A flat run of numbers that stay as they are stored, and become float64 a chunk at a time."""

from __future__ import annotations

import array
import bisect
import itertools
from collections.abc import Iterable, Iterator
from typing import TypeAlias, cast

import numpy as np

from .._base.dtypes import BITS
from .._tensor.base import BytesTensor, Tensor
from .._tensor.numbers import Array, elements, numbers

#: How many numbers are worked on at once.
CHUNK = 1 << 17
#: Parts with fewer numbers than this are joined, since each further read would cost more than they do.
_SMALL = 1 << 12
#: How many small arrays are held at once while they are joined.
_GROUP = 1 << 10
#: A view takes about this many bytes, so a copy of fewer is the smaller of the two.
_VIEW_BYTES = 256

Part: TypeAlias = "Array | Tensor | _Rows | Spread"


def _count(part: Part) -> int:
    return 8 * part.nbytes // BITS[part.dtype] if isinstance(part, Tensor) else len(part)


def rereadable(tensor: Tensor) -> Tensor:
    """The tensor, or a copy of its bytes if each read would fetch them anew."""
    if tensor.nbytes and tensor.span(0, tensor.nbytes) is not None:
        return tensor
    return BytesTensor(tensor.name, tensor.dtype, tensor.shape, tensor.read(0, tensor.nbytes), False)


def _read(part: Part, start: int, stop: int) -> Array:
    if isinstance(part, Tensor):
        return elements(part, start, stop).astype(np.float64, copy=False)
    return part.read(start, stop) if isinstance(part, _Rows | Spread) else part[start:stop]


def _joining_key(part: Part) -> str | None:
    """Neighbours with the same key are joined. A part with none stays where it is."""
    if _count(part) >= _SMALL:
        return None
    return part.dtype if isinstance(part, Tensor) else ""


def _joined(run: Iterator[Part], key: str | None) -> Iterator[Part]:
    """Neighbours with one key. They are taken one by one, since a batch may have millions of rows."""
    head = list(itertools.islice(run, 2))
    parts = itertools.chain(head, run)
    if key is None or len(head) == 1:
        yield from parts
    elif key:
        yield _Rows(cast("Iterator[Tensor]", parts), key)
    else:
        while group := [_read(part, 0, _SMALL) for part in itertools.islice(parts, _GROUP)]:
            yield np.concatenate(group)


class _Rows:
    """Short tensors of one dtype. Each read converts many of them at once."""

    def __init__(self, tensors: Iterable[Tensor], dtype: str) -> None:
        self._dtype, self._starts = dtype, array.array("q", [0])
        self._views: list[bytes | memoryview] = []
        for tensor in tensors:
            view = tensor.read(0, tensor.nbytes)
            self._views.append(bytes(view) if tensor.nbytes < _VIEW_BYTES else view)
            self._starts.append(self._starts[-1] + _count(tensor))

    def __len__(self) -> int:
        return self._starts[-1]

    def read(self, start: int, stop: int) -> Array:
        first, last = bisect.bisect_right(self._starts, start) - 1, bisect.bisect_left(self._starts, stop)
        values = numbers(self._dtype, memoryview(b"".join(self._views[first:last])))
        return values[start - self._starts[first] : stop - self._starts[first]].astype(np.float64, copy=False)


class Spread:
    """A column's numbers, laid on the positions that a mask keeps, with zeros between them."""

    def __init__(self, column: Column, kept: Array) -> None:
        self._column, self._kept = column, kept
        counts = (int(np.count_nonzero(kept[at : at + CHUNK])) for at in range(0, len(kept), CHUNK))
        self._kept_before_chunk = list(itertools.accumulate(counts, initial=0))

    def __len__(self) -> int:
        return len(self._kept)

    def read(self, start: int, stop: int) -> Array:
        chunk, within = divmod(start, CHUNK)
        first = self._kept_before_chunk[chunk] + int(np.count_nonzero(self._kept[start - within : start]))
        values = np.zeros(len(kept := self._kept[start:stop]))
        if count := int(np.count_nonzero(kept)):
            values[kept] = self._column.read(first, first + count)
        return values


class Column:
    """Tensors and flat float64 arrays, end to end."""

    def __init__(self, parts: Iterable[Part]) -> None:
        self.parts: list[Part] = []
        for key, run in itertools.groupby(filter(_count, parts), _joining_key):
            self.parts += _joined(run, key)
        self._starts = list(itertools.accumulate(map(_count, self.parts), initial=0))

    def __len__(self) -> int:
        return self._starts[-1]

    def read(self, start: int, stop: int) -> Array:
        first, last = bisect.bisect_right(self._starts, start) - 1, bisect.bisect_left(self._starts, stop)
        pieces = [
            _read(part, max(start - at, 0), stop - at)
            for part, at in zip(self.parts[first:last], self._starts[first:last], strict=False)
        ]
        return pieces[0] if len(pieces) == 1 else np.concatenate([np.empty(0), *pieces])

    def chunks(self) -> Iterator[tuple[int, Array]]:
        """Each chunk, after the index of its first number."""
        return ((start, self.read(start, start + CHUNK)) for start in range(0, len(self), CHUNK))
