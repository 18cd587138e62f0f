"""A byte stream that is read once, from front to back."""

from __future__ import annotations

import io
from collections.abc import Callable
from typing import BinaryIO, cast

from .._base.parsing import check_size
from .._errors import FormatError, TransferError, WrongTypeError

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
