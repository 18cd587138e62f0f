"""The table of file formats. The first that recognises a file reads it.

Every format's module is imported at start-up, so each imports its heavy libraries only when it reads.
"""

from __future__ import annotations

import os
from typing import NoReturn

from .. import _native
from .._base.parsing import encoding_of
from .._errors import FormatError, PlaceholderError, UnreadFormatError
from .._io.inputs import Input
from .._tensor.source import Reading
from . import foreign, gguf, numpy_files, safetensors, torch_file
from .format import Format, Shard

FORMATS = (
    gguf.FORMAT,
    safetensors.FORMAT,
    numpy_files.NPY,
    numpy_files.NPZ,
    torch_file.FORMAT,
)
#: Each format's rank, by its suffixes.
RANKS = {suffix: each.rank for each in FORMATS for suffix in each.suffixes}
ARCHIVE_SUFFIXES = (".tar", ".tar.gz", ".tgz")


def format_of(opened: Input) -> Format | None:
    name, start = opened.name.lower(), opened.start()
    return next((each for each in FORMATS if each.recognises(name, start)), None)


def is_archive(opened: Input) -> bool:
    start = opened.start()
    return (start.startswith(b"\x1f\x8b") or start[257:262] == b"ustar") and not format_of(opened)


def is_json(opened: Input) -> bool:
    start = opened.start()
    text = start.decode(encoding_of(start), "ignore")
    return (opened.name.lower().endswith(".json") or text.lstrip()[:1] == "{") and not format_of(opened)


def refuse_unread(opened: Input) -> NoReturn:
    """Say what a file in none of the formats is. Only one that is named as ours can be called damaged."""
    name, label = opened.name.lower(), opened.label
    try:
        _native.Header.json_length(opened.start(), label)
    except PlaceholderError:
        raise
    except FormatError:
        pass  # The core only says that the file is not safetensors, and more can be said of it here.
    if kind := foreign.by_signature(name, opened.start()) or foreign.by_name(name):
        raise kind.error(label)
    # Many formats use .bin and .ckpt, so those two say nothing of a file's content.
    suffixes = (*(f".{each}" for each in RANKS.keys() - {"bin", "ckpt"}), ".gguf", ".nemo", *ARCHIVE_SUFFIXES)
    if name.endswith(suffixes):
        raise FormatError(
            f"{label}: its content is not what its name says, nor any other format that rxhash "
            "reads. Download or save it again."
        )
    raise UnreadFormatError(
        f"{label}: it is not safetensors, GGUF, a torch or NumPy file, or a tar archive. If it holds weights, "
        "convert it to safetensors. For raw token ids use `rxhash tokens`, and for any whole file `rxhash sum`."
    )


def read_shard(opened: Input, reading: Reading) -> Shard:
    start = opened.start()
    name = opened.name.lower()
    # A data file of a distributed checkpoint may be safetensors inside, and is still read with its folder.
    is_part = name.endswith(".distcp") and not (reading.lenient or reading.whole)
    if (is_part or not safetensors.has_header(start)) and (kind := foreign.by_signature(name, start)):
        raise kind.error(opened.label)
    if found := format_of(opened):
        return found.read(opened, reading)
    # A stream or a blob has no suffix. One that starts with a header's length is damaged safetensors.
    if not os.path.splitext(opened.name)[1] and start[4:8] == bytes(4):
        return safetensors.FORMAT.read(opened, reading)
    refuse_unread(opened)
