"""Opens zip archives, which NumPy and torch both write."""

from __future__ import annotations

import struct
import zipfile
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from .._base.text import first_line, quoted
from .._errors import FormatError
from .files import RandomAccess, open_seekable

#: The three records that end an archive of torch's: the 64-bit one, its locator, and the plain one.
_END = struct.Struct("<4sQ4xQQQQQ4sIQI4sIHHIIH")
_ENTRY = struct.Struct("<4s2xB3xH8xIIHI8xI")


class _Entry(NamedTuple):
    filename: str
    compress_type: int
    compress_size: int
    file_size: int
    header_offset: int


Member: TypeAlias = zipfile.ZipInfo | _Entry


def open_zip(file: RandomAccess, label: str) -> zipfile.ZipFile:
    try:
        return zipfile.ZipFile(open_seekable(file))
    except (zipfile.BadZipFile, RuntimeError, UnicodeDecodeError) as error:
        raise FormatError(
            f"{label}: this zip archive is truncated or damaged ({first_line(error)}). Download it again."
        ) from None


def _plain_directory(file: RandomAccess) -> list[_Entry] | None:
    """The members, if the directory is exactly as torch writes it for less than 4 GiB."""
    if (end := file.size - _END.size) < 0:
        return None
    found = _END.unpack(file.read(end, _END.size))
    listing = count, _, size, start = found[3], *found[4:7]
    expected = b"PK\6\6", 44, 0, *listing, b"PK\6\7", 0, end, 1, b"PK\5\6", 0, count, count, size, start, 0
    if found != expected or start + size != end:
        return None
    directory, at, entries = file.read(start, size), 0, []
    while at + _ENTRY.size <= size:
        magic, version, method, packed, length, name_size, more, offset = _ENTRY.unpack_from(directory, at)
        at += _ENTRY.size + name_size
        name = directory[at - name_size : at]
        if magic != b"PK\1\2" or version > 45 or more or not name.isascii() or 0 in name:
            return None
        entries.append(_Entry(name.decode(), method, packed, length, offset))
    return entries if (at, len(entries)) == (size, count) else None


def members_of(file: RandomAccess, label: str) -> Sequence[Member]:
    """A distributed checkpoint has an archive for each tensor, and `zipfile` is slow to open so many."""
    return _plain_directory(file) or open_zip(file, label).infolist()


def data_offset(file: RandomAccess, member: Member, label: str) -> int:
    """Where a member's bytes start, which only its local header tells."""
    if 0 <= member.header_offset <= file.size - 30:
        magic, name, extra = struct.unpack("<4s22xHH", file.read(member.header_offset, 30))
        offset: int = member.header_offset + 30 + name + extra
        if magic == b"PK\3\4" and offset + member.compress_size <= file.size:
            return offset
    raise FormatError(f"{label}: its member {quoted(member.filename)} is damaged. Download the file again.")
