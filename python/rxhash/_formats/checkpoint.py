"""Joins files of weights into one source."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from .._io.folders import Folder
from .._io.inputs import Input
from .._tensor.source import Group, Reading, Source
from .._tensor.views import renamed
from .choice import FolderChoice
from .format import Shard
from .gguf_parts import metadata_files
from .shard_contents import superseded
from .side_files import beside_checkpoint, config_in_headers
from .table import read_shard

#: How many shards in a store are read at once.
SHARDS = 4


class Checkpoint(Source):
    """One file, or the files that were chosen from a folder."""

    def __init__(self, label: str, files: Mapping[str, tuple[Input, Shard]], lenient: bool = False) -> None:
        super().__init__(label)
        self._inputs = [opened for opened, _ in files.values()]
        self._shards = {path: shard for path, (_, shard) in files.items()}
        self.rereadable = all(opened.file is not None for opened in self._inputs)
        self.headers = [shard.header for shard in self._shards.values() if shard.header]
        self.side_files = config_in_headers(self.headers)
        if any(shard.gguf_metadata is not None for shard in self._shards.values()):
            self.side_files |= metadata_files({each.label: shard for each, shard in files.values()}, lenient)
            self.gguf_metadata = next(iter(self._shards.values())).gguf_metadata
        self._prefixes: dict[str, str] = {}
        self._overruled: set[tuple[str, str]] = set()

    @classmethod
    def in_folder(cls, label: str, folder: Folder, selection: FolderChoice, reading: Reading) -> Checkpoint:
        def open_shard(path: str) -> tuple[Input, Shard]:
            opened = folder.open(path)
            folder.resources.push(opened)
            return opened, read_shard(opened, reading)

        self = cls(label, folder.for_each(open_shard, selection.files), reading.lenient)
        self._prefixes = {file: choice.prefix for choice in selection.choices for file in choice.files}
        for choice in selection.choices:
            if choice.index_file or len(choice.files) > 1:
                names = {file: self._shards[file].names() for file in choice.files}
                self._overruled |= superseded(folder, choice, names)
        self.side_files |= beside_checkpoint(folder, selection, self._overruled)
        self.parallel = (folder.background, SHARDS) if folder.is_remote else None
        return self

    def _group(self, file: str, in_bulk: bool) -> Group:
        prefix = self._prefixes.get(file)
        group = self._shards[file].group(in_bulk and not prefix and not self._overruled)
        if group.stream:
            group.stream.sharing = min(len(self._shards), SHARDS)
        if not prefix and not self._overruled:
            return group
        tensors = [each for each in group.tensors if (file, each.name) not in self._overruled]
        group = group.with_tensors(renamed(each, f"{prefix or ''}{each.name}") for each in tensors)
        group.extras = {f"{prefix or ''}{name}": extra for name, extra in group.extras.items()}
        return group

    def groups(self, in_bulk: bool = False) -> Iterator[Group]:
        groups = [self._group(file, in_bulk) for file in self._shards]
        if self.parallel or len(groups) == 1:
            return iter(groups)
        whole = Group()  # In one group, the tensors of different shards share lanes and threads.
        for group in groups:
            whole.extend(group)
        return iter([whole])

    def check_unchanged(self) -> None:
        for opened in self._inputs:
            opened.check_unchanged()
