"""Takes a live object apart as pickle would, so that it has the digest of its saved form."""

from __future__ import annotations

import copyreg
import functools
import sys
import types
from typing import Any

from .._tensor.pickled import Inert, Named, full_name


def _named(value: Any) -> Named:
    name = full_name(value.__module__, value.__qualname__)
    found: object = functools.reduce(
        lambda holder, part: getattr(holder, part, None),
        value.__qualname__.split("."),
        sys.modules.get(value.__module__),
    )
    if not isinstance(value, type) and found is not value:
        raise TypeError("a lambda or a nested function has no name that stands for it")
    return Named(name)


def reduced(value: Any) -> Inert | Named:
    """It raises whatever the object raises if it can't be pickled."""
    if isinstance(value, type | types.FunctionType):
        return _named(value)
    reducer = copyreg.dispatch_table.get(type(value))
    parts: Any = reducer(value) if reducer else value.__reduce_ex__(4)
    if isinstance(parts, str):
        return Named(full_name(getattr(value, "__module__", None) or type(value).__module__, parts))
    padded: Any = (*parts, None, None, None)
    maker, arguments, state, items, pairs = padded[:5]
    keywords = {}
    if getattr(maker, "__name__", "") == "__newobj__":
        maker, *arguments = arguments
    elif getattr(maker, "__name__", "") == "__newobj_ex__":
        maker, arguments, keywords = arguments
    return Inert(maker, tuple(arguments), keywords, state, list(items or ()), dict(pairs or ()))
