"""The causes in which the actual tensor is a cast of the expected one: widened, rounded or truncated.

Other causes ask here too whether there could have been a cast, and whether it only rounded the values.

A cast keeps the order of values, so what it does to the least and the greatest shows whether any value
overflows, saturates, wraps around or loses its sign, and whether all vanish.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from ... import _native
from ..._base.dtypes import BITS, INTEGERS, LIBRARY_NAME
from ..._manifest import TensorDigest
from ..._tensor.base import Tensor
from ..._tensor.numbers import Array, numbers, rounded, words
from ..._tensor.numpy_views import Truncated
from ..._tensor.views import cast_bytes, cast_to
from .. import contents
from ..contents import head, pieces
from ..sides import describe_cast, describe_change, describe_dtype
from .examination import ExaminedPair, Explanation

MANTISSA_BITS = {"F64": 52, "F32": 23, "F16": 10, "BF16": 7}


def are_castable(old: str, new: str) -> bool:
    """Whether the dtypes are both floats or both integers."""
    return (old in _native.FLOATS and new in _native.FLOATS) or (old in INTEGERS and new in INTEGERS)


def _may_be_cast(old: TensorDigest, new: TensorDigest) -> bool:
    """Whether the tensors have one shape, and are both floats or both integers."""
    return old.shape == new.shape and are_castable(old.dtype, new.dtype)


def _extremes(tensor: Tensor) -> Array:
    """The least and the greatest finite value, and any infinities."""
    found = []
    for piece in pieces(0, tensor.nbytes, unit=BITS[tensor.dtype] // 8):
        data = tensor.read(*piece)
        values = np.frombuffer(data, "<f4") if tensor.dtype == "F32" else numbers(tensor.dtype, data)
        ends = np.array([values.min(), values.max()])
        if not np.isfinite(ends).all():
            finite = values[np.isfinite(values)]
            ends = np.append(values[np.isinf(values)], [finite.min(), finite.max()] if finite.size else [])
        found.append(np.unique(ends))
    values = np.unique(np.concatenate(found)) if found else np.empty(0)
    finite = values[np.isfinite(values)]
    return np.unique(np.concatenate([finite[:1], finite[-1:], values[np.isinf(values)]]))


def _survives(old: Array, new: Array, dtype: str) -> bool:
    # The names of the 8-bit dtypes give their mantissa, as in F8_E4M3.
    half_step = 0.5 ** (1 + (MANTISSA_BITS.get(dtype) or int(dtype.partition("M")[2][0])))
    finite = np.isfinite(old)
    if not np.array_equal(old[~finite], new[~finite]):
        return False
    old, new = old[finite], new[finite]
    # Values below 1 can't overflow, and the smallest of them are rounded more coarsely than the rest.
    power_of_two = np.ldexp(0.5, np.frexp(np.maximum(np.abs(old), 1))[1])
    is_near = np.abs(new - old) <= half_step * power_of_two
    keeps_sign = (new == 0) | (np.sign(new) == np.sign(old))
    return bool((is_near & keeps_sign).all() and (new.any() or not old.any()))


def _may_be_chance(old: Array, new: Array, detour: str) -> bool:
    """Whether the result is a constant that could as well have been written there, such as a norm's ones."""
    if len(np.unique(new)) > 1:
        return False
    if BITS[detour] == 8:
        return True
    is_round = (new == np.round(new)) | (new == rounded(new.astype(np.float64), "F8_E4M3"))
    return len(old) == 1 and bool(is_round.all())


def only_rounds(tensor: Tensor, dtype: str, detour: str | None = None) -> bool:
    """Whether a cast to `dtype`, perhaps through `detour`, does no more to any value than round it."""
    values = original = _extremes(tensor)
    if dtype not in _native.FLOATS:
        limits = np.iinfo(LIBRARY_NAME[dtype])
        return all(limits.min <= value <= limits.max for value in values.tolist())
    for step in (detour, dtype) if detour else (dtype,):
        before = values.astype(np.float64)
        values = rounded(before, step)
        if not _survives(before, values, step):
            return False
    return not (detour and _may_be_chance(original, values, detour))


# The actual tensor holds exactly the expected values, in a wider dtype.


def explain_widened(pair: ExaminedPair) -> Explanation | None:
    ours, theirs = pair.ours, pair.theirs
    old, new = ours.entry.dtype, theirs.entry.dtype
    if not _may_be_cast(ours.entry, theirs.entry) or not _holds_every_value(new, old):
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


# The actual tensor is the expected one cast to a narrower dtype, and perhaps cast back again.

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


def explain_rounded(pair: ExaminedPair) -> Explanation | None:
    original, theirs = pair.ours.data, pair.theirs
    if original is None or not _may_be_cast(pair.ours.entry, theirs.entry):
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
    if original is None or old not in _native.FLOATS or not _may_be_cast(pair.ours.entry, theirs.entry):
        return None
    for detour in _possible_detours(original, theirs.data, new):
        guess = cast_to(cast_to(original, detour), new)
        if pair.confirms(guess, theirs, is_likely=False) and only_rounds(original, new, detour):
            through = f"through {describe_dtype(detour)}"
            return Explanation(
                f"{through} and back" if old == new else f"{describe_cast(old, new)} {through}"
            )
    return None


# The actual tensor is the expected one cast by rounding toward zero, and perhaps widened again.

#: This many elements must differ from the nearest value, or it may be an ordinary cast and a flipped bit.
_LEAST_ROUNDED_DOWN = 3


def explain_truncated(pair: ExaminedPair) -> Explanation | None:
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
