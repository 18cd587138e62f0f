"""NumPy arrays, and whatever NumPy can see as one."""

from __future__ import annotations

from typing import Any

import numpy as np

from .. import _native
from .._base.libraries import is_instance
from .._base.text import first_line
from .._tensor.base import BytesTensor, Placement, Refused, Tensor
from .._tensor.numbers import as_bytes, dtype_name, refusal
from .._tensor.views import ByteSwapped
from .framework import Contents, Framework

_LITTLE_ENDIAN = {(kind := np.dtype(f"<{code}")): str(dtype_name(kind)) for code in "?bBhHiIqQefdFD"}


class StridedArray(Tensor):
    """An array that is not row-major."""

    __slots__ = ("_placement", "array")

    def __init__(self, name: str, dtype: str, array: np.ndarray[Any, Any]) -> None:
        super().__init__(name, dtype, array.shape, array.nbytes, from_numpy=True)
        #: Held so that its memory stays alive.
        self.array = array
        axes = tuple(zip(array.shape, array.strides, strict=True))
        reaches = [(size - 1) * step for size, step in axes]
        before = -sum(reach for reach in reaches if reach < 0)
        size = sum(map(abs, reaches)) + array.itemsize
        address = array.__array_interface__["data"][0] - before
        self._placement = Placement(address, size, before, (*axes, (array.itemsize, 1)))

    def span(self, start: int, stop: int) -> _native.Span:
        return self._placement.span(start, stop)

    def read(self, start: int, stop: int) -> memoryview:
        return memoryview(_native.read(self.span(start, stop)))


def from_array(name: str, value: object) -> Tensor:
    if not isinstance(value, np.ndarray) or type(value) is not np.ndarray:
        if isinstance(value, np.ma.MaskedArray):
            return Refused(
                name, "has a mask, which a digest would ignore. Pass .filled(), or .data and .mask."
            )
        try:
            value = np.asarray(value)
        except (RuntimeError, TypeError, ValueError) as error:  # A JAX array that was donated, for one.
            return Refused(name, f"has no values to read ({first_line(error)}). Pass a live array.")
    dtype = dtype_name(value.dtype)
    if dtype is None:
        return refusal(name, value.dtype)
    if value.flags.c_contiguous:
        tensor: Tensor = BytesTensor(name, dtype, value.shape, as_bytes(value), from_numpy=True)
    else:
        tensor = StridedArray(name, dtype, value)
    return ByteSwapped(tensor) if value.dtype.byteorder == ">" else tensor


class _NumPy(Framework):
    tensor_types = (np.ndarray,)
    simple_dtypes = _LITTLE_ENDIAN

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
