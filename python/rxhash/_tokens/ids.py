"""Token ids from lists, arrays, tensors and files, as one flat sequence."""

from __future__ import annotations

import contextlib
import os
import zipfile
from collections.abc import Iterator, Sequence
from numbers import Integral
from typing import cast

import numpy as np

from .. import _native
from .._base.closing import Closing
from .._base.dtypes import BITS, INTEGERS, dtype_named
from .._base.places import is_url
from .._base.text import counted, listed, quoted, shown
from .._errors import FormatError, WrongTypeError, warn
from .._frameworks.numpy import from_array
from .._frameworks.walk import as_tensor
from .._hashing.workers import Workers
from .._io.files import RandomAccess, open_seekable
from .._io.inputs import Input
from .._io.opening import open_file
from .._sources import values_in
from .._tensor.base import PIECE, Tensor, require_readable
from .._tensor.numbers import Array, numbers
from .._tensor.stored import FileTensor

MAX_DEPTH = 32
_COMPRESSED = {"gz": b"\x1f\x8b", "zst": b"\x28\xb5\x2f\xfd", "xz": b"\xfd7zXZ", "bz2": b"BZh"}
_SELF_DESCRIBING = (".npy", ".npz", ".pt", ".pth", ".safetensors")


class Ids(Closing):
    """A tensor of token ids, read as one flat sequence. Closing it closes the file that it came from."""

    def __init__(self, tensor: Tensor, label: str, file: RandomAccess | None = None) -> None:
        super().__init__()
        require_readable([tensor])
        if tensor.dtype not in INTEGERS:
            raise FormatError(
                f"{label}: the dtype is {quoted(tensor.dtype)}, and token ids must be integers. Give the ids."
            )
        if not tensor.nbytes:
            raise FormatError(
                f"{label}: there are no ids, and a check of nothing never passes. Give at least one."
            )
        self.tensor, self.label, self._file = tensor, label, file
        self.width = BITS[tensor.dtype] // 8
        self.count = tensor.nbytes // self.width
        #: What the ids were made from, if they were made from text.
        self.provenance: dict[str, str] = {}

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except FormatError as error:
            raise (
                error if str(error).startswith(self.label) else FormatError(f"{self.label}: {error}")
            ) from None
        if self._file:
            self._file.check_unchanged()

    def digest(self, workers: Workers, starts: Sequence[int] = (0,), length: int | None = None) -> str:
        """One digest of the windows in this order, or of all ids."""
        state, tensor, size = _native.Sha256(), self.tensor, (length or self.count) * self.width
        workers.expect(size * len(starts))
        with self._reading():
            for first in (start * self.width for start in starts):
                span = tensor.span(first, first + size)
                pieces = (
                    tensor.read(at, min(at + PIECE, first + size)) for at in range(first, first + size, PIECE)
                )
                for piece in pieces if span is None else [span]:
                    workers.advance(state.update_ids(piece, tensor.dtype, workers.run))
        return state.hexdigest()

    def window_digests(self, workers: Workers, starts: Sequence[int], length: int) -> list[str]:
        tensor, size = self.tensor, length * self.width
        span, at_once = tensor.span(0, tensor.nbytes), PIECE // size
        if span is None and not at_once:
            return [self.digest(workers, [start], length) for start in starts]
        workers.expect(size * len(starts))
        digests = []
        with self._reading():
            if span is not None:
                digests = _native.window_digests(span, tensor.dtype, starts, length, workers.run)
            for first in range(len(digests), len(starts), at_once or 1):  # Strided, or on a GPU.
                data = b"".join(
                    tensor.read(at * self.width, at * self.width + size)
                    for at in starts[first : first + at_once]
                )
                packed = range(0, len(data) // self.width, length)
                digests += _native.window_digests(data, tensor.dtype, packed, length, workers.run)
        workers.advance(size * len(starts))
        return digests

    def windows(self, starts: Sequence[int], length: int) -> Array:
        out = np.empty((len(starts), length), "<i8")
        with self._reading():
            for row, start in zip(out, starts, strict=True):
                row[:] = numbers(
                    self.tensor.dtype, self.tensor.read(start * self.width, (start + length) * self.width)
                )
        return out


def _from_list(values: Sequence[object], label: str, depth: int = 0) -> Array:
    kinds = set(map(type, values))
    if all(kind is not bool and issubclass(kind, Integral) for kind in kinds):
        try:
            return np.array(
                values if kinds == {int} else [int(cast(Integral, each)) for each in values], np.int64
            )
        except OverflowError:
            raise FormatError(f"{label}: an id is too large for int64. Check the values.") from None
    rows = []
    for value in values:
        if isinstance(value, list | tuple | range) and depth < MAX_DEPTH:
            rows.append(_from_list(value, label, depth + 1))
        elif type(value) is int:
            rows.append(_from_list([value], label).reshape(()))
        elif not isinstance(value, bytes | bytearray) and (tensor := as_tensor("", value)):
            ids = Ids(tensor, label)
            flat = numbers(tensor.dtype, tensor.read(0, tensor.nbytes))
            rows.append(
                (_from_list(flat.tolist(), label) if ids.width == 8 else flat.astype(np.int64)).reshape(
                    tensor.shape
                )
            )
        else:
            raise WrongTypeError(f"{label}: {shown(value)} is no token id. Give integers only.")
    if len({row.shape for row in rows}) > 1:
        raise FormatError(
            f"{label}: the rows differ in length, and a digest would not show where they end. Flatten "
            "or pad them."
        )
    return np.stack(rows)


def _integer_dtype(dtype: object) -> str:
    name = dtype_named(dtype)
    if name not in INTEGERS:
        raise FormatError(
            f"The dtype {shown(dtype)} is not a little-endian integer type. Give one such as uint16 or int32."
        )
    return name


def _refuse_encoded(label: str, start: bytes) -> None:
    """Refuse a file whose name and first bytes both show that its bytes are not raw ids."""
    suffix = label.lower().rpartition(".")[2]
    is_text = suffix in ("json", "jsonl", "txt", "csv", "tsv") and start and b"\0" not in start
    if is_text or (suffix == "parquet" and start.startswith(b"PAR1")):
        raise FormatError(
            f"{label}: this is a .{suffix} file, and not raw ids. If it lists ids, save them as .npy. For "
            "text, give tokenizer= (--tokenizer)."
        )
    if suffix in _COMPRESSED and start.startswith(_COMPRESSED[suffix]):
        raise FormatError(f"{label}: the file is compressed, so its bytes are not the ids. Unpack it first.")


def _from_file(path: str, dtype: object, key: str | None) -> Ids:
    with contextlib.ExitStack() as resources:
        ids = _from_opened(*resources.enter_context(open_file(path)), dtype, key)
        ids.resources.enter_context(resources.pop_all())
        return ids


def _from_opened(opened: Input, file: RandomAccess, dtype: object, key: str | None) -> Ids:
    label, start = opened.label, opened.start()
    _refuse_encoded(label, start)
    has_header = start.startswith(b"\x93NUMPY") or (
        start.startswith(b"PK\3\4") and zipfile.is_zipfile(open_seekable(file))
    )
    if dtype is not None and not has_header and not label.lower().endswith(_SELF_DESCRIBING):
        name = _integer_dtype(dtype)
        count, odd = divmod(file.size, BITS[name] // 8)
        if odd:
            raise FormatError(
                f"{label}: its {counted(file.size, 'byte')} are not a whole number of {name} ids. "
                "Check --dtype."
            )
        return Ids(FileTensor("", name, (count,), file.size, 0, file), label, file)
    is_safetensors = start[4:8] == bytes(4) and start[8:].lstrip()[:1] == b"{"
    is_old_torch = start.startswith(b"\x80") and b"\x8a\x0a\x6c\xfc" in start[:24]
    if not (has_header or is_safetensors or is_old_torch or label.lower().endswith(_SELF_DESCRIBING)):
        raise FormatError(
            f"{label}: the file does not say what it holds. For raw ids give dtype= (--dtype uint16, for "
            "example), and for text give tokenizer= (--tokenizer)."
        )
    tensors, others = values_in(opened)
    # The ids may be a list beside the one tensor. A list's items have names such as "input_ids.0".
    has_list = any(name.rpartition(".")[2].isdigit() for name in others)
    if key is None and len(tensors) == 1 and not has_list:
        key = next(iter(tensors))
        if others:
            warn(f"{label}: the ids are taken from {quoted(key)}, and not from {listed(others)}.")
    if key not in tensors and list(tensors) == [""]:
        raise FormatError(f"{label}: it holds one array, which has no name. Leave out key= (--key).")
    if key not in tensors:
        beside = f", and beside that {listed(others)}, which can't be read as ids" if others else ""
        raise FormatError(
            f"{label}: it holds {listed(tensors) or 'no tensor'}{beside}. Name the one with the ids by "
            "key= (--key)."
        )
    if dtype is not None and tensors[key].dtype != _integer_dtype(dtype):
        raise FormatError(
            f"{label}: the file says that its dtype is {quoted(tensors[key].dtype)}. Leave out --dtype."
        )
    return Ids(tensors[key], label, file)


def open_ids(source: object, dtype: object = None, key: str | None = None) -> Ids:
    """Ids from a path, an address, a list, an array or a tensor. The caller closes them."""
    if isinstance(source, os.PathLike) or (
        isinstance(source, str)
        and (os.path.exists(source) or is_url(source) or os.path.splitext(source)[1][1:].isalpha())
    ):
        return _from_file(os.fsdecode(source), dtype, key)
    if isinstance(source, list | tuple | range):
        return Ids(from_array("", _from_list(source, "The ids")), "The ids")
    if isinstance(source, bytes | bytearray) or not (tensor := as_tensor("", source)):
        raise WrongTypeError(
            f"{shown(source)} is neither token ids nor a file of them. Give a list, array, tensor or path."
        )
    return Ids(tensor, "The ids")


def token_digest(ids: object, *, dtype: object = None, key: str | None = None) -> str:
    """The SHA-256 of token ids as little-endian int64, whatever width they are stored in.

    Args:
        ids: A list, array or tensor of integers, or the path of a `.npy`, `.pt`, safetensors or raw file.
        dtype: How a raw file stores its ids, such as `"uint16"`.
        key: Which tensor of a file holds the ids, if it has several.
    """
    with open_ids(ids, dtype, key) as opened:
        return opened.digest(Workers())
