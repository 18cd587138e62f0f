"""NumPy's dtypes by their safetensors names, for arrays in memory and in files alike."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from .._base.dtypes import BITS, FROM_LIBRARY
from .._base.text import quoted
from .base import Refused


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
