"""Opens zip archives, which NumPy and torch both write.

NumPy reads its archives with `zipfile`, and so does rxhash. torch has a reader of its own, which refuses
damage that `zipfile` overlooks or mends. `TorchArchive` takes only what that reader would take.
"""

from __future__ import annotations

import struct
import zipfile
import zlib
from typing import NamedTuple

from .._base.parsing import MAX_TEXT, check_size
from .._base.text import first_line, quoted
from .._errors import FormatError
from .inputs import RandomAccess, open_seekable

#: The records that end an archive: the 64-bit one, its locator, and the plain one.
_END_64 = struct.Struct("<4sQ4xIIQQQQ")
_LOCATOR = struct.Struct("<4sIQI")
_END = struct.Struct("<4sHHHHII2x")
_ENDS = _END_64.size + _LOCATOR.size + _END.size
_MAX_COMMENT = 0xFFFF
_ENTRY = struct.Struct("<4s4xHH4xIIIHHHH2xII")
#: A field of this value has its true value among the entry's extra fields.
_IN_EXTRA = 0xFFFFFFFF
_ENCRYPTED_OR_PATCHED = 0x2061
_IS_FOLDER = 0x10
#: The members that torch reads whenever it opens an archive, if they are there.
_RECORDS = (
    "version",
    ".data/version",
    "byteorder",
    ".format_version",
    ".storage_alignment",
    ".data/serialization_id",
)
_VERSIONS = range(1, 11)


class Member(NamedTuple):
    filename: str
    compress_type: int
    compress_size: int
    file_size: int
    header_offset: int
    CRC: int


def _damaged(label: str, cause: str) -> FormatError:
    return FormatError(f"{label}: this zip archive is truncated or damaged ({cause}). Download it again.")


def open_zip(file: RandomAccess, label: str) -> zipfile.ZipFile:
    try:
        return zipfile.ZipFile(open_seekable(file))
    except (zipfile.BadZipFile, RuntimeError, UnicodeDecodeError) as error:
        raise _damaged(label, first_line(error)) from None


def _last_records(file: RandomAccess) -> tuple[bytes, int]:
    """The bytes that may be the end records, and the offset at which they stop. A comment may follow."""
    for reach in (_ENDS, _ENDS + _MAX_COMMENT):
        start = max(file.size - reach, 0)
        tail = file.read(start, file.size - start)
        found = tail.rfind(b"PK\5\6", 0, max(len(tail) - _END.size + 4, 0))
        stop = found + _END.size
        if found >= 0 and (stop >= _ENDS or start == 0):
            return tail[:stop][-_ENDS:], start + stop
    raise ValueError("it has no end record")


def _directory(file: RandomAccess) -> tuple[bytes, int]:
    """The list of members as it is stored, and their number."""
    records, stop = _last_records(file)
    _, disk, first_disk, count_here, count, size, start = _END.unpack(records[-_END.size :])
    end = stop - _END.size
    if len(records) == _ENDS and records.startswith(b"PK\6\7", _END_64.size):
        end = stop - _ENDS
        magic, length, disk, first_disk, count_here, count, size, start = _END_64.unpack_from(records)
        locator = _LOCATOR.unpack_from(records, _END_64.size)
        if magic != b"PK\6\6" or length != _END_64.size - 12 or locator != (b"PK\6\7", 0, end, 1):
            raise ValueError("its 64-bit end record is not valid")
    if disk or first_disk or count_here != count or start + size != end:
        raise ValueError("its end record does not describe its directory")
    return file.read(start, size), count


def _widened(fields: list[int], extra: bytes) -> list[int]:
    """An entry's lengths and offset, with those that need 64 bits taken from its extra fields."""
    while extra:
        kind, length = struct.unpack_from("<HH", extra)
        if 4 + length > len(extra):
            break
        if kind == 1:
            wide = list(struct.unpack_from(f"<{fields.count(_IN_EXTRA)}Q", extra[4 : 4 + length]))
            return [wide.pop(0) if field == _IN_EXTRA else field for field in fields]
        extra = extra[4 + length :]
    raise ValueError("an entry lacks its 64-bit fields")


