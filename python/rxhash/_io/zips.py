"""Opens zip archives, which NumPy and torch both write."""

from __future__ import annotations

import struct
import zipfile

from .._base.text import first_line, quoted
from .._errors import FormatError
from .files import RandomAccess, open_seekable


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
