"""Gives quick access at any offset to bytes that are cheap to read only from front to back."""

from __future__ import annotations

import tempfile
import threading
from collections.abc import Callable
from typing import TypeAlias

from .._errors import FormatError

#: Gives exactly the bytes of an offset and a length.
ReadRange: TypeAlias = Callable[[int, int], bytes]

IN_MEMORY = 16 << 20
_STEP = 4 << 20


class Spool:
    """Holds copies: in memory while they are small, and then in one temporary file that has no name."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(IN_MEMORY)  # noqa: SIM115 - `close` closes it.
        self._lock, self._size = threading.Lock(), 0

    def close(self) -> None:
        self._file.close()

    def add(self, read: ReadRange, size: int, label: str) -> int:
        """Copy `size` bytes, and return the offset of the copy."""
        with self._lock:
            origin = self._file.seek(self._size)
            for offset in range(0, size, _STEP):
                piece = read(offset, min(_STEP, size - offset))
                try:
                    self._file.write(piece)
                    self._file.flush()
                except OSError as error:
                    raise FormatError(
                        f"{label}: reading it out of order takes a temporary file of {size:,} bytes, which "
                        f"can't be written ({error.strerror}). Set TMPDIR to a folder with room."
                    ) from None
            self._size += size
            return origin

    def read(self, offset: int, length: int) -> bytes:
        with self._lock:
            self._file.seek(offset)
            return self._file.read(length)


class Spooled:
    """Reads from the source until that has cost `patience` passes over it, and from a copy after that.

    A digest takes one pass and so makes no copy, and reads in any order take linear time.
    """

    def __init__(self, read: ReadRange, size: int, spool: Spool, label: str, patience: int = 4) -> None:
        self._source, self._size, self._spool, self._label = read, size, spool, label
        self._lock, self._position, self._budget = threading.Lock(), 0, patience * size
        self._origin: int | None = None

    def read(self, offset: int, length: int, /) -> bytes:
        with self._lock:
            if self._origin is None:
                # The source passes over whatever is skipped, and starts again in order to go back.
                self._budget -= offset + length - (self._position if offset >= self._position else 0)
                if self._budget >= 0:
                    self._position = offset + length
                    return self._source(offset, length)
                self._origin = self._spool.add(self._source, self._size, self._label)
            return self._spool.read(self._origin + offset, length)
