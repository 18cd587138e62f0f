"""Guards the reading of a file as raw ids, which succeeds on any bytes and with any dtype."""

from __future__ import annotations

import os
import re
import struct

import numpy as np

from .._base.dtypes import BITS
from .._base.text import counted
from .._errors import FormatError, warn
from .._io.inputs import RandomAccess
from .._io.opening import open_file
from .._tensor.base import PIECE, Tensor
from .._tensor.numbers import Array, numbers

# Reads the `.idx` file that Megatron writes beside a `.bin` of raw ids, and that gives their dtype.

_MAGIC = b"MMIDIDX\0\0"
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
        if not opened.start().startswith(_MAGIC):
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


_COMPRESSED = {"gz": b"\x1f\x8b", "zst": b"\x28\xb5\x2f\xfd", "xz": b"\xfd7zXZ", "bz2": b"BZh"}
#: Starts that are too long for raw ids to have by chance, with what they show and the remedy.
_NOT_IDS = {
    _MAGIC: "a Megatron index, which holds no ids. Give the .bin beside it",
    b"\x89HDF\r\n\x1a\n": "an HDF5 file, which rxhash does not read. Save its ids as .npy",
    b"SQLite format 3\0": "an SQLite database, which rxhash does not read. Save its ids as .npy",
    b"version https://git-lfs": "a Git LFS pointer. Run `git lfs pull`",
    b"GGUF\3\0\0\0": "a GGUF file, which holds weights. Give a file of token ids",
    b"<!DOCTYPE html": "a web page. Download the file itself",
    b"<!doctype html": "a web page. Download the file itself",
}
#: A pickle's protocol and first frame, and then a list, a dict or the name of a class.
_PICKLE = re.compile(rb"\x80[\x04\x05]\x95....\x00{4}[]}\x8c]", re.DOTALL)
#: Raw ids soon have a control character, even where they have no zero byte.
_TEXT = re.compile(rb"[\s -\xff]+")
_NUMBERS = re.compile(rb"(\xef\xbb\xbf)?[][\s\d,;-]+")
#: Vocabularies stay well below this, and two 16-bit ids that are read as one mostly lie above it.
_LARGEST_ID = 1 << 21
#: How many bytes are looked at, in each of three places.
_SAMPLE = 1 << 15
#: Fewer ids than this may show a pattern by chance.
_FEWEST = 32


def refuse_encoded(label: str, start: bytes, as_bytes: bool) -> None:
    """Refuse a file whose first bytes, with its name if they are few, show that its bytes are not ids."""
    suffix = label.lower().rpartition(".")[2]
    if suffix in ("json", "jsonl", "txt", "csv", "tsv") and _TEXT.fullmatch(start):
        remedy = "If it lists ids, save them as .npy. For text, give tokenizer= (--tokenizer)."
        if not as_bytes or _NUMBERS.fullmatch(start):
            raise FormatError(f"{label}: this is a .{suffix} file, and not raw ids. {remedy}")
        # The bytes of a text are the ids of a byte-level model.
        warn(f"{label}: each byte of this .{suffix} file is taken for an id. {remedy}")
    # A .npy file with no header is taken for raw ids, so its name must not hide what it is.
    if suffix == "npy" and re.fullmatch(rb"[\s -~]{16,}", start):
        raise FormatError(f"{label}: it holds text, and no ids. Download or save it again.")
    if _PICKLE.match(start):
        raise FormatError(f"{label}: this is a pickle, so its bytes are not the ids. Save them as .npy.")
    for kind, magic in _COMPRESSED.items():
        if start.startswith(magic) and (suffix == kind or (suffix == "npy" and len(magic) > 3)):
            raise FormatError(
                f"{label}: the file is compressed, so its bytes are not the ids. Unpack it first."
            )
    if start[257:265] in (b"ustar\x0000", b"ustar  \0"):
        raise FormatError(f"{label}: this is a tar archive, so its bytes are not the ids. Unpack it first.")
    for magic, what in _NOT_IDS.items():
        if start.startswith(magic):
            raise FormatError(f"{label}: this is {what}.")


def _sample(tensor: Tensor) -> bytes:
    if tensor.nbytes <= 3 * _SAMPLE:
        return bytes(tensor.read(0, tensor.nbytes))
    starts = (at // 8 * 8 for at in (0, tensor.nbytes // 2, tensor.nbytes - _SAMPLE))
    return b"".join(tensor.read(at, at + _SAMPLE) for at in starts)


def _too_large(ids: Array) -> Array:
    return np.abs(ids.astype(np.float64)) >= _LARGEST_ID


def _likeliest(data: bytes, most_bits: int) -> str:
    """The widest dtype in which these bytes are ids. Labels such as -100 need a signed one."""
    for bits in (each for each in (64, 32) if each <= most_bits):
        if not _too_large(ids := np.frombuffer(data, f"<i{bits // 8}")).any():
            return f"int{bits}" if bits == 64 or ids.min() < 0 else "uint32"
    return "uint8" if _TEXT.fullmatch(data) else "uint16"


def _doubt(tensor: Tensor) -> tuple[str, str] | None:
    """What is odd about the ids, and the dtype with which it would not be."""
    data, bits = _sample(tensor), BITS[tensor.dtype]
    ids = numbers(tensor.dtype, memoryview(data))
    # Padding reads as 0 in any dtype, so it is evidence of nothing.
    if bits > 16 and 4 * np.count_nonzero(_too_large(ids)) > np.count_nonzero(ids):
        largest = max(abs(int(ids.max())), abs(int(ids.min())))
        return f"ids reach {largest:,} in size, far beyond any vocabulary", _likeliest(data, bits)
    if tensor.dtype == "I16" and ids.min() < -100:  # -100 is the label that a loss ignores.
        return f"ids go down to {int(ids.min()):,}", "uint16"
    for wider in (64, 32):
        if 8 < bits < wider and len(ids) >= _FEWEST and tensor.nbytes % (wider // 8) == 0:
            wide, low = np.frombuffer(data, f"<i{wider // 8}"), ids[:: wider // bits]
            # Small ids are evidence only if nothing at all stands between them.
            telling = low[low > (0 if np.array_equal(wide, low) else 255)]
            is_varied = len(np.unique(telling)) >= _FEWEST // 2
            if not _too_large(wide).any() and (is_varied or 2 * np.count_nonzero(low > 255) > len(wide)):
                return "every second id is 0 or nearly so", _likeliest(data, wider)
    return None


def warn_of_wrong_dtype(tensor: Tensor, label: str) -> None:
    if doubt := _doubt(tensor):
        warn(
            f"{label}: {doubt[0]}. The file may hold {doubt[1]}: try dtype='{doubt[1]}' (--dtype {doubt[1]})."
        )
