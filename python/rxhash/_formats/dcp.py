"""Folders that `torch.distributed.checkpoint` wrote. torch is not needed to read them."""

from __future__ import annotations

import contextlib
import json
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from .. import _native
from .._base.dtypes import BITS, size_of
from .._base.extras import UNREAD, Extra, extra_of, uncovered
from .._base.parsing import check_size, is_count
from .._base.text import first_line, quoted, shown
from .._errors import FormatError, RxhashError
from .._io.folders import Folder
from .._io.inputs import RandomAccess
from .._io.zips import TorchArchive
from .._tensor.base import Access, FileTensor, Refused, Tensor
from .._tensor.mosaic import Mosaic, Tile, tiles_exactly
from .._tensor.source import Group, Reading, Source
from .._tensor.views import Outline, Permuted, Strided, renamed
from .choice import METADATA, metadata_among
from .format import require_file
from .side_files import side_files
from .unpickling.allow_list import StandIn, unpickle

# The parts of tensors in the data files of a distributed checkpoint.

MAX_PICKLED_VALUE = 16 << 20


@contextlib.contextmanager
def _diagnosed(label: str) -> Iterator[None]:
    try:
        yield
    except (RxhashError, OSError):
        raise
    except Exception as error:  # A damaged pickle can hold any shape of data.
        raise FormatError(
            f"{label}: it can't be read safely ({first_line(error)}). Save the checkpoint again."
        ) from None


class _Ends:
    """A section whose first and last bytes were read at once. All but a tensor's values lie there."""

    LENGTH = 2048

    def __init__(self, section: _DataRange) -> None:
        self.size, self._section, count = section.size, section, min(section.size, self.LENGTH)
        self._ends = [(start, section.read(start, count)) for start in {0, section.size - count}]

    def read(self, offset: int, length: int, /) -> bytes:
        for start, data in self._ends:
            if start <= offset <= start + len(data) - length:
                return data[offset - start : offset - start + length]
        return self._section.read(offset, length)

    def check_unchanged(self) -> None:
        self._section.check_unchanged()


class _DataRange:
    """A range of a data file, which holds what `torch.save` wrote of one value."""

    def __init__(self, file: RandomAccess, offset: int, size: int, label: str) -> None:
        if offset + size > file.size:
            raise FormatError(
                f"{label}: it is truncated by at least {offset + size - file.size:,} bytes, or it and the "
                "metadata are from different saves. Copy all files of one checkpoint again."
            )
        self.file, self.offset, self.size, self.label = file, offset, size, label

    def read(self, offset: int, len: int, /) -> bytes:
        return self.file.read(self.offset + offset, len)

    def check_unchanged(self) -> None:
        self.file.check_unchanged()

    def records(self) -> tuple[Any, TorchArchive]:
        """Its pickled value, and the archive that has the value's storages."""
        archive = TorchArchive(_Ends(self), self.label)
        if any(each.compress_type for each in archive.members.values()):
            raise ValueError("it is compressed")
        if archive.is_big_endian:
            raise ValueError("it is big-endian")
        return unpickle(archive.read("data.pkl", MAX_PICKLED_VALUE)), archive


