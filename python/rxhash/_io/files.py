"""The two ways to read a file's bytes: once from front to back, or at any offset."""

from __future__ import annotations

import errno
import io
import os
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, BinaryIO, Protocol, cast

from .._base.parsing import check_size
from .._errors import FormatError, TransferError, WrongTypeError

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer


# A byte stream that is read once, from front to back.

STEP = 1 << 20
#: How much may follow the end of a file or archive in a stream. An endless stream must end too.
MAX_TRAILING = 64 << 20


class UnprovedEndError(TransferError):
    """A stream has ended, and can't tell whether it was cut. It raises this at each further read."""


class Reader:
    """Wraps any object with `readinto` or `read`, whose reads may be short."""

    def __init__(self, stream: object, label: str, size: int | None = None, start: bytes = b"") -> None:
        """`start` is what has already been read from the stream."""
        if isinstance(stream, io.TextIOBase):
            raise WrongTypeError(f"{label}: it is open in text mode. Open it with mode 'rb'.")
        self.label = label
        #: The length, where it is known beforehand.
        self.size = size
        self.position = 0
        #: Set by a caller who reads a format that shows its own end, and so would notice a cut.
        self.notices_cuts = False
        self._stream, self._ahead = cast(BinaryIO, stream), start
        # A subclass of `RawIOBase` that defines only `read` inherits a `readinto` that always fails.
        inherited = getattr(type(stream), "readinto", None) is io.RawIOBase.readinto
        self._readinto: Callable[[memoryview], int | None] | None = (
            None if inherited else getattr(stream, "readinto", None)
        )

    def _read_once(self, out: memoryview) -> int:
        if self._readinto:
            count = self._readinto(out)
        elif isinstance(data := self._stream.read(len(out)), str):
            raise WrongTypeError(f"{self.label}: it gives text. Open it with mode 'rb'.")
        elif count := None if data is None else len(data):
            out[:count] = data
        if count is None:
            raise FormatError(
                f"{self.label}: the stream is non-blocking, and had no data ready. Make it blocking."
            )
        return count

    def _fill(self, out: memoryview, needs_proof: bool) -> int:
        filled = min(len(out), len(self._ahead))
        out[:filled], self._ahead = self._ahead[:filled], self._ahead[filled:]
        try:
            while filled < len(out) and (count := self._read_once(out[filled:])):
                filled += count
        except UnprovedEndError:
            if needs_proof:
                raise
        return filled

    def readinto(self, out: memoryview) -> int:
        """Fill `out`, unless the stream ends first."""
        filled = self._fill(out, needs_proof=not self.notices_cuts)
        self.position += filled
        return filled

    def read(self, most: int) -> bytes:
        """Up to `most` bytes. Memory follows what arrives, not what was asked for."""
        pieces = []
        while most > 0:
            piece = memoryview(bytearray(min(most, STEP)))
            count = self.readinto(piece)
            pieces.append(piece[:count])
            most = most - count if count == len(piece) else 0
        return b"".join(pieces)

    def peek(self, most: int) -> bytes:
        """The next few bytes, which stay to be read."""
        out = memoryview(bytearray(most))
        data = bytes(out[: self._fill(out, needs_proof=False)])
        self._ahead = data + self._ahead
        return data

    def read_small_file(self, limit: int) -> bytes:
        check_size(self.size or 0, self.label, limit)
        data = self.read(limit + 1)
        check_size(len(data), self.label, limit)
        return data

    def drain(self, watch: Callable[[bytes], object] = len) -> None:
        while piece := self.read(STEP):
            watch(piece)


# Files that can be read at any offset, and their adapters to and from file objects.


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
