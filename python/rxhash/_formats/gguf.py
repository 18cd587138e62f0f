"""llama.cpp's GGUF files, whole or split into parts. The core parses their headers."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from .. import _native
from .._base.extras import extra_of
from .._base.side_file import SideFile
from .._base.text import counted, listed, quoted
from .._errors import FormatError, NeedsOptionError, VariantError, warn
from .._io.folders import Folder
from .._io.inputs import MAX_TRAILING, Input
from .._tensor.base import FileTensor
from .._tensor.source import Group, Reading, Stream
from .format import Format, Shard

_LENIENT = "The tensors are intact: pass lenient=True (--lenient) to digest them."


class Metadata(dict[str, object]):
    """A file's keys. A long array, such as a vocabulary, is only described, until it is asked for in full."""

    def __init__(self, header: _native.GgufHeader, start: bytes) -> None:
        super().__init__(header.metadata())
        self._header = header
        self._start = start

    def in_full(self, key: str) -> object:
        return self._header.in_full(self._start, key)


def _header_of(opened: Input) -> tuple[_native.GgufHeader, Metadata]:
    """Nothing gives the header's length, so ever more of the file's start is tried, up to the core's limit."""
    file, length = opened.file if isinstance(opened.file, _native.File) else None, 1 << 17
    while True:
        start = file.read(0, min(length, file.size)) if file else opened.reader.peek(length)
        header = _native.GgufHeader.parse(start, len(start) < length, opened.label)
        if header:
            return header, Metadata(header, start[: header.data_start])
        length *= 4


def _check_size(header: _native.GgufHeader, size: int, label: str, lenient: bool) -> None:
    if count := header.trailing_bytes(size, label):
        cause = f"{label}: the file has {counted(count, 'byte')} of trailing data after the last tensor."
        if not lenient:
            raise NeedsOptionError(f"{cause} {_LENIENT}")
        warn(cause)


def _stream_of(opened: Input, header: _native.GgufHeader, lenient: bool) -> Stream:
    reader = opened.reader

    def trailing(piece: bytes) -> None:
        if reader.position - header.padded_end > MAX_TRAILING and not (lenient and reader.size):
            raise NeedsOptionError(
                f"{opened.label}: more than {MAX_TRAILING >> 20} MiB of data follow the last tensor. Save the "
                f"stream to a file. {_LENIENT}"
            )

    def check_end() -> None:
        reader.drain(trailing)
        if reader.position != reader.size:
            _check_size(header, reader.position, opened.label, lenient)

    reader.notices_cuts = True  # The header gives the file's length.
    reader.read(header.data_start)
    if reader.position < header.data_start:
        header.trailing_bytes(reader.position, opened.label)
    return Stream(opened, header.entries(), check_end)


def _read(opened: Input, reading: Reading) -> Shard:
    header, metadata = _header_of(opened)
    if opened.reader.size is not None:
        _check_size(header, opened.reader.size, opened.label, reading.lenient)
    if isinstance(opened.file, _native.File):
        shard = Shard(Group([FileTensor(*entry, opened.file) for entry in header.entries()]))
    else:
        stream = _stream_of(opened, header, reading.lenient)
        shard = Shard(Group(stream.tensors, stream=stream))
    shard.gguf_metadata = metadata
    return shard


# A GGUF file is a folder's checkpoint only where nothing else is, so it has no suffix to be ranked by.
FORMAT = Format((), rank=0, recognises=lambda name, start: start.startswith(b"GGUF"), read=_read)


# The parts into which llama.cpp splits a model: finding them by name, and checking that they belong together.

#: Reports and manifests list a GGUF file's metadata as if it were a file of this name.
METADATA = "__metadata__"
_PART = re.compile(r"(?P<stem>.+)-(?P<number>\d{5})-of-(?P<count>\d{5})(?P<suffix>\.gguf)", re.I | re.S)
#: Repositories keep a vision projector, or the statistics that a quantisation used, beside the model.
_COMPANION = re.compile(r"(.*[-_.])?mmproj.*|(.*[-_.])?imatrix(_\w+)?\.gguf", re.I | re.S)
#: These tell how the tensors are laid out in files, and nothing about the model.
_LAYOUT_KEYS = ("split.no", "split.count", "split.tensors.count", "general.alignment")


class GgufPart(NamedTuple):
    """What a file's own metadata says of its place. A file that is not split is part 1 of 1."""

    number: int
    of: int


