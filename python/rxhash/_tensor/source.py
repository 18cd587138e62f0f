"""A source is whatever a user points at, opened. It gives its tensors in groups."""

from __future__ import annotations

import bisect
import contextlib
import copy
import enum
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import NamedTuple, TypeAlias

from .. import _native
from .._base.closing import Closing
from .._base.extras import Extra
from .._base.side_file import SideFile
from .._io.inputs import RANGE, REQUESTS, Background, ByteRanges, Input
from .base import Access, FileTensor, Tensor
from .views import origin_of

# Tensors that arrive once, in the order of their file, through a window of bounded size.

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


#: What messages call a source that is an iterable.
ITERABLE = "the iterable"


class Bulk(enum.IntEnum):
    """Which tensors a caller takes in columns, with no Python object for each. Each value includes those before."""

    NONE = 0
    FILES = 1
    #: Their addresses are checked only once, so none of the user's code may run until they have been read.
    LIVE = 2
    #: The local part of a sharded tensor, whose tag is its whole shape and the offsets of that part, if it has one.
    SHARDS = 3


class Group:
    """Tensors that can be read together, and what lies beside them."""

    def __init__(
        self,
        tensors: Iterable[Tensor] = (),
        buffers: Iterable[Tensor] = (),
        extras: Mapping[str, Extra] | None = None,
        aliases: dict[str, str] | None = None,
        columns: _native.Columns | None = None,
        stream: Stream | None = None,
    ) -> None:
        self.tensors = list(tensors)
        #: A module's non-persistent buffers.
        self.buffers = list(buffers)
        self.extras = dict(extras or {})
        #: Further names of its tensors. None if they are yet to be found, by the tensors' identities.
        self.aliases = aliases
        #: Further tensors, each of which is one range of bytes and is tied to no other. They can be used once.
        self.columns = columns
        #: Set if the tensors' bytes arrive once, in order.
        self.stream = stream
        #: For tensors on a GPU that a stream has set aside, it enters the queue in which they are to be read.
        self.queue: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext

    def with_tensors(self, tensors: Iterable[Tensor]) -> Group:
        twin = copy.copy(self)
        twin.tensors = list(tensors)
        twin.buffers = list(self.buffers)
        twin.extras = dict(self.extras)
        return twin

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors) + (self.columns.nbytes if self.columns else 0)

    def extend(self, other: Group) -> None:
        self.tensors += other.tensors
        self.buffers += other.buffers
        self.extras |= other.extras
        if self.columns is None:
            self.columns = other.columns
        elif other.columns is not None:
            self.columns.absorb(other.columns)
        if other.aliases:
            self.aliases = (self.aliases or {}) | other.aliases


class Reading(NamedTuple):
    """What decides which tensors a source has."""

    #: Names all that a Python object holds, given a label for errors. Formats that store objects need it.
    walk: Callable[[object, str], Group]
    variant: str | None = None
    lenient: bool = False
    #: List a module's tensors as a weight checker does, and not as its checkpoint would.
    as_checker: bool = False
    #: What is expected may be a manifest under any name. What is checked may not pose as weights.
    is_expected: bool = False
    #: Whether tensors are hashed on their GPU, so that a stream sets them aside there.
    on_device: bool = False
    #: Leave nothing outside the digest: no buffer, plain value or file.
    whole: bool = False
    #: Give a transformers or PEFT model the names and layout that `save_pretrained` would write.
    as_saved: bool = False


class Source(Closing):
    """One or more groups. Each is read in full before the next is asked for."""

    #: Whether its tensors can still be read after they have been digested.
    rereadable = True
    #: False if holding on to a tensor would keep its memory from being freed.
    keeps_tensors = True
    #: Whether it was opened to be read whole.
    is_whole = False
    #: Whether it is a folder of the kind that holds a model's settings beside its weights, so that it can lack one.
    is_model_folder = False

    def __init__(self, label: str, *groups: Group) -> None:
        super().__init__()
        self.label, self._groups = label, groups
        #: The threads on which several of its groups are best read at once, and how many.
        self.parallel: tuple[Background, int] | None = None
        #: The headers of its safetensors files.
        self.headers: list[_native.Header] = []
        #: The metadata of its GGUF file, or of the first part. A long array is only described.
        self.gguf_metadata: dict[str, object] | None = None
        #: The other files of its folder. An archive's are known once the last group has been read.
        self.side_files: dict[str, SideFile] = {}
        #: The origins of tensors that turned out not to belong, which are known by then too.
        self.dropped: set[Hashable] = set()

    def groups(self, bulk: Bulk = Bulk.NONE) -> Iterator[Group]:
        return iter(self._groups)

    def check_unchanged(self) -> None:
        """Fail if what was read can't be trusted. It is called when all groups have been read."""