class _Chunk(Tensor):
    """One rank's part of a tensor. Its archive is opened when it is first read."""

    __slots__ = ("_section", "_stored")

    def __init__(self, name: str, dtype: str, shape: tuple[int, ...], section: _DataRange) -> None:
        super().__init__(name, dtype, shape, size_of(dtype, shape) or 0)
        self._section = section
        self._stored: Tensor | None = None

    def _open(self) -> Tensor:
        value, archive = self._section.records()
        (_, kind, key, *_), first, shape, strides, *rest = value.arguments
        dtype = rest[2] if kind is StandIn else kind
        offset = archive.offset(f"data/{key}")
        length = archive.member(f"data/{key}").file_size
        width = max(BITS[self.dtype] // 8, 1)
        # A saved tensor is dense, but its axes may lie in any order.
        order = sorted(range(len(shape)), key=lambda axis: -strides[axis]) if min(shape, default=0) else []
        stored = [shape[axis] for axis in order]
        is_dense = all(
            strides[axis] == math.prod(stored[at + 1 :]) for at, axis in enumerate(order) if shape[axis] > 1
        )
        is_as_listed = (
            dtype == self.dtype
            and _header_shape(dtype, shape) == self.shape
            and not any(isinstance(each, dict) and each for each in rest)
        )
        if not (is_dense and is_as_listed and is_count(first) and first * width + self.nbytes <= length):
            raise ValueError(f"its part of {quoted(self.name)} is not what the metadata describes")
        tensor = FileTensor(
            self.name,
            "U8" if dtype == "F4" else dtype,
            tuple(stored),
            self.nbytes,
            self._section.offset + offset + first * width,
            self._section.file,
        )
        moved = [axis for axis in order if shape[axis] > 1]
        return (
            tensor if moved == sorted(moved) else Permuted(tensor, tuple(map(order.index, range(len(order)))))
        )

    def _opened(self) -> Tensor:
        if self._stored is None:
            with _diagnosed(self._section.label):
                self._stored = self._open()
        return self._stored

    def read(self, start: int, stop: int) -> memoryview:
        return self._opened().read(start, stop)

    def span(self, start: int, stop: int) -> _native.Span | None:
        # A remote archive is left to be opened by `read`, on a thread that fetches ahead.
        return self._opened().span(start, stop) if isinstance(self._section.file, _native.File) else None


def _header_shape(dtype: str, values: Any) -> tuple[int, ...]:
    if not all(map(is_count, values)):
        raise ValueError(f"{shown(values)} is no shape")
    return (*values[:-1], 2 * values[-1]) if dtype == "F4" else tuple(values)


class _EmbeddedSafetensors:
    """The end of a data file that was saved with `SerializationFormat.SAFETENSORS`. It holds all its tensors."""

    def __init__(self, section: _DataRange) -> None:
        file, offset, label = section.file, section.offset, section.label
        length = _native.Header.json_length(file.read(offset, min(_native.PROBE, file.size - offset)), label)
        text = _DataRange(file, offset + 8, length, label).read(0, length)
        # A strict parse refuses a file that holds slices, and here slices are expected.
        header = _native.Header.parse(text, length, True, label)
        header.check_size(file.size - offset, label)
        self._file, self._offset = file, offset
        self._entries = {entry[0]: entry for entry in header.entries()}
        self._places = json.loads(header.metadata()["DCP_SHARDING_INFO"])

    def part(self, name: str, dtype: str, shape: tuple[int, ...], offsets: Sequence[int]) -> Tensor:
        _, stored_dtype, stored_shape, nbytes, start = self._entries[name]
        if (stored_dtype, stored_shape, self._places[name]["saved_offsets"]) != (dtype, shape, list(offsets)):
            raise ValueError(f"its part of {quoted(name)} is not what the metadata describes")
        return FileTensor(name, dtype, shape, nbytes, self._offset + start, self._file)


class _Replicated(Tensor):
    """A part that several ranks saved. Each rank would load its own copy, so all of them are read."""

    __slots__ = ("_copies", "_label")

    def __init__(self, copies: Sequence[Tensor], label: str) -> None:
        first = copies[0]
        super().__init__(first.name, first.dtype, first.shape, first.nbytes)
        self._copies, self._label = copies, label

    def read(self, start: int, stop: int) -> memoryview:
        data = bytes(self._copies[0].read(start, stop))
        if any(bytes(each.read(start, stop)) != data for each in self._copies[1:]):
            raise FormatError(
                f"{self._label}: the ranks saved different values for {quoted(self.name)}. If each rank is "
                "meant to have its own, exclude it with exclude= (--exclude)."
            )
        return memoryview(data)


class _Entry(NamedTuple):
    """What one metadata file says of one name."""

    #: The file's position among the metadata files, which is its rank if each rank wrote one.
    rank: int
    #: It is empty for a value that is no tensor.
    state: Any
    #: Where the parts of every name lie, by the name and the part's offsets.
    places: dict[tuple[str, Any], Any]


def _unflattened(stored: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Older Megatron stores an optimizer's tensor as a grid of blocks, each flattened along one last axis."""
    *grid, length = stored.shape
    block = [size // count for size, count in zip(shape, grid, strict=True)]
    if math.prod(block) != length or math.prod(shape) != math.prod(stored.shape):
        raise ValueError(f"{quoted(stored.name)} does not fit the shape that Megatron gives for it")
    width, axes = BITS[stored.dtype] // 8, []
    for axis in range(len(shape)):
        axes.append((grid[axis], math.prod(grid[axis + 1 :]) * length * width))
        axes.append((block[axis], math.prod(block[axis + 1 :]) * width))
    return Strided(stored, Outline(stored.name, stored.dtype, shape, stored.nbytes), 0, [*axes, (width, 1)])


class DistributedCheckpoint(Source):
    def __init__(
        self, folder: Folder, base: str, reading: Reading, root: str | None = None, prefix: str = ""
    ) -> None:
        """`root` is the folder that the user gave, if the checkpoint lies in a subfolder of it.

        `prefix` is what its writer puts before every name of the model.
        """
        super().__init__(folder.label(base))
        self._folder, self._base, self._walk = folder, base, reading.walk
        self._whole = reading.whole
        self._listing, self._files = set(folder.listing(base)[0]), dict[str, RandomAccess]()
        self._labels, self._access = dict[str, str](), Access(depth=4, background=folder.background)
        self._embedded: dict[tuple[str, int], _EmbeddedSafetensors] = {}
        self._entries: dict[str, list[_Entry]] = {}
        self._unflattened_shapes: dict[str, tuple[int, ...]] = {}
        for rank, name in enumerate(names := self._metadata_names()):
            metadata, label = self._file(name), folder.label(base + name)
            check_size(metadata.size, label)
            with _diagnosed(label):
                self._note(rank, unpickle(metadata.read(0, metadata.size)).state)
        with _diagnosed(folder.label(base + METADATA) if names == [METADATA] else self.label):
            group = self._read()
        if not all(name.startswith(prefix) for name in self._entries):
            raise FormatError(f"{self.label}: it holds more than a model. Give this folder itself.")
        group.tensors = [renamed(each, each.name.removeprefix(prefix)) for each in group.tensors]
        group.extras = {name.removeprefix(prefix): each for name, each in group.extras.items()}
        self._groups = (group,)
        if not reading.whole:
            used = {base + name for name in self._files}
            self.side_files = side_files(folder, base if root is None else root, used)

    def _metadata_names(self) -> list[str]:
        """With `use_collectives=False` each rank writes its own, and none of them may be missing."""
        if metadata_among(self._listing) in ([], [METADATA]):
            return [METADATA]
        found = (re.fullmatch(r"__(\d{1,9})(\.metadata|_\d+\.distcp)", name) for name in self._listing)
        return [f"__{rank}{METADATA}" for rank in range(len({match[1] for match in found if match}))]

    def files(self) -> list[str]:
        """The names of the files that it is read from."""
        return list(self._files)

    def _file(self, name: str) -> RandomAccess:
        if name not in self._listing:
            raise FormatError(
                f"{self.label}: the checkpoint lacks {quoted(name)}. Wait until every rank has saved, "
                "or copy all files."
            )
        if name not in self._files:
            self._files[name] = require_file(self._folder.open(self._base + name), "distcp")
            self._labels[name] = self._folder.label(self._base + name)
        return self._files[name]

    def _section(self, info: Any) -> _DataRange:
        if info.get("transform_descriptors") or not (is_count(info["offset"]) and is_count(info["length"])):
            raise ValueError("its data is compressed, or its offsets are not valid")
        name = info["relative_path"]
        return _DataRange(self._file(name), info["offset"], info["length"], self._labels[name])

    def _note(self, rank: int, metadata: Any) -> None:
        places = {
            (key.state["fqn"], key.state.get("offset")): info.state
            for key, info in metadata["storage_data"].items()
        }
        for name, entry in metadata["state_dict_metadata"].items():
            if not isinstance(name, str):
                raise ValueError(f"{shown(name)} is no name")
            self._entries.setdefault(name, []).append(_Entry(rank, entry.state, places))
        for name, notes in (metadata.get("mcore_data") or {}).items():
            if shape := notes.get("nd_reformulated_orig_global_shape"):
                self._unflattened_shapes[name] = _header_shape("", shape)

    def _read(self) -> Group:
        group = Group()
        for name, entries in self._entries.items():
            if any(entry.state for entry in entries):
                group.tensors.append(self._tensor(name, entries))
            else:
                group.extend(self._value(name, entries))
        return group

    def _value(self, name: str, entries: list[_Entry]) -> Group:
        """A value on which the ranks agree counts once. Otherwise each rank's has a name of its own."""

        def read(entry: _Entry, as_name: str) -> Group:
            section = self._section(entry.places[name, None])
            if self._whole:
                return self._whole_value(as_name, section)
            return Group(extras=self._extras(as_name, section))

        first, *others = (read(entry, name) for entry in entries)
        if all(not (first.tensors or each.tensors) and each.extras == first.extras for each in others):
            return first
        group = Group()
        for entry in entries:
            group.extend(read(entry, f"{name}/rank_{entry.rank}"))
        return group

    def _whole_value(self, name: str, section: _DataRange) -> Group:
        from .unpickling.any_pickle import content_of

        try:
            content = content_of(section, section.label, whole=True)
            inner = self._walk(content, section.label)
        except FormatError as error:
            return Group(extras={name: uncovered(str(error))})
        if type(content) in (str, int):  # Only its name can tell that it is a credential.
            return Group(extras={name: extra_of(content, name)})
        return Group(
            (renamed(each, f"{name}.{each.name}" if each.name else name) for each in inner.tensors),
            extras={f"{name}.{key}" if key else name: extra for key, extra in inner.extras.items()},
        )

    def _extras(self, name: str, section: _DataRange) -> dict[str, Extra]:
        with contextlib.suppress(Exception):  # A value that can't be read safely has no digest.
            inner = self._walk({name: section.records()[0]}, section.label)
            if not inner.tensors:
                return inner.extras
        return {name: UNREAD}

    def _part(self, name: str, dtype: str, tile: Tile, offsets: Any, entry: _Entry) -> Tensor:
        section = self._section(entry.places[name, offsets])
        if section.size != size_of(dtype, tile.sizes):
            return _Chunk(name, dtype, tile.sizes, section)
        # An archive is longer than its tensor, so this is the length that is noted for safetensors.
        if (key := (section.label, section.offset)) not in self._embedded:
            self._embedded[key] = _EmbeddedSafetensors(section)
        return self._embedded[key].part(name, dtype, tile.sizes, offsets)

    def _tensor(self, name: str, entries: list[_Entry]) -> Tensor:
        kinds, copies, is_doubled = set(), dict[Tile, list[Tensor]](), False
        for entry in entries:
            properties, own = entry.state["properties"].state, set()
            dtype = properties["dtype"] if isinstance(properties, dict) else properties[0]
            kinds.add((dtype, shape := _header_shape(dtype, entry.state["size"])))
            for chunk in (each.state for each in entry.state["chunks"]):
                tile = Tile(_header_shape(dtype, chunk["offsets"]), _header_shape(dtype, chunk["sizes"]))
                if 0 not in tile.sizes:
                    is_doubled |= tile in own
                    own.add(tile)
                    copies.setdefault(tile, []).append(self._part(name, dtype, tile, chunk["offsets"], entry))
        nbytes = size_of(dtype, shape)
        if nbytes is None or len(kinds) > 1 or is_doubled or not tiles_exactly(shape, list(copies)):
            cause = "has parts that don't add up to its shape. Copy every rank's files, or save it again."
            return Refused(name, cause, self.label)
        tiles = [
            (tile, _Replicated(each, self.label) if each[1:] else each[0]) for tile, each in copies.items()
        ]
        stored = Mosaic(name, dtype, shape, nbytes, tiles, self._access)
        return (
            _unflattened(stored, self._unflattened_shapes[name])
            if name in self._unflattened_shapes
            else stored
        )

    def check_unchanged(self) -> None:
        for file in self._files.values():
            file.check_unchanged()