def part_of(shard: Shard) -> GgufPart:
    metadata = shard.gguf_metadata or {}
    index, count = metadata.get("split.no"), metadata.get("split.count")
    # A file that llama-gguf-split has merged keeps these keys, with a count of 0.
    return (
        GgufPart(index + 1, count)
        if isinstance(index, int) and isinstance(count, int) and count
        else GgufPart(1, 1)
    )


def with_other_parts(folder: Folder, path: str, reading: Reading) -> list[str]:
    """As in llama.cpp, the first part stands for all. Any other file stands for itself."""
    base, slash, name = path.rpartition("/")
    if not (match := _PART.fullmatch(name)) or int(match["number"]) != 1:
        return [path]
    count = int(match["count"])
    names = [f"{match['stem']}-{n:05}-of-{count:05}{match['suffix']}" for n in range(1, count + 1)]
    if absent := sorted(set(names) - set(folder.listing(base + slash)[0])):
        if reading.lenient:
            return [path]
        raise NeedsOptionError(
            f"{folder.label(path)}: the model has {count} parts, and lacks {listed(absent)}. Download what is "
            "missing, or pass lenient=True (--lenient) to digest the first part alone."
        )
    return [base + slash + each for each in names] or [path]


def _is_variant(name: str, variant: str) -> bool:
    stem = match["stem"] if (match := _PART.fullmatch(name)) else name.rpartition(".")[0]
    return bool(re.fullmatch(rf"(.*[-.])?{re.escape(variant)}", stem, re.I | re.S))


def model_among(folder: Folder, base: str, files: Iterable[str], reading: Reading) -> list[str]:
    """The paths of the one GGUF model among a folder's files. It is empty if there is no GGUF file."""
    names = [name for name in sorted(files) if name.lower().endswith(".gguf") and not name.startswith(".")]
    names = [name for name in names if not _COMPANION.fullmatch(name)] or names
    models = sorted({_PART.sub(r"\g<stem>-00001-of-\g<count>\g<suffix>", name) for name in names})
    wanted = [name for name in models if reading.variant is None or _is_variant(name, reading.variant)]
    if not models:
        return []
    if len(wanted) != 1:
        what = "more than one GGUF model" if wanted else f"no variant {quoted(reading.variant or '')}, only"
        raise VariantError(
            f"{folder.label(base)}: it holds {what}: {listed(wanted or models, 8)}. Give the path of the file that "
            "you mean, or the end of its name as variant= (--variant), such as Q4_K_M."
        )
    # A folder stands for a whole model, so no part may be missing from it.
    if wanted[0] not in names:
        raise FormatError(
            f"{folder.label(base)}: the model lacks its first part, {quoted(wanted[0])}. Download it."
        )
    return with_other_parts(folder, base + wanted[0], reading)


def _alone(label: str, part: GgufPart, lenient: bool) -> SideFile:
    if part.number == 1 and not lenient:
        raise NeedsOptionError(
            f"{label}: it is the first of {part.of} parts of a model, and the others were not found. Give a folder "
            f"that holds all as NAME-00001-of-{part.of:05}.gguf and so on, or pass lenient=True (--lenient) to "
            "digest this part alone."
        )
    warn(
        f"{label}: it is part {part.number} of {part.of}, and the model's other parts are not in this digest."
    )
    return SideFile(note=f"only part {part.number} of {part.of} was read")


def _check_set(shards: Mapping[str, Shard]) -> None:
    count = len(shards)
    tensors = sum(len(shard.names()) for shard in shards.values())
    for number, (label, shard) in enumerate(shards.items(), 1):
        stated = (shard.gguf_metadata or {}).get("split.tensors.count")
        if part_of(shard) != (number, count):
            cause = "it is named as part {} of {}, but says that it is part {} of {}"
            cause = cause.format(number, count, *part_of(shard))
        elif stated != tensors:
            cause = f"it says that the model has {stated} tensors, but the {count} parts hold {tensors}"
        else:
            continue
        raise FormatError(f"{label}: {cause}. Download all parts of one release.")


def metadata_files(shards: Mapping[str, Shard], lenient: bool) -> dict[str, SideFile]:
    """Check that the shards, by their labels, make one model. Return what its tensors leave unchecked."""
    (label, first), *others = shards.items()
    found: dict[str, SideFile] = {}
    if others:
        _check_set(shards)
    elif (part := part_of(first)).of > 1:
        found["the other parts"] = _alone(label, part, lenient)
    keys = {
        key if shard is first else f"part {part_of(shard).number}/{key}": extra_of(value, key)
        for shard in shards.values()
        for key, value in (shard.gguf_metadata or {}).items()
        if key not in _LAYOUT_KEYS
    }
    return found | ({METADATA: SideFile(keys)} if keys else {})
