"""safetensors files. The core parses their headers."""

from __future__ import annotations

from collections.abc import Callable

from .. import _native
from .._errors import NeedsOptionError, warn
from .._io.inputs import MAX_TRAILING, Input
from .._tensor.base import FileTensor
from .._tensor.source import Group, Reading, Stream
from .format import Format, Shard


def _report_warnings(header: _native.Header, label: str) -> None:
    for warning in header.take_warnings():
        warn(f"{label}: {warning}")


class _LocalFile(Shard):
    header: _native.Header

    def __init__(self, file: _native.File, label: str, lenient: bool) -> None:
        self._file, self.header = file, _native.Header.read(file, lenient)
        _report_warnings(self.header, label)

    def group(self, in_bulk: bool = False) -> Group:
        if in_bulk:
            return Group(columns=_native.Columns.of_file(self._file, self.header))
        return Group([FileTensor(*entry, self._file) for entry in self.header.entries()])

    def names(self) -> list[str]:
        return self.header.names()


class StreamedFile(Shard):
    """A file that is digested as it arrives."""

    header: _native.Header

    def __init__(self, opened: Input, lenient: bool, tap: Callable[[bytes], object] = len) -> None:
        """`tap` is shown the bytes before and after the tensors' data."""
        self._input, self._lenient, self._tap, reader = opened, lenient, tap, opened.reader
        reader.notices_cuts = True  # The header gives the file's length.
        length = _native.Header.json_length(reader.peek(_native.PROBE), reader.label)
        tap(reader.read(8))
        tap(text := reader.read(length))
        self.header = _native.Header.parse(text, length, lenient, reader.label)
        if reader.size is not None:
            self.header.check_size(reader.size, reader.label)
        _report_warnings(self.header, reader.label)
        self.stream = Stream(opened, self.header.entries(), self._check_end)
        super().__init__(Group(list(self.stream.tensors), stream=self.stream))

    def names(self) -> list[str]:
        return self.header.names()

    def _check_end(self) -> None:
        reader, end = self._input.reader, self.header.data_start + self.header.data_len
        is_finite = reader.size is not None or self._input.file is not None

        def trailing(piece: bytes) -> None:
            self._tap(piece)
            if reader.position - end > MAX_TRAILING and not (self._lenient and is_finite):
                remedy = "pass" if is_finite else "save the stream to a file, and pass"
                raise NeedsOptionError(
                    f"{reader.label}: more than {MAX_TRAILING >> 20} MiB of data follow the last "
                    f"tensor. The tensors are intact: {remedy} lenient=True (--lenient) to digest them."
                )

        reader.drain(trailing)
        if reader.position != reader.size:
            self.header.check_size(reader.position, reader.label)
            _report_warnings(self.header, reader.label)


def has_header(start: bytes) -> bool:
    """A header's length can spell any short signature, but then the header follows it."""
    return start[4:8] == bytes(4) and start[8:].lstrip()[:1] == b"{"


def _recognises(name: str, start: bytes) -> bool:
    return name.endswith(".safetensors") or has_header(start)


def _read(opened: Input, reading: Reading) -> Shard:
    if isinstance(opened.file, _native.File):
        return _LocalFile(opened.file, opened.label, reading.lenient)
    return StreamedFile(opened, reading.lenient)


FORMAT = Format(("safetensors",), rank=0, recognises=_recognises, read=_read)
