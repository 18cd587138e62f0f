"""Reads files and folders for `whole=True`, which leaves nothing out."""

from __future__ import annotations

import pickle
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from .. import _manifest, _native
from .._base.extras import uncovered
from .._base.parsing import parse_json
from .._base.side_file import UNORDERED, SideFile
from .._base.text import quoted
from .._errors import FormatError
from .._io.folders import Folder
from .._io.inputs import Input
from .._tensor.base import FileTensor
from .._tensor.source import Bulk, Group, Reading, Source, Stream
from .._tensor.views import renamed
from . import torch_file
from .checkpoint import SHARDS
from .choice import METADATA, from_index, metadata_among, snapshot
from .format import require_file
from .gguf import part_of
from .side_files import header_texts
from .table import RANKS, format_of, read_shard
from .unpickling.allow_list import OLD_FORMAT

# Reads one file for `whole=True`: by its content if its format is known, and otherwise as bytes.

#: A larger JSON file counts as bytes, because it would have to be parsed in memory.
MAX_JSON = 64 << 20
_PROTOCOLS = range(2, 6)
_OLD_STARTS = tuple(pickle.dumps(OLD_FORMAT, protocol) for protocol in _PROTOCOLS)
_PICKLE_STARTS = tuple(bytes([0x80, protocol]) for protocol in _PROTOCOLS)
_TORCH_SUFFIXES = tuple(f".{suffix}" for suffix in torch_file.FORMAT.suffixes)


class _WholeFile(NamedTuple):
    group: Group
    #: Set for a safetensors file. Its metadata is not in the group, because shards share theirs.
    header: _native.Header | None = None
    #: Set for the index of a sharded checkpoint.
    shard_index: dict[str, object] | None = None


def _metadata_of(headers: Iterable[_native.Header | None], label: str, reading: Reading) -> Group:
    """`format` is left out, since it only names the library that wrote the file."""
    texts = {key: text for key, text in header_texts(filter(None, headers)).items() if key != "format"}
    return reading.walk({"__metadata__": texts}, label) if texts else Group()


def _as_bytes(opened: Input) -> _WholeFile:
    file = require_file(opened, "plain")
    entry = "", "U8", (file.size,), file.size, 0
    if isinstance(file, _native.File) or not file.size:
        return _WholeFile(Group([FileTensor(*entry, file)]))
    stream = Stream(opened, [entry], opened.check_unchanged)
    return _WholeFile(Group(stream.tensors, stream=stream))


def _of_shard(opened: Input, reading: Reading, is_alone: bool = False) -> _WholeFile:
    shard = read_shard(opened, reading)
    if not shard.gguf_metadata:
        return _WholeFile(shard.group(), shard.header)
    if is_alone and (count := part_of(shard).of) > 1:
        raise FormatError(
            f"{opened.label}: it is one of {count} parts of a model. With whole=True (--whole), give their "
            "folder."
        )
    metadata = reading.walk({"__metadata__": dict(shard.gguf_metadata)}, opened.label)
    return _WholeFile(with_metadata(shard.group(), metadata, opened.label))


def _order_matters(patterns: object) -> bool:
    """PEFT takes the first pattern that matches a module. Sorted ones keep the digest that has no order."""
    if not isinstance(patterns, dict) or list(patterns) == sorted(patterns):
        return False
    if not all(re.fullmatch(r"[\w.-]+", each) for each in patterns):
        return True  # Two regular expressions may match one name.
    return any(each[at + 1 :] in patterns for each in patterns for at, char in enumerate(each) if char == ".")


def json_group(data: object, opened: Input, reading: Reading) -> Group:
    if opened.name.endswith("adapter_config.json") and isinstance(data, dict):
        data = data | {
            key: sorted(data[key], key=str) for key in UNORDERED if isinstance(data.get(key), list)
        }
        for key in "alpha_pattern", "rank_pattern":
            if _order_matters(data.get(key)):
                data[f"the order of {key}"] = list(data[key])
    return reading.walk(data, opened.label)


def _json(opened: Input, reading: Reading) -> _WholeFile | None:
    file = require_file(opened, "JSON")
    if file.size > MAX_JSON:
        return _as_bytes(opened)
    text = file.read(0, file.size) if file.size else b""
    try:
        data = parse_json(text, opened.label)
    except FormatError:
        return _as_bytes(opened)
    if isinstance(data, dict) and data.get("format") == _manifest.FORMAT:
        _manifest.from_json(data, opened.label)  # Only a true manifest is left out.
        return None
    is_index = isinstance(data, dict) and "weight_map" in data
    return _WholeFile(json_group(data, opened, reading), shard_index=data if is_index else None)


