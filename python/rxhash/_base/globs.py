"""The patterns by which users pick tensors."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Callable, Iterable
from typing import TypeAlias

from .._errors import WrongTypeError
from .text import shown

Globs: TypeAlias = str | Iterable[str] | None


def glob(pattern: str) -> Callable[[str], object]:
    """A test for names. `*` crosses dots, and a name always matches itself, brackets and all."""
    return re.compile(f"{fnmatch.translate(pattern)}|{re.escape(pattern)}\\Z").match


def strings(value: Globs, option: str) -> list[str]:
    values = [value] if isinstance(value, str) else list(value) if isinstance(value, Iterable) else [value]
    if value is not None and not all(isinstance(each, str) for each in values):
        raise WrongTypeError(f"{option} is {shown(value)}. Give a string, or a list of strings.")
    return [each for each in values if each is not None]
