"""The table of libraries whose live objects are read. The first that knows a value reads it."""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable

from .framework import Framework

#: Each library's name, with the module that has its `FRAMEWORK`.
_MODULES = {
    "torch": ".torch.framework",
    "jax": ".jax",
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


def frameworks() -> list[Framework]:
    """Those whose libraries the program has imported. No object can belong to any other."""
    return [_load(module) for library, module in _MODULES.items() if sys.modules.get(library)]
