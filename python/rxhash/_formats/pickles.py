"""What the readers of pickles share, and the reader of a distributed checkpoint's, which runs nothing."""

from __future__ import annotations

import io
import pickle
import pickletools
import re
from typing import Any

from .._base.dtypes import FROM_LIBRARY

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
