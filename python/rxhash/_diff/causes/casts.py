"""Helps the causes that involve a cast: could there have been one, and did it only round the values?

A cast keeps the order of values, so what it does to the least and the greatest shows whether any value
overflows, saturates, wraps around or loses its sign, and whether all vanish.
"""

from __future__ import annotations

import numpy as np

from ... import _native
from ..._base.dtypes import BITS, INTEGERS, LIBRARY_NAME
from ..._manifest import TensorDigest
from ..._tensor.base import Tensor
from ..._tensor.numbers import Array, numbers, rounded
from ..contents import pieces

MANTISSA_BITS = {"F64": 52, "F32": 23, "F16": 10, "BF16": 7}


def are_castable(old: str, new: str) -> bool:
    """Whether the dtypes are both floats or both integers."""
    return (old in _native.FLOATS and new in _native.FLOATS) or (old in INTEGERS and new in INTEGERS)


def may_be_cast(old: TensorDigest, new: TensorDigest) -> bool:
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
