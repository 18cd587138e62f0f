"""Files that `torch.save` wrote. They are pickles, so only torch's restricted loader opens them."""

from __future__ import annotations

import re
import sys
import warnings
import zipfile
from typing import Any

import torch

from .. import _native
from .._errors import FormatError, MissingExtraError
from .._text import first_line, quoted
from .base import ZERO_3, Group, RandomAccess, Refused
from .memory import flatten
from .seekable import data_offset, open_seekable, open_zip
from .torch_tensors import TorchTensor


def _records(file: _native.File, label: str) -> dict[int, int] | None:
    """The offset and length of each storage, if the file holds them just as they lie in memory."""
    if file.read(0, 2) != b"PK":
        return None
    archive, records = open_zip(file, label), {}
    inside = {name.partition("/")[2] for name in archive.namelist()}
    if "constants.pkl" in inside:
        raise FormatError(
            f"{label}: it is a TorchScript program, which holds code. If you trust it, digest torch.jit.load(path)."
        )
    if "data.pkl" not in inside:
        raise FormatError(f"{label}: it is a zip archive, and no torch file. Unpack it, and give the folder.")
    for member in archive.infolist():
        path = member.filename.partition("/")[2]
        if member.compress_type != zipfile.ZIP_STORED:
            return None
        if (
            path == "byteorder"
            and file.read(data_offset(file, member, label), 1) != sys.byteorder[:1].encode()
        ):
            return None
        if path.startswith("data/") and member.file_size:
            records[data_offset(file, member, label)] = member.file_size
    return records


def _refuse_zero_3(group: Group, label: str) -> None:
    """Files of two models would otherwise share a digest, since they hold none of the parameters."""
    placeholders = sum(tensor.shape == (0,) for tensor in group.tensors)
    is_deepspeed = label.endswith("model_states.pt") or "ds_version" in group.extras
    if (is_deepspeed and placeholders) or 1 < placeholders == len(group.tensors):
        raise FormatError(
            f"{label}: {placeholders:,} of its tensors have the shape [0] and no values. {ZERO_3}"
        )


def _load(source: Any, label: str, mmap: bool) -> Group:
    if torch.__version__ < "2.6":  # Before that, a crafted file could run code despite weights_only.
        raise MissingExtraError(
            'Reading torch files safely needs a newer torch. Run: pip install "torch>=2.6"'
        )
    try:
        with warnings.catch_warnings(action="ignore"):
            content = torch.load(source, map_location="cpu", weights_only=True, mmap=mmap)
    except Exception as error:  # A damaged pickle can raise anything.
        if isinstance(error, FormatError) or (isinstance(error, OSError) and error.filename):
            raise
        if needed := re.search(r"GLOBAL (\S+)", str(error)):
            raise FormatError(
                f"{label}: loading it would run {quoted(needed[1])}, which is not safe. If you trust "
                "the file, "
                "load it yourself and digest its state dict."
            ) from None
        cause = (
            "its pickle is not one of plain tensors" if "weights_only" in str(error) else first_line(error)
        )
        raise FormatError(
            f"{label}: torch can't load it safely ({cause}). Download it again, or save a state dict."
        ) from None
    group = flatten(content, label)
    _refuse_zero_3(group, label)
    for tensor in group.tensors:
        if isinstance(tensor, Refused):
            tensor.label = label
    return group


def _locate(group: Group, file: _native.File, records: dict[int, int]) -> bool:
    """Tell each mapped tensor where its storage lies in the file. Fail unless all are accounted for."""
    tensors = [tensor for tensor in group.tensors if isinstance(tensor, TorchTensor) and tensor.nbytes]
    if not tensors or not records:
        return not tensors
    base = min(tensor.storage.data_ptr() for tensor in tensors) - min(records)
    if base % 4096:  # A mapping starts on a page.
        return False
    found = set()
    for tensor in tensors:
        offset = tensor.storage.data_ptr() - base
        if records.get(offset) != tensor.storage.nbytes():
            return False
        tensor.mapped = file, offset
        found.add(offset)
    return len(found) == len(records)


def read_torch_file(file: RandomAccess, label: str, path: str | None) -> Group:
    if path and isinstance(file, _native.File) and (records := _records(file, label)) is not None:
        group = _load(path, label, mmap=True)
        if _locate(group, file, records):
            return group
    # Unmapped, torch also checks each storage's length against the archive.
    return _load(open_seekable(file), label, mmap=False)
