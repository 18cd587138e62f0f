"""Reads the pickles of a distributed checkpoint. Nothing that they name is imported or run."""

from __future__ import annotations

import io
import pickle
import pickletools
from typing import Any

from .._base.dtypes import FROM_LIBRARY

_CHECKPOINT = "torch.distributed.checkpoint"
_STORAGES = {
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


class Record:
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


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name in _ALLOWED.get(module, "").split():
            return Record
        if (module, name) == ("collections", "OrderedDict"):
            return _Mapping
        if module == "torch" and name == "Size":
            return tuple
        if module == "torch" and (
            dtype := FROM_LIBRARY.get(name) or _STORAGES.get(name.removesuffix("Storage"))
        ):
            return dtype
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, which is not on the allow-list")

    def persistent_load(self, key: Any) -> Any:
        return key


def unpickle(data: bytes) -> Any:
    # The loader would allocate whatever a length or a memo index claims, so they are checked first.
    for operation, argument, _ in pickletools.genops(data):
        if operation.name in ("PUT", "LONG_BINPUT", "FRAME") and int(argument or 0) > len(data):
            raise pickle.UnpicklingError("it claims an impossible size")
    return _Unpickler(io.BytesIO(data)).load()
