"""Two `strict` digests differ for a reason outside the bytes: they also cover a name and a spelling."""

from __future__ import annotations

from ..._base.dtypes import LIBRARY_NAME
from ..._base.text import quoted
from .examination import ExaminedPair, Explanation
from .respelled import Respelled


def explain(pair: ExaminedPair) -> Explanation | None:
    if pair.shared.scheme != "strict" or not pair.has_one_layout:
        return None
    source, target = pair.readable_first
    if source.data is None:
        old, new = pair.ours.entry.name, pair.theirs.entry.name
        return None if old == new else Explanation(f"tied to {quoted(old)}, and now to {quoted(new)}")
    if source.entry.dtype in LIBRARY_NAME and pair.confirms(Respelled(source.data), target, is_likely=False):
        return Explanation(
            "equal bytes, but strict digests spell NumPy's dtypes unlike torch's, so use another scheme"
        )
    return None
