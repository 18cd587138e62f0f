"""`.npy` and `.npz` files. Nothing in them is ever unpickled.

No file is mapped into memory: a map holds a descriptor, and kills the process if its file is cut.
"""

from __future__ import annotations

import contextlib
import functools
import io
import threading
import zipfile
import zlib
from collections.abc import Iterator
from tokenize import TokenError
from typing import IO

import numpy as np

from .. import _native
from .._errors import FormatError, warn
from .._text import counted, first_line, quoted
from .arrays import dtype_name, refusal
from .base import FileTensor, Group, RandomAccess, Tensor
from .seekable import FileObject, data_offset, open_seekable, open_zip
from .spool import ReadRange, Spool, Spooled
from .stored_arrays import ColumnMajorArray, Layout, RowMajorArray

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


class _Arrays:
    """Finds the arrays in one file. They share its buffer and its spool."""

    def __init__(self, file: RandomAccess, path: str | None, lenient: bool) -> None:
        self._file, self._lenient, self._spool = file, lenient, Spool()
        self._local = file if path and isinstance(file, _native.File) else None
        self._is_remote = not isinstance(file, _native.File | FileObject)
        self._buffered, self._lock = open_seekable(file), threading.Lock()

    def _read(self, origin: int, offset: int, length: int) -> bytes:
        if not self._is_remote:
            return self._file.read(origin + offset, length)
        with self._lock:  # Through a buffer, neighbouring small reads take one request.
            self._buffered.seek(origin + offset)
            return self._buffered.read(length)

    def _layout(self, start: bytes, size: int, label: str) -> Layout:
        with _diagnosed(label):
            old = np.lib.format.read_magic(stream := io.BytesIO(start)) == (1, 0)
            read_header = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
            shape, fortran, stored = read_header(stream)
            np.broadcast_to(np.zeros((), np.uint8), shape)  # Refuses an impossible shape.
        # With at most one axis longer than 1, both orders are the same.
        layout = Layout(shape, stored, fortran and sum(length > 1 for length in shape) > 1, stream.tell())
        if dtype_name(stored) is None:
            return layout
        if (surplus := size - layout.offset - layout.nbytes) < 0:
            raise FormatError(
                f"{label}: it is truncated by {counted(-surplus, 'byte')}. Download or save it again."
            )
        if surplus:
            cause = f"{label}: it has {counted(surplus, 'byte')} after the array, perhaps a second array."
            if not self._lenient:
                raise FormatError(f"{cause} Pass lenient=True (--lenient) to digest the first alone.")
            warn(cause)
        return layout

    def plain(self, name: str, label: str, origin: int, size: int) -> Tensor:
        """The array whose `.npy` bytes lie uncompressed at `origin`."""
        read: ReadRange = functools.partial(self._read, origin)
        layout = self._layout(read(0, min(size, _HEADER_BYTES)), size, label)
        dtype = dtype_name(layout.stored)
        if dtype and self._local and not layout.is_fortran and layout.stored.byteorder != ">":
            tensor = FileTensor(name, dtype, layout.shape, layout.nbytes, origin + layout.offset, self._local)
            tensor.from_numpy = True
            return tensor
        if self._is_remote and layout.is_fortran:  # Each column would take a request of its own.
            read = Spooled(read, size, self._spool, label, patience=0).read
        return _tensor(name, label, layout, read)

    def packed(self, name: str, label: str, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Tensor:
        size = member.file_size
        start = _Unpacker(archive, member, label).read(0, min(size, _HEADER_BYTES))
        read = Spooled(_Unpacker(archive, member, label).read, size, self._spool, label).read
        return _tensor(name, label, self._layout(start, size, label), read)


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


def _tensor(name: str, label: str, layout: Layout, read: ReadRange) -> Tensor:
    if (dtype := dtype_name(layout.stored)) is None:
        return refusal(name, layout.stored, label)
    return (ColumnMajorArray if layout.is_fortran else RowMajorArray)(name, dtype, layout, read)


def read_npy(file: RandomAccess, label: str, path: str | None, lenient: bool) -> Group:
    return Group([_Arrays(file, path, lenient).plain("", label, 0, file.size)])


def read_npz(file: RandomAccess, label: str, path: str | None, lenient: bool) -> Group:
    archive, arrays, tensors = open_zip(file, label), _Arrays(file, path, lenient), {}
    for member in archive.infolist():
        name, inner = member.filename.removesuffix(".npy"), f"{label}, member {quoted(member.filename)}"
        if name in tensors:
            raise FormatError(f"{inner}: the name appears twice. Save the file again.")
        offset = data_offset(file, member, label)
        with _diagnosed(inner):
            archive.open(member).close()  # Refuses an encrypted member, or one whose two headers disagree.
        if member.compress_type == zipfile.ZIP_STORED and member.compress_size == member.file_size:
            tensors[name] = arrays.plain(name, inner, offset, member.file_size)
        else:
            tensors[name] = arrays.packed(name, inner, archive, member)
    return Group(list(tensors.values()))
