"""Checkpoints in remote stores. Shards and ranges are fetched side by side, and nothing is written."""

from __future__ import annotations

import contextlib
import functools
import hashlib
from collections.abc import Iterator, Sequence

from .. import _native
from .._errors import FormatError, TransferError
from .._manifest import Manifest
from .._threads import ahead
from .._work import Work
from .base import Group, RandomAccess, Reading, Source, Tensor, is_http
from .checkpoint import Checkpoint, Shard
from .choice import Choice, Selection, choose, is_distributed_checkpoint
from .formats import LoadedFile, check_is_weights, kind_of
from .local import json_source
from .reader import Reader
from .staging import Fetcher
from .stores import Store, open_store
from .streamed import StreamedFile
from .streams import Opened, stream_source

#: The size of a request, how many are under way at once, and among how many shards.
RANGE, REQUESTS, SHARDS = 16 << 20, 8, 4
_PEEK = 128 << 10


class _Ranges:
    """A remote file as a stream. Until `fetch_ahead`, it fetches only what is asked for."""

    def __init__(self, file: RandomAccess, label: str, sha256: str | None) -> None:
        self._file, self._label, self._sha256 = file, label, sha256
        self._state = hashlib.sha256() if sha256 else None
        self._fetched, self._piece = 0, memoryview(b"")
        self._coming: Iterator[bytes] | None = None

    def fetch_ahead(self, requests: int) -> None:
        size, read = self._file.size, self._file.read
        starts = range(self._fetched, size, RANGE)
        self._coming = ahead(
            (functools.partial(read, start, min(RANGE, size - start)) for start in starts), requests
        )

    def readinto(self, out: memoryview) -> int:
        if not self._piece and (left := self._file.size - self._fetched):
            data = (
                next(self._coming)
                if self._coming
                else self._file.read(self._fetched, min(max(len(out), _PEEK), left))
            )
            self._fetched, self._piece = self._fetched + len(data), memoryview(data)
            if self._state:
                self._state.update(data)
                if len(data) == left and self._state.hexdigest() != self._sha256:
                    raise TransferError(
                        f"{self._label}: what arrived has the SHA-256 {self._state.hexdigest()}, but "
                        "the hub says "
                        f"{self._sha256}. Try again, and check any proxy or mirror on the way."
                    )
        count = min(len(out), len(self._piece))
        out[:count], self._piece = self._piece[:count], self._piece[count:]
        return count


class RemoteSafetensors(StreamedFile, Shard):
    header: _native.Header

    def __init__(self, file: RandomAccess, ranges: _Ranges, reader: Reader, lenient: bool) -> None:
        super().__init__(reader, lenient, file)
        self.window.copier, self._file, self._ranges, self.requests = (
            Fetcher(REQUESTS, RANGE),
            file,
            ranges,
            REQUESTS,
        )

    def feed(self, hasher: _native.Hasher, tensors: Sequence[Tensor], serial: bool, work: Work) -> None:
        # Most of a file is read whole, which takes fewer requests and can be checked against the hub.
        if 2 * sum(root.nbytes for root in {tensor.root for tensor in tensors}) < self.header.data_len:
            return Group.feed(self, hasher, tensors, serial, work)
        self._ranges.fetch_ahead(self.requests)
        return super().feed(hasher, tensors, serial, work)

    def group(self) -> Group:
        return self

    def names(self) -> list[str]:
        return self.header.names()

    def check_unchanged(self) -> None:
        self._file.check_unchanged()


class _RemoteCheckpoint(Checkpoint):
    parallel = SHARDS

    def groups(self) -> Iterator[Group]:
        groups = list(self.shard_groups())
        for group in groups:
            if isinstance(group, RemoteSafetensors):
                group.requests = REQUESTS // min(len(groups), SHARDS)
        return iter(groups)


def _stream(file: RandomAccess, label: str, sha256: str | None) -> tuple[_Ranges, Reader]:
    ranges = _Ranges(file, label, sha256)
    return ranges, Reader(ranges, label, file.size)


def _shard(name: str, label: str, file: RandomAccess, sha256: str | None, lenient: bool) -> Shard:
    ranges, reader = _stream(file, label, sha256)
    kind = kind_of(name, start := reader.peek(_native.PROBE))
    if kind in ("torch", "npy", "npz"):
        return LoadedFile(kind, file, label, None, lenient)
    check_is_weights(name, start, label)
    return RemoteSafetensors(file, ranges, reader, lenient)


def store_stream(store: Store, path: str) -> Opened:
    file, sha256 = store.file(path)
    ranges, reader = _stream(file, store.label(path), sha256)
    ranges.fetch_ahead(REQUESTS)
    return Opened(path, reader, file)


def _one_file(url: str) -> tuple[Store, str]:
    store, path, is_folder = open_store(url)
    if is_folder:
        raise FormatError(f"{store.label(path)}: this is a folder. Give the address of a file in it.")
    return store, path


def remote_stream(url: str) -> Opened:
    return store_stream(*_one_file(url))


def remote_file(url: str) -> tuple[RandomAccess, str]:
    """A file that can be read at any offset, and its label."""
    if not is_http(url):
        store, path = _one_file(url)
        return store.file(path)[0], store.label(path)
    from .http import Url

    with contextlib.closing(Url(url).opened()) as opened:
        if opened.file is None:
            raise FormatError(
                f"{opened.reader.label}: the server serves no byte ranges. Download the file first."
            )
        return opened.file, opened.reader.label


def remote_shard(url: str, lenient: bool = False) -> Shard:
    file, label = remote_file(url)
    return _shard(label, label, file, None, lenient)


def open_remote(url: str, reading: Reading) -> Source | Manifest:
    store, path, is_folder = open_store(url)
    if is_folder and is_distributed_checkpoint(store, path):
        from .dcp import DistributedCheckpoint

        return DistributedCheckpoint(store, path, lambda name: store.file(name)[0])
    if is_folder:
        selection = choose(store, reading, path)
    elif path.lower().endswith((".tar", ".tar.gz", ".tgz")):
        return stream_source(store_stream(store, path), reading)
    else:
        found = json_source(store, path, reading) if path.lower().endswith(".json") else Choice([path])
        if isinstance(found, Manifest):
            return found
        selection = Selection([found])

    def open_shard(name: str) -> Shard:
        return _shard(name, store.label(name), *store.file(name), reading.lenient)

    names = selection.files
    shards = ahead((functools.partial(open_shard, name) for name in names), REQUESTS)
    return _RemoteCheckpoint(
        store.label(path),
        store,
        selection,
        dict(zip(names, shards, strict=True)),
        lambda read, paths: ahead((functools.partial(read, each) for each in paths), REQUESTS),
    )
