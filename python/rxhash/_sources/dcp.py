"""Folders that `torch.distributed.checkpoint` wrote. torch is not needed to read them."""

from __future__ import annotations

import contextlib
import io
import math
import pickle
import pickletools
from collections.abc import Callable, Iterator
from typing import Any

from .._dtypes import BITS, FROM_LIBRARY, size_of
from .._errors import FormatError, RxhashError
from .._extras import UNREAD, Extra
from .._files import check_size, is_count
from .._text import first_line, quoted, shown
from .base import Group, RandomAccess, Refused, Source, Tensor
from .choice import METADATA, Folder
from .memory import flatten
from .mosaic import Mosaic, Tile, tiles_exactly
from .seekable import data_offset, open_zip
from .side_files import side_files
from .staging import Copier, Fetcher
from .streamed import StreamedTensor, Window
from .views import Permuted

MAX_PICKLED_VALUE = 16 << 20

_CHECKPOINT = "torch.distributed.checkpoint"
_STORAGES = {
    "Double": "F64",
    "Float": "F32",
    "Half": "F16",
    "BFloat16": "BF16",
    "Long": "I64",
    "Int": "I32",
    "Short": "I16",
    "Char": "I8",
    "Byte": "U8",
    "Bool": "BOOL",
    "ComplexFloat": "C64",
    "ComplexDouble": "C128",
}
_ALLOWED = {
    f"{_CHECKPOINT}.metadata": (
        "Metadata TensorStorageMetadata BytesStorageMetadata ChunkStorageMetadata TensorProperties "
        "MetadataIndex StorageMeta _MEM_FORMAT_ENCODING"
    ),
    # Megatron also stores the plan by which it saved.
    f"{_CHECKPOINT}.planner": "SavePlan WriteItem WriteItemType TensorWriteData BytesIOWriteData",
    "megatron.core.dist_checkpointing.strategies.torch": "MCoreMetadata MCoreSavePlan",
    f"{_CHECKPOINT}.filesystem": "_StorageInfo",
    "torch.serialization": "_get_layout",
    "torch.storage": "UntypedStorage",
    "torch._utils": "_rebuild_tensor_v2 _rebuild_tensor_v3",
    "pathlib": "Path PosixPath WindowsPath PurePosixPath",
    "pathlib._local": "Path PosixPath WindowsPath PurePosixPath",
}


class _Record:
    """Stands in for every class and function on the allow-list. It only keeps what it is given."""

    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Mapping(dict[Any, Any]):
    def __setstate__(self, state: Any) -> None:
        """An ordered dict's attributes are of no use here."""


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name in _ALLOWED.get(module, "").split():
            return _Record
        if (module, name) == ("collections", "OrderedDict"):
            return _Mapping
        if module == "torch" and name == "Size":
            return tuple
        if module == "torch" and (
            dtype := FROM_LIBRARY.get(name) or _STORAGES.get(name.removesuffix("Storage"))
        ):
            return dtype
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, which is not on the allow-list")

    def persistent_load(self, key: Any) -> Any:
        return key


def _unpickle(data: bytes) -> Any:
    # The loader would allocate whatever a length or a memo index claims, so they are checked first.
    for operation, argument, _ in pickletools.genops(data):
        if operation.name in ("PUT", "LONG_BINPUT", "FRAME") and int(argument or 0) > len(data):
            raise pickle.UnpicklingError("it claims an impossible size")
    return _Unpickler(io.BytesIO(data)).load()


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


