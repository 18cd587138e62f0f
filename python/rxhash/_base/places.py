"""Tells paths from addresses."""

from __future__ import annotations

import errno
import os
import re
from typing import TypeAlias

from .text import holds_url, label_of

StrPath: TypeAlias = str | os.PathLike[str]


def is_url(path: object) -> bool:
    return isinstance(path, str) and bool(re.match(r"[a-zA-Z][a-zA-Z0-9+.-]+://", path))


def is_http(source: object) -> bool:
    return isinstance(source, str) and source.lower().startswith(("http://", "https://"))


def refuse_address(path: StrPath) -> None:
    """Refuse a URL that is about to be used as a local path, since the system's error would quote its secrets."""
    name = os.fsdecode(path)
    if not holds_url(name) or os.path.lexists(name):
        return
    if os.path.isdir(os.path.dirname(name)):  # A folder's name may end in a colon.
        return
    if is_url(name):
        cause = "This is a URL, and only a path on this machine will do here"
    else:
        cause = (
            "No such file or directory. If it is a URL, give it as a string with its ://, which a Path drops"
        )
    raise FileNotFoundError(errno.ENOENT, cause, label_of(name))
