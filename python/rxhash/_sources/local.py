"""Files and folders on this machine."""

from __future__ import annotations

import os
from typing import Any

from .. import _manifest, _native
from .._errors import FormatError
from .._files import read_bytes
from .._manifest import Manifest
from .._text import printable
from .base import FileTensor, Group, Reading, Source
from .checkpoint import Checkpoint, Shard
from .choice import METADATA, Choice, Folder, Selection, choose, from_index, is_distributed_checkpoint
from .formats import LoadedFile, check_is_weights, check_not_posing, kind_of, report_warnings


class LocalFolder(Folder):
    def __init__(self, root: str) -> None:
        self.root = root

    def path(self, path: str) -> str:
        return os.path.join(self.root, path) if path else self.root

    def label(self, path: str = "") -> str:
        return printable(self.path(path))

    def listing(self, path: str) -> tuple[list[str], list[str]]:
        files: list[str] = []
        folders: list[str] = []
        if os.path.isdir(self.path(path) or "."):
            with os.scandir(self.path(path) or ".") as entries:
                for entry in entries:
                    (folders if entry.is_dir() else files).append(entry.name)
        return files, folders

    def read(self, path: str) -> bytes:
        _native.File(self.path(path))  # Refuses a pipe, on which a read could wait for ever.
        return read_bytes(self.path(path))

    def read_if_small(self, path: str, limit: int) -> bytes | None:
        file = _native.File(self.path(path))
        return file.read(0, file.size) if file.size <= limit else None


class SafetensorsFile(Shard):
    header: _native.Header

    def __init__(self, file: _native.File, label: str, lenient: bool) -> None:
        self.file, self.header = self.native = file, _native.Header.read(file, lenient)
        report_warnings(self.header, label)

    def group(self) -> Group:
        return Group([FileTensor(*entry, self.file) for entry in self.header.entries()])

    def names(self) -> list[str]:
        return self.header.names()

    def check_unchanged(self) -> None:
        self.file.check_unchanged()


def open_shard(path: str, reading: Reading) -> Shard:
    file, label = _native.File(path), printable(path)
    start = file.read(0, min(file.size, _native.PROBE))
    kind = kind_of(path, start)
    if kind in ("torch", "npy", "npz"):
        return LoadedFile(kind, file, label, path, reading.lenient)
    check_is_weights(path, start, label)
    return SafetensorsFile(file, label, reading.lenient)


def json_source(folder: Folder, name: str, reading: Reading) -> Manifest | Choice:
    data: Any = folder.json(name)
    if _manifest.is_manifest(data):
        check_not_posing(name, folder.label(name), reading)
        return _manifest.from_json(data, folder.label(name))
    if isinstance(data, dict) and "weight_map" in data:
        return from_index(folder, name, data)
    raise FormatError(
        f"{folder.label(name)}: this JSON is neither a manifest nor a checkpoint's index. "
        "Give the weights file, or the folder that holds it."
    )


def _distributed(path: str) -> Source:
    from .dcp import DistributedCheckpoint

    return DistributedCheckpoint(LocalFolder(path), "", lambda name: _native.File(os.path.join(path, name)))


def open_path(path: str, reading: Reading) -> Source | Manifest:
    if os.path.isdir(path):
        folder = LocalFolder(path)
        if is_distributed_checkpoint(folder, ""):
            return _distributed(path)
        selection = choose(folder, reading)
    else:
        file = _native.File(path)
        folder, name = LocalFolder(os.path.dirname(path)), os.path.basename(path)
        if name == METADATA:
            return _distributed(folder.root or ".")
        kind = kind_of(name, file.read(0, min(file.size, _native.PROBE)))
        if kind == "tar":
            from .streams import open_stream, stream_source

            return stream_source(open_stream(path), reading)
        found = json_source(folder, name, reading) if kind == "json" else Choice([name])
        if isinstance(found, Manifest):
            return found
        selection = Selection([found])
    shards = {name: open_shard(folder.path(name), reading) for name in selection.files}
    return Checkpoint(printable(path), folder, selection, shards)
