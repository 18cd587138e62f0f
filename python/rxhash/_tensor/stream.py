"""Tensors that arrive once, in the order of their file, through a window of bounded size."""

from __future__ import annotations

import bisect
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import TypeAlias

from .. import _native
from .._io.files import ByteRanges
from .._io.inputs import RANGE, REQUESTS, Input
from .base import Access, Tensor
from .stored import FileTensor
from .views import origin_of

#: Small enough to stay in the cache between being read and being hashed.
WINDOW = 1 << 20

#: Is called with each window's bytes, and returns a job that runs beside the hashing of them.
Stage: TypeAlias = Callable[[memoryview], Callable[[], object]]


class Window:
    """The part of a file that is in memory, and the means to read any other part, if there are any."""

    def __init__(self, file: ByteRanges | None) -> None:
        self.file = file
        self.offset, self.data = 0, memoryview(b"")

    def read(self, offset: int, len: int, /) -> bytes | memoryview:
        first = offset - self.offset
        if not len or 0 <= first <= self.data.nbytes - len:
            return self.data[first : first + len]
        assert self.file is not None, "a stream was read outside its window"
        return self.file.read(offset, len)


class Stream:
    """The data of a file whose reader stands at the end of its header. Only padding lies between the tensors."""

    def __init__(
        self,
        opened: Input,
        entries: Iterable[tuple[str, str, tuple[int, ...], int, int]],
        check_end: Callable[[], None],
    ) -> None:
        """Each entry is a name, dtype, shape, length and offset. `check_end` is called after the last byte."""
        self._input, self._check_end, self.window = opened, check_end, Window(opened.file)
        access = Access(RANGE, REQUESTS, opened.background) if opened.background else None
        self.tensors = [FileTensor(*entry, self.window, access) for entry in entries]
        self._offsets = [tensor.offset for tensor in self.tensors]
        self.nbytes = sum(tensor.nbytes for tensor in self.tensors)
        self.stages: list[Stage] = []
        #: How many files of its store are read at the same time.
        self.sharing = 1

    def is_worth_reading_whole(self, wanted: Iterable[Tensor]) -> bool:
        """A whole file takes fewer requests and can be checked against the hub, but a few tensors are quicker."""
        if not self._input.background:
            return True
        origins = set(map(origin_of, wanted))
        return (
            2 * sum(tensor.nbytes for tensor in self.tensors if origin_of(tensor) in origins) >= self.nbytes
        )

    def in_window(self) -> Iterator[tuple[FileTensor, int, int]]:
        """Each tensor that the window shows a part of, and the range of its bytes that this is."""
        start, stop = self.window.offset, self.window.offset + self.window.data.nbytes
        first = max(bisect.bisect_right(self._offsets, start) - 1, 0)  # Padding may precede the first tensor.
        last = bisect.bisect_left(self._offsets, stop)
        for tensor in self.tensors[first:last]:
            if start - tensor.offset <= tensor.nbytes:  # Otherwise the window starts in the padding after it.
                yield tensor, max(start - tensor.offset, 0), min(stop - tensor.offset, tensor.nbytes)

    def windows(self, buffers: int) -> Iterator[memoryview]:
        """Move the window over the data. Its bytes stay valid until `buffers` more windows have been taken."""
        self._input.expect_whole_read(self.sharing)
        start = self._input.reader.position
        end = self.tensors[-1].offset + self.tensors[-1].nbytes if self.nbytes else start
        size, ring = min(WINDOW, end - start), deque[bytearray]()
        while start < end:
            stop = min(start + WINDOW, end)
            if stop < end:  # It is cut at a leaf of the tensor there, which is also between its elements.
                stop -= (stop - self._offsets[bisect.bisect_right(self._offsets, stop) - 1]) % _native.LEAF
            ring.append(ring.popleft() if len(ring) == buffers else bytearray(size))
            data = memoryview(ring[-1])[: stop - start]
            if self._input.reader.readinto(data) < data.nbytes:
                break  # The check of the end says by how much the file is short.
            self.window.offset, self.window.data = start, data
            yield data
            start = stop
        self.window.data = memoryview(b"")
        self._check_end()
