"""The numbers that a tensor's bytes stand for, read a few rows at a time and without torch."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from .. import _native
from .._base.dtypes import BITS, FROM_LIBRARY, LIBRARY_NAME
from .._base.text import quoted
from .base import PIECE, Refused, Tensor
from .views import cast_bytes

# NumPy's dtypes by their safetensors names, for arrays in memory and in files alike.


@functools.cache
def dtype_name(dtype: np.dtype[Any]) -> str | None:
    name = FROM_LIBRARY.get(dtype.name)
    return name if name and BITS[name] == 8 * dtype.itemsize else None


def refusal(name: str, dtype: np.dtype[Any], label: str = "") -> Refused:
    cause = "holds pointers to objects, not values" if dtype.hasobject else "is not a tensor type"
    # An array without a name is the only one in its source, so excluding it would leave nothing.
    remedy = "Convert it to an array of numbers" + (
        ", or exclude it with exclude= (--exclude)" if name else ""
    )
    return Refused(name, f"has the dtype {quoted(str(dtype))}, which {cause}. {remedy}.", label)


def as_bytes(array: np.ndarray[Any, Any]) -> memoryview:
    """The memory of a contiguous array."""
    return array.ravel().view(np.uint8).data


Array: TypeAlias = np.ndarray[Any, Any]

_NUMPY = {"BOOL", "C64", "C128", *(f"{sign}{bits}" for sign in "UI" for bits in (8, 16, 32, 64))}


class Rounding(NamedTuple):
    """The largest error of one rounding to a floating dtype."""

    #: As a share of the number.
    relative: float
    #: Among the subnormal numbers, where it is half of the dtype's smallest step.
    floor: float


ROUNDINGS = {
    "F64": Rounding(2.0**-53, 0.0),
    "F32": Rounding(2.0**-24, 2.0**-150),
    "BF16": Rounding(2.0**-8, 2.0**-134),
    "F16": Rounding(2.0**-11, 2.0**-25),
    "F8_E4M3": Rounding(2.0**-4, 2.0**-10),
}


def has_numbers(dtype: str) -> bool:
    return dtype in _NUMPY or dtype in _native.FLOATS


def numbers(dtype: str, data: memoryview, precision: str = "F64") -> Array:
    """Flat values: in `precision`, F64 or F32, for every floating dtype, and otherwise in the dtype itself."""
    if dtype not in _native.FLOATS:
        return np.frombuffer(data, np.dtype(LIBRARY_NAME[dtype]).newbyteorder("<"))
    floats = data if dtype == precision else cast_bytes(data, dtype, precision)
    return np.frombuffer(floats, f"<f{BITS[precision] // 8}")


def encoded(values: Array, dtype: str) -> memoryview:
    """The bytes that float64 or float32 values become in a floating dtype."""
    precision = f"F{8 * values.itemsize}"
    data = np.ascontiguousarray(values).reshape(-1).view(np.uint8).data
    return data if dtype == precision else memoryview(cast_bytes(data, precision, dtype))


def rounded(values: Array, dtype: str) -> Array:
    """Float64 or float32 values after a cast to a floating dtype and back."""
    return numbers(dtype, encoded(values, dtype), f"F{8 * values.itemsize}").reshape(values.shape)


def row_ranges(
    start: int, stop: int, width: int, budget: int, together: int = 1
) -> Iterator[tuple[int, int]]:
    """Cuts rows of `width` elements into ranges of about `budget` elements, in multiples of `together` rows."""
    step = max(budget // (width * together), 1) * together
    for first in range(start, stop, step):
        yield first, min(first + step, stop)


def pieces_of(tensor: Tensor) -> Iterator[tuple[int, memoryview]]:
    """All of a tensor's bytes in bounded pieces, each with its offset."""
    for start, stop in row_ranges(0, tensor.nbytes, 1, PIECE):
        yield start, tensor.read(start, stop)


class Matrix:
    """A tensor that is taken as `height` rows of equal length. Each read is of one row or more."""

    def __init__(self, tensor: Tensor, height: int) -> None:
        self._tensor = tensor
        self.height = height
        self.row_size = tensor.nbytes // height

    def read(self, start: int, stop: int) -> memoryview:
        return self._tensor.read(start * self.row_size, stop * self.row_size)

    def bytes(self, start: int, stop: int) -> Array:
        return np.frombuffer(self.read(start, stop), np.uint8).reshape(stop - start, -1)

    def numbers(self, start: int, stop: int, dtype: str | None = None) -> Array:
        """The rows' values. `dtype` is what the bytes stand for, if that is not the tensor's own."""
        return numbers(dtype or self._tensor.dtype, self.read(start, stop)).reshape(stop - start, -1)


def elements(tensor: Tensor, start: int, stop: int) -> Array:
    """The flat values of a range of elements, which may reach past the tensor's end."""
    width = BITS[tensor.dtype] // 8
    return numbers(tensor.dtype, tensor.read(start * width, min(stop * width, tensor.nbytes)))


# Finds zeros, NaN and infinity in a run of a tensor's elements.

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
    ((nan, infinite, zeros, *_),) = _native.survey([(data, dtype)], (1, None))
    return SpecialValues(
        zeros * BITS[dtype] < 8 * data.nbytes, NAN if nan else INFINITY if infinite else None
    )
