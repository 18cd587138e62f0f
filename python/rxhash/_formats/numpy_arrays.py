"""The arrays in `.npy` and `.npz` files. Nothing in them is ever unpickled.

No file is mapped into memory: a map holds a descriptor, and kills the process if its file is cut.
"""

from __future__ import annotations

import contextlib
import io
import math
import threading
import zipfile
import zlib
from collections.abc import Iterator
from tokenize import TokenError
from typing import IO, Any, NamedTuple

import numpy as np

from .. import _native
from .._base.text import counted, first_line
from .._errors import FormatError, NeedsOptionError, warn
from .._io.inputs import ByteRanges, FileObject, Input, RandomAccess, open_seekable
from .._io.spool import Spool, Spooled
from .._io.zips import data_offset
from .._tensor.base import PIECE, FileTensor, Refused, Tensor
from .._tensor.numbers import dtype_name, refusal
from .._tensor.views import ByteSwapped, Permuted

MAX_HEADER = 10_000
#: NumPy reads a header of any length before it checks that length, so it is shown only this much.
_HEADER_BYTES = MAX_HEADER + 12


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


def _stored_dtype(stored: np.dtype[Any]) -> str | None:
    """NumPy's format has no bfloat16, so JAX and MLX store it as two bytes of no type."""
    return "BF16" if stored == np.dtype("V2") else dtype_name(stored)


class _Layout(NamedTuple):
    shape: tuple[int, ...]
    stored: np.dtype[Any]
    is_fortran: bool
    #: Where the first element lies.
    offset: int

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.stored.itemsize


class _Buffered:
    """A remote file, of which neighbouring small reads take one request."""

    def __init__(self, file: RandomAccess) -> None:
        self._file, self._lock = open_seekable(file), threading.Lock()

    def read(self, offset: int, len: int, /) -> bytes:
        with self._lock:
            self._file.seek(offset)
            return self._file.read(len)


class StoredArrays:
    """Finds the arrays in one file. They share its buffer and its spool."""

    def __init__(self, opened: Input, file: RandomAccess, lenient: bool) -> None:
        self._file, self._label, self._lenient = file, opened.label, lenient
        self._spool = opened.resources.enter_context(contextlib.closing(Spool()))
        self._is_remote = not isinstance(file, _native.File | FileObject)
        self._ranges = _Buffered(file) if self._is_remote else file

    def _layout(self, start: bytes, size: int, label: str) -> _Layout:
        with _diagnosed(label):
            # ml_dtypes describes float8_e5m2 as "<f1", which NumPy refuses. Its other 8-bit types are "<V1".
            stream = io.BytesIO(start.replace(b"{'descr': '<f1'", b"{'descr': '<V1'", 1))
            old = np.lib.format.read_magic(stream) == (1, 0)
            read_header = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
            shape, fortran, stored = read_header(stream)
            np.broadcast_to(np.zeros((), np.uint8), shape)  # Refuses an impossible shape.
        # With at most one axis longer than 1, both orders are the same.
        layout = _Layout(shape, stored, fortran and sum(length > 1 for length in shape) > 1, stream.tell())
        if _stored_dtype(stored) is None:
            return layout
        if (surplus := size - layout.offset - layout.nbytes) < 0:
            raise FormatError(
                f"{label}: it is truncated by {counted(-surplus, 'byte')}. Download or save it again."
            )
        if surplus:
            cause = f"{label}: it has {counted(surplus, 'byte')} after the array, perhaps a second array."
            if not self._lenient:
                raise NeedsOptionError(f"{cause} Pass lenient=True (--lenient) to digest the first alone.")
            warn(cause)
        return layout

    def plain(self, name: str, label: str, origin: int, size: int) -> Tensor:
        """The array whose `.npy` bytes lie uncompressed at `origin`."""
        layout = self._layout(self._ranges.read(origin, min(size, _HEADER_BYTES)), size, label)
        if self._is_remote and layout.is_fortran:  # Each column would take a request of its own.
            copy = Spooled(
                lambda at, count: self._ranges.read(origin + at, count), size, self._spool, label, patience=0
            )
            return _tensor(name, label, layout, copy)
        return _tensor(name, label, layout._replace(offset=origin + layout.offset), self._ranges)

    def member(self, name: str, label: str, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Tensor:
        origin, size = data_offset(self._file, member, self._label), member.file_size
        with _diagnosed(label):
            archive.open(member).close()  # Refuses an encrypted member, or one whose two headers disagree.
        if member.compress_type == zipfile.ZIP_STORED and member.compress_size == size:
            return self.plain(name, label, origin, size)
        start = _Unpacker(archive, member, label).read(0, min(size, _HEADER_BYTES))
        unpacked = Spooled(_Unpacker(archive, member, label).read, size, self._spool, label)
        return _tensor(name, label, self._layout(start, size, label), unpacked)


def check_stored(archive: zipfile.ZipFile, member: zipfile.ZipInfo, label: str) -> None:
    """NumPy refuses a member that fails its checksum. A compressed one is checked anyway as it is unpacked."""
    if member.compress_type == zipfile.ZIP_STORED:
        with _diagnosed(label), archive.open(member) as stream:
            while stream.read(PIECE):
                pass


class _Unpacker:
    """Reads a compressed member. To go back, it must unpack the member again from its start."""

    def __init__(self, archive: zipfile.ZipFile, member: zipfile.ZipInfo, label: str) -> None:
        self._archive, self._member, self._label = archive, member, label
        self._stream: IO[bytes] | None = None

    def read(self, offset: int, length: int) -> bytes:
        with _diagnosed(self._label):
            stream = self._stream or self._archive.open(self._member)
            stream.seek(offset)
            if len(data := stream.read(length)) < length:
                raise EOFError("the member is shorter than the archive says")
        # The stream's buffers are freed at its end, since an archive may have very many members.
        self._stream = stream if offset + length < self._member.file_size else None
        return data


def _tensor(name: str, label: str, layout: _Layout, file: ByteRanges) -> Tensor:
    if layout.stored == np.dtype("V1"):
        cause = "has a 1-byte type, such as fp8, and NumPy's files don't say which. Save it as safetensors."
        return Refused(name, cause, label)
    if (dtype := _stored_dtype(layout.stored)) is None:
        return refusal(name, layout.stored, label)
    shape = layout.shape[::-1] if layout.is_fortran else layout.shape
    tensor: Tensor = FileTensor(name, dtype, shape, layout.nbytes, layout.offset, file)
    tensor.from_numpy = True
    if layout.stored.byteorder == ">":
        tensor = ByteSwapped(tensor)
    return Permuted(tensor, tuple(reversed(range(len(shape))))) if layout.is_fortran else tensor
