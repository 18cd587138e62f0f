"""`.npy` and `.npz` files. Nothing in them is ever unpickled."""

from __future__ import annotations

import contextlib
import io
import math
import zipfile
import zlib
from collections.abc import Iterator
from tokenize import TokenError
from typing import IO, Any

import numpy as np

from .. import _native
from .._errors import FormatError, warn
from .._text import counted, first_line, quoted
from .arrays import StridedArray, as_bytes, dtype_name, refusal
from .base import FileTensor, Group, RandomAccess, Tensor
from .seekable import data_offset, open_seekable, open_zip

MAX_HEADER = 10_000


@contextlib.contextmanager
def _diagnosed(label: str) -> Iterator[None]:
    try:
        yield
    except FormatError:
        raise
    except (
        ValueError,
        TypeError,
        SyntaxError,
        TokenError,
        EOFError,
        RuntimeError,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        raise FormatError(
            f"{label}: NumPy's format is broken here ({first_line(error)}). Save it again."
        ) from None


class _Streamed(Tensor):
    """An array that must be decompressed or byte-swapped as it is read."""

    __slots__ = ("label", "offset", "stored", "stream")
    from_numpy = True

    def __init__(self, like: Tensor, stored: np.dtype[Any], stream: IO[bytes], label: str) -> None:
        super().__init__(like.name, like.dtype, like.shape, like.nbytes)
        self.stored, self.stream, self.offset, self.label = stored, stream, stream.tell(), label

    def read(self, start: int, stop: int) -> memoryview:
        with _diagnosed(self.label):
            self.stream.seek(self.offset + start)
            values = np.frombuffer(
                self.stream.read(stop - start), self.stored, (stop - start) // self.stored.itemsize
            )
        return as_bytes(values.astype(self.stored.newbyteorder("<"), copy=False))


def _read_array(
    name: str,
    stream: IO[bytes],
    size: int,
    label: str,
    lenient: bool,
    place: tuple[_native.File, str, int] | None,
) -> Tensor:
    """`place` is the local file, its path and the offset at which the stream lies in it, if it does."""
    with _diagnosed(label):
        old = np.lib.format.read_magic(stream) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
        # NumPy reads a header of any length before it checks that length.
        shape, fortran, stored = read_header(header := io.BytesIO(stream.read(MAX_HEADER + 4)))
        stream.seek(8 + header.tell())
        np.broadcast_to(np.zeros((), np.uint8), shape)  # Refuses an impossible shape.
    dtype = dtype_name(stored)
    if dtype is None:
        return refusal(name, stored, label)
    nbytes, start = math.prod(shape) * stored.itemsize, stream.tell()
    if (surplus := size - start - nbytes) < 0:
        raise FormatError(
            f"{label}: it is truncated by {counted(-surplus, 'byte')}. Download or save it again."
        )
    if surplus:
        cause = f"{label}: it has {counted(surplus, 'byte')} after the array, perhaps a second array."
        if not lenient:
            raise FormatError(f"{cause} Pass lenient=True (--lenient) to digest the first alone.")
        warn(cause)
    like = StridedArray(name, dtype, np.broadcast_to(np.zeros((), stored), shape))
    if fortran and nbytes:
        if place:
            return StridedArray(
                name, dtype, np.memmap(place[1], stored, "r", place[2] + start, shape, "F"), place[0]
            )
        with _diagnosed(label):
            return StridedArray(
                name, dtype, np.frombuffer(stream.read(nbytes), stored).reshape(shape, order="F")
            )
    if place and stored.byteorder != ">":
        tensor = FileTensor(name, dtype, shape, nbytes, place[2] + start, place[0])
        tensor.from_numpy = True
        return tensor
    return _Streamed(like, stored, stream, label)


def read_npy(file: RandomAccess, label: str, path: str | None, lenient: bool) -> Group:
    place = (file, path, 0) if path and isinstance(file, _native.File) else None
    return Group([_read_array("", open_seekable(file), file.size, label, lenient, place)])


def read_npz(file: RandomAccess, label: str, path: str | None, lenient: bool) -> Group:
    archive, tensors = open_zip(file, label), {}
    for member in archive.infolist():
        name, inner = member.filename.removesuffix(".npy"), f"{label}, member {quoted(member.filename)}"
        if name in tensors:
            raise FormatError(f"{inner}: the name appears twice. Save the file again.")
        place, offset = None, data_offset(file, member, label)
        is_stored = member.compress_type == zipfile.ZIP_STORED and member.compress_size == member.file_size
        if path and isinstance(file, _native.File) and is_stored:
            place = file, path, offset
        with _diagnosed(inner):
            stream = archive.open(member)
        tensors[name] = _read_array(name, stream, member.file_size, inner, lenient, place)
    return Group(list(tensors.values()))
