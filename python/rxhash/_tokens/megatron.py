"""Reads the `.idx` file that Megatron writes beside a `.bin` of raw ids, and that gives their dtype."""

from __future__ import annotations

import os
import struct

import numpy as np

from .._base.dtypes import BITS
from .._base.text import counted
from .._errors import FormatError
from .._io.files import RandomAccess
from .._io.opening import open_file
from .._tensor.base import PIECE

MAGIC = b"MMIDIDX\0\0"
#: The magic, the version, the dtype's code and the number of sequences.
_HEADER = struct.Struct("<9sQBQ")
#: Codes 6 and 7 are floats. Only fairseq, from which the format comes, and some forks write 9 and 10.
_DTYPES = {1: "U8", 2: "I8", 3: "I16", 4: "I32", 5: "I64", 8: "U16", 9: "U32", 10: "U64"}


def _lengths_offset(index: RandomAccess, sequences: int) -> int | None:
    """Where the sequences' lengths start, if the file is as long as its header says."""
    # Each sequence has an int32 length and an int64 offset.
    rest = index.size - _HEADER.size - 12 * sequences
    if rest < 8:
        return None if rest else _HEADER.size  # fairseq's index has no documents.
    documents = int.from_bytes(index.read(_HEADER.size, 8), "little")
    # A multimodal index ends with a byte for each sequence.
    return _HEADER.size + 8 if rest - 8 - 8 * documents in (0, sequences) else None


def indexed_dtype(path: str, size: int, label: str) -> str | None:
    """The dtype of a local `.bin` of this size, if Megatron's index lies beside it."""
    stem, suffix = os.path.splitext(path)
    if suffix != ".bin" or not os.path.isfile(f"{stem}.idx"):
        return None
    with open_file(f"{stem}.idx") as (opened, index):
        if not opened.start().startswith(MAGIC):
            return None
        damaged = FormatError(f"{opened.label}: this Megatron index is cut short or damaged. Restore it.")
        if index.size < _HEADER.size:
            raise damaged
        _, version, code, sequences = _HEADER.unpack(index.read(0, _HEADER.size))
        if version != 1:
            raise FormatError(
                f"{opened.label}: this Megatron index has version {version}, and rxhash reads 1. Without "
                "it, the .bin needs dtype= (--dtype)."
            )
        if code not in _DTYPES:
            raise FormatError(
                f"{opened.label}: its dtype has the code {code}, which is no integer type. Give token ids."
            )
        if (start := _lengths_offset(index, sequences)) is None:
            raise damaged
        end = start + 4 * sequences
        pieces = (index.read(at, min(PIECE, end - at)) for at in range(start, end, PIECE))
        count = sum(int(np.frombuffer(piece, "<i4").sum(dtype=np.int64)) for piece in pieces)
        if (expected := count * BITS[_DTYPES[code]] // 8) != size:
            raise FormatError(
                f"{label}: it has {counted(size, 'byte')}, but {opened.label} lists {counted(count, 'id')} in "
                f"{expected:,}. It is cut short, or the two don't belong together. Restore both."
            )
        return _DTYPES[code]
