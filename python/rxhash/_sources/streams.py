"""File objects, pipes, URLs and archives as sources. They are read once, and nothing is written."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any

from .. import _manifest, _native
from .._errors import FormatError
from .._files import MAX_TEXT, check_size, is_url, open_input, parse_json
from .._manifest import Manifest
from .._text import label_of, quoted
from . import tar
from .base import Group, RandomAccess, Reading, Source, is_http
from .choice import ListedFolder, choose, is_weights_name, superseded
from .formats import LoadedFile, check_is_weights, check_not_posing, kind_of
from .reader import Reader
from .seekable import FileObject
from .side_files import beside_checkpoint, config_in_headers, size_limit
from .streamed import StreamedFile


class Opened:
    """A stream that is ready to read. `file` reads the same bytes at any offset, where that is possible."""

    def __init__(
        self, name: str, reader: Reader, file: RandomAccess | None = None, owned: Any = None
    ) -> None:
        self.name, self.reader, self.file, self._owned = name, reader, file, owned

    def close(self) -> None:
        if self._owned is not None:
            self._owned.close()

    def check_unchanged(self) -> None:
        if self.file is not None:
            self.file.check_unchanged()


def open_stream(source: Any) -> Opened:
    """Open a URL, `-`, the path of a file or pipe, or a file object."""
    if is_http(source):
        from .http import Url

        return Url(source).opened()
    if is_url(source):
        from .remote import remote_stream

        return remote_stream(source)
    if isinstance(source, str) and source == "-":
        if sys.stdin is None or sys.stdin.isatty():
            raise FormatError("Standard input is a terminal. Pipe a safetensors file or an archive into it.")
        return Opened("", Reader(sys.stdin.buffer, "standard input"))
    if isinstance(source, str | os.PathLike):
        path = os.fsdecode(source)
        file = _native.File(path) if os.path.isfile(path) else None
        stream = open_input(path)
        return Opened(path, Reader(stream, label_of(path), file.size if file else None), file, stream)
    name = name if isinstance(name := getattr(source, "name", ""), str) else ""
    label = label_of(name) or "the stream"
    return Opened(name, Reader(source, label), FileObject.of(source, label))


class _Single(Source):
    def __init__(self, opened: Opened, group: Group) -> None:
        super().__init__(opened.reader.label, group)
        self.rereadable = opened.file is not None
        self.headers = [group.header] if isinstance(group, StreamedFile) else []
        self.side_files = config_in_headers(self.headers)
        self._opened = opened

    def groups(self) -> Iterator[Group]:
        with contextlib.closing(self._opened):
            yield from super().groups()

    def check_unchanged(self) -> None:
        self._opened.check_unchanged()


class _ArchiveFolder(ListedFolder):
    def __init__(self, label: str, paths: list[str], contents: dict[str, bytes]) -> None:
        super().__init__(paths)
        self._label, self._contents = label, contents

    def label(self, path: str = "") -> str:
        return f"{self._label}, member {quoted(path)}" if path else self._label

    def read(self, path: str) -> bytes:
        if path not in self._contents:
            raise FormatError(f"{self.label(path)}: it can't be read from the archive. Unpack the archive.")
        return self._contents[path]


def _is_worth_keeping(path: str, size: int, held: int) -> bool:
    """Whether a member is a JSON file that decides the checkpoint, or a small one whose keys are compared."""
    name = path.rpartition("/")[2]
    if name.endswith(".json") and (is_weights_name(name) or name in ("model_index.json", "config.json")):
        return True
    return 0 < size <= size_limit(path) and held < MAX_TEXT // 4


class _Archive(Source):
    """Which files count is known only at the end, so all are digested and the others dropped."""

    rereadable = False

    def __init__(self, opened: Opened, reading: Reading) -> None:
        super().__init__(opened.reader.label)
        self._opened, self._reading = opened, reading

    def groups(self) -> Iterator[Group]:
        paths, indexes, shards, held = [], {}, dict[str, StreamedFile](), 0
        with contextlib.closing(self._opened):
            for path, body in tar.members(self._opened.reader):
                paths.append(path)
                if path.lower().endswith(".safetensors"):
                    shards[path] = StreamedFile(
                        tar.require_bytes(self.label, path, body), self._reading.lenient
                    )
                    yield shards[path]
                elif body and _is_worth_keeping(path, body.size or 0, held):
                    check_size(held := held + (body.size or 0), body.label)
                    indexes[path] = body.read_small_file(MAX_TEXT)
        folder = _ArchiveFolder(self.label, paths, indexes)
        selection = choose(folder, self._reading, folder.only_subfolder())
        choices = selection.choices
        if len(choices) != 1 or choices[0].prefix or not shards.keys() >= set(choices[0].files):
            raise FormatError(
                f"{self.label}: only plain safetensors checkpoints are read in an archive. Unpack it."
            )
        names = {file: shards[file].header.names() for file in choices[0].files}
        overruled = superseded(folder, choices[0], names)
        self.headers = [shards[file].header for file in names]
        self.side_files = beside_checkpoint(folder, selection, overruled) | config_in_headers(self.headers)
        for file, shard in shards.items():
            for name, tensor in zip(shard.header.names(), shard.stored, strict=True):
                if file not in names or (file, name) in overruled:
                    self.dropped.add(tensor)

    def check_unchanged(self) -> None:
        self._opened.check_unchanged()


def stream_source(opened: Opened, reading: Reading) -> Source | Manifest:
    reader = opened.reader
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(opened.close)
        start = reader.peek(_native.PROBE)
        kind = kind_of(opened.name, start)
        if kind == "json":
            reader.notices_cuts = True  # A JSON object that is cut short does not parse.
            data = parse_json(reader.read_small_file(MAX_TEXT), reader.label)
            if isinstance(data, dict) and "weight_map" in data:
                raise FormatError(f"{reader.label}: an index is no use without its folder. Give the folder.")
            manifest = _manifest.from_json(data, reader.label)
            check_not_posing(opened.name, reader.label, reading)
            return manifest
        if kind in ("torch", "npy", "npz"):
            if opened.file is None:
                raise FormatError(
                    f"{reader.label}: a {kind} file can't be read in one pass. Save it to disk first."
                )
            return _Single(opened, LoadedFile(kind, opened.file, reader.label, None, reading.lenient).group())
        if kind == "tar":
            source: Source = _Archive(opened, reading)
        else:
            check_is_weights(opened.name, start, reader.label)
            source = _Single(opened, StreamedFile(reader, reading.lenient, opened.file))
        cleanup.pop_all()
        return source
