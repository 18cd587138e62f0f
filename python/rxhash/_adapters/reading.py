"""Reads an adapter's files once, and computes every digest of its report on the way.

Those are the SHA-256 of each file, the `tree` digest of each tensor, and `adapter_sha256`, which is one
SHA-256 over all tensors in name order. Weights that arrive in another order are spooled to a temporary file.
A torch or NumPy file can't be read in order, so its tensors are read after its bytes have been hashed.
"""

from __future__ import annotations

import contextlib
import json
import math
import os
import tempfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple, TypedDict

import numpy as np

from .. import _native
from .._base.parsing import check_size, parse_json
from .._base.text import is_http, is_url, quoted
from .._errors import FormatError, WrongTypeError
from .._formats import gguf, safetensors
from .._formats.safetensors import StreamedFile
from .._formats.table import format_of, is_archive
from .._hashing.digests import hash_group
from .._hashing.workers import Workers
from .._io import tar
from .._io.folders import Folder
from .._io.inputs import FileObject, Input, RandomAccess, Reader
from .._io.opening import locate, open_input
from .._sources import values_in
from .._tensor.base import PIECE, Tensor, require_readable
from .._tensor.numbers import NAN, Array, magnitudes, pieces_of, summarize, words
from .._tensor.source import Group, Stage, Stream
from .._tensor.views import boxes
from .config import CONFIG, MAX_CONFIG, AdapterConfig, configs_at, find_config, is_snapshot
from .factors import factor_named

# Notes what an adapter's tensors hold, one window at a time, as they go by.

#: A header can claim any shape, so a factor with more components than this is judged as a whole.
MAX_COMPONENTS = 1 << 16
_BY_COMPONENT = ("F64", "F32", "BF16", "F16", "F8_E4M3", "F8_E5M2")


class Numbers:
    """What one tensor holds. `file` is the name of the file that it came from."""

    def __init__(self, tensor: Tensor, file: str) -> None:
        self.file, self._dtype = file, tensor.dtype
        self.nonzero = False
        self.flaw: str | None = None
        #: For a factor: whether each row of A, or column of B, is non-zero, for each expert.
        self.components: Array | None = None
        #: From its first element that is not zero to after its last.
        self.extent = (math.prod(tensor.shape), 0)
        factor = factor_named(tensor.name)
        if factor and len(tensor.shape) > 1 and tensor.nbytes and tensor.dtype in _BY_COMPONENT:
            self._axes = experts, _, rank, _ = factor.axes(tensor.shape)
            if experts * rank <= MAX_COMPONENTS:
                self.components = np.zeros((experts, rank), bool)

    def add(self, offset: int, data: memoryview) -> None:
        """Take in the bytes at that offset of the tensor."""
        nonzero, flaw = summarize(self._dtype, data)
        self.nonzero |= nonzero
        if flaw and self.flaw != NAN:
            self.flaw = flaw
        if nonzero and self.components is not None:
            bits = words(self._dtype, data)
            start = offset // bits.itemsize
            first, last = (0 if each[0] else int((each != 0).argmax()) for each in (bits, bits[::-1]))
            self.extent = min(self.extent[0], start + first), max(self.extent[1], start + len(bits) - last)
            if not self.components.all():
                self._add_components(self.components, offset, bits)

    def _add_components(self, components: Array, offset: int, bits: Array) -> None:
        start = offset // bits.itemsize
        for box in boxes(self._axes, start, start + len(bits)):
            slices = [*box, *(slice(0, size) for size in self._axes[len(box) :])]
            shape = [each.stop - each.start for each in slices]
            block, bits = bits[: math.prod(shape)].reshape(shape), bits[math.prod(shape) :]
            found = components[slices[0], slices[2]]
            # A few elements of each component nearly always settle it, which spares reading the rest.
            for part in (block[:, :4, :, :4], block):
                if not found.all():
                    found |= magnitudes(self._dtype, part).any(axis=(1, 3))


def _noting_stage(stream: Stream, numbers: dict[str, Numbers]) -> Stage:
    """A stage that shows each piece of each tensor to its entry of `numbers`."""

    def stage(data: memoryview) -> Callable[[], None]:
        pieces = [
            (each.name, start, each.read(start, stop))
            for each, start, stop in stream.in_window()
            if start < stop
        ]

        def note() -> None:
            for name, start, piece in pieces:
                numbers[name].add(start, piece)

        return note

    return stage


WEIGHTS = "adapter_model.safetensors"
#: The names that tools give an adapter in other formats. They are read only if no safetensors file has factors.
_FALLBACKS = ("adapter_model.bin", "adapter_model.pt", "pytorch_lora_weights.bin", "adapters.npz")


class FileDigest(TypedDict):
    sha256: str
    bytes: int


