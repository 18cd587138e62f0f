"""The numbers that a tensor's bytes stand for, without torch."""

from __future__ import annotations

import functools
import hashlib
from typing import Any, TypeAlias

import numpy as np

from . import _native
from ._dtypes import LIBRARY_NAME

Array: TypeAlias = np.ndarray[Any, Any]

_NUMPY = {"BOOL", "C64", "C128", *(f"{sign}{bits}" for sign in "UI" for bits in (8, 16, 32, 64))}


def has_numbers(dtype: str) -> bool:
    return dtype in _NUMPY or dtype in _native.FLOATS


def numbers(dtype: str, data: memoryview) -> Array:
    """Flat values: float64 for every floating dtype, and otherwise the dtype itself."""
    if dtype in _native.FLOATS:
        return np.frombuffer(_native.cast(data, dtype, "F64"), "<f8")
    return np.frombuffer(data, np.dtype(LIBRARY_NAME[dtype]).newbyteorder("<"))


@functools.lru_cache(4096)
def tree_of_zeros(nbytes: int) -> str:
    """The `tree` digest of that many zero bytes."""
    full, rest = divmod(nbytes, _native.LEAF)
    leaf, state = hashlib.sha256(bytes(_native.LEAF)).digest(), hashlib.sha256()
    for done in range(0, full, 4096):
        state.update(leaf * min(4096, full - done))
    state.update(hashlib.sha256(bytes(rest)).digest() if rest else b"")
    state.update(nbytes.to_bytes(8, "little"))
    return state.hexdigest()
