"""The parts of tensors in the data files of a distributed checkpoint."""

from __future__ import annotations

import contextlib
import json
import math
from collections.abc import Iterator, Sequence
from typing import Any

from .. import _native
from .._base.dtypes import BITS, size_of
from .._base.parsing import is_count
from .._base.text import first_line, quoted, shown
from .._errors import FormatError, RxhashError
from .._io.files import RandomAccess
from .._io.zips import TorchArchive
from .._tensor.base import FileTensor, Tensor
from .._tensor.views import Permuted
from .pickles import StandIn, unpickle

MAX_PICKLED_VALUE = 16 << 20


@contextlib.contextmanager
def diagnosed(label: str) -> Iterator[None]:
    try:
        yield
    except (RxhashError, OSError):
        raise
    except Exception as error:  # A damaged pickle can hold any shape of data.
        raise FormatError(
            f"{label}: it can't be read safely ({first_line(error)}). Save the checkpoint again."
        ) from None


class _Ends:
    """A section whose first and last bytes were read at once. All but a tensor's values lie there."""

    LENGTH = 2048

    def __init__(self, section: DataRange) -> None:
        self.size, self._section, count = section.size, section, min(section.size, self.LENGTH)
        self._ends = [(start, section.read(start, count)) for start in {0, section.size - count}]

    def read(self, offset: int, length: int, /) -> bytes:
        for start, data in self._ends:
            if start <= offset <= start + len(data) - length:
                return data[offset - start : offset - start + length]
        return self._section.read(offset, length)

    def check_unchanged(self) -> None:
        self._section.check_unchanged()


class DataRange:
    """A range of a data file, which holds what `torch.save` wrote of one value."""

    def __init__(self, file: RandomAccess, offset: int, size: int, label: str) -> None:
        if offset + size > file.size:
            raise FormatError(
                f"{label}: it is truncated by at least {offset + size - file.size:,} bytes, or it and the "
                "metadata are from different saves. Copy all files of one checkpoint again."
            )
        self.file, self.offset, self.size, self.label = file, offset, size, label

    def read(self, offset: int, len: int, /) -> bytes:
        return self.file.read(self.offset + offset, len)

    def check_unchanged(self) -> None:
        self.file.check_unchanged()

    def records(self) -> tuple[Any, TorchArchive]:
        """Its pickled value, and the archive that has the value's storages."""
        archive = TorchArchive(_Ends(self), self.label)
        if any(each.compress_type for each in archive.members.values()):
            raise ValueError("it is compressed")
        if archive.is_big_endian:
            raise ValueError("it is big-endian")
        return unpickle(archive.read("data.pkl", MAX_PICKLED_VALUE)), archive


class Chunk(Tensor):
    """One rank's part of a tensor. Its archive is opened when it is first read."""

    __slots__ = ("_section", "_stored")

    def __init__(self, name: str, dtype: str, shape: tuple[int, ...], section: DataRange) -> None:
        super().__init__(name, dtype, shape, size_of(dtype, shape) or 0)
        self._section = section
        self._stored: Tensor | None = None

    def _open(self) -> Tensor:
        value, archive = self._section.records()
        (_, kind, key, *_), first, shape, strides, *rest = value.arguments
        dtype = rest[2] if kind is StandIn else kind
        offset = archive.offset(f"data/{key}")
        length = archive.member(f"data/{key}").file_size
        width = max(BITS[self.dtype] // 8, 1)
        # A saved tensor is dense, but its axes may lie in any order.
        order = sorted(range(len(shape)), key=lambda axis: -strides[axis]) if min(shape, default=0) else []
        stored = [shape[axis] for axis in order]
        is_dense = all(
            strides[axis] == math.prod(stored[at + 1 :]) for at, axis in enumerate(order) if shape[axis] > 1
        )
        is_as_listed = (
            dtype == self.dtype
            and header_shape(dtype, shape) == self.shape
            and not any(isinstance(each, dict) and each for each in rest)
        )
        if not (is_dense and is_as_listed and is_count(first) and first * width + self.nbytes <= length):
            raise ValueError(f"its part of {quoted(self.name)} is not what the metadata describes")
        tensor = FileTensor(
            self.name,
            "U8" if dtype == "F4" else dtype,
            tuple(stored),
            self.nbytes,
            self._section.offset + offset + first * width,
            self._section.file,
        )
        moved = [axis for axis in order if shape[axis] > 1]
        return (
            tensor if moved == sorted(moved) else Permuted(tensor, tuple(map(order.index, range(len(order)))))
        )

    def _opened(self) -> Tensor:
        if self._stored is None:
            with diagnosed(self._section.label):
                self._stored = self._open()
        return self._stored

    def read(self, start: int, stop: int) -> memoryview:
        return self._opened().read(start, stop)

    def span(self, start: int, stop: int) -> _native.Span | None:
        # A remote archive is left to be opened by `read`, on a thread that fetches ahead.
        return self._opened().span(start, stop) if isinstance(self._section.file, _native.File) else None


def header_shape(dtype: str, values: Any) -> tuple[int, ...]:
    if not all(map(is_count, values)):
        raise ValueError(f"{shown(values)} is no shape")
    return (*values[:-1], 2 * values[-1]) if dtype == "F4" else tuple(values)


class EmbeddedSafetensors:
    """The end of a data file that was saved with `SerializationFormat.SAFETENSORS`. It holds all its tensors."""

    def __init__(self, section: DataRange) -> None:
        file, offset, label = section.file, section.offset, section.label
        length = _native.Header.json_length(file.read(offset, min(_native.PROBE, file.size - offset)), label)
        text = DataRange(file, offset + 8, length, label).read(0, length)
        # A strict parse refuses a file that holds slices, and here slices are expected.
        header = _native.Header.parse(text, length, True, label)
        header.check_size(file.size - offset, label)
        self._file, self._offset = file, offset
        self._entries = {entry[0]: entry for entry in header.entries()}
        self._places = json.loads(header.metadata()["DCP_SHARDING_INFO"])

    def part(self, name: str, dtype: str, shape: tuple[int, ...], offsets: Sequence[int]) -> Tensor:
        _, stored_dtype, stored_shape, nbytes, start = self._entries[name]
        if (stored_dtype, stored_shape, self._places[name]["saved_offsets"]) != (dtype, shape, list(offsets)):
            raise ValueError(f"its part of {quoted(name)} is not what the metadata describes")
        return FileTensor(name, dtype, shape, nbytes, self._offset + start, self._file)


class Replicated(Tensor):
    """A part that several ranks saved. Each rank would load its own copy, so all of them are read."""

    __slots__ = ("_copies", "_label")

    def __init__(self, copies: Sequence[Tensor], label: str) -> None:
        first = copies[0]
        super().__init__(first.name, first.dtype, first.shape, first.nbytes)
        self._copies, self._label = copies, label

    def read(self, start: int, stop: int) -> memoryview:
        data = bytes(self._copies[0].read(start, stop))
        if any(bytes(each.read(start, stop)) != data for each in self._copies[1:]):
            raise FormatError(
                f"{self._label}: the ranks saved different values for {quoted(self.name)}. If each rank is "
                "meant to have its own, exclude it with exclude= (--exclude)."
            )
        return memoryview(data)
