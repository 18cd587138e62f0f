"""Presents a local or remote file to libraries that want a file object."""

from __future__ import annotations

import io
import struct
import zipfile
from typing import Any

from .._errors import FormatError
from .._text import first_line, quoted
from .base import RandomAccess


class _Raw(io.RawIOBase):
    def __init__(self, file: RandomAccess) -> None:
        self._file, self._position = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        position = offset + (0, self._position, self._file.size)[whence]
        if position < 0:
            raise OSError(22, "Seek to before the start of the file")
        self._position = position
        return position

    def readinto(self, out: Any) -> int:
        count = max(0, min(len(out), self._file.size - self._position, 16 << 20))
        out[:count] = self._file.read(self._position, count) if count else b""
        self._position += count
        return count


def open_seekable(file: RandomAccess) -> io.BufferedReader:
    return io.BufferedReader(_Raw(file), 1 << 16)


def open_zip(file: RandomAccess, label: str) -> zipfile.ZipFile:
    try:
        return zipfile.ZipFile(open_seekable(file))
    except (zipfile.BadZipFile, RuntimeError, UnicodeDecodeError) as error:
        raise FormatError(
            f"{label}: this zip archive is truncated or damaged ({first_line(error)}). Download it again."
        ) from None


def data_offset(file: RandomAccess, member: zipfile.ZipInfo, label: str) -> int:
    """Where a member's bytes start, which only its local header tells."""
    if 0 <= member.header_offset <= file.size - 30:
        magic, name, extra = struct.unpack("<4s22xHH", file.read(member.header_offset, 30))
        offset: int = member.header_offset + 30 + name + extra
        if magic == b"PK\3\4" and offset + member.compress_size <= file.size:
            return offset
    raise FormatError(f"{label}: its member {quoted(member.filename)} is damaged. Download the file again.")
