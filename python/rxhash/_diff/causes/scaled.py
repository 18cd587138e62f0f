"""The actual tensor is the expected one times one constant, or divided by one."""

from __future__ import annotations

from .arithmetic import explain_by_constant, may_share_a_constant
from .examination import ExaminedPair, Explanation


def explain(pair: ExaminedPair) -> Explanation | None:
    return explain_by_constant(pair, is_scale=True) if may_share_a_constant(pair, is_scale=True) else None
