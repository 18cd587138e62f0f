"""Two `strict` digests differ for a reason outside the bytes: they also cover a name and a spelling."""

from __future__ import annotations

from ..._base.dtypes import LIBRARY_NAME
from ..._base.text import quoted
from .examination import ExaminedPair, Explanation
from .respelled import Respelled


def is_only_respelled(pair: ExaminedPair) -> bool:
    """Whether the bytes are equal, and one side is a NumPy array where the other is torch's."""
    if pair.shared.scheme != "strict" or not pair.has_one_layout:
        return False
    source, target = pair.readable_first
    if source.data is None or source.entry.dtype not in LIBRARY_NAME:
        return False
    return pair.confirms(Respelled(source.data), target, is_likely=False)


def explain_new_tie(pair: ExaminedPair) -> Explanation | None:
    old = pair.ours.entry.name
    new = pair.theirs.entry.name
    has_bytes = pair.readable_first[0].data is not None
    if pair.shared.scheme != "strict" or not pair.has_one_layout or has_bytes or old == new:
        return None
    return Explanation(f"tied to {quoted(old)}, and now to {quoted(new)}")
