"""The one interface to a file's bytes, wherever they come from, and the one read-ahead.

Under it lie the two ways to read them: once from front to back, or at any offset.
"""

from __future__ import annotations

import errno
import functools
import io
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, BinaryIO, Protocol, Self, TypeVar, cast

from .. import _native
from .._base.closing import Closing
from .._base.parsing import MAX_TEXT, check_size
from .._base.text import label_of, refuse_address
from .._errors import FormatError, TransferError, WrongTypeError
from .local import LazyFile, refuse_broken_link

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


# The one read-ahead: a few jobs are kept under way while the oldest one's result is used.

T = TypeVar("T")
Item = TypeVar("Item")

#: How long to wait, in seconds, for threads whose connections have been closed. Ctrl-C must feel prompt.
_PATIENCE, _PATIENCE_ON_INTERRUPT = 60.0, 0.5


def ahead(started: Iterable[Callable[[], T]], depth: int) -> Iterator[T]:
    """The results of jobs, in order. Taking an item of `started` starts a job, and calling it waits for that.

    A job is started only once the result from `depth` jobs earlier has been used, so `depth` buffers
    can take turns.
    """
    under_way: deque[Callable[[], T]] = deque()
    for wait in started:
        under_way.append(wait)
        if len(under_way) == depth:
            yield under_way.popleft()()
    while under_way:
        yield under_way.popleft()()


class Background:
    """Threads for jobs that wait for a disk or the network. Leaving the `with` block waits for them all.

    An executor's threads would keep the process from exiting while a server is silent, and these don't.
    """

    def __init__(self) -> None:
        self._threads: set[threading.Thread] = set()

    def start(self, job: Callable[[], T]) -> Callable[..., T]:
        """Start the job, and return a function that waits for its result, and may be given a timeout."""
        from concurrent.futures import Future  # It loads logging, which a local digest should not wait for.

        future: Future[T] = Future()

        def run() -> None:
            try:
                future.set_result(job())
            except BaseException as error:
                future.set_exception(error)

        self._threads.difference_update([each for each in self._threads.copy() if not each.is_alive()])
        thread = threading.Thread(target=run, name="rxhash-fetch", daemon=True)
        thread.start()
        self._threads.add(thread)
        return future.result

    def map(self, job: Callable[[Item], T], items: Iterable[Item], depth: int) -> Iterator[T]:
        return ahead((self.start(functools.partial(job, item)) for item in items), depth)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        deadline = time.monotonic() + (_PATIENCE_ON_INTERRUPT if kind is KeyboardInterrupt else _PATIENCE)
        while self._threads:
            self._threads.pop().join(max(deadline - time.monotonic(), 0))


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
