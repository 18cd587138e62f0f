"""The plain SHA-256 of a whole file."""

from __future__ import annotations

import hashlib
import os
import stat
from typing import Any

from .. import _native
from .._base.places import StrPath, is_url
from .._io.opening import open_input
from .workers import Workers


def sha256_file(path: StrPath) -> str:
    """The SHA-256 of a file's bytes, as `sha256sum` prints it."""
    if not is_url(path) and (file := sized_file(os.fsdecode(path))):
        return Workers().sha256_each([(file, 0, file.size)], file.size)[0]
    return sha256_of_input(path)


def sha256_of_input(place: object) -> str:
    """The SHA-256 of whatever must be read to its end, such as a download or standard input."""
    state = hashlib.sha256()
    with open_input(place) as opened:
        opened.reader.drain(state.update)
        if is_url(place):
            opened.check_unchanged()
    return state.hexdigest()


def sized_file(path: str) -> _native.File | None:
    """The file, unless it must be read to its end: a pipe, a device, or a file under /proc or /sys."""
    found = os.stat(path)
    # Kernel files claim a size of nothing or of one page, whatever they hold.
    if stat.S_ISREG(found.st_mode) and found.st_size not in (0, 4096):
        return _native.File(path)
    return None


def sha256_stream(stream: Any) -> str:
    return hashlib.file_digest(stream, "sha256").hexdigest()
