"""The actual tensor is the expected one cast by rounding toward zero, and perhaps widened again."""

from __future__ import annotations

import numpy as np

from ..._base.dtypes import BITS
from ..._tensor.base import Tensor
from ..._tensor.float_bits import words
from ..._tensor.truncated import Truncated
from ..._tensor.views import cast_to
from .. import contents
from ..sides import describe_change, describe_dtype
from .casts import MANTISSA_BITS, only_rounds
from .examination import ExaminedPair, Explanation

#: This many elements must differ from the nearest value, or it may be an ordinary cast and a flipped bit.
_LEAST_ROUNDED_DOWN = 3


def explain(pair: ExaminedPair) -> Explanation | None:
    original, old, new = pair.ours.data, pair.ours.entry, pair.theirs.entry
    if (
        original is None
        or old.shape != new.shape
        or old.dtype not in MANTISSA_BITS
        or new.dtype not in MANTISSA_BITS
    ):
        return None
    for before, after in zip(*pair.first_values, strict=False):
        # No dtype loses more than one part in 128, but for the smallest numbers of F16.
        if abs(after) > abs(before) or abs(before - after) > abs(before) / 128 + 2**-24:
            return None
    for narrow in ("BF16", "F16", "F32"):
        is_detour = narrow != new.dtype
        if MANTISSA_BITS[narrow] >= MANTISSA_BITS[old.dtype]:
            continue
        # Against a digest, each guess takes a whole pass, so only the plain one is tried.
        if is_detour and (pair.theirs.data is None or BITS[narrow] >= BITS[new.dtype]):
            continue
        cut = Truncated(original, narrow)
        guess = cast_to(cut, new.dtype) if is_detour else cut
        if (
            pair.confirms(guess, pair.theirs, is_likely=False)
            and _differs_from_nearest(cut, original)
            and only_rounds(original, narrow)
            and not contents.is_constant(cut)
        ):
            detail = "rounded toward zero" + f" through {describe_dtype(narrow)}" * is_detour
            return Explanation(f"{describe_change(old, new)}, {detail}".removeprefix(", "), cause="truncated")
    return None


def _differs_from_nearest(cut: Tensor, original: Tensor) -> bool:
    nearest, count = cast_to(original, cut.dtype), 0
    for piece in contents.pieces(0, cut.nbytes, unit=8):
        unequal = words(cut.dtype, cut.read(*piece)) != words(cut.dtype, nearest.read(*piece))
        count += int(np.count_nonzero(unequal))
        if count >= _LEAST_ROUNDED_DOWN:
            return True
    return False
