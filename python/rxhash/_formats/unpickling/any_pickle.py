"""Reads what `torch.save` or `pickle.dump` wrote, whatever classes it names. Nothing is imported or run.

`calls` records what the pickle asks for, and `rebuilding` makes values of the calls that are known. This
module finds the pickle and the storages in a file.
"""

from __future__ import annotations

import functools
import io
import pickle
from collections.abc import Callable
from typing import Any

from ..._base.dtypes import BITS
from ..._base.parsing import MAX_TEXT
from ..._base.text import first_line
from ..._errors import FormatError, RxhashError, UnreadFormatError
from ..._io.inputs import FileObject, RandomAccess
from ..._io.zips import TorchArchive
from ..._tensor.base import Access, BytesTensor, FileTensor, Tensor
from ..._tensor.pickled import Inert
from .allow_list import OLD_FORMAT, check_claims
from .arrays import NUMPY, TorchTensors, storage_dtype
from .calls import PYTHON, Rebuilder, calls_in

#: The only version that torch's old format ever had.
_OLD_VERSION = 1001


class _NotOnePickle(ValueError):
    """The file may well be intact."""


class _PickleFile:
    def __init__(self, file: RandomAccess, label: str, access: Access | None, whole: bool) -> None:
        self._file = file
        self._label = label
        self._access = access
        self._whole = whole
        self._position = 0

    def content(self) -> object:
        if self._file.read(0, min(2, self._file.size)) == b"PK":
            return self._zipped()
        first, _ = self._next_pickle()
        if type(first) is int and first == OLD_FORMAT:
            return self._old_format()
        if self._position < self._file.size:
            raise _NotOnePickle("other data follows its pickle")
        return self._rebuild(first, dict[str, Tensor]().__getitem__)

    def _range(self, offset: int, size: int) -> Tensor:
        if offset + size > self._file.size:
            raise ValueError("it is truncated")
        return FileTensor("", "U8", (size,), size, offset, self._file, self._access)

    def _rebuild(
        self, calls: object, storage: Callable[[str], Tensor], is_big_endian: bool = False
    ) -> object:
        strict = TorchTensors(storage, self._label, is_big_endian, self._whole).builders
        embedded = {"torch.storage._load_from_bytes": self._embedded}
        return Rebuilder(PYTHON | NUMPY, strict | embedded).value(calls)

    def _embedded(self, call: Inert) -> object:
        """Outside `torch.save`, each storage is pickled as a little file of the old format."""
        file = FileObject(io.BytesIO(call.arguments[0]), self._label)
        return _PickleFile(file, self._label, None, self._whole).content()

    def _zipped(self) -> object:
        archive = TorchArchive(self._file, self._label)

        @functools.cache
        def storage(key: str) -> Tensor:
            name = f"data/{key}".lower()
            member = archive.member(name)
            if not member.compress_type:
                return self._range(archive.offset(name), member.file_size)
            data = archive.read(name, limit=member.file_size)
            return BytesTensor("", "U8", (len(data),), memoryview(data), from_numpy=False)

        data = archive.read("data.pkl")
        check_claims(data)
        return self._rebuild(calls_in(data)[0], storage, archive.is_big_endian)

    def _next_pickle(self) -> tuple[Any, list[Any]]:
        """Only reading a pickle shows where it ends, so ever more of the file is tried."""
        left, size = self._file.size - self._position, 1 << 16
        while True:
            data = self._file.read(self._position, min(size, left))
            try:
                length = check_claims(data)
            except (ValueError, pickle.UnpicklingError):
                if size >= left:
                    raise
                if size >= MAX_TEXT:
                    raise _NotOnePickle(f"no pickle ends within {MAX_TEXT >> 20} MiB") from None
                size *= 16
            else:
                self._position += length
                return calls_in(data[:length])

    def _old_format(self) -> object:
        """Five pickles, and then each storage after the number of its elements."""
        version, _ = self._next_pickle()
        if version != _OLD_VERSION:
            raise ValueError("it has no version that torch reads")
        self._next_pickle()  # It describes the machine that saved the file.
        calls, references = self._next_pickle()
        keys, _ = self._next_pickle()
        dtypes = {each[2]: storage_dtype(each[1].kind) for each in references if each[0] == "storage"}
        storages, offset = {}, self._position
        for key in keys:
            count = int.from_bytes(self._range(offset, 8).read(0, 8), "little")
            storages[key] = self._range(offset + 8, count * BITS[dtypes[key]] // 8)
            offset += 8 + storages[key].nbytes
        if offset < self._file.size:
            raise ValueError("other data follows its last storage")
        return self._rebuild(calls, storages.__getitem__)


def _is_from_joblib(file: RandomAccess) -> bool:
    return b"joblib.numpy_pickle" in file.read(0, min(file.size, 1 << 16))


def content_of(file: RandomAccess, label: str, access: Access | None = None, whole: bool = False) -> object:
    """The object that a file holds, for the walk that `whole` names. Its tensors stay in the file."""
    try:
        return _PickleFile(file, label, access, whole).content()
    except (RxhashError, OSError):
        raise
    except RecursionError:
        raise FormatError(f"{label}: its objects nest too deeply. Save a state dict.") from None
    except Exception as error:  # A damaged pickle can hold any shape of data.
        if isinstance(error, _NotOnePickle) or _is_from_joblib(file):
            cause = first_line(error) if isinstance(error, _NotOnePickle) else "joblib put raw data inside it"
            raise UnreadFormatError(
                f"{label}: rxhash does not read this kind of pickle ({cause}). If you trust it, load it and "
                "digest the result. Otherwise compare whole files with `rxhash sum`."
            ) from None
        cause = f"it lacks {first_line(error)}" if isinstance(error, KeyError) else first_line(error)
        raise FormatError(
            f"{label}: its pickle can't be read ({cause}). Download it again, or save a state dict."
        ) from None
