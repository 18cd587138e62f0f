"""Has the core count and compare the values of whole tensors, on the threads that hash."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .. import _native
from .._base.dtypes import BITS
from .._tensor.base import PIECE, Tensor
from .workers import Workers


class Survey(NamedTuple):
    nan: int = 0
    infinite: int = 0
    #: Of either sign.
    zeros: int = 0
    #: The largest magnitude and the L2 norm of the finite values.
    largest: float = 0.0
    norm: float = 0.0

    def plus(self, other: Survey) -> Survey:
        counts = self.nan + other.nan, self.infinite + other.infinite, self.zeros + other.zeros
        return Survey(*counts, max(self.largest, other.largest), math.hypot(self.norm, other.norm))


class Comparison(NamedTuple):
    """The errors cover the elements that are finite on both sides."""

    differing: int = 0
    new_nan: int = 0
    new_infinite: int = 0
    largest: float = 0.0
    #: The first element with the largest error or, where there is no error, the first that differs.
    worst: int | None = None
    #: The L2 norms of the errors and of the expected values.
    error_norm: float = 0.0
    norm: float = 0.0

    def plus(self, later: Comparison, first: int) -> Comparison:
        """Add the comparison of later elements, which start at `first`."""
        is_worse = later.largest > self.largest or self.worst is None
        return Comparison(
            self.differing + later.differing,
            self.new_nan + later.new_nan,
            self.new_infinite + later.new_infinite,
            max(self.largest, later.largest),
            first + later.worst if is_worse and later.worst is not None else self.worst,
            math.hypot(self.error_norm, later.error_norm),
            math.hypot(self.norm, later.norm),
        )


def _staged(tensor: Tensor) -> Iterator[tuple[int, tuple[_native.Span, str]]]:
    """Pieces of a tensor that the core can't read in place, each with the number of its first element."""
    width, step = BITS[tensor.dtype] // 8, PIECE // 8
    for first in range(0, tensor.nbytes // width, step):
        yield first, (tensor.read(first * width, min((first + step) * width, tensor.nbytes)), tensor.dtype)


def survey(tensors: Sequence[Tensor], workers: Workers) -> list[Survey]:
    """What each tensor holds. All must have a dtype of whole bytes whose elements are numbers."""
    spans = [tensor.span(0, tensor.nbytes) if tensor.nbytes else None for tensor in tensors]
    in_place = [(span, each.dtype) for span, each in zip(spans, tensors, strict=True) if span is not None]
    results, found = iter(_native.survey(in_place, (workers.threads, None))), []
    for span, tensor in zip(spans, tensors, strict=True):
        whole = Survey() if span is None else Survey._make(next(results))
        for _, piece in _staged(tensor) if span is None else ():
            whole = whole.plus(Survey._make(_native.survey([piece], (workers.threads, None))[0]))
        found.append(whole)
    return found


def compare(expected: Tensor, actual: Tensor, workers: Workers) -> Comparison:
    """How far apart two tensors of one shape are. Their dtypes must be as for `survey`."""
    old, new, run = expected.span(0, expected.nbytes), actual.span(0, actual.nbytes), (workers.threads, None)
    if old is not None and new is not None:
        return Comparison._make(_native.compare((old, expected.dtype), (new, actual.dtype), run))
    whole = Comparison()
    for (first, ours), (_, theirs) in zip(_staged(expected), _staged(actual), strict=True):
        whole = whole.plus(Comparison._make(_native.compare(ours, theirs, run)), first)
    return whole
