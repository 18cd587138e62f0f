"""Walks a tar stream, which may be packed with gzip, and refuses one that is cut or damaged.

`tarfile` decodes each header, but `TarFile` does not do the walking. It takes a damaged header for the
archive's end, passes over a malformed extended header, and reads extended headers and sparse maps of
any size. In some Python versions that rxhash supports, it also takes quadratic time over an extended
header, so that one well within our limit would hang it.
"""

from __future__ import annotations

import re
import tarfile
import zlib
from collections.abc import Iterator

from .._base.text import first_line, quoted
from .._errors import FormatError
from .inputs import MAX_TRAILING, Reader

BLOCK = 512
GZIP_MAGIC = b"\x1f\x8b"
MAX_MEMBERS = 100_000
MAX_EXTENDED_HEADER = 1 << 20


def _damaged(label: str, cause: str) -> FormatError:
    return FormatError(f"{label}: the archive is truncated or damaged ({cause}). Download or pack it again.")


class Gunzip:
    """Unpacks a gzip stream.

    `gzip.GzipFile` would read endless padding or empty members for ever. A limit around it is not enough,
    since it skips padding one byte at a time, and so takes many seconds to reach `MAX_TRAILING`.
    """

    def __init__(self, packed: Reader) -> None:
        packed.notices_cuts = True  # A member ends with its CRC and its length.
        self._packed, self._state, self._input = packed, zlib.decompressobj(31), b""

    def read(self, most: int) -> bytes:
        label, limit = self._packed.label, self._packed.position + MAX_TRAILING
        while self._packed.position <= limit:
            given = self._input or self._packed.read(1 << 16)
            if self._state.eof:
                if not given:
                    return b""
                # Zeros may pad the stream, and another member may follow.
                self._input = given.lstrip(b"\0")
                if self._input:
                    self._state = zlib.decompressobj(31)
                continue
            try:
                data = self._state.decompress(given, most)
            except zlib.error as error:
                raise _damaged(label, first_line(error)) from None
            self._input = self._state.unused_data if self._state.eof else self._state.unconsumed_tail
            if data:
                return data
            if not given and not self._state.eof:
                raise _damaged(label, "its compressed data ends early")
        raise _damaged(label, "data follows its end marker")


class _Member:
    def __init__(self, archive: Reader, name: str, size: int) -> None:
        self._archive, self._name, self._left = archive, name, size

    def readinto(self, out: memoryview) -> int:
        wanted = min(len(out), self._left)
        if self._archive.readinto(out[:wanted]) < wanted:
            raise _damaged(self._archive.label, f"it ends inside {quoted(self._name)}")
        self._left -= wanted
        return wanted


def _pax_fields(data: bytes, label: str) -> dict[bytes, bytes]:
    fields, at = {}, 0
    while at < len(data) and data[at]:
        match = re.compile(rb"(\d{1,9}) ([^=]{1,255})=").match(data, at)
        if not match or at + int(match[1]) <= match.end():
            raise _damaged(label, "an extended header is malformed")
        at += int(match[1])
        fields[match[2]] = data[match.end() : at - 1]
    return fields


def _check_end(archive: Reader) -> None:
    def only_zeros(piece: bytes) -> None:
        if piece.strip(b"\0") or archive.position > limit:
            raise _damaged(archive.label, "data follows its end marker")

    limit = archive.position + MAX_TRAILING
    archive.drain(only_zeros)  # Which also makes gzip check its CRC.


def _body(archive: Reader, name: str, size: int) -> Reader:
    if size < 0:
        raise _damaged(archive.label, "a header gives an impossible size")
    return Reader(_Member(archive, name, size), f"{archive.label}, member {quoted(name)}", size)


def _next_member(archive: Reader) -> tuple[tarfile.TarInfo, dict[bytes, bytes]] | None:
    """A member's header, and the fields of the extended headers before it. None at the end marker."""
    extended: dict[bytes, bytes] = {}
    # The extended headers of one member share the limit, with room for a block or two around each.
    limit = archive.position + MAX_EXTENDED_HEADER + 8 * BLOCK
    while (block := archive.read(BLOCK)) != bytes(BLOCK):
        try:
            info = tarfile.TarInfo.frombuf(block, "utf-8", "replace")
            if info.type not in (b"x", b"g", b"L", b"K"):
                info.size = int(extended.get(b"size", info.size))
                return info, extended
        except (tarfile.HeaderError, ValueError) as error:
            cause = first_line(error) if len(block) == BLOCK else "it has no end marker"
            raise _damaged(archive.label, cause) from None
        if info.size > min(MAX_EXTENDED_HEADER, limit - archive.position):
            raise _damaged(archive.label, "a header gives an impossible size")
        data = _body(archive, info.name, info.size).read(info.size)
        archive.read(-info.size % BLOCK)
        if info.type == b"x":
            extended |= _pax_fields(data, archive.label)
        elif info.type == b"L":
            extended[b"path"] = data.rstrip(b"\0")
    return None


def _require_tar(unpacked: Reader) -> None:
    """gzip also holds single files, which must not be called damaged archives."""
    block = unpacked.peek(BLOCK)
    if block[257:262] == b"ustar" or not any(block):
        return
    try:
        tarfile.TarInfo.frombuf(block, "utf-8", "replace")
    except (tarfile.HeaderError, ValueError):
        raise FormatError(
            f"{unpacked.label}: it is gzip-compressed data, and no tar archive. Decompress it first. "
            "Safetensors can also be piped in: `gzip -dc FILE | rxhash hash -`."
        ) from None


def members(archive: Reader) -> Iterator[tuple[str, Reader | None]]:
    """Each file's path and bytes. A link or a sparse file comes with no bytes."""
    label, seen, count = archive.label, set(), 0
    archive.notices_cuts = True  # An archive has an end marker.
    if archive.peek(2) == GZIP_MAGIC:
        archive = Reader(Gunzip(archive), label)
        _require_tar(archive)
    while member := _next_member(archive):
        if (count := count + 1) > MAX_MEMBERS:
            raise FormatError(
                f"{label}: it has more than {MAX_MEMBERS:,} members. Unpack it, and give the folder."
            )
        info, extended = member
        stated = extended.get(b"GNU.sparse.name", extended.get(b"path"))
        name = info.name if stated is None else stated.decode(errors="replace")
        name = "/".join(part for part in name.split("/") if part not in ("", "."))
        body = _body(archive, name, info.size)
        is_sparse = info.issparse() or any(key.startswith(b"GNU.sparse") for key in extended)
        # macOS stores a file's attributes as another file, named "._" and then its name.
        if not info.isdir() and not name.rpartition("/")[2].startswith("._"):
            if name in seen:
                raise FormatError(f"{label}: it holds {quoted(name)} twice. Pack it again.")
            seen.add(name)
            yield name, body if info.isreg() and not is_sparse else None
        body.drain()
        archive.read(-info.size % BLOCK)
    _check_end(archive)


def require_bytes(label: str, name: str, body: Reader | None) -> Reader:
    if body is None:
        raise FormatError(
            f"{label}: its member {quoted(name)} is a link or a sparse file. Pack it with `tar -h`, "
            "or unpack it."
        )
    return body
