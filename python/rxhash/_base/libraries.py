"""Looks at objects of optional libraries without importing those."""

from __future__ import annotations

import sys


def is_instance(value: object, module: str, name: str) -> bool:
    """`isinstance` with no import: a class that was never loaded has no instances."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))
