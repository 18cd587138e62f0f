"""The one thing that every source yields: a named tensor that can give any range of its bytes."""

from __future__ import annotations

import abc
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from .. import _native
from .._base.text import quoted
from .._errors import FormatError
from .._io.inputs import Background, ByteRanges

#: How much of a tensor is held in memory at a time when its values are looked at.
PIECE = 4 << 20
ZERO_3 = (
    "DeepSpeed's ZeRO-3 leaves such placeholders where it has sharded the parameters. Give the model itself, or "
    "the folder of DeepSpeed's checkpoint, whose *_optim_states.pt files hold the values."
)


class Access(NamedTuple):
    """What it takes to get at a tensor's bytes. Tensors with equal values are read in the same batches."""

    #: How many bytes are best read at once.
    batch: int = 16 << 20
    #: How many batches are best under way at once, and the threads for them.
    depth: int = 1
    background: Background | None = None
    #: The GPU that holds the bytes, such as "cuda:0".
    device: str | None = None
    #: Whether its spans are bare addresses, whose memory the user's code could free.
    is_borrowed: bool = False


class Placement(NamedTuple):
    """Where the elements of a tensor lie in this process's memory."""

    #: The address and the length of the block of memory that holds them.
    address: int
    size: int
    #: The offset of the first element in that block.
    first: int
    #: For each axis, its length and the bytes from one index to the next. The last is an element's bytes.
    axes: tuple[tuple[int, int], ...]

    def span(self, start: int, stop: int) -> _native.Span:
        """A range of the elements in row-major order, which the core gathers as it reads them."""
        return _native.Recipe.gather((self.address, self.size), self.first, self.axes), start, stop - start


class Tensor(abc.ABC):
    """A named tensor, wherever it lives. Its bytes are row-major and little-endian."""

    __slots__ = ("dtype", "from_numpy", "name", "nbytes", "shape")

    def __init__(
        self, name: str, dtype: str, shape: tuple[int, ...], nbytes: int, from_numpy: bool = False
    ) -> None:
        self.name, self.dtype, self.shape, self.nbytes = name, dtype, shape, nbytes
        #: Whether its dtype is spelled as NumPy does, and not as torch does.
        self.from_numpy = from_numpy

    @abc.abstractmethod
    def read(self, start: int, stop: int) -> memoryview:
        """A range of its bytes. Both ends lie between elements."""

    def span(self, start: int, stop: int) -> _native.Span | None:
        """The same range in a form that the core can read by itself, if there is one."""
        return None

    def access(self) -> Access:
        return Access()

    def placement(self) -> Placement | None:
        """Where its values lie in the host's memory, if it is a view of a block that others may share."""
        return None

    def identity(self) -> Hashable | None:
        """A key that tied tensors share, which are one view of one storage. None if it can't be tied."""
        return None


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


# Tensors whose bytes are one range of a buffer or of a file.


class BytesTensor(Tensor):
    __slots__ = ("data",)

    def __init__(
        self, name: str, dtype: str, shape: tuple[int, ...], data: memoryview, from_numpy: bool
    ) -> None:
        super().__init__(name, dtype, shape, data.nbytes, from_numpy)
        self.data = data

    def read(self, start: int, stop: int) -> memoryview:
        return self.data[start:stop]

    def span(self, start: int, stop: int) -> _native.Span:
        return self.data[start:stop]


class FileTensor(Tensor):
    __slots__ = ("_access", "file", "key", "offset")

    def __init__(
        self,
        name: str,
        dtype: str,
        shape: tuple[int, ...],
        nbytes: int,
        offset: int,
        file: ByteRanges,
        access: Access | None = None,
    ) -> None:
        super().__init__(name, dtype, shape, nbytes)
        self.offset, self.file, self._access = offset, file, access
        #: Its renamed copies share this.
        self.key = object()

    def read(self, start: int, stop: int) -> memoryview:
        return memoryview(self.file.read(self.offset + start, stop - start))

    def span(self, start: int, stop: int) -> _native.Span | None:
        return (self.file, self.offset + start, stop - start) if isinstance(self.file, _native.File) else None

    def access(self) -> Access:
        return self._access or Access()
