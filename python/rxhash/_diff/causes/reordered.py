"""The actual tensor holds the expected rows in another order."""

from __future__ import annotations

from .. import contents
from .examination import ExaminedPair, Explanation


def explain(pair: ExaminedPair) -> Explanation | None:
    ours, theirs = pair.ours.data, pair.theirs.data
    if ours is None or theirs is None or not pair.has_one_layout or not ours.nbytes:
        return None
    rows = ours.shape[0] if ours.shape else 1
    if rows == 1 or not contents.may_be_reordered(ours, theirs):
        return None
    moved = contents.moved_rows(ours, theirs, pair.differing_ranges)
    return Explanation(f"{moved:,} of {rows:,} rows moved") if moved else None
