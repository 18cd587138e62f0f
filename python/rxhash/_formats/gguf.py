"""llama.cpp's GGUF files. The core parses their headers."""

from __future__ import annotations

from .. import _native
from .._base.text import counted
from .._errors import NeedsOptionError, warn
from .._io.files import MAX_TRAILING
from .._io.inputs import Input
from .._tensor.base import FileTensor
from .._tensor.source import Group, Reading, Stream
from .format import Format, Shard

_LENIENT = "The tensors are intact: pass lenient=True (--lenient) to digest them."


def _header_of(opened: Input) -> _native.GgufHeader:
    """Nothing gives the header's length, so ever more of the file's start is tried, up to the core's limit."""
    file, length = opened.file if isinstance(opened.file, _native.File) else None, 1 << 17
    while True:
        start = file.read(0, min(length, file.size)) if file else opened.reader.peek(length)
        if header := _native.GgufHeader.parse(start, len(start) < length, opened.label):
            return header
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
    header = _header_of(opened)
    if opened.reader.size is not None:
        _check_size(header, opened.reader.size, opened.label, reading.lenient)
    if isinstance(opened.file, _native.File):
        shard = Shard(Group([FileTensor(*entry, opened.file) for entry in header.entries()]))
    else:
        stream = _stream_of(opened, header, reading.lenient)
        shard = Shard(Group(stream.tensors, stream=stream))
    shard.gguf_metadata = header.metadata()
    return shard


# A GGUF file is a folder's checkpoint only where nothing else is, so it has no suffix to be ranked by.
FORMAT = Format((), rank=0, recognises=lambda name, start: start.startswith(b"GGUF"), read=_read)
