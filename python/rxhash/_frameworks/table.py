"""The table of libraries whose live objects are read. The first that knows a value reads it."""

from __future__ import annotations

import functools
import importlib
import sys
import types

from .. import _native
from .._tensor.base import FileTensor, Tensor
from .._tensor.views import cast_to
from .framework import SCALARS, Framework

#: Each library's name, with the module that has its `FRAMEWORK`.
_MODULES = {
    "torch": ".torch.framework",
    "jax": ".jax",
    "mlx.core": ".mlx",
    "tinker": ".tinker",
    "numpy": ".numpy",
    "builtins": ".python",
}


@functools.cache
def _load(module: str) -> Framework:
    framework: Framework = importlib.import_module(module, __package__).FRAMEWORK
    return framework


def frameworks() -> tuple[Framework, ...]:
    """Those whose libraries the program has imported. No object can belong to any other."""
    return tuple([_load(module) for library, module in _MODULES.items() if sys.modules.get(library)])


@functools.cache
def reader_of(known: tuple[Framework, ...]) -> _native.Reader:
    """What the core needs to find the bytes of their commonest tensors by itself."""
    positions = {name: at for at, (name, _, _) in enumerate(_native.DTYPES)}
    return _native.Reader(
        {kind: each.marks is not None for each in known for kind in each.tensor_types},
        {dtype: positions[name] for each in known for dtype, name in each.simple_dtypes.items()},
        SCALARS | {types.FunctionType, types.MethodType},
        frozenset(mark for each in known for mark in each.marks or ()),
    )


def unpacked(columns: _native.Columns) -> list[tuple[int, Tensor]]:
    """An object for each row, with the row's position."""
    tensors = []
    for name, stored, shape, nbytes, dtype, is_array, position, origin in columns.unpacked():
        if isinstance(origin, tuple):
            file, offset = origin
            tensor: Tensor | None = FileTensor(name, stored, shape, nbytes, offset, file)
        else:
            tensor = _load(_MODULES["numpy" if is_array else "torch"]).tensor(name, origin)
        assert tensor is not None, "its framework has listed its type"
        tensors.append((position, tensor if dtype == stored else cast_to(tensor, dtype)))
    return tensors
