"""Files that `torch.save` wrote. They are pickles, so only restricted loaders open them.

A plain state dict is read by `state_dict`, and all else by torch's own loader, which maps the file.
The tensors are then read from the file and not through that mapping, because touching a mapped file
that has shrunk kills the process. What that loader refuses is read by `any_pickle`.
"""

from __future__ import annotations

import sys
import warnings
from types import ModuleType
from typing import BinaryIO

from .. import _native
from .._base.libraries import is_instance
from .._errors import FormatError, MissingExtraError, require
from .._io.files import open_seekable
from .._io.inputs import Input
from .._tensor.base import ZERO_3, Refused, Tensor
from .._tensor.source import Group, Reading
from .._tensor.stored import FileTensor
from .._tensor.views import Strided
from . import foreign
from .format import ZIP_MAGICS, Format, Shard, access_to, require_file
from .pickles import ONE_RANKS_SHARD


def _records(file: _native.File, label: str) -> dict[int, int] | None:
    """The offset and length of each storage, if the file holds them just as they lie in memory."""
    from .._io.zips import data_offset, members_of

    if file.read(0, 2) != b"PK":
        return None
    members, records = members_of(file, label), {}
    for member in members:
        path = member.filename.partition("/")[2]
        if member.compress_type:
            return None
        if (
            path == "byteorder"
            and file.read(data_offset(file, member, label), 1) != sys.byteorder[:1].encode()
        ):
            return None
        if path.startswith("data/") and member.file_size:
            records[data_offset(file, member, label)] = member.file_size
    return records


def refuse_zero_3(group: Group, label: str) -> None:
    """Files of two models would otherwise share a digest, since they hold none of the parameters."""
    placeholders = sum(tensor.shape == (0,) for tensor in group.tensors)
    is_deepspeed = label.endswith("model_states.pt") or "ds_version" in group.extras
    if (is_deepspeed and placeholders) or 1 < placeholders == len(group.tensors):
        raise FormatError(
            f"{label}: {placeholders:,} of its tensors have the shape [0] and no values. {ZERO_3}"
        )


def _require_torch(label: str) -> ModuleType:
    torch = require("torch", "torch", f"{label}: reading a torch file")
    if torch.__version__ < "2.6":  # Before that, a crafted file could run code despite weights_only.
        raise MissingExtraError(
            'Reading torch files safely needs a newer torch. Run: pip install "torch>=2.6"'
        )
    return torch


def _load(source: str | BinaryIO, label: str, reading: Reading) -> Group | None:
    """None if torch's restricted loader refuses the file, which it does to many that are intact."""
    torch = _require_torch(label)
    try:
        with warnings.catch_warnings(action="ignore"):
            content = torch.load(source, map_location="cpu", weights_only=True, mmap=isinstance(source, str))
    except Exception as error:  # A damaged pickle can raise anything.
        if isinstance(error, FormatError) or (isinstance(error, OSError) and error.filename):
            raise
        return None
    return _walked(content, label, reading)


def _walked(content: object, label: str, reading: Reading) -> Group:
    group = reading.walk(content, label)
    refuse_zero_3(group, label)
    for tensor in group.tensors:
        if isinstance(tensor, Refused):
            tensor.label = label
            # torch loads a DTensor once its class is imported. A live one's advice doesn't fit a file.
            if is_instance(tensor.value, "torch.distributed.tensor", "DTensor"):
                tensor.cause = f"{ONE_RANKS_SHARD}, or exclude it."
    return group


def _in_the_file(tensors: list[Tensor], file: _native.File, records: dict[int, int]) -> list[Tensor] | None:
    """The mapped tensors as views of the file. None unless they account for exactly its storages."""
    placements = {tensor: tensor.placement() for tensor in tensors if tensor.nbytes}
    blocks = {(each.address, each.size) for each in placements.values() if each}
    if not blocks or not records or None in placements.values():
        return None if placements else tensors
    mapping = min(blocks)[0] - min(records)
    if mapping % 4096 or {(address - mapping, size) for address, size in blocks} != records.items():
        return None

    def view(tensor: Tensor) -> Tensor:
        if (place := placements.get(tensor)) is None:
            return tensor
        storage = FileTensor(tensor.name, "U8", (place.size,), place.size, place.address - mapping, file)
        # The mapping will be gone, and another file's may take its address.
        return Strided(storage, tensor, place.first, place.axes, (file, tensor.identity()))

    return list(map(view, tensors))


def _recognises(name: str, start: bytes) -> bool:
    return start.startswith((*ZIP_MAGICS, b"\x80\2", b"\x80\3", b"\x80\4", b"\x80\5"))


def _with_any_objects(opened: Input, reading: Reading) -> Shard:
    from .any_pickle import content_of

    content = content_of(require_file(opened, "torch"), opened.label, access_to(opened))
    return Shard(_walked(content, opened.label, reading))


def _read(opened: Input, reading: Reading) -> Shard:
    from .._io.zips import members_of
    from .state_dict import plain_state_dict
    from .unpacked import PackedFile

    file = require_file(opened, "torch")
    members = members_of(file, opened.label) if opened.start().startswith(b"PK") else None
    if members is not None and (kind := foreign.by_members([each.filename for each in members])):
        raise kind.error(opened.label)
    if isinstance(file, PackedFile):  # torch's loader would hold all of it in memory.
        return _with_any_objects(opened, reading)
    if (
        isinstance(file, _native.File)
        and members
        and (tensors := plain_state_dict(file, members, opened.label))
    ):
        _require_torch(opened.label)  # Whether torch is needed must not depend on what a file holds.
        return Shard(Group(tensors))
    if isinstance(file, _native.File) and (records := _records(file, opened.label)) is not None:
        group = _load(opened.name, opened.label, reading)
        if group is None:
            return _with_any_objects(opened, reading)
        if (tensors := _in_the_file(group.tensors, file, records)) is not None:
            return Shard(group.with_tensors(tensors))
    # Unmapped, torch also checks each storage's length against the archive.
    group = _load(open_seekable(file), opened.label, reading)
    return _with_any_objects(opened, reading) if group is None else Shard(group)


FORMAT = Format(("bin", "pt", "pth", "ckpt"), rank=1, recognises=_recognises, read=_read)
