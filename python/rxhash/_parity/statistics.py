"""Measures how far two batches are apart, in float64, and judges that against tolerances."""

from __future__ import annotations

import math
import sys
from fractions import Fraction

import numpy as np

from .._base.json_types import JsonObject
from .._errors import FormatError
from .._tensor.numbers import Array
from .alignment import read_aligned, stored_alike
from .batches import OutputBatch

_QUANTILES = {"p50": 0.5, "p90": 0.9, "p99": 0.99, "p99.9": 0.999}


def _finite(value: float) -> float:
    """Strict JSON has no infinity, so an overflow reads as the largest float."""
    return min(float(value), sys.float_info.max)


def _scaled(values: Array) -> tuple[float, Array]:
    """The largest magnitude, and the values divided by it, whose squares can't overflow or vanish."""
    scale = float(np.abs(values).max())
    return scale, values / (scale or 1.0)


def _value(batch: OutputBatch, index: int) -> int | Fraction | float:
    return batch.exact.get(index, float(batch.values[index]))


def _distances(reference: OutputBatch, actual: OutputBatch) -> Array:
    """`|actual - reference|`, which is 0 only where the two are truly equal."""
    ours, theirs = reference.values, actual.values
    with np.errstate(all="ignore"):
        error: Array = np.abs(theirs - ours)
    error[ours == theirs] = 0  # Two equal infinities have no difference.
    for index in reference.exact.keys() | actual.exact.keys():
        if math.isfinite(error[index]):
            distance = abs(Fraction(_value(actual, index)) - Fraction(_value(reference, index)))
            error[index] = distance and max(min(distance, sys.float_info.max), math.ulp(0))
    return error


def _shown(batches: list[OutputBatch], index: int) -> list[str]:
    """Both values at an index, with every digit if float64 would round either."""
    values = [_value(batch, index) for batch in batches]
    if any(index in batch.exact for batch in batches) and all(map(math.isfinite, values)):
        return [str(Fraction(value)) for value in values]
    return list(map(str, values))


def _statistics(ours: Array, theirs: Array, error: Array) -> JsonObject:
    error = np.minimum(error, sys.float_info.max)
    (largest, errors), (scale, left), (_, right) = _scaled(error), _scaled(ours), _scaled(theirs)
    error_norm, left_norm, right_norm = (math.sqrt(each @ each) for each in (errors, left, right))
    base = np.where(ours != 0, np.abs(ours), np.where(theirs != 0, np.abs(theirs), 1))
    cosine = (
        float(np.clip(left @ right / (left_norm * right_norm), -1, 1)) if left_norm and right_norm else None
    )
    return {
        "max_abs": largest,
        "mean_abs": largest * float(errors.mean()),
        "rms": largest * (error_norm / math.sqrt(len(error))),
        "max_rel": _finite((error / base).max()),
        "rel_l2": _finite(largest / scale * error_norm / left_norm) if scale else None if largest else 0.0,
        "cosine": 1.0 if cosine and not largest else cosine,
        "worst_index": int(error.argmax()),
        "quantiles": dict(
            zip(_QUANTILES, np.quantile(error, list(_QUANTILES.values())).tolist(), strict=True)
        ),
    }


def error_report(reference: OutputBatch, actual: OutputBatch) -> JsonObject:
    """The result of `parity_errors`, for two batches that line up."""
    ours, theirs = reference.values, actual.values
    finite = np.isfinite(ours) & np.isfinite(theirs)
    agree = (ours == theirs) | (np.isnan(ours) & np.isnan(theirs))
    with np.errstate(all="ignore"):
        if finite.any():
            statistics = _statistics(ours[finite], theirs[finite], _distances(reference, actual)[finite])
            statistics["worst_index"] = int(np.flatnonzero(finite)[statistics["worst_index"]])
        else:
            statistics = dict.fromkeys(_statistics(np.ones(1), np.ones(1), np.zeros(1)))
    worst = statistics["worst_index"]
    finer = max(reference, actual, key=lambda batch: (len(batch.rows), len(batch.shape or ())))
    same_bits = ours.tobytes() == theirs.tobytes() and reference.exact == actual.exact
    return {
        "count": len(ours),
        "bitwise_equal": same_bits and stored_alike(reference, actual),
        **statistics,
        "worst_position": None if worst is None else finer.position(worst),
        "nonfinite": np.flatnonzero(~finite & ~agree).tolist(),
    }


def check_tolerances(atol: float, rtol: float) -> None:
    if not (0 <= atol < math.inf and 0 <= rtol < math.inf):
        raise FormatError(f"The tolerances are atol={atol} and rtol={rtol}. Give finite numbers, 0 or more.")


def describe_mismatch(reference: object, actual: object, atol: float, rtol: float) -> str | None:
    """Say which values are further apart than the tolerances allow, or return None if none are."""
    check_tolerances(atol, rtol)
    batches = read_aligned(reference=reference, actual=actual)
    ours, error = batches[0].values, _distances(*batches)
    with np.errstate(all="ignore"):
        failed = ~((error == 0) | (np.isfinite(error) & (error <= atol + rtol * np.abs(ours))))
    if not failed.any():
        return None
    worst, errors = int(np.where(failed, error, -1).argmax()), error_report(*batches)
    lines = [
        f"{int(failed.sum()):,} of {len(ours):,} values differ by more than atol={atol:g}, rtol={rtol:g}. "
        f"The worst is at index {worst}: {' against '.join(_shown(batches, worst))}."
    ]
    if errors["quantiles"]:
        figures = {"max": errors["max_abs"], "mean": errors["mean_abs"], **errors["quantiles"]}
        lines.append("Absolute error: " + ", ".join(f"{name} {value:.3g}" for name, value in figures.items()))
    return "\n".join(lines)
