"""Folders that `torch.distributed.checkpoint` wrote. torch is not needed to read them."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from typing import Any

from .. import _native
from .._base.dtypes import BITS, size_of
from .._base.extras import UNREAD, Extra, uncovered
from .._base.parsing import check_size, is_count
from .._base.text import first_line, quoted, shown
from .._errors import FormatError, RxhashError
from .._io.files import RandomAccess
from .._io.folders import Folder
from .._io.zips import data_offset, members_of
from .._tensor.base import Access, Refused, Tensor
from .._tensor.mosaic import Mosaic, Tile, tiles_exactly
from .._tensor.source import Group, Reading, Source
from .._tensor.stored import FileTensor
from .._tensor.views import Permuted, renamed
from .choice import METADATA
from .format import require_file
from .pickles import Record, unpickle
from .side_files import side_files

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

    def __init__(self, section: _Section) -> None:
        self.size, self._section, count = section.size, section, min(section.size, self.LENGTH)
        self._ends = [(start, section.read(start, count)) for start in {0, section.size - count}]

    def read(self, offset: int, length: int, /) -> bytes:
        for start, data in self._ends:
            if start <= offset <= start + len(data) - length:
                return data[offset - start : offset - start + length]
        return self._section.read(offset, length)

    def check_unchanged(self) -> None:
        self._section.check_unchanged()


class _Section:
    """A range of a data file, which holds what `torch.save` wrote of one value."""

    def __init__(self, file: RandomAccess, offset: int, size: int, label: str) -> None:
        if offset + size > file.size:
            raise FormatError(
                f"{label}: it is truncated by at least {offset + size - file.size:,} bytes. Copy it again."
            )
        self.file, self.offset, self.size, self.label = file, offset, size, label

    def read(self, offset: int, len: int, /) -> bytes:
        return self.file.read(self.offset + offset, len)

    def check_unchanged(self) -> None:
        self.file.check_unchanged()

    def records(self) -> tuple[Any, dict[str, tuple[int, int]]]:
        """Its pickled value, and the offset and length of each storage."""
        ends = _Ends(self)
        members = {each.filename.partition("/")[2]: each for each in members_of(ends, self.label)}
        if any(each.compress_type for each in members.values()):
            raise ValueError("it is compressed")
        wanted = (name for name in members if name.startswith(("data", "byteorder")))
        places = {
            name: (data_offset(ends, members[name], self.label), members[name].compress_size)
            for name in wanted
        }
        if "byteorder" in places and ends.read(places["byteorder"][0], 1) != b"l":
            raise ValueError("it is big-endian")
        check_size(places["data.pkl"][1], self.label, MAX_PICKLED_VALUE)
        return unpickle(ends.read(*places["data.pkl"])), places


class _Chunk(Tensor):
    """One rank's part of a tensor. Its archive is opened when it is first read."""

    __slots__ = ("_section", "_stored")

    def __init__(self, name: str, dtype: str, shape: tuple[int, ...], section: _Section) -> None:
        super().__init__(name, dtype, shape, size_of(dtype, shape) or 0)
        self._section = section
        self._stored: Tensor | None = None

    def _open(self) -> Tensor:
        value, places = self._section.records()
        (_, kind, key, *_), first, shape, strides, *rest = value.arguments
        dtype, (offset, length) = rest[2] if kind is Record else kind, places[f"data/{key}"]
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


class DistributedCheckpoint(Source):
    def __init__(self, folder: Folder, base: str, reading: Reading) -> None:
        super().__init__(folder.label(base))
        self._folder, self._base, self._walk = folder, base, reading.walk
        self._whole = reading.whole
        self._listing, self._files = set(folder.listing(base)[0]), dict[str, RandomAccess]()
        self._labels, self._access = dict[str, str](), Access(depth=4, background=folder.background)
        metadata, label = self._file(METADATA), folder.label(base + METADATA)
        check_size(metadata.size, label)
        with _diagnosed(label):
            self._groups = (self._read(unpickle(metadata.read(0, metadata.size)).state),)
        if not reading.whole:
            self.side_files = side_files(folder, base, {base + name for name in self._files})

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

    def _section(self, info: Any) -> _Section:
        if info.get("transform_descriptors") or not (is_count(info["offset"]) and is_count(info["length"])):
            raise ValueError("its data is compressed, or its offsets are not valid")
        name = info["relative_path"]
        return _Section(self._file(name), info["offset"], info["length"], self._labels[name])

    def _read(self, metadata: Any) -> Group:
        sections = {
            (key.state["fqn"], key.state.get("offset")): info.state
            for key, info in metadata["storage_data"].items()
        }
        group = Group()
        for name, entry in metadata["state_dict_metadata"].items():
            if not isinstance(name, str):
                raise ValueError(f"{shown(name)} is no name")
            if entry.state:
                group.tensors.append(self._tensor(name, entry.state, sections))
            elif self._whole:
                group.extend(self._whole_value(name, self._section(sections[name, None])))
            else:
                group.extras |= self._extras(name, self._section(sections[name, None]))
        return group

    def _whole_value(self, name: str, section: _Section) -> Group:
        from .any_pickle import content_of

        try:
            inner = self._walk(content_of(section, section.label), section.label)
        except FormatError as error:
            return Group(extras={name: uncovered(str(error))})
        return Group(
            (renamed(each, f"{name}.{each.name}" if each.name else name) for each in inner.tensors),
            extras={f"{name}.{key}" if key else name: extra for key, extra in inner.extras.items()},
        )

    def _extras(self, name: str, section: _Section) -> dict[str, Extra]:
        with contextlib.suppress(Exception):  # A value that can't be read safely has no digest.
            inner = self._walk({name: section.records()[0]}, section.label)
            if not inner.tensors:
                return inner.extras
        return {name: UNREAD}

    def _tensor(self, name: str, entry: Any, sections: dict[Any, Any]) -> Tensor:
        properties = entry["properties"].state
        dtype = properties["dtype"] if isinstance(properties, dict) else properties[0]
        shape, tiles = _header_shape(dtype, entry["size"]), list[tuple[Tile, Tensor]]()
        for chunk in (each.state for each in entry["chunks"]):
            tile = Tile(_header_shape(dtype, chunk["offsets"]), _header_shape(dtype, chunk["sizes"]))
            if 0 not in tile.sizes:
                tiles.append(
                    (tile, _Chunk(name, dtype, tile.sizes, self._section(sections[name, chunk["offsets"]])))
                )
        nbytes = size_of(dtype, shape)
        if nbytes is None or not tiles_exactly(shape, [tile for tile, _ in tiles]):
            return Refused(
                name, "has parts that don't add up to its shape. Save it again from every rank.", self.label
            )
        return Mosaic(name, dtype, shape, nbytes, tiles, self._access)

    def check_unchanged(self) -> None:
        for file in self._files.values():
            file.check_unchanged()