def _is_saved_by_torch(opened: Input) -> bool:
    """A TorchScript program or any other zip archive is not. One of torch's that is damaged is an error."""
    from .._io.zips import members_of

    start = opened.start()
    if not start.startswith(b"PK\3\4"):
        return start.startswith(_OLD_STARTS)
    first_member = start[30 : 30 + int.from_bytes(start[26:28], "little")]
    if not (first_member.endswith(b"/data.pkl") or opened.name.lower().endswith(_TORCH_SUFFIXES)):
        return False
    members = members_of(require_file(opened, "torch"), opened.label)
    inside = {member.filename.partition("/")[2] for member in members}
    return "data.pkl" in inside and not any(name.endswith((".pkl", ".py")) for name in inside - {"data.pkl"})


def _read_member(opened: Input, reading: Reading) -> _WholeFile | None:
    """A file of a folder, or None for a manifest. Any bytes may start as a format does, so its name counts too."""
    name = opened.name.lower()
    if name.endswith((".safetensors", ".gguf", ".npy", ".npz")):
        return _of_shard(opened, reading)
    if name.endswith(".json"):
        return _json(opened, reading)
    if name.endswith(".distcp"):  # It holds many archives, of which a zip reader sees only the last.
        return _as_bytes(opened)
    if _is_saved_by_torch(opened):
        return _WholeFile(torch_file.unpickled(opened, reading))
    if name.endswith((".pkl", ".pickle", *_TORCH_SUFFIXES)) and opened.start().startswith(_PICKLE_STARTS):
        try:
            return _WholeFile(torch_file.unpickled(opened, reading))
        except FormatError:  # joblib, for one, puts raw data inside its pickles.
            pass
    return _as_bytes(opened)


def read_alone(opened: Input, reading: Reading) -> Group:
    """A file that the user named, which is no JSON. Its content tells its format, as it does without `whole`."""
    found = format_of(opened)
    if found is torch_file.FORMAT:
        is_one_archive = not opened.name.endswith(".distcp") and _is_saved_by_torch(opened)
        file = (
            _WholeFile(torch_file.unpickled(opened, reading))
            if is_one_archive
            else _read_member(opened, reading)
        )
        assert file is not None, "only JSON can be a manifest"
        torch_file.refuse_zero_3(file.group, opened.label)
    elif found or opened.file is None or opened.name.lower().rpartition(".")[2] in (*RANKS, "gguf"):
        file = _of_shard(opened, reading, is_alone=True)
    else:
        file = _as_bytes(opened)
    return with_metadata(file.group, _metadata_of([file.header], opened.label, reading), opened.label)


def with_metadata(group: Group, metadata: Group, label: str) -> Group:
    if not metadata.extras.keys().isdisjoint(tensor.name for tensor in group.tensors):
        raise FormatError(
            f"{label}: a tensor has the name that whole=True (--whole) gives to an entry of the file's "
            "__metadata__, so the two can't be told apart. Rename the tensor."
        )
    group.extras |= metadata.extras
    return group


# Reads every file of a folder for `whole=True`. An entry's name is its file's path, a slash and its key.

MAX_LEVELS = 32
#: The callbacks keep a checkpoint's manifest here.
_OWN_FOLDER = ".rxhash"
_INDEX = re.compile(r"(?P<stem>.+)(?P<suffix>\.\w+)\.index(?P<variant>\.[\w-]+)?\.json", re.S)
#: An index counts these from its shards.
_TOTALS = ("total_size", "total_parameters")


def _under(path: str, group: Group) -> Group:
    def name(key: str) -> str:
        return f"{path}/{key}" if path and key else path or key

    tensors = (renamed(tensor, name(tensor.name)) for tensor in group.tensors)
    extras = {name(key): extra for key, extra in group.extras.items()}
    return Group(tensors, extras=extras, aliases={}, stream=group.stream)


def _unreadable(error: Exception) -> _WholeFile:
    """The error waits, since the options may leave the file out."""
    return _WholeFile(Group(extras={"": uncovered(str(error))}))


def _names(group: Group) -> list[str]:
    return [*(tensor.name for tensor in group.tensors), *group.extras]


