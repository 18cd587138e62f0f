"""The causes that can explain why two paired tensors differ, in the order in which they are tried.

To add one, write a function `(pair: ExaminedPair) -> Explanation | None`, which returns None unless it has
proved its cause on every element, and give it a line in `CAUSES`. Importing this module loads NumPy.
"""

from __future__ import annotations

from collections.abc import Callable

from .. import where
from ..findings import KEEP_VALUES, Difference, Where
from ..pairing.pairs import Pair
from ..sides import cast_difference, describe_change, new_layout, value_statistics
from . import arithmetic, by_digest, casts, layouts, resized
from .examination import Examination, ExaminedPair, Explanation

#: Each with the kind of its finding.
CAUSES: tuple[tuple[str, Callable[[ExaminedPair], Explanation | None]], ...] = (
    ("changed", by_digest.explain_new_tie),
    ("widened", casts.explain_widened),
    ("rounded", casts.explain_rounded),
    ("changed", casts.explain_detour),
    ("reshaped", layouts.explain_reshaped),
    ("zeroed", by_digest.explain_zeroed),
    ("swapped", by_digest.explain_swapped),
    ("reordered", layouts.explain_reordered),
    ("changed", layouts.explain_reinterpreted),
    ("changed", casts.explain_truncated),
    ("changed", arithmetic.explain_scaled),
    ("changed", arithmetic.explain_offset),
    ("changed", layouts.explain_permuted),
    ("changed", resized.explain_sliced),
    ("changed", resized.explain_repeated),
    ("changed", resized.explain_padded),
    ("changed", layouts.explain_rearranged),
)
_SAY_NOTHING_OF_LAYOUT = ("changed", "zeroed", "swapped")


def _first_cause(pair: ExaminedPair) -> tuple[str, Explanation]:
    for kind, explain in CAUSES:
        explanation = explain(pair)
        if explanation is not None:
            return kind, explanation
    return "changed", Explanation(describe_change(pair.ours.entry, pair.theirs.entry))


def _where(pair: ExaminedPair, explanation: Explanation) -> Where | None:
    if pair.comparable and pair.location:
        may_be_displaced = not (explanation.cause or pair.has_drifted)
        return where.describe(*pair.comparable, pair.location, may_be_displaced, pair.shared.expected.workers)
    ours, theirs = pair.ours.data, pair.theirs.data
    if ours is None or theirs is None or ours.dtype != theirs.dtype or explanation.cause:
        return None
    return where.parting(ours, theirs, pair.shared.expected.workers)


def differences_of(names: Pair, shared: Examination, values: bool) -> list[Difference]:
    """How a pair whose digests differ does, with the main difference first. It is empty if they only seem to."""
    pair = ExaminedPair(names, shared)
    if by_digest.is_only_respelled(pair):
        return []
    kind, explanation = _first_cause(pair)
    old = pair.ours.entry
    new = pair.theirs.entry
    other = None if names.other == names.name else names.other
    statistics = None
    if values and kind not in KEEP_VALUES:
        statistics = value_statistics(pair.ours, pair.theirs, shared.expected.workers)
    place = _where(pair, explanation) if kind == "changed" else None
    if place and place.get("holds") == "shifted" and not explanation.cause:
        explanation = explanation._replace(
            detail=describe_change(old, new)
        )  # A rotation is no unknown order.
    main = Difference(
        kind,
        names.name,
        explanation.other or other,
        explanation.detail,
        statistics,
        explanation.cause,
        is_plain=pair.has_one_layout,
        can_be_measured=old.shape == new.shape,
        where=place,
        is_rearranged=explanation.is_rearranged,
        comes_with=new_layout(old, new) if kind in _SAY_NOTHING_OF_LAYOUT and not explanation.cause else (),
    )
    if explanation.is_through_a_cast and old.dtype != new.dtype:
        return [main, cast_difference(names.name, other, old.dtype, new.dtype)]
    return [main]
