"""The numbers that a tensor's bytes stand for, without torch."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np

from .. import _native
from .._base.dtypes import LIBRARY_NAME
from .views import cast_bytes

Array: TypeAlias = np.ndarray[Any, Any]

_NUMPY = {"BOOL", "C64", "C128", *(f"{sign}{bits}" for sign in "UI" for bits in (8, 16, 32, 64))}


def has_numbers(dtype: str) -> bool:
    return dtype in _NUMPY or dtype in _native.FLOATS


def numbers(dtype: str, data: memoryview) -> Array:
    """Flat values: float64 for every floating dtype, and otherwise the dtype itself."""
    if dtype in _native.FLOATS:
        return np.frombuffer(cast_bytes(data, dtype, "F64"), "<f8")
    return np.frombuffer(data, np.dtype(LIBRARY_NAME[dtype]).newbyteorder("<"))
