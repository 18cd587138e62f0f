"""NumPy's arrays, scalars and random generators in a pickle. NumPy is shown only bytes and a checked dtype."""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from .._base.parsing import is_count
from .._tensor.numbers import dtype_name
from .._tensor.pickled import Inert, Named
from .rebuilding import Builder


def _dtype(call: Inert) -> np.dtype[Any]:
    code, (_, order, *structure) = call.arguments[0], call.state[:5]
    if not re.fullmatch(r"[<>|=][biufcSU]\d{1,6}", order + code) or any(structure):
        raise ValueError("it is no dtype of plain numbers or text")
    dtype: np.dtype[Any] = np.dtype(order + code)
    return dtype


def _array(data: object, dtype: object, shape: tuple[int, ...], order: Any) -> object:
    if not (isinstance(data, bytes) and isinstance(dtype, np.dtype) and all(map(is_count, shape))):
        raise TypeError("it is no array of plain values")
    array = np.frombuffer(data, dtype).reshape(shape, order=order)
    return array if dtype_name(dtype) else Inert(Named("numpy.ndarray"), (dtype, shape, array.tolist()))


def _reconstructed(call: Inert) -> object:
    _, shape, dtype, is_fortran, data = call.state
    if call.arguments[0] != Named("numpy.ndarray"):
        raise TypeError("a subclass may mean something else by its bytes")
    return _array(data, dtype, shape, "F" if is_fortran else "C")


def _from_buffer(call: Inert) -> object:
    data, dtype, shape, order, *axes = call.arguments
    if order != "K":
        return _array(data, dtype, shape, order)
    array: Any = _array(data, dtype, shape, "C")
    return array.transpose(*axes)


def _scalar(call: Inert) -> object:
    dtype, data = call.arguments
    if not isinstance(dtype, np.dtype):
        raise TypeError("it is no plain scalar")
    (value,) = np.frombuffer(data, dtype)
    return value


def _generator(call: Inert) -> object:
    """NumPy 2 keeps a generator's state in its bit generator, beside the seed that it started from."""
    state = call.arguments[0] if call.state is None else call.state
    state = state[0] if isinstance(state, tuple) else state
    if not isinstance(state, dict):
        raise TypeError("it has no state")
    return state


NUMPY: dict[str, Builder] = {
    "numpy.dtype": _dtype,
    "numpy._core.multiarray._reconstruct": _reconstructed,
    "numpy._core.numeric._frombuffer": _from_buffer,
    "numpy._core.multiarray.scalar": _scalar,
    **{
        f"numpy.random._pickle.__{kind}_ctor": _generator
        for kind in ("randomstate", "generator", "bit_generator")
    },
}
