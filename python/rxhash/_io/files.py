"""Files that can be read at any offset, and their adapters to and from file objects."""

from __future__ import annotations

import errno
import io
import os
import threading
from typing import TYPE_CHECKING, BinaryIO, Protocol, cast

from .._errors import FormatError
from .reader import Reader

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer


class ByteRanges(Protocol):
    def read(self, offset: int, len: int, /) -> bytes | memoryview:
        """Exactly these bytes."""


class RandomAccess(Protocol):
    """A local or remote file."""

    @property
    def size(self) -> int: ...

    def read(self, offset: int, len: int, /) -> bytes:
        """Exactly these bytes."""

    def check_unchanged(self) -> None:
        """Fail if the file is no longer as it was when it was opened."""


class FileObject:
    """A caller's file object that can seek, from where it stood when it was given."""

    def __init__(self, file: BinaryIO, label: str) -> None:
        self._file, self._label, self._origin = file, label, file.tell()
        self.size: int = file.seek(0, io.SEEK_END) - self._origin
        self.rewind()
        self._lock, self._stamp = threading.Lock(), self._times()

    @staticmethod
    def of(file: object, label: str) -> FileObject | None:
        # Only where seeking is known to be cheap: a gzip or network file may do it by reading.
        is_plain = isinstance(file, io.BytesIO) or isinstance(getattr(file, "raw", file), io.FileIO)
        binary = cast(BinaryIO, file)
        return FileObject(binary, label) if is_plain and binary.seekable() else None

    def _times(self) -> tuple[int, int, int] | None:
        if isinstance(self._file, io.BytesIO):
            return None
        found = os.fstat(self._file.fileno())
        return found.st_size, found.st_mtime_ns, found.st_ctime_ns

    def rewind(self) -> None:
        self._file.seek(self._origin)

    def read(self, offset: int, len: int, /) -> bytes:
        with self._lock:
            position = self._file.tell()
            self._file.seek(self._origin + offset)
            data = Reader(self._file, self._label).read(len)
            self._file.seek(position)
        self.check_unchanged()
        return data

    def check_unchanged(self) -> None:
        if self._times() != self._stamp:
            raise FormatError(
                f"{self._label}: the file changed while it was being read. Wait until the program that "
                "writes it has finished, and try again."
            )


class _Raw(io.RawIOBase):
    """The least that `io.BufferedReader` needs in order to make a file object of a `RandomAccess`."""

    def __init__(self, file: RandomAccess) -> None:
        self._file, self._position = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        position = offset + (0, self._position, self._file.size)[whence]
        if position < 0:
            raise OSError(errno.EINVAL, "Seek to before the start of the file")
        self._position = position
        return position

    def readinto(self, buffer: WriteableBuffer) -> int:
        out = memoryview(buffer).cast("B")
        count = max(0, min(len(out), self._file.size - self._position, 16 << 20))
        out[:count] = self._file.read(self._position, count) if count else b""
        self._position += count
        return count


def open_seekable(file: RandomAccess) -> io.BufferedReader:
    return io.BufferedReader(_Raw(file), 1 << 16)
