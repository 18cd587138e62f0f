"""Answers questions about the bytes of tensors, a piece at a time so that memory stays bounded."""

from __future__ import annotations

import hashlib
import math
import struct
import zlib
from collections.abc import Iterator

import numpy as np
from numpy.typing import DTypeLike

from .. import _native
from .._base.dtypes import BITS
from .._tensor.base import PIECE, BytesTensor, Tensor
from .._tensor.numbers import Array
from .._tensor.views import Cast, Outline, Permuted, Strided, cast_bytes

#: The most rows that may have moved for a reordering to be proved.
MAX_MOVED_ROWS = 4_000_000
#: Up to this many bytes, a read or a call of NumPy costs more than the bytes themselves.
SMALL = 4096
#: A guess is first tried on this many bytes. They hold whole elements of every dtype that can be cast.
HEAD = 256
#: In a file, skipping the rest of each row saves time only if a row has this many bytes.
_WIDE_ROW = 16 << 10
#: The causes that change values are first tried on this many elements.
_FEW = 24
#: Multiples of this number, divided by 2 ** 64, spread evenly between 0 and 1 with no period.
_GOLDEN_RATIO = 0x9E37_79B9_7F4A_7C15


def pieces(start: int, stop: int, unit: int = 1, most: int = PIECE) -> Iterator[tuple[int, int]]:
    """Ranges of whole units. The first is small, since most questions are settled there."""
    size = unit * max(_native.LEAF // unit, 1)
    while start < stop:
        yield start, min(start + size, stop)
        start, size = start + size, unit * max(most // unit, 1)


def _array(tensor: Tensor, start: int, stop: int, dtype: DTypeLike = np.uint8) -> Array:
    return np.frombuffer(tensor.read(start, stop), dtype)


def held(tensor: Tensor) -> Tensor:
    """The tensor or, if it is small, a copy in memory that is cheap to read many times."""
    if type(tensor) is BytesTensor or not 0 < tensor.nbytes <= SMALL:
        return tensor
    data = tensor.read(0, tensor.nbytes)
    return BytesTensor(tensor.name, tensor.dtype, tensor.shape, data, tensor.from_numpy)


class NibblesExchanged(Tensor):
    __slots__ = ("base",)
    _TABLE = bytes(byte >> 4 | byte << 4 & 255 for byte in range(256))

    def __init__(self, base: Tensor) -> None:
        super().__init__(base.name, base.dtype, base.shape, base.nbytes)
        self.base = base

    def read(self, start: int, stop: int) -> memoryview:
        return memoryview(bytes(self.base.read(start, stop)).translate(self._TABLE))


def head(tensor: Tensor, nbytes: int = HEAD) -> bytes:
    """Its first bytes, or all of them if it has no more."""
    return bytes(tensor.read(0, min(nbytes, tensor.nbytes))) if tensor.nbytes else b""


def first_floats(tensor: Tensor) -> tuple[float, ...]:
    """Its first few numbers, if they are floats of 16 bits or more."""
    if tensor.dtype not in ("F32", "BF16", "F16", "F64") or not tensor.nbytes:
        return ()
    data = head(tensor, _FEW * BITS[tensor.dtype] // 8)
    if tensor.dtype == "F32":
        return struct.unpack(f"<{len(data) // 4}f", data)
    data = cast_bytes(data, tensor.dtype, "F64")
    return struct.unpack(f"<{len(data) // 8}d", data)


def byte_sum(data: bytes | memoryview) -> int:
    """A number that no order of the bytes changes."""
    # The low half of an Adler-32 is a sum of the bytes, and takes less time than a call of NumPy.
    return zlib.adler32(data) & 0xFFFF


def same_bytes(ours: Tensor, theirs: Tensor, within: tuple[int, int] | None = None) -> bool:
    ranges = pieces(*within or (0, ours.nbytes), most=Permuted.BATCH if isinstance(ours, Permuted) else PIECE)
    return all(np.array_equal(_array(ours, *each), _array(theirs, *each)) for each in ranges)


def is_zero(tensor: Tensor) -> bool:
    return not any(_array(tensor, *each).any() for each in pieces(0, tensor.nbytes))


def is_constant(tensor: Tensor) -> bool:
    """Whether it has several elements, all with the same bits."""
    width = max(BITS.get(tensor.dtype, 8) // 8, 1)
    if tensor.nbytes <= width:
        return False
    first = _array(tensor, 0, width)
    ranges = pieces(0, tensor.nbytes, unit=width)
    return all((_array(tensor, *each).reshape(-1, width) == first).all() for each in ranges)


def may_be_equal(permuted: Permuted, theirs: Tensor) -> bool:
    """Compare a few single elements, which is far cheaper than permuting."""
    width, base = BITS[theirs.dtype] // 8, permuted.base
    for sample in range(1, 17):
        at = rest = (sample * _GOLDEN_RATIO % (1 << 64)) * (theirs.nbytes // width) >> 64
        origin = 0
        for size, step in reversed(permuted.axes[:-1]):
            rest, index = divmod(rest, size)
            origin += index * step
        if base.read(origin, origin + width) != theirs.read(at * width, (at + 1) * width):
            return False
    return True


def _row_starts(tensor: Tensor, count: int) -> memoryview | None:
    """The first `count` elements of each row. None if that is no cheaper than reading everything."""
    if isinstance(tensor, Cast):
        data = _row_starts(tensor.base, count)
        return None if data is None else tensor.convert(data)
    rows, width = tensor.shape[0], max(BITS.get(tensor.dtype, 8) // 8, 1)
    row, size = tensor.nbytes // rows, rows * count * width
    if row < 4 * count * width or size > 4 * PIECE:
        return None
    outline = Outline(tensor.name, tensor.dtype, (rows, count), size)
    starts = Strided(tensor, outline, 0, [(rows, row), (count, width), (width, 1)])
    return starts.read(0, size) if row >= _WIDE_ROW or starts.span(0, size) is not None else None


def may_be_reordered(ours: Tensor, theirs: Tensor) -> bool:
    """Compare sums that no order of the rows can change, over as few bytes as possible."""
    if ours.nbytes <= SMALL:
        return byte_sum(head(ours, SMALL)) == byte_sum(head(theirs, SMALL))
    if ours.nbytes % ours.shape[0]:
        return False
    sums = []
    for tensor in (ours, theirs):
        starts = _row_starts(tensor, max(8 // max(BITS.get(tensor.dtype, 8) // 8, 1), 1))
        if starts is None:
            return True
        sums.append(np.frombuffer(starts, "<u8").sum())
    return bool(sums[0] == sums[1])


def moved_rows(ours: Tensor, theirs: Tensor, ranges: list[tuple[int, int]]) -> int:
    """How many rows are out of place, if the tensors hold the same rows. Otherwise 0."""
    row, odd = divmod(ours.nbytes, ours.shape[0])
    if odd:
        return 0
    word = np.dtype(f"<u{math.gcd(row, 8)}")
    # Reordering leaves a sum as it is, while nearly every other change alters it. So it is a cheap first test.
    balance = 0
    for piece in (piece for each in ranges for piece in pieces(*each, unit=16)):
        first, second = (int(_array(tensor, *piece, word).sum(dtype=np.uint64)) for tensor in (ours, theirs))
        balance += first - second
    if balance % (1 << 64):
        return 0
    # The proof is that the digests of the rows that left add up to those of the rows that arrived.
    balance = moved = 0
    for start, stop in (piece for each in ranges for piece in pieces(*each, unit=row)):
        for sign, digest in _digests_of_unequal_rows(ours, theirs, start, stop, row):
            balance, moved = balance + sign * int.from_bytes(digest), moved + (sign > 0)
        if moved > MAX_MOVED_ROWS:
            return 0
    return 0 if balance else moved


def _digests_of_unequal_rows(
    ours: Tensor, theirs: Tensor, start: int, stop: int, row: int
) -> Iterator[tuple[int, bytes]]:
    if row > PIECE:
        states = hashlib.sha256(), hashlib.sha256()
        for piece in pieces(start, stop):
            for state, tensor in zip(states, (ours, theirs), strict=True):
                state.update(tensor.read(*piece))
        if states[0].digest() != states[1].digest():
            yield from ((1, states[0].digest()), (-1, states[1].digest()))
        return
    first, second = (_array(tensor, start, stop).reshape(-1, row) for tensor in (ours, theirs))
    unequal = (first != second).any(axis=1)
    for sign, rows in ((1, first), (-1, second)):
        yield from ((sign, hashlib.sha256(each).digest()) for each in rows[unequal])
