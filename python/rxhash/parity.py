"""How far two sets of outputs are apart. The statistics are computed in float64."""

from __future__ import annotations

import math
import sys
from fractions import Fraction
from typing import Any

import numpy as np

from ._base.json_digest import json_digest
from ._errors import FormatError, MismatchError
from ._parity.batches import Batch, read_aligned, stored_alike
from ._tensor.numbers import Array

__all__ = ["assert_parity", "importance_sampling", "output_fingerprint", "parity_errors"]

_QUANTILES = {"p50": 0.5, "p90": 0.9, "p99": 0.99, "p99.9": 0.999}


def _finite(value: Any) -> float:
    """Strict JSON has no infinity, so an overflow reads as the largest float."""
    return min(float(value), sys.float_info.max)


def _scaled(values: Array) -> tuple[float, Array]:
    """The largest magnitude, and the values divided by it, whose squares can't overflow or vanish."""
    scale = float(np.abs(values).max())
    return scale, values / (scale or 1.0)


def _value(batch: Batch, index: int) -> int | Fraction | float:
    return batch.exact.get(index, float(batch.values[index]))


def _distances(reference: Batch, actual: Batch) -> Array:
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


def _shown(batches: list[Batch], index: int) -> list[str]:
    """Both values at an index, with every digit if float64 would round either."""
    values = [_value(batch, index) for batch in batches]
    if any(index in batch.exact for batch in batches) and all(map(math.isfinite, values)):
        return [str(Fraction(value)) for value in values]
    return list(map(str, values))


def _statistics(ours: Array, theirs: Array, error: Array) -> dict[str, Any]:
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


def _errors(reference: Batch, actual: Batch) -> dict[str, Any]:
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


def parity_errors(reference: Any, actual: Any) -> dict[str, Any]:
    """Statistics of `actual - reference`, as strict JSON values.

    Each side is a list, an array, a tensor, Tinker's `TensorData`, or a ragged batch of those.
    The statistics cover the positions where both sides are finite. `nonfinite` lists the flat
    indices where they disagree about NaN or infinity.
    """
    return _errors(*read_aligned(reference=reference, actual=actual))


def assert_parity(reference: Any, actual: Any, *, atol: float = 0.0, rtol: float = 0.0) -> None:
    """Raise `MismatchError` unless `|actual - reference| <= atol + rtol * |reference|` everywhere.

    A NaN never passes, even against another NaN. An infinity passes only against its equal.
    """
    if not (0 <= atol < math.inf and 0 <= rtol < math.inf):
        raise FormatError(f"The tolerances are atol={atol} and rtol={rtol}. Give finite numbers, 0 or more.")
    batches = read_aligned(reference=reference, actual=actual)
    ours, error = batches[0].values, _distances(*batches)
    with np.errstate(all="ignore"):
        failed = ~((error == 0) | (np.isfinite(error) & (error <= atol + rtol * np.abs(ours))))
    if not failed.any():
        return
    worst, errors = int(np.where(failed, error, -1).argmax()), _errors(*batches)
    lines = [
        f"{int(failed.sum()):,} of {len(ours):,} values differ by more than atol={atol:g}, rtol={rtol:g}. "
        f"The worst is at index {worst}: {' against '.join(_shown(batches, worst))}."
    ]
    if errors["quantiles"]:
        figures = {"max": errors["max_abs"], "mean": errors["mean_abs"], **errors["quantiles"]}
        lines.append("Absolute error: " + ", ".join(f"{name} {value:.3g}" for name, value in figures.items()))
    raise MismatchError("\n".join(lines))


def output_fingerprint(values: Any) -> str:
    """`json_digest` of the values as a flat list of floats, with `canonical=False`."""
    return json_digest(read_aligned(values=values)[0].values.tolist(), canonical=False)


def importance_sampling(new: Any, old: Any, advantages: Any) -> tuple[float, Array | list[Array]]:
    """The importance-sampling loss, and its gradient by `new`.

    For each token, `g = -exp(new - old) * advantage`. The loss is the sum of `g` with no divisor,
    and `g` is the gradient. It has the shape of `new`: an array, or a list of them if that is ragged.
    """
    logprobs, sampled, weights = read_aligned(new=new, old=old, advantages=advantages)
    with np.errstate(all="ignore"):
        gradient = -np.exp(logprobs.values - sampled.values) * weights.values
        loss = math.fsum(gradient) if np.isfinite(np.abs(gradient).sum()) else float(gradient.sum())
    return loss, logprobs.like_input(gradient)
