"""Holds each element of a tensor to what a merge can make of it, a block of rows at a time.

The exact sum is computed in float64. A real merge rounds the product, the scaled product and the sum, so
each element may lie anywhere between the rounded ends of a small interval around the exact sum.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .._base.dtypes import BITS
from .._tensor.base import Tensor
from .._tensor.numbers import ROUNDINGS, Array, Matrix, encoded, rounded, row_ranges
from .._tensor.views import part_of

#: The elements of one block. A dozen float64 arrays of this length are alive at once.
BLOCK = 1 << 16
#: The dtypes that a merge is computed in.
ROUNDING = {dtype: ROUNDINGS[dtype] for dtype in ("F64", "F32", "BF16", "F16")}
_SINGLE = ROUNDING["F32"].relative
#: A scale that was found is given to four digits, so it is proved to this relative error.
_DIGITS, _SCALE_ERROR = 4, 1e-3


def _matrix(tensor: Tensor) -> Matrix:
    """A merge takes all axes but the first as one, as a convolution's product does."""
    return Matrix(tensor, tensor.shape[0] if tensor.shape else 1)


def _whole(tensor: Tensor) -> Array:
    matrix = _matrix(tensor)
    return matrix.numbers(0, matrix.height)


class Term(NamedTuple):
    """`scale * B @ A`, or its transpose. With no A it is `scale * B`, for the bias of a B factor."""

    a: Tensor | None
    b: Tensor
    scale: float
    is_transposed: bool = False

    @property
    def dtypes(self) -> list[str]:
        return [each.dtype for each in (self.a, self.b) if each]

    def left(self, start: int, stop: int) -> Array:
        if self.a and self.is_transposed:
            return _whole(part_of(self.a, self.a.name, 1, start, stop - start)).T
        return _matrix(self.b).numbers(start, stop)

    def right(self) -> Array:
        if self.a is None:
            return np.ones((1, 1))
        return _whole(self.b).T if self.is_transposed else _whole(self.a)


class _Block(NamedTuple):
    first_row: int
    last_row: int
    start: Array
    exact: Array
    #: How far the sum may be from `exact` before it is rounded.
    error: Array
    #: The first term without its scale.
    product: Array


class MergeCheck(NamedTuple):
    #: How many elements no merge could have given.
    outside: int
    #: Whether the base, left as it was, would have had such an element.
    is_telling: bool


