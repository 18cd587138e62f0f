"""Tells paths from addresses."""

from __future__ import annotations

import os
import re
from typing import TypeAlias

StrPath: TypeAlias = str | os.PathLike[str]


def is_url(path: object) -> bool:
    return isinstance(path, str) and bool(re.match(r"[a-zA-Z][a-zA-Z0-9+.-]+://", path))


def is_http(source: object) -> bool:
    return isinstance(source, str) and source.lower().startswith(("http://", "https://"))
