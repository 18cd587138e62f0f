"""A safetensors file that is digested as it arrives, through a window of bounded size."""

from __future__ import annotations

import bisect
import contextlib
import functools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from .. import _native
from .._errors import FormatError
from .._work import Work
from .base import Group, RandomAccess, Tensor
from .formats import report_warnings
from .reader import MAX_TRAILING, Reader
from .staging import Copier

#: Small enough to stay in the cache between being read and being hashed.
WINDOW = 1 << 20
RING = 6


class Window:
    """The part of a file that is in memory, and the means to read any other part, if there are any."""

    def __init__(self, file: RandomAccess | None) -> None:
        self.file = file
        self.offset, self.data = 0, memoryview(b"")
        self.copier = Copier()


class StreamedTensor(Tensor):
    __slots__ = ("offset", "window")

    def __init__(
        self, name: str, dtype: str, shape: tuple[int, ...], nbytes: int, offset: int, window: Window
    ) -> None:
        super().__init__(name, dtype, shape, nbytes)
        self.offset, self.window = offset, window

    def read(self, start: int, stop: int) -> memoryview:
        window = self.window
        first = self.offset + start - window.offset
        if start == stop or 0 <= first <= len(window.data) - (stop - start):
            return window.data[first : first + stop - start]
        assert window.file is not None, "a stream was read outside its window"
        return memoryview(window.file.read(self.offset + start, stop - start))

    def copier(self) -> Copier:
        return self.window.copier


def read_header(reader: Reader, lenient: bool, tap: Callable[[bytes], object] = len) -> _native.Header:
    length = _native.Header.json_length(reader.peek(_native.PROBE), reader.label)
    tap(reader.read(8))
    tap(text := reader.read(length))
    header = _native.Header.parse(text, length, lenient, reader.label)
    if reader.size is not None:
        header.check_size(reader.size, reader.label)
    report_warnings(header, reader.label)
    return header


class StreamedFile(Group):
    """`tap`, if given, sees the bytes before and after the data. `file` allows reading it again."""

    def __init__(
        self,
        reader: Reader,
        lenient: bool,
        file: RandomAccess | None = None,
        tap: Callable[[bytes | memoryview], object] | None = None,
    ) -> None:
        self.reader, self.lenient, self.tap = reader, lenient, tap
        reader.notices_cuts = True  # The header gives the file's length.
        self.header, self.window = read_header(reader, lenient, tap or len), Window(file)
        self.stored = [StreamedTensor(*entry, self.window) for entry in self.header.entries()]
        super().__init__(list(self.stored))
        #: Each is called with every window while the tensors can read from it, and returns a job
        #: to be run beside the hashing.
        self.stages: list[Callable[[memoryview], Callable[[], object]]] = []

    def _windows(self, offsets: list[int]) -> Iterator[tuple[int, int]]:
        start, end = self.header.data_start, self.header.data_start + self.header.data_len
        while start < end:
            stop = min(start + WINDOW, end)
            if stop < end:  # Cut at a leaf of the tensor there, which is also between its elements.
                stop -= (stop - offsets[bisect.bisect_right(offsets, stop) - 1]) % _native.LEAF
            yield start, stop
            start = stop

    def feed(self, hasher: _native.Hasher, tensors: Sequence[Tensor], serial: bool, work: Work) -> None:
        offsets = [tensor.offset for tensor in self.stored]
        users: dict[Tensor, list[tuple[int, Tensor]]] = {}
        for slot, tensor in enumerate(tensors):
            users.setdefault(tensor.root, []).append((slot, tensor))

        def pieces(start: int, stop: int) -> Iterator[tuple[int, memoryview]]:
            for root in self.stored[
                bisect.bisect_right(offsets, start) - 1 : bisect.bisect_left(offsets, stop)
            ]:
                first, last = max(start - root.offset, 0), min(stop - root.offset, root.nbytes)
                for slot, tensor in users.get(root, ()):
                    yield slot, tensor.read(tensor.position(first), tensor.position(last))

        def hashing(data: memoryview) -> Callable[[], object]:
            spans = list(pieces(self.window.offset, self.window.offset + len(data)))
            return functools.partial(hasher.update, spans, (max(work.threads - len(self.stages), 1), None))

        def settle(jobs: list[Future[Any]]) -> None:
            hashed, *_ = (job.result() for job in jobs)
            work.advance(hashed)

        # The stream is read on the caller's thread, where Ctrl-C can interrupt a read that blocks.
        # Each stage has a thread, whose queue runs a few windows deep so that it never has to sleep.
        ring: deque[tuple[bytearray, list[Future[Any]]]] = deque()
        with contextlib.ExitStack() as stack:
            stages = [
                (stage, stack.enter_context(ThreadPoolExecutor(1))) for stage in (hashing, *self.stages)
            ]
            for start, stop in self._windows(offsets):
                if len(ring) < RING:
                    buffer = bytearray(min(WINDOW, self.header.data_len))
                else:
                    buffer, jobs = ring.popleft()
                    settle(jobs)
                data = memoryview(buffer)[: stop - start]
                if self.reader.readinto(data) < len(data):
                    break
                self.window.offset, self.window.data = start, data
                ring.append((buffer, [thread.submit(stage(data)) for stage, thread in stages]))
            for _, jobs in ring:
                settle(jobs)
        self.window.data = memoryview(b"")
        self._check_end()

    def _check_end(self) -> None:
        end = self.header.data_start + self.header.data_len
        is_finite = self.reader.size is not None or self.window.file is not None

        def trailing(piece: bytes) -> None:
            if self.tap:
                self.tap(piece)
            if self.reader.position - end > MAX_TRAILING and not (self.lenient and is_finite):
                remedy = "pass" if is_finite else "save the stream to a file, and pass"
                raise FormatError(
                    f"{self.reader.label}: more than {MAX_TRAILING >> 20} MiB of data follow the last "
                    f"tensor. The tensors are intact: {remedy} lenient=True (--lenient) to digest them."
                )

        self.reader.drain(trailing)
        if self.reader.position != self.reader.size:
            self.header.check_size(self.reader.position, self.reader.label)
            report_warnings(self.header, self.reader.label)