@dataclasses.dataclass(frozen=True)
class Merge:
    """One way to compute `start` plus the terms: with a model that was loaded in `dtype`."""

    start: Tensor
    terms: tuple[Term, ...]
    dtype: str
    #: Whether the factors were cast to the model's dtype too.
    casts_factors: bool = False
    #: A further relative error that the terms may have.
    slack: float = 0.0

    def _factor(self, values: Array) -> Array:
        return rounded(values, self.dtype) if self.casts_factors else values

    def _error(self, term: Term, delta: Array, magnitude: Array, rank: int) -> Array:
        dtypes = [self.dtype] if self.casts_factors else term.dtypes
        (relative, floor), (own, own_floor) = max(ROUNDING[each] for each in dtypes), ROUNDING[self.dtype]
        # The product is summed in float32, rounded and scaled in the factors' dtype, and cast to the model's.
        error: Array = (rank + 2) * _SINGLE * abs(term.scale) * magnitude
        error += (2 * relative + own + self.slack) * np.abs(delta)
        error += (magnitude > 0) * (floor * (abs(term.scale) + 1) + own_floor)
        return error * 1.02  # Each of those errors also applies to the errors before it.

    def blocks(self, begin: int = 0, end: int | None = None) -> Iterator[_Block]:
        own, own_floor = ROUNDING[self.dtype]
        rights = [self._factor(term.right()) for term in self.terms]
        sizes = [np.abs(right) for right in rights]
        widest = max([math.prod(self.start.shape[1:]), *map(len, rights)])
        matrix = _matrix(self.start)
        for first, last in row_ranges(begin, matrix.height if end is None else end, widest, BLOCK):
            start = exact = rounded(matrix.numbers(first, last), self.dtype)
            error, products = np.zeros_like(start), list[Array]()
            for term, right, size in zip(self.terms, rights, sizes, strict=True):
                left = self._factor(term.left(first, last))
                products.append(left @ right)
                delta = term.scale * products[-1]
                if len(products) > 1:  # The sum was rounded between two terms, whichever came first.
                    error += own * np.maximum(np.abs(exact), np.abs(start + delta)) + own_floor
                exact = exact + delta
                error += self._error(term, delta, np.abs(left) @ size, len(right))
            # A sum of 16-bit floats is rounded to float32 first, and any sum is rounded here to float64.
            error += np.where(error > 0, np.abs(exact), 0) * (_SINGLE if BITS[self.dtype] < 32 else 2.0**-52)
            yield _Block(first, last, start, exact, error, products[0] if products else error)

    def _stored(self, values: Array, dtype: str) -> Array:
        """A sum as the model holds it, and then as it is saved in `dtype`."""
        values = rounded(values, self.dtype)
        return values if dtype == self.dtype else rounded(values, dtype)

    def check(self, actual: Tensor, stops_early: bool = True) -> MergeCheck:
        outside, is_telling = 0, False
        for block in self.blocks():
            low = self._stored(block.exact - block.error, actual.dtype)
            high = self._stored(block.exact + block.error, actual.dtype)
            found = _matrix(actual).numbers(block.first_row, block.last_row)
            fits = (low <= found) & (found <= high) & np.isfinite(found)
            if not fits.all():  # Only what was NaN or infinite before may be so now.
                before = _matrix(self.start).numbers(block.first_row, block.last_row)
                fits |= ((found == before) & np.isinf(before)) | (np.isnan(found) & np.isnan(before))
                outside += fits.size - int(np.count_nonzero(fits))
                if outside and stops_early:
                    break
            if not is_telling:
                unmerged = rounded(block.start, actual.dtype)
                is_telling = bool(((unmerged < low) | (unmerged > high)).any())
        return MergeCheck(outside, is_telling)

    def with_scale(self, scale: float) -> Merge:
        terms = (self.terms[0]._replace(scale=scale), *self.terms[1:])
        return dataclasses.replace(self, terms=terms, slack=_SCALE_ERROR)

    def best_scale(self, actual: Tensor) -> float | None:
        """The first term's scale by least squares, where elements that round less count for more."""
        along = length = 0.0
        for block in self.blocks():
            found = _matrix(actual).numbers(block.first_row, block.last_row)
            noise = np.abs(found) + np.abs(block.start) + np.abs(block.product).mean() * 1e-3
            weighted = block.product / noise**2
            parts = weighted * (found - block.exact), weighted * block.product
            usable = np.isfinite(parts[0])
            along, length = along + parts[0].sum(where=usable), length + parts[1].sum(where=usable)
        scale = self.terms[0].scale + along / length if length else math.nan
        return float(scale) if math.isfinite(scale) else None

    def proved_scale(self, actual: Tensor, estimate: float) -> float | None:
        """The shortest number near the estimate that explains every element as the first term's scale."""
        for scale in dict.fromkeys(float(f"{estimate:.{digits}g}") for digits in range(1, _DIGITS + 1)):
            if (
                math.isclose(scale, estimate, rel_tol=0.2)
                and not self.with_scale(scale).check(actual).outside
            ):
                return scale
        return None


class MergedTensor(Tensor):
    """The result of a merge in some dtype, computed as it is read."""

    __slots__ = ("_merge",)

    def __init__(self, merge: Merge, dtype: str) -> None:
        start = merge.start
        super().__init__(start.name, dtype, start.shape, math.prod(start.shape) * BITS[dtype] // 8)
        self._merge = merge

    def read(self, start: int, stop: int) -> memoryview:
        size = _matrix(self).row_size
        first, skipped = divmod(start, size)
        blocks = self._merge.blocks(first, -(-stop // size))
        with np.errstate(all="ignore"):
            data = b"".join(encoded(block.exact, self.dtype) for block in blocks)
        return memoryview(data)[skipped : skipped + stop - start]
