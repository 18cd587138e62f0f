"""The table of libraries whose live objects are read. The first that knows a value reads it."""

from __future__ import annotations

import functools
import importlib
import sys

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


def frameworks() -> list[Framework]:
    """Those whose libraries the program has imported. No object can belong to any other."""
    return [_load(module) for library, module in _MODULES.items() if sys.modules.get(library)]
