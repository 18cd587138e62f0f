"""Measures how far two batches are apart, in float64, and judges that against tolerances."""

from __future__ import annotations

import bisect
import math
import sys
from collections.abc import Iterator
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from .._base.json_types import JsonObject
from .._errors import FormatError
from .._tensor.numbers import Array
from .alignment import read_aligned, stored_alike
from .batches import OutputBatch
from .quantiles import quantiles

_QUANTILES = {"p50": 0.5, "p90": 0.9, "p99": 0.99, "p99.9": 0.999}
_STATISTICS = ("max_abs", "mean_abs", "rms", "max_rel", "rel_l2", "cosine", "worst_index", "quantiles")


def _finite(value: float) -> float:
    """Strict JSON has no infinity, so an overflow reads as the largest float."""
    return min(float(value), sys.float_info.max)


class _Chunk(NamedTuple):
    start: int
    ours: Array
    theirs: Array
    #: `|theirs - ours|`, which is 0 only where the two are truly equal.
    error: Array

    def finite(self) -> tuple[Array, _Chunk]:
        """Where both sides are finite, and the values there."""
        mask = np.isfinite(self.ours) & np.isfinite(self.theirs)
        ours, theirs, error = self[1:] if mask.all() else (each[mask] for each in self[1:])
        return mask, _Chunk(self.start, ours, theirs, np.minimum(error, sys.float_info.max))


class _Pair:
    """Two batches that line up. Each pass over them holds one chunk in memory."""

    def __init__(self, reference: OutputBatch, actual: OutputBatch) -> None:
        self._reference, self._actual = reference, actual
        self._rounded = sorted(reference.exact.keys() | actual.exact.keys())
        self._true_errors: dict[int, float] = {}

    def _true_error(self, index: int, ours: float, theirs: float) -> float:
        if index not in self._true_errors:
            left, right = self._reference.exact.get(index, ours), self._actual.exact.get(index, theirs)
            distance = abs(Fraction(right) - Fraction(left))
            capped = min(distance, Fraction(sys.float_info.max))
            self._true_errors[index] = max(float(capped), math.ulp(0)) if distance else 0.0
        return self._true_errors[index]

    def chunks(self) -> Iterator[_Chunk]:
        for start, ours in self._reference.column.chunks():
            theirs = self._actual.column.read(start, stop := start + len(ours))
            with np.errstate(all="ignore"):
                error = np.abs(theirs - ours)
            error[ours == theirs] = 0  # Two equal infinities have no difference.
            first, last = (bisect.bisect_left(self._rounded, end) for end in (start, stop))
            for index in self._rounded[first:last]:
                if math.isfinite(error[at := index - start]):
                    error[at] = self._true_error(index, float(ours[at]), float(theirs[at]))
            yield _Chunk(start, ours, theirs, error)

    def finite_chunks(self) -> Iterator[_Chunk]:
        return (chunk.finite()[1] for chunk in self.chunks())


class _Extremes:
    """What a first pass finds. All but the first two cover the positions where both sides are finite."""

    def __init__(self, pair: _Pair) -> None:
        self.same_bits, self.nonfinite = True, list[int]()
        self.count, self.worst_index = 0, 0
        self.error, self.relative, self.ours, self.theirs = -1.0, 0.0, 0.0, 0.0
        for chunk in pair.chunks():
            self._add(chunk)

    def _add(self, chunk: _Chunk) -> None:
        start, ours, theirs, _ = chunk
        finite, kept = chunk.finite()
        self.same_bits = self.same_bits and ours.tobytes() == theirs.tobytes()
        agree = (ours == theirs) | (np.isnan(ours) & np.isnan(theirs))
        self.nonfinite += (start + np.flatnonzero(~finite & ~agree)).tolist()
        if not len(kept.error):
            return
        self.count += len(kept.error)
        if (largest := float(kept.error.max())) > self.error:
            self.error, self.worst_index = largest, start + int(np.flatnonzero(finite)[kept.error.argmax()])
        left, right = np.abs(kept.ours), np.abs(kept.theirs)
        base = np.where(left != 0, left, np.where(right != 0, right, 1))
        self.relative = max(self.relative, float((kept.error / base).max()))
        self.ours, self.theirs = max(self.ours, float(left.max())), max(self.theirs, float(right.max()))


