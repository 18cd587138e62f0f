"""Folders that `torch.distributed.checkpoint` wrote. torch is not needed to read them."""

from __future__ import annotations

import contextlib
import math
import re
from typing import Any, NamedTuple

from .._base.dtypes import BITS, size_of
from .._base.extras import UNREAD, Extra, extra_of, uncovered
from .._base.parsing import check_size, is_count
from .._base.text import quoted, shown
from .._errors import FormatError
from .._io.files import RandomAccess
from .._io.folders import Folder
from .._tensor.base import Access, Refused, Tensor
from .._tensor.mosaic import Mosaic, Tile, tiles_exactly
from .._tensor.source import Group, Reading, Source
from .._tensor.views import Outline, Strided, renamed
from .choice import METADATA, metadata_among
from .dcp_parts import Chunk, DataRange, EmbeddedSafetensors, Replicated, diagnosed, header_shape
from .format import require_file
from .pickles import unpickle
from .side_files import side_files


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
    def __init__(self, folder: Folder, base: str, reading: Reading, root: str | None = None) -> None:
        """`root` is the folder that the user gave, if the checkpoint lies in a subfolder of it."""
        super().__init__(folder.label(base))
        self._folder, self._base, self._walk = folder, base, reading.walk
        self._whole = reading.whole
        self._listing, self._files = set(folder.listing(base)[0]), dict[str, RandomAccess]()
        self._labels, self._access = dict[str, str](), Access(depth=4, background=folder.background)
        self._embedded: dict[tuple[str, int], EmbeddedSafetensors] = {}
        self._entries: dict[str, list[_Entry]] = {}
        self._unflattened_shapes: dict[str, tuple[int, ...]] = {}
        for rank, name in enumerate(names := self._metadata_names()):
            metadata, label = self._file(name), folder.label(base + name)
            check_size(metadata.size, label)
            with diagnosed(label):
                self._note(rank, unpickle(metadata.read(0, metadata.size)).state)
        with diagnosed(folder.label(base + METADATA) if names == [METADATA] else self.label):
            self._groups = (self._read(),)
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

    def _section(self, info: Any) -> DataRange:
        if info.get("transform_descriptors") or not (is_count(info["offset"]) and is_count(info["length"])):
            raise ValueError("its data is compressed, or its offsets are not valid")
        name = info["relative_path"]
        return DataRange(self._file(name), info["offset"], info["length"], self._labels[name])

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
                self._unflattened_shapes[name] = header_shape("", shape)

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

    def _whole_value(self, name: str, section: DataRange) -> Group:
        from .any_pickle import content_of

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

    def _extras(self, name: str, section: DataRange) -> dict[str, Extra]:
        with contextlib.suppress(Exception):  # A value that can't be read safely has no digest.
            inner = self._walk({name: section.records()[0]}, section.label)
            if not inner.tensors:
                return inner.extras
        return {name: UNREAD}

    def _part(self, name: str, dtype: str, tile: Tile, offsets: Any, entry: _Entry) -> Tensor:
        section = self._section(entry.places[name, offsets])
        if section.size != size_of(dtype, tile.sizes):
            return Chunk(name, dtype, tile.sizes, section)
        # An archive is longer than its tensor, so this is the length that is noted for safetensors.
        if (key := (section.label, section.offset)) not in self._embedded:
            self._embedded[key] = EmbeddedSafetensors(section)
        return self._embedded[key].part(name, dtype, tile.sizes, offsets)

    def _tensor(self, name: str, entries: list[_Entry]) -> Tensor:
        kinds, copies, is_doubled = set(), dict[Tile, list[Tensor]](), False
        for entry in entries:
            properties, own = entry.state["properties"].state, set()
            dtype = properties["dtype"] if isinstance(properties, dict) else properties[0]
            kinds.add((dtype, shape := header_shape(dtype, entry.state["size"])))
            for chunk in (each.state for each in entry.state["chunks"]):
                tile = Tile(header_shape(dtype, chunk["offsets"]), header_shape(dtype, chunk["sizes"]))
                if 0 not in tile.sizes:
                    is_doubled |= tile in own
                    own.add(tile)
                    copies.setdefault(tile, []).append(self._part(name, dtype, tile, chunk["offsets"], entry))
        nbytes = size_of(dtype, shape)
        if nbytes is None or len(kinds) > 1 or is_doubled or not tiles_exactly(shape, list(copies)):
            cause = "has parts that don't add up to its shape. Copy every rank's files, or save it again."
            return Refused(name, cause, self.label)
        tiles = [
            (tile, Replicated(each, self.label) if each[1:] else each[0]) for tile, each in copies.items()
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
