"""NumPy arrays, and whatever NumPy can see as one."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from .._dtypes import BITS, FROM_LIBRARY
from .._text import first_line, quoted
from .base import BytesTensor, Refused, Tensor, boxes


def as_bytes(array: np.ndarray[Any, Any]) -> memoryview:
    """The memory of a contiguous array."""
    return array.ravel().view(np.uint8).data


class StridedArray(Tensor):
    """An array that is not row-major or not little-endian."""

    __slots__ = ("array",)
    from_numpy = True

    def __init__(self, name: str, dtype: str, array: np.ndarray[Any, Any]) -> None:
        super().__init__(name, dtype, array.shape, array.nbytes)
        self.array = array

    def read(self, start: int, stop: int) -> memoryview:
        array, filled = self.array, 0
        dtype = array.dtype.newbyteorder("<") if array.dtype.byteorder == ">" else array.dtype
        out = np.empty((stop - start) // array.itemsize, dtype)
        for box in boxes(array.shape, start // array.itemsize, stop // array.itemsize):
            part = array[(*box, ...)]
            out[filled : filled + part.size].reshape(part.shape)[...] = part
            filled += part.size
        return as_bytes(out)


@functools.cache
def dtype_name(dtype: np.dtype[Any]) -> str | None:
    name = FROM_LIBRARY.get(dtype.name)
    return name if name and BITS[name] == 8 * dtype.itemsize else None


def refusal(name: str, dtype: np.dtype[Any], label: str = "") -> Refused:
    cause = "holds pointers to objects, not values" if dtype.hasobject else "is not a tensor type"
    return Refused(
        name, f"has the dtype {quoted(str(dtype))}, which {cause}. Convert it, or exclude it.", label
    )


def from_array(name: str, value: Any) -> Tensor:
    if type(value) is not np.ndarray:
        if isinstance(value, np.ma.MaskedArray):
            return Refused(
                name, "has a mask, which a digest would ignore. Pass .filled(), or .data and .mask."
            )
        try:
            value = np.asarray(value)
        except (RuntimeError, TypeError) as error:  # A JAX array that was donated, for one.
            return Refused(name, f"has no values to read ({first_line(error)}). Pass a live array.")
    dtype = dtype_name(value.dtype)
    if dtype is None:
        return refusal(name, value.dtype)
    if value.flags.c_contiguous and value.dtype.byteorder != ">":
        return BytesTensor(name, dtype, value.shape, as_bytes(value), from_numpy=True)
    return StridedArray(name, dtype, value)
