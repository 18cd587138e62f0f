"""Answers questions about the bytes of tensors, a piece at a time so that memory stays bounded."""

from __future__ import annotations

import hashlib
import math
import random
from collections.abc import Iterator

import numpy as np
from numpy.typing import DTypeLike

from .. import _native
from .._base.dtypes import BITS
from .._hashing.workers import Workers
from .._tensor.base import PIECE, Tensor
from .._tensor.numbers import Array, numbers
from .._tensor.views import Permuted
from .findings import Statistics

#: The most rows that may have moved for a reordering to be proved.
MAX_MOVED_ROWS = 4_000_000


def pieces(start: int, stop: int, unit: int = 1, most: int = PIECE) -> Iterator[tuple[int, int]]:
    """Ranges of whole units. The first is small, since most questions are settled there."""
    size = unit * max(_native.LEAF // unit, 1)
    while start < stop:
        yield start, min(start + size, stop)
        start, size = start + size, unit * max(most // unit, 1)


def _array(tensor: Tensor, start: int, stop: int, dtype: DTypeLike = np.uint8) -> Array:
    return np.frombuffer(tensor.read(start, stop), dtype)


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
    width, base, rng = BITS[theirs.dtype] // 8, permuted.base, random.Random(0)
    for _ in range(16):
        at = rng.randrange(theirs.nbytes // width)
        index = np.unravel_index(at, theirs.shape)
        origin = int(
            np.ravel_multi_index(
                [index[permuted.order.index(axis)] for axis in range(len(index))], base.shape
            )
        )
        if base.read(origin * width, (origin + 1) * width) != theirs.read(at * width, (at + 1) * width):
            return False
    return True


def differing_ranges(ours: Tensor, theirs: Tensor, workers: Workers) -> list[tuple[int, int]]:
    """For tensors of one dtype and shape: ranges of whole rows, outside which they are equal."""
    size, leaf = ours.nbytes, _native.LEAF
    row = size // ours.shape[0] or 1 if ours.shape else size
    spans = [each.span(0, size) for each in (ours, theirs)]
    ends = ((0, min(leaf, size)), (size - min(leaf, size), size))
    if (
        size <= PIECE
        or any(span is None for span in spans)
        or all(ours.read(*end) != theirs.read(*end) for end in ends)
    ):
        return [(0, size)]
    first, second = np.frombuffer(_native.leaves(spans, workers.run), np.uint8).reshape(2, -1, 32)
    ranges: list[tuple[int, int]] = []
    for number in np.flatnonzero((first != second).any(axis=1)).tolist():
        start, stop = number * leaf // row * row, min(-(-(number + 1) * leaf // row) * row, size)
        ranges.append((ranges.pop()[0] if ranges and start <= ranges[-1][1] else start, stop))
    return ranges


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


def statistics(ours: Tensor, theirs: Tensor) -> Statistics:
    """How far apart two tensors of one shape are. The errors cover the elements that are finite in both."""
    count, differing, new_nan, new_inf = math.prod(ours.shape), 0, 0, 0
    largest, worst, error_norm, norm = 0.0, None, 0.0, 0.0
    widths = [BITS[tensor.dtype] // 8 for tensor in (ours, theirs)]
    for start in range(0, count, step := PIECE // 16):
        raw = [
            each.read(start * width, min(start + step, count) * width)
            for each, width in zip((ours, theirs), widths, strict=True)
        ]
        old, new = numbers(ours.dtype, raw[0]), numbers(theirs.dtype, raw[1])
        if ours.dtype == theirs.dtype:
            # The bits are compared, so that -0.0 differs from 0.0 and a NaN equals itself.
            kind = f"u{widths[0]}" if widths[0] <= 8 else "V16"
            unequal = np.frombuffer(raw[0], kind) != np.frombuffer(raw[1], kind)
        else:
            unequal = (old != new) & ~(np.isnan(old) & np.isnan(new))
        differing += int(unequal.sum())
        new_nan += int((np.isnan(new) & ~np.isnan(old)).sum())
        new_inf += int((np.isinf(new) & ~np.isinf(old)).sum())
        finite = np.isfinite(old) & np.isfinite(new)
        with np.errstate(all="ignore"):
            old, new = (
                np.where(finite, each.astype(np.result_type(each, np.float64), copy=False), 0)
                for each in (old, new)
            )
            error = np.abs(new - old)
            error_norm, norm = (
                math.hypot(error_norm, np.linalg.norm(error)),
                math.hypot(norm, np.linalg.norm(old)),
            )
        if (top := float(error.max())) > largest:
            largest, worst = top, start + int(error.argmax())
        elif worst is None and unequal.any():
            worst = start + int(unequal.argmax())
    relative = error_norm / norm if norm else math.inf if error_norm else 0.0
    return {
        "fraction": differing / count,
        "differing": differing,
        "max_abs": largest if math.isfinite(largest) else None,
        "index": None if worst is None else list(map(int, np.unravel_index(worst, ours.shape))),
        "rel_l2": relative if math.isfinite(relative) else None,
        "new_nan": new_nan,
        "new_inf": new_inf,
    }