def _members(file: RandomAccess) -> list[Member]:
    directory, count = _directory(file)
    members = []
    at = 0
    while at < len(directory):
        entry = _ENTRY.unpack_from(directory, at)
        magic, flags, method, crc, packed, size, name_size, extra_size, comment_size, disk, mode, offset = (
            entry
        )
        extra_at = at + _ENTRY.size + name_size
        name = directory[at + _ENTRY.size : extra_at].decode(errors="surrogateescape")
        at = extra_at + extra_size + comment_size
        if _IN_EXTRA in (size, packed, offset):
            size, packed, offset = _widened(
                [size, packed, offset], directory[extra_at : extra_at + extra_size]
            )
        lengths_agree = packed == size if method == zipfile.ZIP_STORED else packed > 0 or size == 0
        # torch leaves a tensor's memory unset if its member is marked as a folder.
        poses_as_folder = mode & _IS_FOLDER and not name.endswith("/")
        if (
            magic != b"PK\1\2"
            or disk
            or poses_as_folder
            or not lengths_agree
            or offset + 30 + packed > file.size
        ):
            raise ValueError(f"the entry of {quoted(name)} is not valid")
        if flags & _ENCRYPTED_OR_PATCHED:
            raise ValueError(f"{quoted(name)} is marked as encrypted")
        members.append(Member(name, method, packed, size, offset, crc))
    if at != len(directory) or len(members) != count:
        raise ValueError("its directory does not have the members that it claims")
    return members


def members_of(file: RandomAccess, label: str) -> list[Member]:
    try:
        return _members(file)
    except struct.error:
        raise _damaged(label, "its directory is cut short") from None
    except ValueError as error:
        raise _damaged(label, str(error)) from None


def data_offset(file: RandomAccess, member: Member | zipfile.ZipInfo, label: str) -> int:
    """Where a member's bytes start, which only its local header tells."""
    if 0 <= member.header_offset <= file.size - 30:
        magic, name, extra = struct.unpack("<4s22xHH", file.read(member.header_offset, 30))
        offset: int = member.header_offset + 30 + name + extra
        if magic == b"PK\3\4" and offset + member.compress_size <= file.size:
            return offset
    raise FormatError(f"{label}: its member {quoted(member.filename)} is damaged. Download the file again.")


class TorchArchive:
    """What `torch.save` writes: a pickle, a member for each storage, and a few small records."""

    def __init__(self, file: RandomAccess, label: str, listed: list[Member] | None = None) -> None:
        """`listed` saves reading the directory again."""
        self._file = file
        self._label = label
        #: By their paths in the one folder that holds them all. They are in lower case, as torch disregards case.
        self.members: dict[str, Member] = {}
        listed = listed or members_of(file, label)
        folder = listed[0].filename.partition("/")[0] + "/" if listed else ""
        for member in listed:
            name = member.filename.removeprefix(folder).lower()
            if not (member.filename.startswith(folder) and name.isprintable()):
                raise _damaged(label, f"torch would not take a member named {quoted(member.filename)}")
            if self.members.setdefault(name, member) is not member:
                raise _damaged(label, "two of its members have one name")
        self.is_big_endian = self._byte_order() == b"big"

    def _byte_order(self) -> bytes:
        """It also checks the other records, since torch loads nothing unless it can read them."""
        records = {name: self.read(name) for name in _RECORDS if name in self.members}
        version = records.get(".data/version", records.get("version", b"")).strip()
        if not (version.isdigit() and len(version) < 9 and int(version) in _VERSIONS):
            raise _damaged(self._label, "it has no version that torch reads")
        if not records.get(".storage_alignment", b"64").isdigit():
            raise _damaged(self._label, "its alignment is no number")
        if not records.get(".data/serialization_id", b"").isascii():
            raise _damaged(self._label, "its id is no text")
        order = records.get("byteorder", b"little")
        if order not in (b"little", b"big"):
            raise _damaged(self._label, "its byte order is neither little nor big")
        return order

    def member(self, name: str) -> Member:
        if name not in self.members:
            raise _damaged(self._label, f"it lacks {quoted(name)}")
        return self.members[name]

    def offset(self, name: str) -> int:
        return data_offset(self._file, self.member(name), self._label)

    def read(self, name: str, limit: int = MAX_TEXT) -> bytes:
        """A member's content, unpacked and checked."""
        member = self.member(name)
        check_size(member.file_size, self._label, limit)
        data = self._file.read(self.offset(name), member.compress_size)
        if member.compress_type == zipfile.ZIP_DEFLATED:
            try:
                data = zlib.decompressobj(-zlib.MAX_WBITS).decompress(data, member.file_size + 1)
            except (zlib.error, OverflowError):
                raise _damaged(self._label, f"{quoted(name)} can't be unpacked") from None
        elif member.compress_type != zipfile.ZIP_STORED:
            raise _damaged(self._label, f"{quoted(name)} is compressed in a way that torch does not read")
        # torch can be told to write 0 in place of each checksum.
        if len(data) != member.file_size or member.CRC not in (0, zlib.crc32(data)):
            raise _damaged(self._label, f"{quoted(name)} does not match its checksum")
        return data
