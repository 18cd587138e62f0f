"""Token ids from lists, arrays, tensors and files, as one flat sequence."""

from __future__ import annotations

import contextlib
import os
import re
import zipfile
from collections.abc import Iterator, Sequence
from numbers import Integral
from typing import cast

import numpy as np

from .. import _native
from .._base.closing import Closing
from .._base.dtypes import BITS, INTEGERS, dtype_named
from .._base.text import counted, is_url, label_of, listed, quoted, shown
from .._errors import FormatError, IdTooLargeError, WrongTypeError, warn
from .._frameworks.numpy import from_array
from .._frameworks.tinker import token_ids
from .._frameworks.walk import as_tensor
from .._hashing.workers import Workers
from .._io.inputs import Input, RandomAccess, open_seekable
from .._io.opening import open_file
from .._sources import values_in
from .._tensor.base import PIECE, FileTensor, Tensor, require_readable
from .._tensor.numbers import Array, elements, numbers
from .columns import dataset_files, is_table, read_column
from .raw import indexed_dtype, refuse_encoded, warn_of_wrong_dtype

MAX_DEPTH = 32
#: `.npy` is not among these, since OLMo and Dolma give that suffix to raw ids.
_SELF_DESCRIBING = (".npz", ".pt", ".pth", ".safetensors")
#: An empty object, a first name with its value, or a name that is longer than what is looked at.
_SAFETENSORS_HEADER = re.compile(rb'\s*\{\s*(\}\s*|"[ -\xff]*"\s*:\s*(\{|null)[\s -\xff]*|"[ -\xff]{400,})')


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
        except IdTooLargeError as error:
            raise FormatError(f"{self.label}: {error}") from None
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
                row[:] = elements(self.tensor, start, start + length)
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
    for value in map(token_ids, values):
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


def _check_dtype(given: object, stored: str, claim: str) -> None:
    if given is not None and stored != _integer_dtype(given):
        raise FormatError(f"{claim} that its dtype is {quoted(stored)}. Leave out --dtype.")


def _from_file(path: str, dtype: object, key: str | None) -> Ids:
    with contextlib.ExitStack() as resources:
        if os.path.isdir(path):
            ids = _from_column(dataset_files(path), label_of(path), dtype, key, resources)
        else:
            opened, file = resources.enter_context(open_file(path))
            as_bytes = dtype is not None and dtype_named(dtype) in ("U8", "I8")
            refuse_encoded(opened.label, opened.start(), as_bytes)
            if is_table(opened, file, dtype is not None):
                ids = _from_column([path], opened.label, dtype, key, resources)
            elif _describes_itself(opened, file):
                ids = _from_tensors(opened, file, dtype, key)
            else:
                ids = _from_raw(path, opened.label, file, dtype)
        ids.resources.enter_context(resources.pop_all())
        return ids


def _from_column(
    paths: Sequence[str], label: str, dtype: object, key: str | None, resources: contextlib.ExitStack
) -> Ids:
    tensor = read_column(paths, key, resources)
    _check_dtype(dtype, tensor.dtype, f"{label}: the file says")
    return Ids(tensor, label)


def _describes_itself(opened: Input, file: RandomAccess) -> bool:
    """Whether the file has a header. Raw ids may start as one does, so a few bytes are no proof."""
    start = opened.start()
    is_zip = start.startswith(b"PK\3\4") and (
        b"/data.pkl" in start or b"\x93NUMPY" in start or zipfile.is_zipfile(open_seekable(file))
    )
    header = start[8 : 8 + int.from_bytes(start[:8], "little")]
    is_safetensors = start[4:8] == bytes(4) and bool(_SAFETENSORS_HEADER.fullmatch(header))
    is_old_torch = start.startswith(b"\x80") and b"\x8a\x0a\x6c\xfc" in start[:24]
    is_named = opened.label.lower().endswith(_SELF_DESCRIBING)
    return start.startswith(b"\x93NUMPY") or is_zip or is_safetensors or is_old_torch or is_named


def _from_raw(path: str, label: str, file: RandomAccess, dtype: object) -> Ids:
    try:
        indexed = indexed_dtype(path, file.size, label)
    except FormatError as error:
        if dtype is None:
            raise
        # With a dtype the index is not needed, so a bad one must not keep the ids from being read.
        warn(f"{error} The .bin is read as it is, with the dtype that was given.")
        indexed = None
    if indexed:
        _check_dtype(dtype, indexed, f"{label}: the Megatron index beside it says")
    elif dtype is None:
        cause = "has no NumPy header" if label.lower().endswith(".npy") else "does not say what it holds"
        raise FormatError(
            f"{label}: the file {cause}. For raw ids give dtype= (--dtype uint16, for example), and for "
            "text give tokenizer= (--tokenizer)."
        )
    name = indexed or _integer_dtype(dtype)
    count, odd = divmod(file.size, BITS[name] // 8)
    if odd:
        raise FormatError(
            f"{label}: its {counted(file.size, 'byte')} are not a whole number of {name} ids. Check --dtype."
        )
    ids = Ids(FileTensor("", name, (count,), file.size, 0, file), label, file)
    if not indexed:
        warn_of_wrong_dtype(ids.tensor, label)
    return ids


def _from_tensors(opened: Input, file: RandomAccess, dtype: object, key: str | None) -> Ids:
    label = opened.label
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
    _check_dtype(dtype, tensors[key].dtype, f"{label}: the file says")
    return Ids(tensors[key], label, file)


def open_ids(source: object, dtype: object = None, key: str | None = None) -> Ids:
    """Ids from a path, an address, a list, an array or a tensor. The caller closes them."""
    if isinstance(source, os.PathLike) or (
        isinstance(source, str)
        and (os.path.exists(source) or is_url(source) or os.path.splitext(source)[1][1:].isalpha())
    ):
        return _from_file(os.fsdecode(source), dtype, key)
    source = token_ids(source)
    if isinstance(source, list | tuple | range):
        return Ids(from_array("", _from_list(source, "The ids")), "The ids")
    if isinstance(source, bytes | bytearray) or not (tensor := as_tensor("", source)):
        raise WrongTypeError(
            f"{shown(source)} is neither token ids nor a file of them. Give a list, array, tensor or path."
        )
    ids = Ids(tensor, "The ids")
    if isinstance(source, np.memmap):  # Its dtype was as much the caller's guess as a raw file's is.
        warn_of_wrong_dtype(tensor, ids.label)
    return ids


def token_digest(ids: object, *, dtype: object = None, key: str | None = None) -> str:
    """The SHA-256 of token ids as little-endian int64, whatever width they are stored in.

    Args:
        ids: A list, array or tensor of integers, or the path of a `.npy`, `.pt`, safetensors, Parquet,
            Arrow or raw file. Tinker's `ModelInput` and its samples stand for their tokens.
        dtype: How a raw file stores its ids, such as `"uint16"`.
        key: Which tensor or column of a file holds the ids, if it has several.
    """
    with open_ids(ids, dtype, key) as opened:
        return opened.digest(Workers())
