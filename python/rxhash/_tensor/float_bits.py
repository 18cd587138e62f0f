"""Finds zeros, NaN and infinity in a run of a tensor's elements."""

from typing import NamedTuple

import numpy as np

from .. import _native
from .._base.dtypes import BITS
from .numbers import Array, has_numbers

NAN, INFINITY = "NaN", "infinity"

#: The floats whose sign is a bit of its own, so that they have two zeros.
_SIGNED = ("F64", "F32", "BF16", "F16", "F8_E5M2", "F8_E4M3")


class SpecialValues(NamedTuple):
    #: -0.0 counts as zero.
    nonzero: bool
    #: `NAN` if there is one, or else `INFINITY` if there is one.
    flaw: str | None


def words(dtype: str, data: memoryview) -> Array:
    """The bits of each element as an unsigned integer. Packed elements come a byte at a time."""
    return np.frombuffer(data, f"<u{max(BITS.get(dtype, 8) // 8, 1)}")


def magnitudes(dtype: str, bits: Array) -> Array:
    """The bits without their signs, so that they are zero where the numbers are."""
    if dtype in _SIGNED:
        unsigned: Array = bits & bits.dtype.type((1 << BITS[dtype] - 1) - 1)
        return unsigned
    return bits & np.uint8(0x77) if dtype == "F4" else bits


def summarize(dtype: str, data: memoryview) -> SpecialValues:
    """What a run of one or more elements holds."""
    if not has_numbers(dtype):
        return SpecialValues(bool(magnitudes(dtype, words(dtype, data)).max()), None)
    ((nan, infinite, zeros, _, _),) = _native.survey([(data, dtype)], (1, None))
    return SpecialValues(
        zeros * BITS[dtype] < 8 * data.nbytes, NAN if nan else INFINITY if infinite else None
    )
