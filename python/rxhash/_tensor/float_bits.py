"""Finds zeros, NaN and infinity from the bits of a tensor's elements, with no cast and no copy."""

from typing import NamedTuple

import numpy as np

from .._base.dtypes import BITS
from .numbers import Array

NAN, INFINITY = "NaN", "infinity"

#: For floats with a sign bit, the smallest magnitude that is not finite. Every larger one is a NaN.
_NOT_FINITE = {
    "F64": 0x7FF0 << 48,
    "F32": 0x7F80_0000,
    "BF16": 0x7F80,
    "F16": 0x7C00,
    "F8_E5M2": 0x7C,
    "F8_E4M3": 0x7F,
}
#: These formats have no infinity, and one byte that means NaN.
_ONLY_NAN = {"F8_E4M3": 0x7F, "F8_E4M3FNUZ": 0x80, "F8_E5M2FNUZ": 0x80, "F8_E8M0": 0xFF}
_COMPLEX_PARTS = {"C32": "F16", "C64": "F32", "C128": "F64"}


class Summary(NamedTuple):
    #: -0.0 counts as zero.
    nonzero: bool
    #: `NAN` if there is one, or else `INFINITY` if there is one.
    flaw: str | None


def words(dtype: str, data: memoryview) -> Array:
    """The bits of each element as an unsigned integer. Packed elements come a byte at a time."""
    return np.frombuffer(data, f"<u{max(BITS.get(dtype, 8) // 8, 1)}")


def magnitudes(dtype: str, bits: Array) -> Array:
    """The bits without their signs, so that they are zero where the numbers are."""
    if dtype in _NOT_FINITE:
        unsigned: Array = bits & bits.dtype.type((1 << BITS[dtype] - 1) - 1)
        return unsigned
    return bits & np.uint8(0x77) if dtype == "F4" else bits


def summarize(dtype: str, data: memoryview) -> Summary:
    """What a run of one or more elements holds."""
    dtype = _COMPLEX_PARTS.get(dtype, dtype)
    bits = words(dtype, data)
    if dtype in _NOT_FINITE:
        # The signed maximum is the largest positive number, and the unsigned one the most negative.
        positive, negative = int(bits.view(f"<i{bits.itemsize}").max()), int(bits.max())
        largest = max(positive, negative % (1 << BITS[dtype] - 1))
        if largest < _NOT_FINITE[dtype]:
            return Summary(largest > 0, None)
        return Summary(True, INFINITY if largest == _NOT_FINITE[dtype] and dtype not in _ONLY_NAN else NAN)
    has_nan = dtype in _ONLY_NAN and (bits == _ONLY_NAN[dtype]).any()
    # E8M0 holds only powers of two, so it has no zero.
    return Summary(dtype == "F8_E8M0" or bool(magnitudes(dtype, bits).max()), NAN if has_nan else None)
