"""NumPy arrays, and whatever NumPy can see as one."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._base.libraries import is_instance
from .._base.text import first_line
from .._tensor.base import Refused, Tensor
from .._tensor.boxes import boxes
from .._tensor.numpy_dtypes import as_bytes, dtype_name, refusal
from .._tensor.stored import BytesTensor
from .framework import Contents, Framework


class StridedArray(Tensor):
    """An array that is not row-major or not little-endian."""

    __slots__ = ("array",)

    def __init__(self, name: str, dtype: str, array: np.ndarray[Any, Any]) -> None:
        super().__init__(name, dtype, array.shape, array.nbytes, from_numpy=True)
        self.array = array

    def read(self, start: int, stop: int) -> memoryview:
        array, filled = self.array, 0
        dtype = array.dtype.newbyteorder("<") if array.dtype.byteorder == ">" else array.dtype
        out = np.empty((stop - start) // array.itemsize, dtype)
        for box in boxes(array.shape, start // array.itemsize, stop // array.itemsize):
            part = array[box] if box else array
            out[filled : filled + part.size].reshape(part.shape)[...] = part
            filled += part.size
        return as_bytes(out)


def from_array(name: str, value: object) -> Tensor:
    if not isinstance(value, np.ndarray) or type(value) is not np.ndarray:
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


class _NumPy(Framework):
    tensor_types = (np.ndarray,)

    def contents(self, value: Any) -> Contents | None:
        if is_instance(value, "numpy.random", "RandomState"):
            return Contents(value.get_state(legacy=False))
        if is_instance(value, "numpy.random", "Generator") or is_instance(
            value, "numpy.random", "BitGenerator"
        ):
            return Contents(getattr(value, "bit_generator", value).state)
        return None

    def tensor(self, name: str, value: object) -> Tensor | None:
        return from_array(name, value) if hasattr(type(value), "__array__") else None


FRAMEWORK = _NumPy()