class AdapterContents(NamedTuple):
    """All that was learnt from reading an adapter."""

    label: str
    files: dict[str, FileDigest]
    tensors: list[_native.Row]
    adapter_sha256: str
    #: Each adapter_config.json, by its path.
    configs: dict[str, object]
    #: What each tensor holds, by its name.
    numbers: dict[str, Numbers]
    #: The subfolders, links and special files that were not read, and a torch file's values that are no tensors.
    skipped: list[str]

    def config(self) -> AdapterConfig:
        files = {numbers.file for name, numbers in self.numbers.items() if factor_named(name)}
        return find_config(self.label, files, self.configs)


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
    """Takes an adapter's files one by one, and gives its `AdapterContents` at the end."""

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
        self.fallbacks: dict[str, Input] = {}

    def add_fallback(self, name: str, opened: Input) -> None:
        """Hash a torch or NumPy file, and keep it at hand in case it turns out to be the adapter."""
        file_sha256, reader = _native.Sha256(), opened.reader
        if _local(opened):
            reader.drain(file_sha256.update)
        else:
            spool = self.cleanup.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            while piece := reader.read(PIECE):
                file_sha256.update(piece)
                spool.write(piece)
            spool.seek(0)
            opened = Input(name, Reader(spool, reader.label), FileObject(spool, reader.label))
        self.fallbacks[name] = opened
        self.files[name] = {"sha256": file_sha256.hexdigest(), "bytes": reader.position}

    def _read_fallback(self, name: str, opened: Input) -> list[str]:
        """Take in its tensors, and return the names of its other values."""
        named, others = values_in(opened)
        require_readable(tensors := list(named.values()))
        numbers = self._new_numbers(name, tensors)
        self.workers.expect(sum(tensor.nbytes for tensor in tensors))
        self.rows += hash_group("tree", Group(tensors), self.workers).rows()
        self._extend(_NameOrder(tensors).take())
        for tensor in tensors:
            for start, piece in pieces_of(tensor):
                numbers[tensor.name].add(start, piece)
        opened.check_unchanged()
        return others

    def _new_numbers(self, name: str, tensors: Sequence[Tensor]) -> dict[str, Numbers]:
        numbers = {tensor.name: Numbers(tensor, name) for tensor in tensors}
        if repeated := numbers.keys() & self.numbers.keys():
            raise FormatError(
                f"{self.label}: two tensors are named {quoted(twice := min(repeated))}, in "
                f"{quoted(self.numbers[twice].file)} and {quoted(name)}. Give one adapter at a time."
            )
        self.numbers |= numbers
        return numbers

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
        file.stages.append(_noting_stage(file, self._new_numbers(name, file.tensors)))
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

    def finish(self, skipped: Sequence[str] = ()) -> AdapterContents:
        for name in sorted(self.deferred):
            self._extend(self.deferred[name].take())
        has_own_file = any(
            name.rpartition("/")[2] == WEIGHTS for name in self.files.keys() - self.fallbacks.keys()
        )
        if not has_own_file and not any(map(factor_named, self.numbers)):
            for name, opened in sorted(self.fallbacks.items()):
                skipped = [*skipped, *self._read_fallback(name, opened)]
        files, digest = dict(sorted(self.files.items())), self.adapter_sha256.hexdigest()
        return AdapterContents(
            self.label, files, self.rows, digest, self.configs, self.numbers, sorted(skipped)
        )


def _without_top_folder(contents: AdapterContents) -> AdapterContents:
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


def _is_fallback(name: str) -> bool:
    return name.rpartition("/")[2] in _FALLBACKS


def gguf_error(label: str) -> FormatError:
    return FormatError(
        f"{label}: it is in GGUF, llama.cpp's format, whose adapters are not read here. Inspect the adapter "
        "that it was converted from. `rxhash hash`, `diff` and `scan` do read it."
    )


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
) -> AdapterContents:
    with contextlib.ExitStack() as cleanup:
        adapter = _AdapterReader(label, workers, cleanup)
        for name in sorted(files):
            with _opened(files[name]) as opened:
                if _is_fallback(name) and WEIGHTS not in files:
                    adapter.add_fallback(name, opened)
                else:
                    is_weights = _is_weights(name) and not is_snapshot(name, files)
                    adapter.add(name, opened.reader, _local(opened), weights=is_weights)
        return adapter.finish(skipped)


def _read_one(source: object, workers: Workers, spool_all: bool = False) -> AdapterContents:
    """Read a lone file of weights or an archive. An archive that is out of name order is read again."""
    with contextlib.ExitStack() as cleanup:
        opened = cleanup.enter_context(_opened(source))
        reader, adapter = opened.reader, _AdapterReader(opened.reader.label, workers, cleanup)
        if not is_archive(opened):
            name, kind = os.path.basename(opened.name), format_of(opened)
            if kind is gguf.FORMAT:
                raise gguf_error(reader.label)
            if kind in (None, safetensors.FORMAT):
                adapter.add(name or WEIGHTS, reader, _local(opened), weights=True)
            else:
                adapter.add_fallback(name or _FALLBACKS[0], opened)
            if isinstance(source, str | os.PathLike):
                adapter.configs = configs_at(source)
            return adapter.finish()
        reopens = callable(source) or is_http(source) or opened.file is not None
        links = []
        try:
            for name, body in tar.members(reader):
                if body and _is_fallback(name):
                    adapter.add_fallback(name, Input(name, body))
                elif body or _is_weights(name):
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


def _read_folder(source: object, folder: Folder, path: str, workers: Workers) -> AdapterContents:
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


def read_adapter(source: object, workers: Workers) -> AdapterContents:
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
