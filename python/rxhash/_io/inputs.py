"""The one interface to a file's bytes, wherever they come from, and the one read-ahead."""

from __future__ import annotations

import functools
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Self, TypeVar

from .. import _native
from .._base.closing import Closing
from .._base.parsing import MAX_TEXT
from .._base.text import label_of, refuse_address
from .._errors import TransferError
from .files import RandomAccess, Reader
from .local import LazyFile, refuse_broken_link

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
