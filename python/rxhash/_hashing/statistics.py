"""Has the core count and compare the values of whole tensors, on the threads that hash."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .. import _native
from .._base.dtypes import BITS, INTEGERS
from .._tensor.base import PIECE, Tensor
from .._tensor.source import Group
from .delivery import deliver, deliver_stream
from .digests import TensorHasher
from .workers import Batch, Piece, Workers

_NUMBERS = frozenset([*_native.FLOATS, *INTEGERS, "BOOL", "C32", "C64", "C128"])


class ValueCounts(NamedTuple):
    nan: int = 0
    infinite: int = 0
    #: Of either sign.
    zeros: int = 0
    #: The largest magnitude and the L2 norm of the finite values.
    largest: float = 0.0
    norm: float = 0.0
    #: The ranges of zero bytes that are long, or lie at an end of a piece that was read.
    zero_runs: Sequence[tuple[int, int]] = ()

    def plus(self, other: ValueCounts, offset: int | None = None) -> ValueCounts:
        """`offset` is that of the other's bytes, if they are one range of the tensor's."""
        counts = self.nan + other.nan, self.infinite + other.infinite, self.zeros + other.zeros
        runs = [] if offset is None else [(offset + start, offset + stop) for start, stop in other.zero_runs]
        sizes = max(self.largest, other.largest), math.hypot(self.norm, other.norm)
        return ValueCounts(*counts, *sizes, [*self.zero_runs, *runs] if runs else self.zero_runs)


class ValueDistance(NamedTuple):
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

    def plus(self, later: ValueDistance, first: int) -> ValueDistance:
        """Add the comparison of later elements, which start at `first`."""
        is_worse = later.largest > self.largest or self.worst is None
        return ValueDistance(
            self.differing + later.differing,
            self.new_nan + later.new_nan,
            self.new_infinite + later.new_infinite,
            max(self.largest, later.largest),
            first + later.worst if is_worse and later.worst is not None else self.worst,
            math.hypot(self.error_norm, later.error_norm),
            math.hypot(self.norm, later.norm),
        )


def can_survey(dtype: str) -> bool:
    """Whether the core can read its elements as numbers, which it can't where several share a byte."""
    return dtype in _NUMBERS


def _staged(tensor: Tensor) -> Iterator[tuple[int, tuple[_native.Span, str]]]:
    """Pieces of a tensor that the core can't read in place, each with the number of its first element."""
    width, step = BITS[tensor.dtype] // 8, PIECE // 8
    for first in range(0, tensor.nbytes // width, step):
        yield first, (tensor.read(first * width, min((first + step) * width, tensor.nbytes)), tensor.dtype)


def survey(tensors: Sequence[Tensor], workers: Workers) -> list[ValueCounts]:
    """What each tensor holds. All must have a dtype of whole bytes whose elements are numbers."""
    spans = [tensor.span(0, tensor.nbytes) if tensor.nbytes else None for tensor in tensors]
    in_place = [(span, each.dtype) for span, each in zip(spans, tensors, strict=True) if span is not None]
    results, found = iter(_native.survey(in_place, (workers.threads, None))), []
    for span, tensor in zip(spans, tensors, strict=True):
        whole = ValueCounts() if span is None else ValueCounts._make(next(results))
        for first, piece in _staged(tensor) if span is None else ():
            counts = ValueCounts._make(_native.survey([piece], (workers.threads, None))[0])
            whole = whole.plus(counts, first * BITS[tensor.dtype] // 8)
        found.append(whole)
    return found


class _Surveyor:
    """Receives the bytes of some tensors, counts their values, and passes them on to a hasher, if any."""

    is_serial = False

    def __init__(self, count: int, hasher: TensorHasher | None) -> None:
        self.found: list[ValueCounts | None] = [None] * count
        self._hasher = hasher

    def take(self, batch: Batch, run: _native.Run) -> None:
        pieces, spans = batch
        typed = [(span, piece.tensor.dtype) for piece, span in zip(pieces, spans, strict=True)]
        for piece, part in zip(pieces, map(ValueCounts._make, _native.survey(typed, run)), strict=True):
            earlier = self.found[piece.slot]
            is_first = not (earlier or piece.start)
            self.found[piece.slot] = part if is_first else (earlier or ValueCounts()).plus(part, piece.start)
        if self._hasher:
            self._hasher.take(batch, (run[0], None))

    def take_leaves(self, piece: Piece, digests: bytes) -> None:
        raise AssertionError("A survey needs the values, so its workers must not hash on a device.")


def survey_group(group: Group, workers: Workers, with_digests: bool) -> list[tuple[ValueCounts, str | None]]:
    """What each tensor holds, and its `tree` digest if asked, in one read that also serves a stream.

    The caller has announced their size, and `can_survey` holds for each.
    """
    tensors = group.tensors
    hasher = TensorHasher("tree", tensors) if with_digests else None
    surveyor = _Surveyor(len(tensors), hasher)
    if group.stream and group.stream.is_worth_reading_whole(tensors):
        deliver_stream(group.stream, tensors, surveyor, workers)
    else:
        deliver([Piece(slot, each, 0, each.nbytes) for slot, each in enumerate(tensors)], surveyor, workers)
    digests = {row[0]: row[4] for row in hasher.finish(workers).rows()} if hasher else {}
    pairs = zip(tensors, surveyor.found, strict=True)
    return [(found or ValueCounts(), digests.get(tensor.name)) for tensor, found in pairs]


def compare(expected: Tensor, actual: Tensor, workers: Workers) -> ValueDistance:
    """How far apart two tensors of one shape are. Their dtypes must be as for `survey`."""
    old, new, run = expected.span(0, expected.nbytes), actual.span(0, actual.nbytes), (workers.threads, None)
    if old is not None and new is not None:
        return ValueDistance._make(_native.compare((old, expected.dtype), (new, actual.dtype), run))
    whole = ValueDistance()
    for (first, ours), (_, theirs) in zip(_staged(expected), _staged(actual), strict=True):
        whole = whole.plus(ValueDistance._make(_native.compare(ours, theirs, run)), first)
    return whole
