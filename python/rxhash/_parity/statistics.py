"""Measures how far two batches are apart, in float64."""

from __future__ import annotations

import math

import numpy as np

from .._base.parsing import JsonObject
from .._tensor.numbers import Array
from .alignment import stored_alike
from .pair import LARGEST, AlignedBatches, PairChunk
from .quantiles import quantiles
from .sequences import worst_sequences
from .shift import find_shift

_QUANTILES = {"p50": 0.5, "p90": 0.9, "p99": 0.99, "p99.9": 0.999}
_RATIO_QUANTILES = {"p1": 0.01, "p50": 0.5, "p99": 0.99}
_OF_ERRORS = ("max_abs", "mean_abs", "rms", "max_rel", "rel_l2", "cosine", "worst_index", "quantiles")
_STATISTICS = (*_OF_ERRORS, "mean_signed", "kl", "ratio")


def _finite(value: float) -> float:
    return min(float(value), LARGEST)


class _Extremes:
    """What a first pass finds. From `count` on, it covers the positions where both sides are finite."""

    def __init__(self, pair: AlignedBatches) -> None:
        self.same_bits, self.nonfinite = True, list[int]()
        self.first_index: int | None = None
        self.count, self.worst_index = 0, 0
        self.error, self.relative, self.ours, self.theirs = -1.0, 0.0, 0.0, 0.0
        self.lowest, self.highest = math.inf, -math.inf
        for chunk in pair.chunks():
            self._add(chunk)

    def _add(self, chunk: PairChunk) -> None:
        indices, ours, theirs, difference = chunk
        self.same_bits = self.same_bits and ours.tobytes() == theirs.tobytes()
        differs = (difference != 0) & ~(np.isnan(ours) & np.isnan(theirs))
        if self.first_index is None and differs.any():
            self.first_index = int(indices[differs.argmax()])
        self.nonfinite += indices[differs & ~(np.isfinite(ours) & np.isfinite(theirs))].tolist()
        kept = chunk.finite()
        if not len(error := np.abs(kept.difference)):
            return
        self.count += len(error)
        if (largest := float(error.max())) > self.error:
            self.error, self.worst_index = largest, int(kept.indices[error.argmax()])
        left, right = np.abs(kept.ours), np.abs(kept.theirs)
        base = np.where(left != 0, left, np.where(right != 0, right, 1))
        self.relative = max(self.relative, float((error / base).max()))
        self.ours, self.theirs = max(self.ours, float(left.max())), max(self.theirs, float(right.max()))
        self.lowest = min(self.lowest, float(kept.difference.min()))
        self.highest = max(self.highest, float(kept.difference.max()))


def _sums(chunk: PairChunk, most: _Extremes) -> tuple[float, ...]:
    # Each is divided by its largest magnitude, so that the squares can't overflow or vanish.
    signed = chunk.difference / (most.error or 1.0)
    left, right = chunk.ours / (most.ours or 1.0), chunk.theirs / (most.theirs or 1.0)
    sums = (np.abs(signed).sum(), signed.sum(), left @ right, signed @ signed, left @ left, right @ right)
    return tuple(map(float, sums))


def _k3_share(log_ratio: Array, count: int) -> float:
    """What these tokens add to the mean of `exp(log_ratio) - 1 - log_ratio`."""
    # Near 0 the subtraction would cancel every digit, so the series stands in for it.
    series = log_ratio * log_ratio * (1 / 2 + log_ratio * (1 / 6 + log_ratio / 24))
    terms = np.where(np.abs(log_ratio) < 1e-4, series, np.expm1(log_ratio) - log_ratio)
    return float((terms / count).sum())


def _ratio_quantiles(pair: AlignedBatches, most: _Extremes) -> dict[str, float]:
    levels = quantiles(
        lambda: (np.minimum(np.exp(chunk.difference), LARGEST) for chunk in pair.finite_chunks()),
        most.count,
        [*_RATIO_QUANTILES.values()],
    )
    named = dict(zip(_RATIO_QUANTILES, levels, strict=True))
    return {"min": _finite(np.exp(most.lowest)), **named, "max": _finite(np.exp(most.highest))}


def _statistics(pair: AlignedBatches, most: _Extremes) -> JsonObject:
    largest, scale, count = most.error, most.ours, most.count
    sums, k3 = [], 0.0
    for chunk in pair.finite_chunks():
        sums.append(_sums(chunk, most))
        k3 += _k3_share(chunk.difference, count)
    total, signed, product, *squares = map(math.fsum, zip(*sums, strict=True))
    error_norm, left_norm, right_norm = map(math.sqrt, squares)
    cosine = float(np.clip(product / (left_norm * right_norm), -1, 1)) if left_norm and right_norm else None
    if largest:
        ratio = _ratio_quantiles(pair, most)
        levels = quantiles(
            lambda: (np.abs(chunk.difference) for chunk in pair.finite_chunks()),
            count,
            [*_QUANTILES.values()],
        )
    else:
        ratio, levels = dict.fromkeys(("min", *_RATIO_QUANTILES, "max"), 1.0), [0.0] * len(_QUANTILES)
    mean, rms = largest * (signed / count), _finite(largest * (error_norm / math.sqrt(count)))
    return {
        "max_abs": largest,
        "mean_abs": largest * (total / count),
        "rms": rms,
        "max_rel": _finite(most.relative),
        "rel_l2": _finite(largest / scale * error_norm / left_norm) if scale else None if largest else 0.0,
        "cosine": 1.0 if cosine and not largest else cosine,
        "worst_index": most.worst_index,
        "quantiles": dict(zip(_QUANTILES, levels, strict=True)),
        "mean_signed": mean,
        "kl": {"k1": 0.0 - mean, "k2": _finite(rms / 2 * rms), "k3": _finite(k3)},
        "ratio": ratio,
    }


def error_report(pair: AlignedBatches, atol: float = 0.0, rtol: float = 0.0) -> JsonObject:
    """The result of `parity_errors`. The tolerances say only how closely a shift must fit."""
    reference, actual = pair.reference, pair.actual
    with np.errstate(all="ignore"):
        most = _Extremes(pair)
        statistics = _statistics(pair, most) if most.count else dict.fromkeys(_STATISTICS)
        sequences = worst_sequences(pair, most.error) if most.count else []
    same_bits = most.same_bits and all(reference.exact.get(at) == actual.exact.get(at) for at in pair.rounded)
    return {
        "count": pair.count,
        "bitwise_equal": same_bits and stored_alike(reference, actual),
        **statistics,
        "worst_position": pair.layout.position(most.worst_index) if most.count else None,
        "nonfinite": most.nonfinite,
        "masked": len(reference.column) - pair.count,
        "first_index": most.first_index,
        "shift": None if most.first_index is None else find_shift(pair, atol, rtol),
        "worst_sequences": sequences,
    }
