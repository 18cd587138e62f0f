"""The one interface to a file's bytes, wherever they come from."""

from __future__ import annotations

from collections.abc import Iterator

from .. import _native
from .._base.closing import Closing
from .._base.parsing import MAX_TEXT
from .._base.places import refuse_address
from .._base.text import label_of
from .._errors import TransferError
from .files import RandomAccess
from .local import LazyFile, refuse_broken_link
from .read_ahead import Background
from .reader import Reader

#: The size of a request for a range of a remote file, and how many are under way at once.
RANGE, REQUESTS = 16 << 20, 8
_FIRST_RANGE = 128 << 10


class Input(Closing):
    """One file. `reader` gives its bytes once, and `file` gives any range of them, where that is possible."""

    def __init__(self, name: str, reader: Reader, file: RandomAccess | None = None) -> None:
        super().__init__()
        #: Its path, which tells its suffix. Messages use `label`, which holds no secret.
        self.name = name
        self.reader, self.file, self.label = reader, file, reader.label
        #: For a file in a store, the threads on which several of its ranges can be fetched at once.
        self.background: Background | None = None

    def start(self) -> bytes:
        """The first bytes, by which its format is recognised."""
        if isinstance(self.file, _native.File):
            return self.file.read(0, min(self.file.size, _native.PROBE))
        return self.reader.peek(_native.PROBE)

    def expect_whole_read(self, sharing: int = 1) -> None:
        """Say that `reader` will be read to its end, at the same time as `sharing - 1` others."""

    def read_whole(self, limit: int = MAX_TEXT, *, is_json: bool = False) -> bytes:
        """`is_json` says that the caller's parser would notice a download that was cut short."""
        self.reader.notices_cuts |= is_json
        return self.reader.read_small_file(limit)

    def check_unchanged(self) -> None:
        if self.file is not None:
            self.file.check_unchanged()


def local_input(path: str) -> Input:
    """A regular file. Anything else is refused, since reading it could wait for ever."""
    refuse_address(path)
    refuse_broken_link(path)
    file, stream = _native.File(path), LazyFile(path)
    opened = Input(path, Reader(stream, label_of(path), file.size), file)
    opened.resources.callback(stream.close)
    return opened


class StoreInput(Input):
    """A file in a store. It fetches only what is asked for, until it is told to expect a whole read."""

    def __init__(
        self, name: str, label: str, file: RandomAccess, background: Background, sha256: str | None = None
    ) -> None:
        """`sha256`, if the store gives one, is checked when the last byte has been read."""
        super().__init__(name, Reader(self, label, file.size), file)
        self.background = self._background = background
        self._file, self._sha256, self._state = file, sha256, _native.Sha256()
        self._fetched, self._piece = 0, memoryview(b"")
        self._coming: Iterator[bytes] | None = None

    def _fetch(self, start: int, most: int | None = None) -> bytes:
        return self._file.read(start, min(most or RANGE, self._file.size - start))

    def expect_whole_read(self, sharing: int = 1) -> None:
        starts = range(self._fetched, self._file.size, RANGE)
        self._coming = self._coming or self._background.map(self._fetch, starts, max(REQUESTS // sharing, 1))

    def read_whole(self, limit: int = MAX_TEXT, *, is_json: bool = False) -> bytes:
        data = super().read_whole(limit, is_json=is_json)
        self.check_unchanged()
        return data

    def _check_arrival(self, data: bytes) -> None:
        self._state.update(data)
        if self._fetched == self._file.size and self._state.hexdigest() != self._sha256:
            raise TransferError(
                f"{self.label}: what arrived has the SHA-256 {self._state.hexdigest()}, but the hub says "
                f"{self._sha256}. Try again, and check any proxy or mirror on the way."
            )

    def readinto(self, out: memoryview) -> int:
        if not self._piece and self._fetched < self._file.size:
            data = (
                next(self._coming)
                if self._coming
                else self._fetch(self._fetched, max(len(out), _FIRST_RANGE))
            )
            self._fetched, self._piece = self._fetched + len(data), memoryview(data)
            if self._sha256:
                self._check_arrival(data)
        count = min(len(out), len(self._piece))
        out[:count], self._piece = self._piece[:count], self._piece[count:]
        return count
