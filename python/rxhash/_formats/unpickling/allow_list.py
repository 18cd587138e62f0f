"""The readers of pickles that take only the classes on an allow-list, and what all readers share."""

from __future__ import annotations

import io
import pickle
import pickletools
import re
from collections.abc import Hashable
from typing import Any, NamedTuple

from ... import _native
from ..._base.dtypes import BITS, FROM_LIBRARY
from ..._base.parsing import is_count
from ..._io.zips import Member, TorchArchive
from ..._tensor.base import FileTensor, Tensor

# What the readers of pickles share, and the reader of a distributed checkpoint's, which runs nothing.

#: The number with which a file of torch's old format starts, as a pickle of its own.
OLD_FORMAT = 0x1950A86A20F9469CFC6C
_CHECKPOINT = "torch.distributed.checkpoint"
STORAGES = {
    "Double": "F64",
    "Float": "F32",
    "Half": "F16",
    "BFloat16": "BF16",
    "Long": "I64",
    "Int": "I32",
    "Short": "I16",
    "Char": "I8",
    "Byte": "U8",
    "Bool": "BOOL",
    "ComplexFloat": "C64",
    "ComplexDouble": "C128",
}
_ALLOWED = {
    f"{_CHECKPOINT}.metadata": (
        "Metadata TensorStorageMetadata BytesStorageMetadata ChunkStorageMetadata TensorProperties "
        "MetadataIndex StorageMeta _MEM_FORMAT_ENCODING"
    ),
    # Megatron also stores the plan by which it saved.
    f"{_CHECKPOINT}.planner": "SavePlan WriteItem WriteItemType TensorWriteData BytesIOWriteData",
    "megatron.core.dist_checkpointing.strategies.torch": "MCoreMetadata MCoreSavePlan",
    f"{_CHECKPOINT}.filesystem": "_StorageInfo",
    "torch.serialization": "_get_layout",
    "torch.storage": "UntypedStorage",
    "torch._utils": "_rebuild_tensor_v2 _rebuild_tensor_v3",
    "pathlib": "Path PosixPath WindowsPath PurePosixPath",
    "pathlib._local": "Path PosixPath WindowsPath PurePosixPath",
}


class StandIn:
    """Stands in for every class and function on the allow-list. It only keeps what it is given."""

    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Mapping(dict[Any, Any]):
    def __setstate__(self, state: Any) -> None:
        """An ordered dict's attributes are of no use here."""


class _AllowListUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name in _ALLOWED.get(module, "").split():
            return StandIn
        if (module, name) == ("collections", "OrderedDict"):
            return _Mapping
        if module == "torch" and name == "Size":
            return tuple
        if module == "torch" and (
            dtype := FROM_LIBRARY.get(name) or STORAGES.get(name.removesuffix("Storage"))
        ):
            return dtype
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, which is not on the allow-list")

    def persistent_load(self, key: Any) -> Any:
        return key


def _harmless_run() -> re.Pattern[bytes]:
    """Matches a run of operations that can claim little memory or none. Most of a pickle is such runs."""
    by_length: dict[int, bytes] = {}
    for each in pickletools.opcodes:
        if (length := each.arg.n if each.arg else 0) >= 0 and each.name not in ("STOP", *_CLAIMS):
            by_length[length] = by_length.get(length, b"") + re.escape(each.code.encode("latin-1"))
    fixed = [b"[%b].{%d}" % (codes, length) for length, codes in sorted(by_length.items())]
    short_text = b"|".join(rb"\x%02x\0\0\0.{%d}" % (length, length) for length in range(96))
    # These are a memo index below 65,536, a short string, and the name of a class.
    others = [rb"r..\0\0", b"X(?:%b)" % short_text, rb"c[^\n]*\n[^\n]*\n"]
    return re.compile(b"(?:%b){0,256}" % b"|".join(fixed + others), re.DOTALL)


_CLAIMS = ("PUT", "LONG_BINPUT", "FRAME")
_HARMLESS_RUN = _harmless_run()


def check_claims(data: bytes) -> int:
    """Return the pickle's length. The loader would allocate whatever a length or a memo index claims."""
    stream = io.BytesIO(data)
    operations = pickletools.genops(stream)
    while run := _HARMLESS_RUN.match(data, stream.tell()):
        stream.seek(run.end())
        operation, argument, _ = next(operations)
        if operation.name == "STOP":
            return stream.tell()
        if operation.name in _CLAIMS and int(argument or 0) > len(data):
            raise pickle.UnpicklingError("it claims an impossible size")
    raise AssertionError("An empty run always matches.")


def unpickle(data: bytes) -> Any:
    check_claims(data)
    return _AllowListUnpickler(io.BytesIO(data)).load()


# Reads the usual torch file, a flat dict of contiguous tensors, several times faster than `any_pickle`.
#
# It accepts only what it understands in full. Any other file, and every error, is left to that reader.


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
