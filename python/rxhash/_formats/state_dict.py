"""Reads the usual torch file, a flat dict of contiguous tensors, several times faster than `any_pickle`.

It accepts only what it understands in full. Any other file, and every error, is left to that reader.
"""

from __future__ import annotations

import io
import pickle
from collections.abc import Hashable
from typing import Any, NamedTuple

from .. import _native
from .._base.dtypes import BITS
from .._base.parsing import is_count
from .._io.zips import Member, TorchArchive
from .._tensor.base import FileTensor, Tensor
from .pickles import STORAGES, check_claims


class _Kind(NamedTuple):
    dtype: str


class _Storage(NamedTuple):
    dtype: str
    offset: int
    nbytes: int


class _Saved:
    """Stands in for the function by which torch rebuilds a tensor."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: object) -> None:
        raise pickle.UnpicklingError("a tensor has attributes")


class _Ordered(dict[object, object]):
    def __setstate__(self, state: dict[str, object]) -> None:
        if state.keys() != {"_metadata"}:
            raise pickle.UnpicklingError("the dict has attributes")


class _StateDictUnpickler(pickle.Unpickler):
    def __init__(self, data: bytes, records: dict[str, tuple[int, int]]) -> None:
        super().__init__(io.BytesIO(data))
        self._records = records
        self.storages: dict[str, _Storage] = {}
        self.uses = 0

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and name.endswith("Storage"):
            return _Kind(STORAGES[name.removesuffix("Storage")])
        return {"torch._utils _rebuild_tensor_v2": _Saved, "collections OrderedDict": _Ordered}[
            f"{module} {name}"
        ]

    def persistent_load(self, saved: Any) -> _Storage:
        what, kind, key, device, count = saved
        storage = _Storage(kind.dtype, *self._records[key])
        if (
            (what, type(kind), type(device), type(count)) != ("storage", _Kind, str, int)
            or count * BITS[kind.dtype] != 8 * storage.nbytes
            or self.storages.setdefault(key, storage) != storage
        ):
            raise pickle.UnpicklingError("a storage is not as the archive lists it")
        self.uses += 1
        return storage


class _TiedByPlace(FileTensor):
    __slots__ = ()

    def identity(self) -> Hashable:
        return id(self.file), self.offset, self.dtype, self.shape


def _tensor(name: object, saved: _Saved, file: _native.File) -> Tensor:
    storage, first, shape, strides, requires_grad, hooks = saved.arguments
    if not (
        type(name) is str
        and (type(storage), type(shape), type(strides)) == (_Storage, tuple, tuple)
        and all(map(is_count, (first, *shape, *strides)))
        and (requires_grad, hooks) == (False, {})
    ):
        raise ValueError("it is no plain tensor")
    count, width = 1, BITS[storage.dtype] // 8
    for size, step in zip(shape[::-1], strides[::-1], strict=True):
        if size != 1 and step != count:
            raise ValueError("it is not contiguous")
        count *= size
    if not count or (first + count) * width > storage.nbytes:
        raise ValueError("it is empty, or does not fit its storage")
    return _TiedByPlace(name, storage.dtype, shape, count * width, storage.offset + first * width, file)


def _read(file: _native.File, members: list[Member], label: str) -> list[Tensor] | None:
    archive = TorchArchive(file, label, members)
    if archive.is_big_endian or "constants.pkl" in archive.members:
        return None
    data = archive.read("data.pkl")
    if not data.startswith(b"\x80\2") or any(member.compress_type for member in members):
        return None
    check_claims(data)
    records = {}
    for name, member in archive.members.items():
        if name.startswith("data/"):
            records[name.removeprefix("data/")] = archive.offset(name), member.file_size
    unpickler = _StateDictUnpickler(data, records)
    content = unpickler.load()
    # Each storage must serve the dict's own values, or else something lies beside them.
    if len(unpickler.storages) != len(records) or unpickler.uses != len(set(map(id, content.values()))):
        return None
    return [_tensor(name, saved, file) for name, saved in content.items()]


def plain_state_dict(file: _native.File, members: list[Member], label: str) -> list[Tensor] | None:
    """The file's tensors, or None if it is no plain state dict."""
    try:
        return _read(file, members, label)
    except Exception:  # Another kind of pickle can raise anything.
        return None
