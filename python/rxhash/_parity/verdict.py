"""Judges two batches against tolerances, and words what sets them apart."""

from __future__ import annotations

import math
from collections.abc import Mapping
from fractions import Fraction

import numpy as np

from .._base.parsing import JsonObject
from .._base.text import counted
from .._errors import FormatError
from .pair import AlignedBatches, is_within, read_sides
from .statistics import error_report

#: A signed mean is called a bias from this many standard errors on, given this many values.
_BIAS_ERRORS, _BIAS_COUNT = 4, 30
_SHOWN_ROWS = 3


def check_tolerances(atol: float, rtol: float) -> None:
    if not (0 <= atol < math.inf and 0 <= rtol < math.inf):
        raise FormatError(f"The tolerances are atol={atol} and rtol={rtol}. Give finite numbers, 0 or more.")


def _are_ids(pair: AlignedBatches) -> bool:
    sides = (side for chunk in pair.chunks() for side in (chunk.ours, chunk.theirs))
    return all((np.isfinite(side) & (side >= 0) & (side == np.floor(side))).all() for side in sides)


def _may_be_logprobs(pair: AlignedBatches) -> bool:
    return all(max(chunk.ours.max(), chunk.theirs.max()) <= 0 for chunk in pair.finite_chunks())


def _at(pair: AlignedBatches, index: int, are_ids: bool) -> str:
    """An index and both values there, with every digit if float64 would round either."""
    values = [batch.value(index) for batch in (pair.reference, pair.actual)]
    is_exact = (are_ids or index in pair.rounded) and all(map(math.isfinite, values))
    ours, theirs = (str(Fraction(value) if is_exact else value) for value in values)
    position = f", at {pair.layout.position(index)}" if len(pair.layout.rows) > 1 else ""
    return f"index {index}: {ours} against {theirs}{position}"


def _figures(figures: Mapping[str, float], digits: int = 3) -> str:
    return ", ".join(f"{name} {value:.{digits}g}" for name, value in figures.items())


def _finite_count(pair: AlignedBatches) -> int:
    return sum(len(chunk.indices) for chunk in pair.finite_chunks())


def _signed_mean(errors: JsonObject, count: int) -> str:
    mean = errors["mean_signed"]
    # The mean is compared with its standard error, squared and arranged so that nothing is divided by 0.
    share = (mean / (errors["rms"] or math.inf)) ** 2
    is_bias = count >= _BIAS_COUNT and share * (count - 1) >= _BIAS_ERRORS**2 * (1 - share)
    bias = f" That is a bias: actual is {'higher' if mean > 0 else 'lower'} on average." if is_bias else ""
    return f"Signed mean of actual - reference: {mean:+.3g}.{bias}"


def describe_drift(pair: AlignedBatches, errors: JsonObject) -> list[str]:
    """Lines on the direction of the errors, and on what they mean if the values can be logprobs."""
    if not errors["max_abs"]:
        return []
    lines = [_signed_mean(errors, _finite_count(pair))]
    if _may_be_logprobs(pair):
        lines.append(f"As logprobs, KL(reference || actual): {_figures(errors['kl'])}")
        lines.append(f"Importance ratio: {_figures(errors['ratio'], 4)}")
    return lines


def describe_failure(
    pair: AlignedBatches, atol: float, rtol: float, errors: JsonObject | None = None
) -> list[str]:
    """Lines on the values that are further apart than the tolerances allow, if there are any.

    `errors` is the pair's `error_report` under these tolerances, if the caller has it already.
    """
    check_tolerances(atol, rtol)
    count = 0
    firsts = []
    indices = []
    largest = []
    has_close_integers = False
    for chunk in pair.chunks():
        failed = chunk.where(~pair.allows(chunk, atol, rtol))
        error = np.abs(failed.difference)
        if len(error):
            has_close_integers |= bool(is_within(failed, atol, rtol).any())
            count += len(error)
            firsts.append(int(failed.indices[0]))
            indices.append(int(failed.indices[error.argmax()]))
            largest.append(error.max())
    if not count:
        return []
    worst = indices[int(np.argmax(largest))]  # The first NaN is the worst.
    errors = errors or error_report(pair, atol, rtol)
    are_ids = _are_ids(pair)
    by_how_much = f" by more than atol={atol:g}, rtol={rtol:g}"
    if has_close_integers:
        by_how_much = ", as no tolerance applies to token ids, masks or other integers"
    lines = [
        f"{count:,} of {pair.count:,} values differ{by_how_much}. The worst is at {_at(pair, worst, are_ids)}."
    ]
    if are_ids or firsts[0] != worst:
        lines.append(f"The first that differs is at {_at(pair, firsts[0], are_ids)}.")
    if shift := errors["shift"]:
        lines.append(
            f"Every value that overlaps matches at an offset of {shift}: "
            f"actual[i {'+' if shift > 0 else '-'} {abs(shift)}] against reference[i]."
        )
    if errors["quantiles"]:
        figures = {"max": errors["max_abs"], "mean": errors["mean_abs"], **errors["quantiles"]}
        if left_out := pair.count - _finite_count(pair):
            lines.append(f"The figures below leave out {counted(left_out, 'position')} with NaN or infinity.")
        lines.append(f"Absolute error: {_figures(figures)}")
    if not shift and not are_ids:
        lines += describe_drift(pair, errors)
        if len(pair.layout.rows) > 1 and (rows := errors["worst_sequences"][:_SHOWN_ROWS]):
            listed = ", ".join(f"row {each['row']} ({each['mean_abs']:.3g})" for each in rows)
            lines.append(f"Worst sequences, by mean absolute error: {listed}")
    return lines


def describe_mismatch(reference: object, actual: object, atol: float, rtol: float) -> list[str]:
    """`describe_failure` for two sides that are yet to be read."""
    return describe_failure(read_sides(reference, actual), atol, rtol)