class WholeFolder(Source):
    def __init__(self, folder: Folder, base: str, reading: Reading) -> None:
        super().__init__(folder.label(base))
        if reading.variant is not None:
            raise FormatError(
                "whole=True (--whole) reads every variant of a folder, so it does not go with variant= "
                "(--variant). Leave out the variant, and pick files with include= (--include) or exclude= "
                "(--exclude)."
            )
        if not base and {"snapshots", "blobs"} <= set(folder.listing(base)[1]):
            base = snapshot(folder, base)
        self._folder, self._base, self._reading = folder, base, reading
        self._opened: list[Input | Source] = []
        self._parts: list[Group] = []
        read = folder.for_each(self._read, list(self._paths()))
        self.side_files |= {self._name(path): SideFile() for path, file in read.items() if file is None}
        self._files = {path: file for path, file in read.items() if file is not None}
        for path, file in list(self._files.items()):
            if file.shard_index is not None and (match := _INDEX.fullmatch(path)):
                self._join_shards(
                    path, file.shard_index, f"{match['stem']}{match['variant'] or ''}{match['suffix']}"
                )
        for path, file in self._files.items():
            self._add(path, [file])
        self._check_names()
        self.parallel = (folder.background, SHARDS) if folder.is_remote else None

    def _name(self, path: str) -> str:
        return path.removeprefix(self._base)

    def _paths(self) -> Iterator[str]:
        """The files to read one by one. Distributed checkpoints are read on the way."""
        for parent, files, folders, error in self._folder.walk(self._base):
            if isinstance(error, OSError):
                self._add(parent.removesuffix("/"), [_unreadable(error)])
            elif error:
                raise error
            if self._name(parent).count("/") > MAX_LEVELS:
                raise FormatError(
                    f"{self.label}: it has more than {MAX_LEVELS} levels of folders, at "
                    f"{quoted(self._name(parent))}. Look for a link that leads in a circle, or give a subfolder."
                )
            is_distributed = metadata_among(files) and any(name.endswith(".distcp") for name in files)
            used = self._read_distributed(parent, files) if is_distributed else set()
            for name in sorted(set(files) - used):
                if name.startswith(".git"):
                    self.side_files[self._name(parent + name)] = SideFile()
                else:
                    yield parent + name
            for name in folders:
                if name.startswith(".") and name != _OWN_FOLDER:
                    self.side_files[self._name(f"{parent}{name}/")] = SideFile()
            folders[:] = [name for name in folders if not name.startswith(".")]

    def _read_distributed(self, parent: str, files: list[str]) -> set[str]:
        """Return the files that it is made of, which show how it was sharded and not what it holds."""
        from .dcp import DistributedCheckpoint

        own = {*metadata_among(files), *(name for name in files if name.endswith(".distcp"))}
        try:
            checkpoint = self.resources.enter_context(
                DistributedCheckpoint(self._folder, parent, self._reading)
            )
        except (FormatError, OSError) as error:
            self._add(parent + METADATA, [_unreadable(error)])
            return own
        self._opened.append(checkpoint)
        self._add(
            parent.removesuffix("/") if parent != self._base else parent,
            [*map(_WholeFile, checkpoint.groups())],
        )
        # A rank that had nothing to write leaves an empty file.
        return {*checkpoint.files(), *(name for name in own if self._is_empty(parent + name))}

    def _is_empty(self, path: str) -> bool:
        with self._folder.open(path) as opened:
            return opened.reader.size == 0

    def _read(self, path: str) -> _WholeFile | None:
        try:
            opened = self._folder.open(path)
            self._folder.resources.push(opened)
            file = _read_member(opened, self._reading)
        except (FormatError, OSError) as error:
            return _unreadable(error)
        self._opened.append(opened)
        return file

    def _add(self, path: str, files: list[_WholeFile]) -> None:
        metadata = _metadata_of((file.header for file in files), self._folder.label(path), self._reading)
        self._parts += [
            _under(self._name(path), group) for group in (*(file.group for file in files), metadata)
        ]

    def _join_shards(self, path: str, index: dict[str, object], unsharded: str) -> None:
        """Shards that are just as their index says count as the one file that they would be unsharded."""
        if unsharded in self._files:
            return
        try:
            choice = from_index(self._folder, path, index)
        except FormatError as error:
            self._files[path] = _unreadable(error)
            return
        if not choice.homes or not self._files.keys() >= set(choice.files):
            return
        found = [(name, file) for file in choice.files for name in _names(self._files[file].group)]
        if sorted(found) != sorted(choice.homes.items()):
            return
        self._add(unsharded, [self._files.pop(file) for file in choice.files])
        rest = {key: value for key, value in index.items() if key != "weight_map"}
        if isinstance(metadata := rest.pop("metadata", {}), dict):
            metadata = {key: value for key, value in metadata.items() if key not in _TOTALS}
        rest |= {} if metadata == {} else {"metadata": metadata}
        self._files[path] = _WholeFile(
            self._reading.walk(rest, self._folder.label(path)) if rest else Group()
        )

    def _check_names(self) -> None:
        covered = (
            name
            for group in self._parts
            for name in _names(group)
            if name not in group.extras or group.extras[name].digest
        )
        for name, count in Counter(covered).items():
            if count > 1:
                self._parts.append(Group(extras={name: uncovered("two entries have this name")}))
            elif re.search("[\ud800-\udfff]", name):
                self._parts.append(Group(extras={name: uncovered("its name is not valid Unicode")}))

    def groups(self, bulk: Bulk = Bulk.NONE) -> Iterator[Group]:
        together = Group(aliases={})  # In one group, the tensors of different files share lanes and threads.
        for group in self._parts:
            if group.stream:
                group.stream.sharing = SHARDS
            else:
                together.extend(group)
        return iter([together, *(group for group in self._parts if group.stream)])

    def check_unchanged(self) -> None:
        for opened in self._opened:
            opened.check_unchanged()
