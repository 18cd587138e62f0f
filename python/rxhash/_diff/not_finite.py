"""Finds the differences in which NaN or infinity appears, which no digest shows.

The digests' pass proves most tensors finite. Of the rest, each that `allow` may accept is read, since the verdict
depends on it. For the others it only adds to the report, so the search reads the smallest, within an allowance, and
reads the rest only if that finds something. A run that diverges spreads NaN to its norms and biases in one step.
"""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from .._base.dtypes import BITS, INTEGERS
from .._hashing.statistics import ValueCounts, can_survey, survey
from .._hashing.workers import Workers
from .._tensor.base import Tensor
from .._tensor.views import Cast
from .comparison import Comparison
from .findings import FINITE, Difference, Flaw, Statistics
from .sides import SideTensor, describe_cast, value_statistics
from .verdict import Outcome, Sort

#: The allowance is this many bytes, or one part in `SHARE` of the actual side if that is more.
LEAST = 32 << 20
SHARE = 8


class _Suspect(NamedTuple):
    #: The positions of its outcome and of its difference in that.
    position: tuple[int, int]
    difference: Difference
    data: Tensor


def _actual_tensor(comparison: Comparison, difference: Difference) -> SideTensor | None:
    if difference.kind == "swapped":
        return comparison.actual.find(comparison.differing[difference.name].other)
    return comparison.actual.find(difference.other or difference.name)


def _measured_flaw(values: Statistics, is_plain: bool) -> Flaw:
    count = values["new_nan"] + values["new_inf"]
    return Flaw(
        values["new_nan"] > 0, values["new_inf"] > 0, is_all=is_plain and count == values["differing"]
    )


def _flaw(comparison: Comparison, suspect: _Suspect, after: ValueCounts) -> Flaw:
    if not (after.nan or after.infinite):
        return FINITE
    difference = suspect.difference
    workers = comparison.expected.workers
    ours = comparison.expected.find(difference.name)
    theirs = _actual_tensor(comparison, difference)
    if ours is None or theirs is None or ours.data is None or not can_survey(ours.data.dtype):
        return Flaw(after.nan > 0, after.infinite > 0, is_new=False)
    # Counts alone would miss a NaN that has moved.
    values = value_statistics(ours, theirs, workers)
    if values:
        return _measured_flaw(values, difference.is_plain)
    (before,) = survey([ours.data], workers)
    return Flaw(after.nan > before.nan, after.infinite > before.infinite)


def _read(comparison: Comparison, suspects: Sequence[_Suspect]) -> dict[tuple[int, int], Flaw]:
    if not suspects:
        return {}
    surveys = survey([each.data for each in suspects], comparison.actual.workers)
    return {
        suspect.position: _flaw(comparison, suspect, after)
        for suspect, after in zip(suspects, surveys, strict=True)
    }


def _sample(comparison: Comparison, suspects: list[_Suspect]) -> dict[tuple[int, int], Flaw]:
    if not suspects:
        return {}
    suspects.sort(key=lambda each: each.data.nbytes)
    total = sum(each.nbytes for each in comparison.actual.data.values())
    ends = list(itertools.accumulate(each.data.nbytes for each in suspects))
    # Where at most half has changed, the search for causes has been short, which leaves time for all of it.
    count = len(ends) if 2 * ends[-1] <= total else bisect.bisect(ends, max(LEAST, total // SHARE))
    flaws = _read(comparison, suspects[:count])
    if any(flaw.is_found for flaw in flaws.values()):
        flaws |= _read(comparison, suspects[count:])
    return flaws


def with_flaws(comparison: Comparison, outcomes: Sequence[Outcome]) -> list[Outcome]:
    """The same outcomes, in which each difference whose values were looked at has its `flaw`."""
    flaws: dict[tuple[int, int], Flaw] = {}
    decisive: list[_Suspect] = []
    others: list[_Suspect] = []
    for number, outcome in enumerate(outcomes):
        for at, difference in enumerate(outcome.differences):
            is_foreign = difference.kind in ("unexpected", "swapped") and not difference.cause
            if difference.flaw or not (difference.has_new_values or is_foreign):
                continue
            is_decisive = comparison.request.allow.may_accept(difference)
            theirs = _actual_tensor(comparison, difference) if is_decisive or not is_foreign else None
            if theirs is None:
                continue
            entry = theirs.entry
            is_proved = theirs.data is not None and comparison.actual.clues(entry.name).is_proved_finite
            if is_proved or entry.dtype in INTEGERS or entry.dtype == "BOOL" or not entry.nbytes:
                flaws[number, at] = FINITE
            elif difference.values and difference.is_plain:
                flaws[number, at] = _measured_flaw(difference.values, is_plain=True)
            elif theirs.data is not None and can_survey(theirs.data.dtype):
                (decisive if is_decisive else others).append(_Suspect((number, at), difference, theirs.data))
    flaws |= _read(comparison, decisive)
    flaws |= _sample(comparison, others)
    if not flaws:
        return list(outcomes)
    found = [list(outcome.differences) for outcome in outcomes]
    for (number, at), flaw in flaws.items():
        found[number][at] = found[number][at]._replace(flaw=flaw)
    return [outcome._replace(differences=own) for outcome, own in zip(outcomes, found, strict=True)]


def overflows(tensors: Iterable[Tensor], workers: Workers) -> Outcome:
    """The tensors in which the caller's `cast` makes a NaN or an infinity, so that an equal copy has it too."""
    # bf16 has the range of float32, and the usual cast to it should not cost another pass.
    narrowed = [
        each
        for each in tensors
        if isinstance(each, Cast)
        and BITS[each.dtype] <= BITS[each.base.dtype]
        and (each.dtype != "BF16" or each.base.dtype == "F64")
    ]
    differences = []
    for tensor, after in zip(narrowed, survey(narrowed, workers) if narrowed else (), strict=True):
        if after.nan or after.infinite:
            (before,) = survey([tensor.base], workers)
            flaw = Flaw(after.nan > before.nan, after.infinite > before.infinite, is_all=True)
            if flaw.is_found:
                note = f"the cast from {describe_cast(tensor.base.dtype, tensor.dtype)} overflows"
                differences.append(Difference("changed", tensor.name, note=note, flaw=flaw))
    return Outcome(Sort.TENSOR, differences=differences)


def judge_overflows(comparison: Comparison) -> Iterator[Outcome]:
    expected = comparison.expected
    if comparison.request.options.rules.cast:
        # A tensor that differs is judged by what the actual side holds.
        same = expected.manifest.tensors.keys() - comparison.differing.keys() - {*comparison.pairing.missing}
        yield overflows((expected.data[name] for name in same & expected.data.keys()), expected.workers)
