"""Reads every file of a folder for `whole=True`. An entry's name is its file's path, a slash and its key."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator

from .._base.extras import SideFile, uncovered
from .._base.text import quoted
from .._errors import FormatError
from .._io.folders import Folder
from .._io.inputs import Input
from .._tensor.source import Group, Reading, Source
from .._tensor.views import renamed
from .checkpoint import SHARDS
from .choice import METADATA, from_index, metadata_among, snapshot
from .whole_file import WholeFile, metadata_of, read_member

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


def _unreadable(error: Exception) -> WholeFile:
    """The error waits, since the options may leave the file out."""
    return WholeFile(Group(extras={"": uncovered(str(error))}))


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
            [*map(WholeFile, checkpoint.groups())],
        )
        # A rank that had nothing to write leaves an empty file.
        return {*checkpoint.files(), *(name for name in own if self._is_empty(parent + name))}

    def _is_empty(self, path: str) -> bool:
        with self._folder.open(path) as opened:
            return opened.reader.size == 0

    def _read(self, path: str) -> WholeFile | None:
        try:
            opened = self._folder.open(path)
            self._folder.resources.push(opened)
            file = read_member(opened, self._reading)
        except (FormatError, OSError) as error:
            return _unreadable(error)
        self._opened.append(opened)
        return file

    def _add(self, path: str, files: list[WholeFile]) -> None:
        metadata = metadata_of((file.header for file in files), self._folder.label(path), self._reading)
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
        self._files[path] = WholeFile(self._reading.walk(rest, self._folder.label(path)) if rest else Group())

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

    def groups(self, in_bulk: bool = False) -> Iterator[Group]:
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
