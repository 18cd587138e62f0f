"""The actual tensor holds exactly the expected values, in a wider dtype."""

from __future__ import annotations

from ..._base.dtypes import BITS
from ..._tensor.views import cast_to
from ..sides import describe_cast
from .casts import may_be_cast
from .examination import ExaminedPair, Explanation


def explain(pair: ExaminedPair) -> Explanation | None:
    ours, theirs = pair.ours, pair.theirs
    old, new = ours.entry.dtype, theirs.entry.dtype
    if not may_be_cast(ours.entry, theirs.entry) or not _holds_every_value(new, old):
        return None
    if ours.data is not None:
        is_exact = pair.confirms(cast_to(ours.data, new), theirs)
    elif theirs.data is not None:
        # Narrowing must lose nothing, or it could hide a change in the low bits.
        narrowed = cast_to(theirs.data, old)
        is_exact = pair.confirms(cast_to(narrowed, new), theirs) and pair.confirms(narrowed, ours)
    else:
        return None
    return Explanation(describe_cast(old, new)) if is_exact else None


def _holds_every_value(new: str, old: str) -> bool:
    loses_sign = old.startswith("I") and new.startswith("U")
    # F8_E8M0 is a bare exponent, whose range is far greater than that of F16.
    loses_range = (old, new) == ("F8_E8M0", "F16")
    return BITS[new] > BITS[old] and not loses_sign and not loses_range
