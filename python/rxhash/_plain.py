"""Plain SHA-256 of files and of JSON values."""

import contextlib
import hashlib
import json
import os
import stat
from typing import Any

from . import _native
from ._errors import FormatError
from ._files import StrPath, is_url, open_input
from ._work import Work


def sha256_file(path: StrPath) -> str:
    """The SHA-256 of a file's bytes, as `sha256sum` prints it."""
    if is_url(path):
        from ._sources.streams import open_stream

        state = hashlib.sha256()
        with contextlib.closing(open_stream(path)) as opened:
            opened.reader.drain(state.update)
            opened.check_unchanged()
        return state.hexdigest()
    file = sized_file(os.fsdecode(path))
    if file is not None:
        return Work().sha256_each([(file, 0, file.size)], file.size)[0]
    with open_input(path) as stream:
        return sha256_stream(stream)


def sized_file(path: str) -> _native.File | None:
    """The file, unless it must be read to its end: a pipe, a device, or a file under /proc or /sys."""
    found = os.stat(path)
    # Kernel files claim a size of nothing or of one page, whatever they hold.
    if stat.S_ISREG(found.st_mode) and found.st_size not in (0, 4096):
        return _native.File(path)
    return None


def sha256_stream(stream: Any) -> str:
    return hashlib.file_digest(stream, "sha256").hexdigest()


def json_digest(value: object, *, canonical: bool = True) -> str:
    """The SHA-256 of a value's JSON text.

    The canonical text has sorted keys and no spaces, and refuses NaN and infinity. With
    `canonical=False` it is what `json.dumps` writes by default.
    """
    try:
        if canonical:
            text = json.dumps(value, sort_keys=True, separators=(",", ":"), allow_nan=False)
        else:
            text = json.dumps(value)
    except (TypeError, ValueError, RecursionError) as error:
        raise FormatError(
            f"The value has no JSON text ({error}). Use only dicts, lists, strings and finite numbers."
        ) from None
    return hashlib.sha256(text.encode()).hexdigest()
