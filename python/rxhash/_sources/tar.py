"""Walks a tar stream. `tarfile` takes a cut or damaged archive for one that has ended; this doesn't."""

from __future__ import annotations

import gzip
import re
import tarfile
import zlib
from collections.abc import Iterator

from .._errors import FormatError
from .._text import first_line, quoted
from .reader import Reader

BLOCK = 512
MAX_MEMBERS = 100_000
MAX_EXTENDED_HEADER = 1 << 20


def _damaged(label: str, cause: str) -> FormatError:
    return FormatError(f"{label}: the archive is truncated or damaged ({cause}). Download or pack it again.")


class _Gunzip:
    def __init__(self, reader: Reader) -> None:
        self._file, self._label = gzip.GzipFile(fileobj=reader, mode="rb"), reader.label  # type: ignore[call-overload]

    def read(self, most: int) -> bytes:
        try:
            return bytes(self._file.read(most))
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise _damaged(self._label, first_line(error)) from None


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

    limit = archive.position + (64 << 20)
    archive.drain(only_zeros)  # Which also makes gzip check its CRC.


def members(archive: Reader) -> Iterator[tuple[str, Reader | None]]:
    """Each file's path and bytes. A link or a sparse file comes with no bytes."""
    label, seen = archive.label, set()
    if archive.peek(2) == b"\x1f\x8b":
        archive = Reader(_Gunzip(archive), label)
    extended: dict[bytes, bytes] = {}
    for _ in range(MAX_MEMBERS):
        block = archive.read(BLOCK)
        if block == bytes(BLOCK):
            return _check_end(archive)
        try:
            info = tarfile.TarInfo.frombuf(block, "utf-8", "replace")
            size = int(extended.get(b"size", info.size))
        except (tarfile.HeaderError, ValueError) as error:
            raise _damaged(
                label, first_line(error) if len(block) == BLOCK else "it has no end marker"
            ) from None
        is_header = info.type in (b"x", b"g", b"L", b"K")
        if size < 0 or (is_header and size > MAX_EXTENDED_HEADER):
            raise _damaged(label, "a header gives an impossible size")
        name = extended[b"path"].decode(errors="replace") if b"path" in extended else info.name
        name = "/".join(part for part in name.split("/") if part not in ("", "."))
        body = Reader(_Member(archive, name, size), f"{label}, member {quoted(name)}", size)
        if info.type == b"x":
            extended |= _pax_fields(body.read(size), label)
        elif info.type == b"L":
            extended[b"path"] = body.read(size).rstrip(b"\0")
        elif not is_header:
            is_sparse = info.issparse() or any(key.startswith(b"GNU.sparse") for key in extended)
            name = extended.get(b"GNU.sparse.name", name.encode()).decode(errors="replace")
            extended = {}
            # macOS stores a file's attributes as another file, named "._" and then its name.
            if not info.isdir() and not name.rpartition("/")[2].startswith("._"):
                if name in seen:
                    raise FormatError(f"{label}: it holds {quoted(name)} twice. Pack it again.")
                seen.add(name)
                yield name, body if info.isreg() and not is_sparse else None
        body.drain()
        archive.read(-size % BLOCK)
    raise FormatError(f"{label}: it has more than {MAX_MEMBERS:,} members. Unpack it, and give the folder.")


def require_bytes(label: str, name: str, body: Reader | None) -> Reader:
    if body is None:
        raise FormatError(
            f"{label}: its member {quoted(name)} is a link or a sparse file. Pack it with `tar -h`, "
            "or unpack it."
        )
    return body
