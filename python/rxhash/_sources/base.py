"""What every source yields: groups of tensors, each of which can give any range of its bytes."""

from __future__ import annotations

import abc
import sys
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from .. import _native
from .._errors import FormatError
from .._extras import Extra, SideFile
from .._text import quoted

if TYPE_CHECKING:
    from .._work import Work
    from .staging import Copier

#: How much of a tensor is held in memory at a time when its values are looked at.
PIECE = 4 << 20
ZERO_3 = (
    "DeepSpeed's ZeRO-3 leaves such placeholders where it has sharded the parameters. "
    "Run the zero_to_fp32.py that lies in its checkpoint, and give the result."
)


class Tensor(abc.ABC):
    """A named tensor, wherever it lives. Its bytes are row-major and little-endian."""

    __slots__ = ("dtype", "name", "nbytes", "shape")

    #: Whether `strict` spells its dtype as NumPy does, and not as torch does.
    from_numpy = False
    #: Whether its span is a bare address, whose memory the caller's code could free.
    is_borrowed = False

    def __init__(self, name: str, dtype: str, shape: tuple[int, ...], nbytes: int) -> None:
        self.name = name
        self.dtype = dtype
        self.shape = shape
        self.nbytes = nbytes

    @abc.abstractmethod
    def read(self, start: int, stop: int) -> memoryview:
        """A range of its bytes. Both ends lie between elements."""

    def span(self, start: int, stop: int) -> _native.Span | None:
        """A range of its bytes that the core can read in place, if they are laid out so."""
        return None

    def copier(self) -> Copier:
        """What brings its bytes to the core when it has no span. Equal copiers share their batches."""
        from .staging import Copier

        return Copier()

    def part(self, name: str, axis: int, start: int, size: int | None) -> Tensor:
        """A range of one axis. With no size, the one index `start`, and the axis is dropped."""
        from .views import Part

        return Part(self, name, axis, start, size)

    def cast(self, dtype: str) -> Tensor:
        from .views import Cast

        return Cast(self, dtype)

    def before_cast(self) -> Tensor:
        return self

    @property
    def root(self) -> Tensor:
        """The stored tensor that it is a part or a cast of."""
        return self

    def position(self, offset: int) -> int:
        """How many of its bytes come from the first `offset` bytes of its root."""
        return offset

    def address(self) -> int | None:
        """Where it starts in memory, if it is of a kind that can be tied to another."""
        return None

    def view(self) -> Hashable:
        """Among tensors at one address, a key that is equal for the same view of one storage."""
        return id(self)


class Refused(Tensor):
    """A tensor that has no digest. That is an error only if the options don't leave it out."""

    __slots__ = ("cause", "label", "value")

    def __init__(self, name: str, cause: str, label: str = "", value: object = None) -> None:
        super().__init__(name, "", (), 0)
        self.cause, self.label, self.value = cause, label, value

    @property
    def error(self) -> FormatError:
        subject = f"Tensor {quoted(self.name)}" if self.name else "The tensor"
        return FormatError(f"{self.label}: " * bool(self.label) + f"{subject} {self.cause}")

    def read(self, start: int, stop: int) -> memoryview:
        raise self.error


def require_readable(tensors: Sequence[Tensor]) -> None:
    for tensor in tensors:
        if type(tensor) is Refused:
            raise tensor.error


class RandomAccess(Protocol):
    """A local or remote file."""

    @property
    def size(self) -> int: ...

    def read(self, offset: int, len: int, /) -> bytes:
        """Exactly these bytes. Fails if the file has changed."""

    def check_unchanged(self) -> None: ...


class BytesTensor(Tensor):
    """A tensor whose bytes are in a contiguous buffer."""

    __slots__ = ("data", "from_numpy")

    def __init__(
        self, name: str, dtype: str, shape: tuple[int, ...], data: memoryview, from_numpy: bool
    ) -> None:
        super().__init__(name, dtype, shape, data.nbytes)
        self.data = data
        self.from_numpy = from_numpy

    def read(self, start: int, stop: int) -> memoryview:
        return self.data[start:stop]

    def span(self, start: int, stop: int) -> _native.Span:
        return self.data[start:stop]


class FileTensor(Tensor):
    """A tensor whose bytes are one range of a local file."""

    __slots__ = ("file", "from_numpy", "offset")

    def __init__(
        self, name: str, dtype: str, shape: tuple[int, ...], nbytes: int, offset: int, file: _native.File
    ) -> None:
        super().__init__(name, dtype, shape, nbytes)
        self.offset = offset
        self.file = file
        self.from_numpy = False

    def read(self, start: int, stop: int) -> memoryview:
        return memoryview(self.file.read(self.offset + start, stop - start))

    def span(self, start: int, stop: int) -> _native.Span:
        return self.file, self.offset + start, stop - start


