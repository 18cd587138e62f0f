"""The actual tensor is the expected one cast to a narrower dtype, and perhaps cast back again."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from ... import _native
from ..._base.dtypes import BITS
from ..._tensor.base import Tensor
from ..._tensor.views import cast_bytes, cast_to
from ..contents import head
from ..sides import describe_cast, describe_dtype
from .casts import may_be_cast, only_rounds
from .examination import ExaminedPair, Explanation

#: The dtypes that a tensor may have passed through on its way, with the likeliest first.
_DETOURS = ("BF16", "F16", "F32", "F8_E4M3", "F8_E5M2")
#: A detour is first tried on this many elements.
_SAMPLE = 64


@functools.cache
def _detours(old: str, new: str) -> tuple[str, ...]:
    narrowest = min(BITS[old], BITS[new])
    return tuple(each for each in _DETOURS if each not in (old, new) and BITS[each] <= narrowest)


def _possible_detours(original: Tensor, result: Tensor | None, new: str) -> Sequence[str]:
    """The detours that the first elements don't rule out."""
    old = original.dtype
    if result is None or not original.nbytes:
        return _detours(old, new)
    before, after = head(original, _SAMPLE * BITS[old] // 8), head(result, _SAMPLE * BITS[new] // 8)
    if BITS[new] >= 32 and after[0]:  # Every detour would have cleared the low bits.
        return ()
    return [
        each for each in _detours(old, new) if cast_bytes(cast_bytes(before, old, each), each, new) == after
    ]


def explain(pair: ExaminedPair) -> Explanation | None:
    original, theirs = pair.ours.data, pair.theirs
    if original is None or not may_be_cast(pair.ours.entry, theirs.entry):
        return None
    old, new = pair.ours.entry.dtype, theirs.entry.dtype
    is_float = old in _native.FLOATS
    # Floats of one width, such as F16 and BF16, round each other's values. Integers of one width don't.
    can_round = BITS[new] < BITS[old] or (is_float and old != new and BITS[new] == BITS[old])
    if can_round and pair.confirms(cast_to(original, new), theirs):
        return Explanation(describe_cast(old, new)) if only_rounds(original, new) else None
    return None


def explain_detour(pair: ExaminedPair) -> Explanation | None:
    """It has lost more than its dtype shows, so it is no mere rounding."""
    original, theirs = pair.ours.data, pair.theirs
    old, new = pair.ours.entry.dtype, theirs.entry.dtype
    if original is None or old not in _native.FLOATS or not may_be_cast(pair.ours.entry, theirs.entry):
        return None
    for detour in _possible_detours(original, theirs.data, new):
        guess = cast_to(cast_to(original, detour), new)
        if pair.confirms(guess, theirs, is_likely=False) and only_rounds(original, new, detour):
            through = f"through {describe_dtype(detour)}"
            return Explanation(
                f"{through} and back" if old == new else f"{describe_cast(old, new)} {through}"
            )
    return None
