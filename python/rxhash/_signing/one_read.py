"""Gets the files' SHA-256 and the tensors' digests from one read of a folder.

A file's SHA-256 is serial, and so sets the pace. It has a thread to itself, while another reads ahead and
the rest hash the tensors in the same window.
"""

from __future__ import annotations

import functools
import hashlib
import io
import os
from collections.abc import Callable, Iterable
from typing import NamedTuple

from .. import _native
from .._base.text import label_of, printable
from .._errors import FormatError
from .._formats.checkpoint import Checkpoint
from .._formats.choice import MAX_CONFIG, Choice, FolderChoice, choose, has_own_weights
from .._formats.gguf_parts import with_other_parts
from .._formats.layouts import open_folder
from .._hashing.digester import Digester
from .._hashing.options import DigestOptions
from .._hashing.workers import Progress
from .._io.files import STEP, Reader
from .._io.folders import Folder, ListedFolder, LocalFolder
from .._io.inputs import Input, local_input
from .._manifest import Manifest, Recorded
from .._sources import walk
from .._tensor.source import Group, Reading, Source, Window
from .file_digests import hashing, one_at_a_time

#: The formats that can be read from front to back. The others are read once more for their SHA-256.
_STREAMED = (".safetensors", ".gguf")
#: How many shards are read at the same time, on a machine with that many cores.
MAX_AT_ONCE = 32


class _HashedFile:
    """A local file whose SHA-256 is taken from the bytes that its format's reader asks for."""

    def __init__(self, path: str) -> None:
        self._path, self._file = path, _native.File(path)
        self.size = self._file.size
        self._state, self._hashed, self._position = hashlib.sha256(), 0, 0
        self._is_staged = False

    def read(self, offset: int, len: int, /) -> bytes:
        return self._file.read(offset, len)

    def check_unchanged(self) -> None:
        self._file.check_unchanged()

    def _absorb(self, offset: int, data: bytes | memoryview) -> None:
        """A reader that peeked past the header has already shown the first window's start."""
        assert offset <= self._hashed, "a part of the file was skipped"
        self._state.update(data[self._hashed - offset :])
        self._hashed = max(self._hashed, offset + len(data))

    def readinto(self, out: memoryview) -> int:
        # It is opened for each read, so that a checkpoint's many shards hold no descriptors.
        with io.FileIO(self._path) as file:
            file.seek(self._position)
            count = file.readinto(out)
        if not self._is_staged:
            self._absorb(self._position, out[:count])
        self._position += count
        return count

    def stage(self, window: Window) -> Callable[[memoryview], Callable[[], None]]:
        """From now on, the hashing runs beside the reading."""
        self._is_staged = True
        return lambda data: functools.partial(self._absorb, window.offset, data)

    def sha256(self) -> str:
        while self._hashed < self.size:  # Padding may follow the last tensor.
            self._absorb(self._hashed, self.read(self._hashed, min(STEP, self.size - self._hashed)))
        self.check_unchanged()
        return self._state.hexdigest()


class _HashedFolder(ListedFolder):
    """Shows only the files that are signed, and keeps what it needs for the SHA-256 of those that are read."""

    def __init__(self, root: str, paths: Iterable[str]) -> None:
        super().__init__(paths)
        self._root = root
        self.streamed: dict[str, _HashedFile] = {}
        self.texts: dict[str, bytes] = {}

    def label(self, path: str = "") -> str:
        return printable(os.path.join(self._root, path) if path else self._root)

    def read_if_small(self, path: str, limit: int) -> bytes | None:
        if os.path.getsize(os.path.join(self._root, path)) > limit:
            return None
        if path not in self.texts:
            self.texts[path] = super().read(path)
        return self.texts[path]

    def read(self, path: str) -> bytes:
        text = self.read_if_small(path, MAX_CONFIG)
        return super().read(path) if text is None else text

    def open(self, path: str) -> Input:
        place = os.path.join(self._root, path)
        if not path.lower().endswith(_STREAMED):
            return local_input(place)
        self.streamed[path] = file = _HashedFile(place)
        return Input(place, Reader(file, label_of(place), file.size), file)


class _Digester(Digester):
    def hashed(self, group: Group) -> tuple[Group, _native.Table]:
        if group.stream and isinstance(file := group.stream.window.file, _HashedFile):
            group.stream.stages.append(file.stage(group.stream.window))
        return super().hashed(group)


class Digests(NamedTuple):
    files: dict[str, str]
    manifest: Manifest
    #: The files that the tensors came from, and their indexes.
    weights: frozenset[str]


def files_of(source: Source, folder: Folder, base: str) -> frozenset[str]:
    """The files of a folder's checkpoint. It is empty for a trainer's own layout, which nothing may replace."""
    if type(source) is not Checkpoint or not has_own_weights(folder, base, folder.listing(base)[0]):
        return frozenset()
    selection = choose(folder, Reading(walk), base)
    indexes = filter(None, (each.index_file for each in selection.choices))
    return frozenset(path.removeprefix(base) for path in (*selection.files, *indexes))


def _open_file(folder: _HashedFolder, place: str, name: str, digester: Digester) -> Source:
    with LocalFolder(os.path.dirname(place)) as parent:
        is_first_part = len(with_other_parts(parent, name, Reading(walk))) > 1
    if is_first_part or name.lower().endswith((".json", ".metadata")):
        raise FormatError(f"{label_of(place)}: this file is not a whole model. Sign the model's folder.")
    if not name.lower().endswith(_STREAMED):
        return digester.open(place)
    return Checkpoint.in_folder(label_of(place), folder, FolderChoice([Choice([name])]), Reading(walk))


def _open_folder(folder: _HashedFolder) -> Source:
    if {"blobs", "snapshots"} <= set(folder.listing("")[1]):
        raise FormatError(
            f"{folder.label()}: this is a cached repository. Sign its snapshot, a folder under snapshots/."
        )
    return open_folder(folder, "", Reading(walk))


def read_once(place: str, paths: list[str] | None, progress: Progress | None) -> Digests:
    """`paths` are the files to sign in the folder `place`, or None if `place` is a lone file."""
    root, lone_file = os.path.split(place) if paths is None else (place, None)
    paths = [lone_file] if lone_file else paths or []
    digester = _Digester(DigestOptions(progress=one_at_a_time(progress)))
    with _HashedFolder(root, paths) as folder, LocalFolder(root) as plain:
        source = _open_file(folder, place, lone_file, digester) if lone_file else _open_folder(folder)
        weights = frozenset(paths) if lone_file else files_of(source, folder, "")
        if folder.streamed:
            source.parallel = folder.background, min(digester.workers.threads, MAX_AT_ONCE)
        others = [path for path in paths if path not in folder.streamed and path not in folder.texts]
        with source, hashing(plain, others, digester.workers) as wait:
            if isinstance(source, Recorded):
                raise FormatError(f"{label_of(place)}: this is a manifest. Sign the weights themselves.")
            manifest = digester.read(source).manifest
            digester.require_values(manifest, source.label)
            files = wait() | {path: file.sha256() for path, file in folder.streamed.items()}
            files |= {path: hashlib.sha256(text).hexdigest() for path, text in folder.texts.items()}
            source.check_unchanged()
    return Digests(files, manifest, weights)
