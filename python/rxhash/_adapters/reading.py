"""Reads an adapter's files once, and computes every digest of its report on the way.

Those are the SHA-256 of each file, the `tree` digest of each tensor, and `adapter_sha256`, which is one
SHA-256 over all tensors in name order. Weights that arrive in another order are spooled to a temporary file.
"""

from __future__ import annotations

import contextlib
import json
import os
import tempfile
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple, TypedDict

from .. import _native
from .._base.parsing import check_size, parse_json
from .._base.places import is_http, is_url
from .._base.text import quoted
from .._errors import FormatError, WrongTypeError
from .._formats.safetensors import StreamedFile
from .._formats.table import is_archive
from .._hashing.digests import hash_group
from .._hashing.workers import Workers
from .._io import tar
from .._io.files import FileObject, RandomAccess
from .._io.folders import Folder
from .._io.inputs import Input
from .._io.opening import locate, open_input
from .._io.reader import Reader
from .._tensor.base import PIECE, Tensor
from .numbers import Numbers, noting_stage

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
MAX_CONFIG = 16 << 20


class FileDigest(TypedDict):
    sha256: str
    bytes: int


class Contents(NamedTuple):
    """All that was learnt from reading an adapter."""

    label: str
    files: dict[str, FileDigest]
    tensors: list[_native.Row]
    adapter_sha256: str
    #: Each adapter_config.json, by its path.
    configs: dict[str, object]
    #: What each tensor holds, by its name.
    numbers: dict[str, Numbers]
    #: The subfolders, links and special files that were not read.
    skipped: list[str]


class _NameOrder:
    """Gives one file's tensors in name order, as `adapter_sha256` needs them, a bounded amount at a time."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._left = deque(sorted(tensors, key=lambda tensor: tensor.name))
        self._done: int | None = None

    def take(self, budget: float = float("inf")) -> Iterator[bytes | memoryview]:
        """The next pieces to hash, with up to `budget` bytes of tensor data among them."""
        while self._left:
            tensor = self._left[0]
            if self._done is None:
                yield json.dumps([tensor.name, tensor.shape, tensor.dtype], separators=(",", ":")).encode()
                self._done = 0
            count = int(min(tensor.nbytes - self._done, budget, PIECE))
            yield tensor.read(self._done, self._done + count)
            self._done, budget = self._done + count, budget - count
            if self._done == tensor.nbytes:
                self._left.popleft()
                self._done = None
            elif not budget:
                return


class _OutOfOrder(Exception):
    """An archive's file sorts before one that has already gone by."""


class _AdapterReader:
    """Takes an adapter's files one by one, and gives its `Contents` at the end."""

    def __init__(self, label: str, workers: Workers, cleanup: contextlib.ExitStack) -> None:
        self.label, self.workers, self.cleanup = label, workers, cleanup
        self.files: dict[str, FileDigest] = {}
        self.rows: list[_native.Row] = []
        self.configs: dict[str, object] = {}
        self.config_bytes = 0
        self.numbers: dict[str, Numbers] = {}
        self.adapter_sha256, self.last_file = _native.Sha256(), ""
        #: The spooled files, which go into `adapter_sha256` once all files have been seen.
        self.deferred: dict[str, _NameOrder] = {}

    def add(
        self, name: str, reader: Reader, again: RandomAccess | None, *, weights: bool, defer: bool = False
    ) -> None:
        """Read one file. `again` gives its bytes in any order, and `defer` has it spooled."""
        file_sha256 = _native.Sha256()
        if name.endswith(".safetensors.age"):
            raise FormatError(
                f"{reader.label}: the export is encrypted. Decrypt it with age, then inspect the folder."
            )
        if weights:
            self._add_weights(name, reader, again, file_sha256, defer)
        elif name.rpartition("/")[2] == CONFIG:
            file_sha256.update(text := reader.read_small_file(MAX_CONFIG))
            self.config_bytes += len(text)
            check_size(self.config_bytes, reader.label, MAX_CONFIG)
            self.configs[name] = parse_json(text, reader.label)
        else:
            reader.drain(file_sha256.update)
        self.files[name] = {"sha256": file_sha256.hexdigest(), "bytes": reader.position}

    def _add_weights(
        self, name: str, reader: Reader, again: RandomAccess | None, file_sha256: _native.Sha256, defer: bool
    ) -> None:
        if name < self.last_file:
            raise _OutOfOrder
        shard = StreamedFile(Input(name, reader, again), False, file_sha256.update)
        file = shard.stream
        stored, order = [tensor.name for tensor in file.tensors if tensor.nbytes], _NameOrder(file.tensors)
        if defer or self.deferred or (again is None and stored != sorted(stored)):
            self.deferred[name] = order
            spool = self.cleanup.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            spool.seek(shard.header.data_start)
            file.stages = [
                lambda data: partial(file_sha256.update, data),
                lambda data: partial(spool.write, data),
            ]
        elif self.workers.threads > 2:
            file.stages = [
                lambda data: partial(file_sha256.update, data),
                lambda data: partial(self._extend, list(order.take(len(data)))),
            ]
        else:  # With no core to spare, the two serial streams share one.
            file.stages = [
                lambda data: partial(
                    self.adapter_sha256.update_beside, list(order.take(len(data))), file_sha256, data
                )
            ]
        numbers = {tensor.name: Numbers(tensor, name) for tensor in file.tensors}
        if repeated := numbers.keys() & self.numbers.keys():
            raise FormatError(
                f"{self.label}: two tensors are named {quoted(twice := min(repeated))}, in "
                f"{quoted(self.numbers[twice].file)} and {quoted(name)}. Give one adapter at a time."
            )
        self.numbers |= numbers
        file.stages.append(noting_stage(file, numbers))
        self.workers.expect(file.nbytes)
        self.rows += hash_group("tree", shard.group(), self.workers).rows()
        if name in self.deferred:
            spool.seek(0)
            file.window.file = FileObject(spool, reader.label)
        else:
            self._extend(order.take())  # This adds the empty tensors that no window reached.
            self.last_file = name

    def _extend(self, pieces: Iterable[bytes | memoryview]) -> None:
        for piece in pieces:
            self.adapter_sha256.update(piece)

    def finish(self, skipped: Sequence[str] = ()) -> Contents:
        for name in sorted(self.deferred):
            self._extend(self.deferred[name].take())
        files, digest = dict(sorted(self.files.items())), self.adapter_sha256.hexdigest()
        return Contents(self.label, files, self.rows, digest, self.configs, self.numbers, sorted(skipped))


