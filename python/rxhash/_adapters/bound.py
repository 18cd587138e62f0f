"""Holds each element of a tensor to what a merge can make of it, a block of rows at a time.

The exact sum is computed in float64. A real merge rounds the product, the scaled product and the sum, so
each element may lie anywhere between the rounded ends of a small interval around the exact sum. DoRA
then scales each output to its magnitude, which scales that interval and widens it by the error of the norm.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from .._base.dtypes import BITS
from .._tensor.base import Tensor
from .._tensor.numbers import ROUNDINGS, Array, Matrix, encoded, rounded, row_ranges
from .._tensor.views import Outline, Strided, part_of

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
    #: DoRA's length for each output.
    magnitude: Tensor | None = None
    #: For a weight that stacks experts, how many. The factors then hold them all.
    experts: int | None = None

    @property
    def dtypes(self) -> list[str]:
        return [each.dtype for each in (self.a, self.b, self.magnitude) if each]

    def of_expert(self, expert: int, rows: range | None = None) -> Term:
        """PEFT gives an expert a run of A's rows, and one in every `experts` of B's columns."""
        if self.a is None or self.experts is None:
            return self
        rank = self.a.shape[0] // self.experts
        rows = rows or range(self.b.shape[0])
        width = BITS[self.b.dtype] // 8
        step = self.b.shape[1] * width
        like = Outline(self.b.name, self.b.dtype, (len(rows), rank), len(rows) * rank * width)
        axes = [(len(rows), step), (rank, self.experts * width), (width, 1)]
        b = Strided(self.b, like, rows.start * step + expert * width, axes)
        return self._replace(a=part_of(self.a, self.a.name, 0, expert * rank, rank), b=b, experts=None)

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
    #: The term without its scale.
    product: Array


class MergeCheck(NamedTuple):
    #: How many elements no merge could have given.
    outside: int
    #: Whether the base, left as it was, would have had such an element.
    is_telling: bool


@dataclasses.dataclass(frozen=True)
class Merge:
    """One way to compute `start` plus the term: with a model that was loaded in `dtype`."""

    start: Tensor
    #: With none, `start` is only cast.
    term: Term | None
    dtype: str
    #: Whether the factors were cast to the model's dtype too.
    casts_factors: bool = False
    #: A further relative error that the term may have.
    slack: float = 0.0
    #: Whether `start` may be what unmerging left, which is the base only to within a rounding.
    was_unmerged: bool = False

    @property
    def magnitude(self) -> Tensor | None:
        return self.term.magnitude if self.term else None

    @property
    def _experts(self) -> int | None:
        return self.term.experts if self.term else None

    def matrix(self, tensor: Tensor) -> Matrix:
        """A tensor of the weight's shape. The rows of stacked experts follow each other."""
        return Matrix(tensor, math.prod(tensor.shape[:2])) if self._experts else _matrix(tensor)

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
        height = self.matrix(self.start).height
        end = height if end is None else end
        rows = height // (self._experts or 1)
        for expert in range(begin // rows, -(-end // rows)):
            offset = expert * rows
            for block in self._sums(expert, offset, max(begin, offset), min(end, offset + rows)):
                yield block if self.magnitude is None else self._normalized(block)

    @cached_property
    def _dora_rounding(self) -> float:
        """DoRA computes in the wider of the model's dtype and the factors'."""
        is_narrow = self.casts_factors or (self.term and self.dtype in self.term.dtypes)
        return max(ROUNDING[self.dtype].relative if is_narrow else 0, _SINGLE)

    def _error_before_norm(self, block: _Block) -> Array:
        own, own_floor = ROUNDING[self.dtype]
        error: Array = block.error + self._dora_rounding * np.abs(block.exact) + own_floor
        if self.was_unmerged:
            error += (own + 2 * self._dora_rounding) * (np.abs(block.start) + np.abs(block.exact))
        return error

    def _squares(self, block: _Block, axis: int) -> Array:
        """The sums of squares along an axis: of the exact values, and of their errors."""
        both = np.stack([block.exact, self._error_before_norm(block)])
        squares: Array = np.square(both).sum(axis + 1, keepdims=True)
        return squares

    @cached_property
    def _column_squares(self) -> Array:
        """The outputs of a transposed weight are its columns, so their norms take a pass of their own."""
        total = np.zeros((2, 1, self.start.shape[1]))
        for block in self._sums(0, 0, 0, self.start.shape[0]):
            total += self._squares(block, 0)
        return total

    @cached_property
    def _lengths(self) -> Array:
        assert self.magnitude is not None, "only DoRA normalizes"
        return self._factor(_whole(self.magnitude)).ravel()

    def _normalized(self, block: _Block) -> _Block:
        if self.term and self.term.is_transposed:
            norm, norm_error = np.sqrt(self._column_squares)
            factor = self._lengths / norm
            count = self.start.shape[0]
        else:
            norm, norm_error = np.sqrt(self._squares(block, 1))
            factor = self._lengths[block.first_row : block.last_row, None] / norm
            count = block.exact.shape[1]
        # The squares are summed in float32 in any order. The norm, the quotient and the product are rounded.
        relative = 1.02 * (norm_error / norm + (count / 2 + 2) * _SINGLE + 3 * self._dora_rounding)
        # A norm that rounding may have halved bounds nothing, and NaN lets no value pass.
        relative = np.where(relative < 0.5, relative / (1 - relative), np.nan)
        exact = factor * block.exact
        error = np.abs(factor) * self._error_before_norm(block) * (1 + relative) + np.abs(exact) * relative
        return block._replace(exact=exact, error=error)

    def _sums(self, expert: int, offset: int, begin: int, end: int) -> Iterator[_Block]:
        """Some rows of one expert, whose first row is `offset`. Any other weight counts as one expert."""
        term = self.term and self.term.of_expert(expert)
        right = self._factor(term.right()) if term else np.ones((1, 1))
        size = np.abs(right)
        matrix = self.matrix(self.start)
        widest = max(math.prod(self.start.shape) // matrix.height, len(right))
        for first, last in row_ranges(begin, end, widest, BLOCK):
            start = rounded(matrix.numbers(first, last), self.dtype)
            if term is None:
                zeros = np.zeros_like(start)
                yield _Block(first, last, start, start, zeros, zeros)
                continue
            left = self._factor(term.left(first - offset, last - offset))
            product = left @ right
            delta = term.scale * product
            exact = start + delta
            error = self._error(term, delta, np.abs(left) @ size, len(right))
            # A sum of 16-bit floats is rounded to float32 first, and any sum is rounded here to float64.
            error += np.where(error > 0, np.abs(exact), 0) * (_SINGLE if BITS[self.dtype] < 32 else 2.0**-52)
            yield _Block(first, last, start, exact, error, product)

    def _stored(self, values: Array, dtype: str) -> Array:
        """A sum as the model holds it, and then as it is saved in `dtype`."""
        values = rounded(values, self.dtype)
        return values if dtype == self.dtype else rounded(values, dtype)

    def check(self, actual: Tensor, stops_early: bool = True) -> MergeCheck:
        outside, is_telling = 0, False
        for block in self.blocks():
            low = self._stored(block.exact - block.error, actual.dtype)
            high = self._stored(block.exact + block.error, actual.dtype)
            found = self.matrix(actual).numbers(block.first_row, block.last_row)
            fits = (low <= found) & (found <= high) & np.isfinite(found)
            if not fits.all():  # Only what was NaN or infinite before may be so now.
                before = self.matrix(self.start).numbers(block.first_row, block.last_row)
                fits |= ((found == before) & np.isinf(before)) | (np.isnan(found) & np.isnan(before))
                outside += fits.size - int(np.count_nonzero(fits))
                if outside and stops_early:
                    break
            if not is_telling:
                unmerged = rounded(block.start, actual.dtype)
                is_telling = bool(((unmerged < low) | (unmerged > high)).any())
        return MergeCheck(outside, is_telling)

    def with_scale(self, scale: float) -> Merge:
        term = self.term and self.term._replace(scale=scale)
        return dataclasses.replace(self, term=term, slack=_SCALE_ERROR)

    def best_scale(self, actual: Tensor) -> float | None:
        """The term's scale by least squares, where elements that round less count for more."""
        if self.term is None or self.magnitude:  # DoRA's result is not linear in the scale.
            return None
        along = length = 0.0
        for block in self.blocks():
            found = self.matrix(actual).numbers(block.first_row, block.last_row)
            noise = np.abs(found) + np.abs(block.start) + np.abs(block.product).mean() * 1e-3
            weighted = block.product / noise**2
            parts = weighted * (found - block.exact), weighted * block.product
            usable = np.isfinite(parts[0])
            along, length = along + parts[0].sum(where=usable), length + parts[1].sum(where=usable)
        scale = self.term.scale + along / length if length else math.nan
        return float(scale) if math.isfinite(scale) else None

    def proved_scale(self, actual: Tensor, estimate: float) -> float | None:
        """The shortest number near the estimate that explains every element as the term's scale."""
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
        size = self._merge.matrix(self).row_size
        first, skipped = divmod(start, size)
        blocks = self._merge.blocks(first, -(-stop // size))
        with np.errstate(all="ignore"):
            data = b"".join(encoded(block.exact, self.dtype) for block in blocks)
        return memoryview(data)[skipped : skipped + stop - start]
