"""Helps the causes that move slices along an axis, and that may do so on the way through a cast."""

from __future__ import annotations

import functools
import math

from ..._base.dtypes import BITS, size_of
from ..._tensor.base import Tensor
from ..._tensor.rearranged import around
from ..._tensor.views import Outline, Strided, cast_to
from .. import contents
from ..sides import describe_change
from .casts import are_castable, only_rounds
from .examination import ExaminedPair, Explanation

#: An axis may be this long. Each slice takes some tens of bytes while its place is looked for.
MAX_SLICES = 1 << 21
#: Fewer elements than this could be equal by chance.
LEAST_ELEMENTS = 4
#: A manifest may claim any size, so a guess is hashed only if it is at most this many times its source.
_MAX_GROWTH = 256


@functools.lru_cache(1024)
def divisors(length: int) -> tuple[int, ...]:
    small = [each for each in range(1, math.isqrt(length) + 1) if length % each == 0]
    return tuple(sorted({*small, *(length // each for each in small)}))


def resized_axes(pair: ExaminedPair) -> list[int]:
    """The axes whose lengths differ. It is empty also if slices of the two can't be compared."""
    old, new = pair.ours.entry, pair.theirs.entry
    if old.shape == new.shape or len(old.shape) != len(new.shape) or not (old.nbytes and new.nbytes):
        return []
    if old.dtype != new.dtype and (pair.ours.data is None or not are_castable(old.dtype, new.dtype)):
        return []
    for entry in (old, new):
        if BITS.get(entry.dtype, 1) % 8 or size_of(entry.dtype, entry.shape) != entry.nbytes:
            return []
    if pair.theirs.data is None and new.nbytes > _MAX_GROWTH * old.nbytes:
        return []
    return [axis for axis, size in enumerate(old.shape) if size != new.shape[axis]]


def source_of(pair: ExaminedPair) -> Tensor | None:
    """The expected tensor in the actual one's dtype, if it is at hand and can be cast to that."""
    data, dtype = pair.ours.data, pair.theirs.entry.dtype
    if data is None or not data.nbytes or BITS.get(dtype, 1) % 8:
        return None
    if data.dtype == dtype:
        return data
    return cast_to(data, dtype) if are_castable(data.dtype, dtype) else None


def line(tensor: Tensor, axis: int, row: int) -> bytes:
    """The first element of each slice of the axis, at one index of the axes before it."""
    _, length, inner = around(tensor, axis)
    width = BITS[tensor.dtype] // 8
    outline = Outline(tensor.name, tensor.dtype, (length,), length * width)
    view = Strided(tensor, outline, row * length * inner, [(length, inner), (width, 1)])
    return bytes(view.read(0, view.nbytes))


def is_distinctive(tensor: Tensor) -> bool:
    """Whether finding these elements somewhere else means anything. A constant fits in any place."""
    return math.prod(tensor.shape) >= LEAST_ELEMENTS and not contents.is_constant(tensor)


def explained(pair: ExaminedPair, cause: str | None, detail: str) -> Explanation | None:
    """The explanation of a proved guess, unless its cast has done more to a value than round it."""
    old, new = pair.ours.entry, pair.theirs.entry
    if old.dtype != new.dtype and not (pair.ours.data and only_rounds(pair.ours.data, new.dtype)):
        return None
    detail = f"{describe_change(old, new)}, {detail}".removeprefix(", ")
    return Explanation(detail, cause=cause, is_through_a_cast=cause is not None)
