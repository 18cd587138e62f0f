"""A flat run of numbers that stay as they are stored, and become float64 a chunk at a time."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from .._base.dtypes import BITS
from .._tensor.base import Tensor
from .._tensor.numbers import Array, numbers
from .._tensor.stored import BytesTensor

#: How many numbers are worked on at once.
CHUNK = 1 << 17
#: Fewer numbers than this are converted at once, since each further read would cost more than they do.
_SMALL = 1 << 12


def _count(part: Array | Tensor) -> int:
    return 8 * part.nbytes // BITS[part.dtype] if isinstance(part, Tensor) else len(part)


def stored_numbers(tensor: Tensor, start: int, stop: int) -> Array:
    """A range of a tensor's elements. Integers keep their dtype."""
    width = BITS[tensor.dtype] // 8
    return numbers(tensor.dtype, tensor.read(start * width, min(stop * width, tensor.nbytes)))


def rereadable(tensor: Tensor) -> Tensor:
    """The tensor, or a copy of its bytes if each read would fetch them anew."""
    if tensor.nbytes and tensor.span(0, tensor.nbytes) is not None:
        return tensor
    return BytesTensor(tensor.name, tensor.dtype, tensor.shape, tensor.read(0, tensor.nbytes), False)


def _read(part: Array | Tensor, start: int, stop: int) -> Array:
    if isinstance(part, Tensor):
        return stored_numbers(part, start, stop).astype(np.float64, copy=False)
    return part[start:stop]


class Column:
    """Tensors and flat float64 arrays, end to end."""

    def __init__(self, parts: Iterable[Array | Tensor]) -> None:
        self.parts: list[Array | Tensor] = []
        for is_small, run in itertools.groupby(parts, lambda part: _count(part) < _SMALL):
            own = list(run)
            self.parts += [np.concatenate([_read(part, 0, _SMALL) for part in own])] if is_small else own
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
