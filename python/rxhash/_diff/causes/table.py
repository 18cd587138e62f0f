"""The causes that can explain why two paired tensors differ, in the order in which they are tried.

To add one, write a function `(pair: ExaminedPair) -> Explanation | None`, which returns None unless it has
proved its cause on every element, and give it a line in `CAUSES`. Importing this module loads NumPy.
"""

from __future__ import annotations

from collections.abc import Callable

from ..findings import KEEP_VALUES, Difference
from ..pairing.pairs import Pair
from ..sides import cast_difference, describe_change, value_statistics
from . import (
    arithmetic,
    padded,
    permuted,
    reinterpreted,
    reordered,
    repeated,
    reshaped,
    rounded,
    sliced,
    strict_limit,
    swapped,
    truncated,
    widened,
    zeroed,
)
from .examination import Examination, ExaminedPair, Explanation

#: Each with the kind of its finding.
CAUSES: tuple[tuple[str, Callable[[ExaminedPair], Explanation | None]], ...] = (
    ("changed", strict_limit.explain_new_tie),
    ("widened", widened.explain),
    ("rounded", rounded.explain),
    ("changed", rounded.explain_detour),
    ("reshaped", reshaped.explain),
    ("zeroed", zeroed.explain),
    ("swapped", swapped.explain),
    ("reordered", reordered.explain),
    ("changed", reinterpreted.explain),
    ("changed", truncated.explain),
    ("changed", arithmetic.explain_scaled),
    ("changed", arithmetic.explain_offset),
    ("changed", permuted.explain),
    ("changed", sliced.explain),
    ("changed", repeated.explain),
    ("changed", padded.explain),
)


def _first_cause(pair: ExaminedPair) -> tuple[str, Explanation]:
    for kind, explain in CAUSES:
        explanation = explain(pair)
        if explanation is not None:
            return kind, explanation
    return "changed", Explanation(describe_change(pair.ours.entry, pair.theirs.entry))


def differences_of(names: Pair, shared: Examination, values: bool) -> list[Difference]:
    """How a pair whose digests differ does, with the main difference first. It is empty if they only seem to."""
    pair = ExaminedPair(names, shared)
    if strict_limit.is_only_respelled(pair):
        return []
    kind, explanation = _first_cause(pair)
    old = pair.ours.entry
    new = pair.theirs.entry
    other = None if names.other == names.name else names.other
    statistics = None
    if values and kind not in KEEP_VALUES:
        statistics = value_statistics(pair.ours, pair.theirs, shared.expected.workers)
    main = Difference(
        kind,
        names.name,
        explanation.other or other,
        explanation.detail,
        statistics,
        explanation.cause,
        is_plain=pair.has_one_layout,
        can_be_measured=old.shape == new.shape,
    )
    if explanation.is_through_a_cast and old.dtype != new.dtype:
        return [main, cast_difference(names.name, other, old.dtype, new.dtype)]
    return [main]
