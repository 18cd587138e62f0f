"""Lists and hashes the files of a folder, for those who sign it and those who check it."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import io
import os
import threading
from collections.abc import Callable, Container, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from .. import _native
from .._base.text import StrPath, is_url, label_of, printable
from .._errors import ChoiceError, FormatError
from .._formats.checkpoint import Checkpoint
from .._formats.choice import MAX_CONFIG, Choice, FolderChoice, choose, has_own_weights, is_weights_name
from .._formats.gguf import with_other_parts
from .._formats.layouts import open_folder
from .._formats.table import read_shard
from .._hashing.digester import Digester
from .._hashing.digests import Promise
from .._hashing.options import DigestOptions
from .._hashing.whole_files import hash_input
from .._hashing.workers import Progress, Workers
from .._io.folders import Folder, ListedFolder, LocalFolder, PathKind
from .._io.inputs import STEP, Input, Reader, local_input
from .._manifest import Manifest, Recorded, TensorDigest, build
from .._sources import walk
from .._tensor.source import Group, Reading, Source, Window

# Lists every file of a folder that a signature covers, and all that it can't cover.

MAX_SIGNED_PATHS = 1_000_000


class FolderListing(NamedTuple):
    files: list[str]
    #: The ignored paths that are there.
    ignored: list[str]
    #: Those of `files` that are symbolic links.
    links: list[str]
    #: Whatever is neither a file nor a folder, with what it is.
    oddities: dict[str, str]


def list_folder(folder: Folder, base: str, ignored: Container[str]) -> FolderListing:
    """A link to a folder is never followed, and a subfolder that can't be listed is an error."""
    found = FolderListing([], [], [], {})
    for parent, files, folders, error in folder.walk(base, MAX_SIGNED_PATHS, MAX_SIGNED_PATHS):
        if error:
            raise error
        plain_folders = []
        for position, name in enumerate(files + folders):
            path = parent.removeprefix(base) + name
            if path in ignored:
                found.ignored.append(path)
                continue
            kind = folder.kind_of(parent + name)
            if kind is PathKind.LINK_TO_FILE:
                found.files.append(path)
                found.links.append(path)
            elif kind is not PathKind.PLAIN:
                found.oddities[path] = kind.value
            elif position < len(files):  # In a store, a file and a folder may share a name.
                found.files.append(path)
            else:
                plain_folders.append(name)
        folders[:] = plain_folders
    return found


def path_inside(root: str, place: StrPath) -> str | None:
    """The path that `place` has in the folder, if it lies there. If it is a link itself, that is not followed."""
    if is_url(place):
        return None
    parent, name = os.path.split(os.fsdecode(place))
    path, top = os.path.join(os.path.realpath(parent), name), os.path.join(os.path.realpath(root), "")
    return path.removeprefix(top).replace(os.sep, "/") if path.startswith(top) else None


def is_own_link(root: str, path: str) -> bool:
    """Whether a link stays in the folder, or leads from a Hugging Face snapshot to that repository's blobs."""
    link = os.path.join(root := os.path.realpath(root), path)
    if path_inside(root, os.path.realpath(link)):
        return True
    repository, is_snapshot, _ = root.rpartition(f"{os.sep}snapshots{os.sep}")
    target = os.path.join(os.path.dirname(link), os.readlink(link))
    return bool(is_snapshot and path_inside(os.path.join(repository, "blobs"), target))


# The SHA-256 of many files of a folder, several at a time.


def one_at_a_time(progress: Progress | None) -> Progress | None:
    """Several threads report, and a progress function need not expect that."""
    if not callable(progress):
        return progress
    lock = threading.Lock()

    def report(done: int, total: int) -> None:
        with lock:
            progress(done, total)

    return report


@contextlib.contextmanager
def hashing(folder: Folder, paths: Iterable[str], workers: Workers) -> Iterator[Callable[[], dict[str, str]]]:
    """Start on the files, and yield a function that waits for their digests."""

    def digest(path: str) -> str:
        with folder.open(path) as opened:
            return hash_input(opened, workers)

    with ThreadPoolExecutor(workers.threads) as threads:
        try:
            jobs = {path: threads.submit(digest, path) for path in paths}
            yield lambda: {path: job.result() for path, job in jobs.items()}
        except BaseException:
            workers.abandoned = True
            threads.shutdown(cancel_futures=True)
            raise


# Gets the files' SHA-256 and the tensors' digests from one read of a folder.
#
# A file's SHA-256 is serial, and so sets the pace. It has a thread to itself, while another reads ahead and
# the rest hash the tensors in the same window.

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
    def hashed(self, group: Group) -> tuple[Group, Promise]:
        if group.stream and isinstance(file := group.stream.window.file, _HashedFile):
            group.stream.stages.append(file.stage(group.stream.window))
        return super().hashed(group)


class Digests(NamedTuple):
    files: dict[str, str]
    manifest: Manifest
    #: The files that the tensors came from, and their indexes.
    weights: frozenset[str]
    #: False for several GGUF models. The manifest then has each of their files as one tensor of bytes.
    has_tensors: bool = True


def is_gguf(path: str) -> bool:
    return path.lower().endswith(".gguf")


def _has_only_gguf_models(paths: list[str]) -> bool:
    others = [path for path in paths if "/" not in path and is_weights_name(path)]
    return any(map(is_gguf, paths)) and not others and "model_index.json" not in paths


def _by_bytes(folder: Folder, paths: list[str], workers: Workers) -> Digests:
    """No one of several quantisations is the folder's model, so no tensors are signed."""
    sizes = {}
    for path in filter(is_gguf, paths):
        # A model that lacks a part, is cut short or is only a pointer of git-lfs must not be signed.
        with_other_parts(folder, path, Reading(walk))
        with folder.open(path) as opened:
            read_shard(opened, Reading(walk))
            sizes[path] = opened.reader.size or 0
    with hashing(folder, paths, workers) as wait:
        files = wait()
    tensors = [TensorDigest(path, "U8", (size,), size, files[path]) for path, size in sizes.items()]
    return Digests(files, build("flat", tensors), frozenset(), has_tensors=False)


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
        try:
            source = _open_file(folder, place, lone_file, digester) if lone_file else _open_folder(folder)
        except ChoiceError:
            if lone_file or not _has_only_gguf_models(paths):
                raise
            return _by_bytes(plain, paths, digester.workers)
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
