"""The table of file formats. The first that recognises a file reads it.

Every format's module is imported at start-up, so each imports its heavy libraries only when it reads.
"""

from __future__ import annotations

from .. import _native
from .._base.parsing import encoding_of
from .._errors import FormatError
from .._io.inputs import Input
from .._tensor.source import Reading
from . import gguf, npy, npz, safetensors, torch_file
from .format import Format, Shard

FORMATS = (
    gguf.FORMAT,
    safetensors.FORMAT,
    npy.FORMAT,
    npz.FORMAT,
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


def _refuse_misnamed(opened: Input) -> None:
    """Keep a file that is named as another format from being blamed for not being safetensors."""
    if opened.name.lower().endswith((*(f".{suffix}" for suffix in RANKS), ".gguf", *ARCHIVE_SUFFIXES)):
        try:
            _native.Header.json_length(opened.start(), opened.label)
        except FormatError as error:
            if "safetensors" not in str(error).removeprefix(opened.label):
                raise  # It is an LFS pointer, an error page or the like.
            raise FormatError(
                f"{opened.label}: its content is not what its name says, nor any other format that rxhash "
                "reads. Download or save it again."
            ) from None


def read_shard(opened: Input, reading: Reading) -> Shard:
    if found := format_of(opened):
        return found.read(opened, reading)
    _refuse_misnamed(opened)
    # The safetensors parser knows best how to say what else a file is.
    return safetensors.FORMAT.read(opened, reading)
