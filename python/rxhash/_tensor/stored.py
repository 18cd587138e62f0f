"""Tensors whose bytes are one range of a buffer or of a file."""

from __future__ import annotations

from .. import _native
from .._io.files import ByteRanges
from .base import Access, Tensor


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