class Group:
    """Tensors that can be read together."""

    def __init__(
        self,
        tensors: list[Tensor],
        buffers: Sequence[Tensor] = (),
        extras: dict[str, Extra] | None = None,
    ) -> None:
        self.tensors = tensors
        self.buffers = list(buffers)
        self.extras = extras or {}
        #: Further names of its tensors. None if they are to be found by the tensors' addresses.
        self.aliases: dict[str, str] | None = None

    def feed(self, hasher: _native.Hasher, tensors: Sequence[Tensor], serial: bool, work: Work) -> None:
        """Give the hasher all bytes of `tensors`, which are this group's or derive from them.

        `serial` says that each tensor is one stream, so that only several at once fill the lanes.
        """
        staged, borrowed = [], []

        def in_place() -> Iterator[tuple[int, _native.Span]]:
            for slot, tensor in enumerate(tensors):
                span = tensor.span(0, tensor.nbytes)
                if span is not None and work.progress and tensor.root.is_borrowed:
                    borrowed.append((slot, tensor))
                elif span is not None:
                    yield slot, span
                elif tensor.nbytes:
                    staged.append((slot, tensor))

        work.advance(hasher.update(in_place(), work.run))
        if staged or borrowed:
            from .staging import hash_between_reports, stage

            hash_between_reports(hasher, borrowed, serial, work)
            stage(hasher, staged, serial, work)


#: From this many tensors on, their number costs more time than their bytes may.
MANY_TENSORS = 1000


class InPlace(NamedTuple):
    """Tensors in memory, in the form that the core takes. It can be used once."""

    rows: Iterable[tuple[str, str, tuple[int, ...], int, None]]
    spans: Iterable[_native.Span]
    nbytes: int
    #: Held so that the memory stays ours if someone assigns to a parameter's `.data`.
    storages: Sequence[object]


class Source:
    """One or more groups. Each is read in full before the next is asked for."""

    #: Whether its tensors can still be read after they have been digested.
    rereadable = True
    #: False if holding on to a tensor would keep its memory from being freed.
    keeps_tensors = True
    #: How many of its groups may be read at once.
    parallel = 1

    def __init__(self, label: str, *groups: Group) -> None:
        self.label = label
        self._groups = groups
        #: Tensors that turned out not to belong, by the time that the last group had been read.
        self.dropped: set[Tensor] = set()
        #: The other files of its folder, which are known by then too.
        self.side_files: dict[str, SideFile] = {}
        #: The headers of its safetensors files.
        self.headers: list[_native.Header] = []

    def groups(self) -> Iterator[Group]:
        return iter(self._groups)

    def whole_files(self) -> list[tuple[_native.File, _native.Header]] | None:
        """Local safetensors files whose tensors, as they are named there, are exactly this source."""
        return None

    def in_place(self) -> tuple[InPlace, Group] | None:
        """The source as a multitude of simple tensors and a rest, where that saves time."""
        return None

    def check_unchanged(self) -> None:
        """Fail if what was read can't be trusted. Called when all groups have been read."""


class Reading(NamedTuple):
    """The options that decide which tensors a source has."""

    variant: str | None = None
    lenient: bool = False
    #: List a module's tensors as a weight checker does, and not as its checkpoint would.
    as_checker: bool = False
    #: What is expected may be a manifest under any name. What is checked may not pose as weights.
    is_expected: bool = False


def is_http(source: object) -> bool:
    return isinstance(source, str) and source.lower().startswith(("http://", "https://"))


def is_instance(value: object, module: str, name: str) -> bool:
    """`isinstance` with no import: a class that was never loaded has no instances."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def boxes(shape: Sequence[int], start: int, stop: int) -> Iterator[Any]:
    """Cover a range of row-major positions, in order, with a few rectangular selections."""
    if start >= stop:
        return
    if not shape:
        yield ()
        return
    row = 1
    for size in shape[1:]:
        row *= size
    while start < stop:
        index, inside = divmod(start, row)
        whole_rows = 0 if inside else (stop - start) // row
        if whole_rows:
            yield (slice(index, index + whole_rows),)
            start += whole_rows * row
        else:
            end = min(row, inside + stop - start)
            for box in boxes(shape[1:], inside, end):
                yield (slice(index, index + 1), *box)
            start += end - inside
