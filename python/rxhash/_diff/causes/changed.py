"""The tensors differ, and no other cause explains how."""

from __future__ import annotations

from ..measure import describe_change
from .examination import ExaminedPair, Explanation


def explain(pair: ExaminedPair) -> Explanation:
    return Explanation(describe_change(pair.ours.entry, pair.theirs.entry))