class _Section:
    """A range of a data file, which holds what `torch.save` wrote of one value."""

    def __init__(self, file: RandomAccess, offset: int, size: int, label: str) -> None:
        if offset + size > file.size:
            raise FormatError(
                f"{label}: it is truncated by at least {offset + size - file.size:,} bytes. Copy it again."
            )
        self._file, self._offset, self.size, self.label = file, offset, size, label

    def read(self, offset: int, len: int, /) -> bytes:
        return self._file.read(self._offset + offset, len)

    def check_unchanged(self) -> None:
        self._file.check_unchanged()

    def records(self) -> tuple[Any, dict[str, tuple[int, int]]]:
        """Its pickled value, and the offset and length of each storage."""
        members = {each.filename.partition("/")[2]: each for each in open_zip(self, self.label).infolist()}
        if any(each.compress_type for each in members.values()):
            raise ValueError("it is compressed")
        wanted = (name for name in members if name.startswith(("data", "byteorder")))
        places = {
            name: (data_offset(self, members[name], self.label), members[name].compress_size)
            for name in wanted
        }
        if "byteorder" in places and self.read(places["byteorder"][0], 1) != b"l":
            raise ValueError("it is big-endian")
        check_size(places["data.pkl"][1], self.label, MAX_PICKLED_VALUE)
        return _unpickle(self.read(*places["data.pkl"])), places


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
        dtype, (offset, length) = rest[2] if kind is _Record else kind, places[f"data/{key}"]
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
        tensor = StreamedTensor(
            self.name,
            "U8" if dtype == "F4" else dtype,
            tuple(stored),
            self.nbytes,
            offset + first * width,
            Window(self._section),
        )
        moved = [axis for axis in order if shape[axis] > 1]
        return (
            tensor if moved == sorted(moved) else Permuted(tensor, tuple(map(order.index, range(len(order)))))
        )

    def read(self, start: int, stop: int) -> memoryview:
        if self._stored is None:
            with _diagnosed(self._section.label):
                self._stored = self._open()
        return self._stored.read(start, stop)


class _Whole(Mosaic):
    __slots__ = ()

    def copier(self) -> Copier:
        return Fetcher(depth=4)


def _header_shape(dtype: str, values: Any) -> tuple[int, ...]:
    if not all(map(is_count, values)):
        raise ValueError(f"{shown(values)} is no shape")
    return (*values[:-1], 2 * values[-1]) if dtype == "F4" else tuple(values)


class DistributedCheckpoint(Source):
    def __init__(self, folder: Folder, base: str, open_file: Callable[[str], RandomAccess]) -> None:
        super().__init__(folder.label(base))
        self._folder, self._base, self._open_file = folder, base, open_file
        self._listing, self._files = set(folder.listing(base)[0]), dict[str, RandomAccess]()
        metadata, label = self._file(METADATA), folder.label(base + METADATA)
        check_size(metadata.size, label)
        with _diagnosed(label):
            self._groups = (self._read(_unpickle(metadata.read(0, metadata.size)).state),)
        self.side_files = side_files(folder, base, {base + name for name in self._files})

    def _file(self, name: str) -> RandomAccess:
        if name not in self._listing:
            raise FormatError(
                f"{self.label}: the checkpoint lacks {quoted(name)}. Wait until every rank has saved, "
                "or copy all files."
            )
        if name not in self._files:
            self._files[name] = self._open_file(self._base + name)
        return self._files[name]

    def _section(self, info: Any) -> _Section:
        if info.get("transform_descriptors") or not (is_count(info["offset"]) and is_count(info["length"])):
            raise ValueError("its data is compressed, or its offsets are not valid")
        name = info["relative_path"]
        return _Section(
            self._file(name), info["offset"], info["length"], self._folder.label(self._base + name)
        )

    def _read(self, metadata: Any) -> Group:
        sections = {
            (key.state["fqn"], key.state.get("offset")): info.state
            for key, info in metadata["storage_data"].items()
        }
        group = Group([])
        for name, entry in metadata["state_dict_metadata"].items():
            if not isinstance(name, str):
                raise ValueError(f"{shown(name)} is no name")
            if entry.state:
                group.tensors.append(self._tensor(name, entry.state, sections))
            else:
                group.extras |= self._extras(name, self._section(sections[name, None]))
        return group

    @staticmethod
    def _extras(name: str, section: _Section) -> dict[str, Extra]:
        with contextlib.suppress(Exception):  # A value that can't be read safely has no digest.
            inner = flatten({name: section.records()[0]}, section.label)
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
        return _Whole(name, dtype, shape, nbytes, tiles)

    def check_unchanged(self) -> None:
        for file in self._files.values():
            file.check_unchanged()