def _value(batch: OutputBatch, index: int) -> int | Fraction | float:
    return batch.exact.get(index, float(batch.column.read(index, index + 1)[0]))


def _shown(batches: list[OutputBatch], index: int) -> list[str]:
    """Both values at an index, with every digit if float64 would round either."""
    values = [_value(batch, index) for batch in batches]
    if any(index in batch.exact for batch in batches) and all(map(math.isfinite, values)):
        return [str(Fraction(value)) for value in values]
    return list(map(str, values))


def _sums(chunk: _Chunk, most: _Extremes) -> tuple[float, ...]:
    # Each is divided by its largest magnitude, so that the squares can't overflow or vanish.
    errors = chunk.error / (most.error or 1.0)
    left, right = chunk.ours / (most.ours or 1.0), chunk.theirs / (most.theirs or 1.0)
    return tuple(map(float, (errors.sum(), left @ right, errors @ errors, left @ left, right @ right)))


def _statistics(pair: _Pair, most: _Extremes) -> JsonObject:
    sums = [_sums(chunk, most) for chunk in pair.finite_chunks()]
    total, product, *squares = map(math.fsum, zip(*sums, strict=True))
    error_norm, left_norm, right_norm = map(math.sqrt, squares)
    largest, scale, count = most.error, most.ours, most.count
    cosine = float(np.clip(product / (left_norm * right_norm), -1, 1)) if left_norm and right_norm else None
    levels = quantiles(lambda: (chunk.error for chunk in pair.finite_chunks()), count, [*_QUANTILES.values()])
    return {
        "max_abs": largest,
        "mean_abs": largest * (total / count),
        "rms": largest * (error_norm / math.sqrt(count)),
        "max_rel": _finite(most.relative),
        "rel_l2": _finite(largest / scale * error_norm / left_norm) if scale else None if largest else 0.0,
        "cosine": 1.0 if cosine and not largest else cosine,
        "worst_index": most.worst_index,
        "quantiles": dict(zip(_QUANTILES, levels, strict=True)),
    }


def error_report(reference: OutputBatch, actual: OutputBatch) -> JsonObject:
    """The result of `parity_errors`, for two batches that line up."""
    with np.errstate(all="ignore"):
        most = _Extremes(pair := _Pair(reference, actual))
        statistics = _statistics(pair, most) if most.count else dict.fromkeys(_STATISTICS)
    finer = max(reference, actual, key=lambda batch: (len(batch.rows), len(batch.shape or ())))
    same_bits = most.same_bits and reference.exact == actual.exact
    return {
        "count": len(reference.column),
        "bitwise_equal": same_bits and stored_alike(reference, actual),
        **statistics,
        "worst_position": finer.position(most.worst_index) if most.count else None,
        "nonfinite": most.nonfinite,
    }


def check_tolerances(atol: float, rtol: float) -> None:
    if not (0 <= atol < math.inf and 0 <= rtol < math.inf):
        raise FormatError(f"The tolerances are atol={atol} and rtol={rtol}. Give finite numbers, 0 or more.")


def describe_mismatch(reference: object, actual: object, atol: float, rtol: float) -> str | None:
    """Say which values are further apart than the tolerances allow, or return None if none are."""
    check_tolerances(atol, rtol)
    batches = read_aligned(reference=reference, actual=actual)
    count, indices, largest = 0, [], []
    for start, ours, _, error in _Pair(*batches).chunks():
        with np.errstate(all="ignore"):
            failed = ~((error == 0) | (np.isfinite(error) & (error <= atol + rtol * np.abs(ours))))
        if failed.any():
            count += int(failed.sum())
            indices.append(start + (at := int(np.where(failed, error, -1).argmax())))
            largest.append(error[at])
    if not count:
        return None
    worst, errors = indices[int(np.argmax(largest))], error_report(*batches)  # The first NaN is the worst.
    lines = [
        f"{count:,} of {len(batches[0].column):,} values differ by more than atol={atol:g}, rtol={rtol:g}. "
        f"The worst is at index {worst}: {' against '.join(_shown(batches, worst))}."
    ]
    if errors["quantiles"]:
        figures = {"max": errors["max_abs"], "mean": errors["mean_abs"], **errors["quantiles"]}
        lines.append("Absolute error: " + ", ".join(f"{name} {value:.3g}" for name, value in figures.items()))
    return "\n".join(lines)
