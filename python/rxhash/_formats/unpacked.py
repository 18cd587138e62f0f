"""A tar archive as a folder whose files can be read in any order, which `whole=True` and `.nemo` files need."""

from __future__ import annotations

import contextlib

from .._base.text import quoted
from .._errors import FormatError
from .._io.files import ByteRanges, Reader, open_seekable
from .._io.folders import ListedFolder
from .._io.inputs import Input
from .._io.spool import Spool
from .._io.tar import GZIP_MAGIC, members


class PackedFile:
    """One member of the archive."""

    def __init__(self, archive: Input, data: ByteRanges, offset: int, size: int, label: str) -> None:
        self._archive, self._data, self._offset, self.size, self._label = archive, data, offset, size, label

    def read(self, offset: int, len: int, /) -> bytes:
        if not 0 <= offset <= self.size - len:
            raise FormatError(f"{self._label}: it is truncated. Save and pack it again.")
        return bytes(self._data.read(self._offset + offset, len))

    def check_unchanged(self) -> None:
        self._archive.check_unchanged()


class Unpacked(ListedFolder):
    """A plain archive on this machine is read in place. Any other is copied to a temporary file."""

    def __init__(self, archive: Input) -> None:
        self._label, self._members = archive.label, dict[str, PackedFile | None]()
        spool = archive.resources.enter_context(contextlib.closing(Spool()))
        file = None if archive.background or archive.start().startswith(GZIP_MAGIC) else archive.file
        archive.expect_whole_read()
        for path, body in members(archive.reader):
            if body is None:
                self._members[path] = None
                continue
            size, read = body.size or 0, body.read
            if file is None:
                offset = spool.add(lambda _, count: read(count), size, body.label)  # noqa: B023 - It runs now.
            else:
                offset = archive.reader.position
            self._members[path] = PackedFile(archive, file or spool, offset, size, body.label)
        super().__init__(self._members)

    def label(self, path: str = "") -> str:
        is_member = path and not path.endswith("/")
        return f"{self._label}, member {quoted(path)}" if is_member else self._label

    def open(self, path: str) -> Input:
        if (member := self._members[path]) is None:
            raise FormatError(
                f"{self.label(path)}: it is a link or a sparse file. Pack it with `tar -h --hard-dereference`."
            )
        return Input(path, Reader(open_seekable(member), self.label(path), member.size), member)