def _without_top_folder(contents: Contents) -> Contents:
    """Name an archive's files as they would be named in the folder that holds them all."""
    top = "".join(
        f"{part}/" for part in os.path.commonprefix([name.split("/")[:-1] for name in contents.files])
    )
    for numbers in contents.numbers.values():
        numbers.file = numbers.file.removeprefix(top)
    return contents._replace(
        files={name.removeprefix(top): entry for name, entry in contents.files.items()},
        configs={name.removeprefix(top): config for name, config in contents.configs.items()},
        skipped=[name.removeprefix(top) for name in contents.skipped],
    )


def _is_weights(name: str) -> bool:
    return name.endswith(".safetensors")


def _local(opened: Input) -> RandomAccess | None:
    """A file that can be read a second time during the pass. Over HTTP, spooling is faster than Range."""
    return opened.file if isinstance(opened.file, _native.File) else None


@contextlib.contextmanager
def _opened(source: object) -> Iterator[Input]:
    """Open a file, given as a place or as a function that opens it, and check afterwards that it is unchanged."""
    with source() if callable(source) else open_input(source) as opened:
        opened.expect_whole_read()
        yield opened
        opened.check_unchanged()


def read_files(
    label: str, files: Mapping[str, object], workers: Workers, skipped: Sequence[str] = ()
) -> Contents:
    with contextlib.ExitStack() as cleanup:
        adapter = _AdapterReader(label, workers, cleanup)
        for name in sorted(files):
            with _opened(files[name]) as opened:
                adapter.add(name, opened.reader, _local(opened), weights=_is_weights(name))
        return adapter.finish(skipped)


def _read_one(source: object, workers: Workers, spool_all: bool = False) -> Contents:
    """Read a lone safetensors file or an archive. An archive that is out of name order is read again."""
    with contextlib.ExitStack() as cleanup:
        opened = cleanup.enter_context(_opened(source))
        reader, adapter = opened.reader, _AdapterReader(opened.reader.label, workers, cleanup)
        if not is_archive(opened):
            adapter.add(os.path.basename(opened.name) or WEIGHTS, reader, _local(opened), weights=True)
            return adapter.finish()
        reopens = callable(source) or is_http(source) or opened.file is not None
        links = []
        try:
            for name, body in tar.members(reader):
                if body or _is_weights(name):
                    # A pipe can't be read again, so files that may come out of order are spooled as they pass.
                    defer = spool_all or not (reopens or name.endswith(WEIGHTS))
                    adapter.add(
                        name,
                        tar.require_bytes(reader.label, name, body),
                        None,
                        weights=_is_weights(name),
                        defer=defer,
                    )
                else:
                    links.append(name)
        except _OutOfOrder:
            if not reopens:
                raise FormatError(
                    f"{reader.label}: its files are out of name order. Save it to disk first."
                ) from None
            if isinstance(opened.file, FileObject):
                opened.file.rewind()
        else:
            return _without_top_folder(adapter.finish(links))
    return _read_one(source, workers, spool_all=True)


def _read_folder(source: object, folder: Folder, path: str, workers: Workers) -> Contents:
    names, subfolders = folder.listing(path)
    files: dict[str, object] = {name: partial(folder.open, path + name) for name in names}
    skipped = [f"{name}/" for name in subfolders]
    if isinstance(source, str | os.PathLike) and not is_url(source):
        # macOS keeps a file's attributes in a "._" file beside it, which is no part of the adapter.
        paths = {name: os.path.join(os.fsdecode(source), name) for name in names if not name.startswith("._")}
        # Reading a pipe or a device could wait for ever, so one is read only if a link points at it.
        files = {name: each for name, each in paths.items() if os.path.isfile(each) or os.path.islink(each)}
        skipped = [name for name in skipped if not name.startswith("._")] + list(paths.keys() - files.keys())
    return read_files(folder.label(path), files, workers, skipped)


def read_adapter(source: object, workers: Workers) -> Contents:
    """Read any source that `lora.inspect` takes."""
    if isinstance(source, Mapping):
        for name, place in source.items():
            if not isinstance(name, str) or not (isinstance(place, str | os.PathLike) or callable(place)):
                raise WrongTypeError(
                    f"The mapping's entry {quoted(str(name))} is not a file name with its URL."
                )
        return read_files("the export", source, workers)
    if location := locate(source):
        with location.folder as folder:
            if location.is_folder:
                return _read_folder(source, folder, location.path, workers)
            if is_url(source):
                return _read_one(partial(folder.open, location.path), workers)
    if not (isinstance(source, str | os.PathLike) or hasattr(source, "read") or callable(source)):
        raise WrongTypeError(
            f"A {type(source).__name__} is no adapter. Pass a folder, file, archive or mapping of URLs."
        )
    return _read_one(source, workers)
