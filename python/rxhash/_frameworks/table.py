"""The table of libraries whose live objects are read. The first that knows a value reads it."""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable, Container
from typing import Any

from .. import _native
from .._base.dtypes import LIBRARY_NAME
from .._tensor.source import BulkRow
from .framework import Framework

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


def _framework_of(kind: type) -> Framework | None:
    """The framework that has this among its commonest types of tensor."""
    return next((each for each in frameworks() if kind in each.tensor_types), None)


framework_of: Callable[[type], Framework | None] = functools.lru_cache(64)(_framework_of)


class ShardMemory:
    """Where live models have their shards. It serves one call, and asks a library only when it meets its tensors."""

    def __init__(self) -> None:
        self._by_type: dict[type, Container[object]] = {}

    def holds(self, value: object) -> bool:
        kind = type(value)
        if kind not in self._by_type:
            framework = framework_of(kind)
            self._by_type[kind] = () if framework is None else framework.live_shards()
        return value in self._by_type[kind]


def plain_tensor(
    name: object, value: Any, shards: ShardMemory
) -> tuple[BulkRow, _native.Span, object] | None:
    """What the core needs of a contiguous tensor, and the owner of its memory. None if it needs any care."""
    framework = framework_of(type(value))
    if not (found := framework and type(name) is str and name.isascii() and framework.contiguous(value)):
        return None
    if shards.holds(value):
        return None
    span, dtype, owner = found
    # A framework's array is its own owner, and only arrays spell their dtype as NumPy does.
    spelling = LIBRARY_NAME[dtype] if owner is value else None
    return (str(name), dtype, value.shape, value.nbytes, spelling), span, owner


def frameworks() -> list[Framework]:
    """Those whose libraries the program has imported. No object can belong to any other."""
    return [_load(module) for library, module in _MODULES.items() if sys.modules.get(library)]
