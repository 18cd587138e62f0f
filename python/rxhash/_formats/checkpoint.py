"""Joins files of weights into one source."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from .._base.text import quoted
from .._errors import FormatError, warn
from .._io.folders import Folder
from .._io.inputs import Input
from .._tensor.source import Bulk, Group, Reading, Source
from .._tensor.views import renamed
from .choice import Choice, FolderChoice
from .format import Shard
from .gguf import metadata_files
from .side_files import beside_checkpoint, config_in_headers
from .table import read_shard

# Checks the tensors that a checkpoint's shards hold against each other and against their index.


def superseded(folder: Folder, choice: Choice, names: dict[str, list[str]]) -> set[tuple[str, str]]:
    """Check the names in each shard against the index. Return each (shard, name) that it overrules."""
    if choice.homes is None:
        homes: dict[str, str] = {}
        for file, own in names.items():
            for name in own:
                if homes.setdefault(name, file) != file:
                    raise FormatError(
                        f"{folder.label(file)}: tensor {quoted(name)} is also in {quoted(homes[name])}, "
                        "and no index says which one counts. Download the index, or the shards again."
                    )
        return set()
    label, found, overruled = folder.label(choice.index_file or ""), set(), set()
    for file, own in names.items():
        for name in own:
            home = choice.homes.get(name)
            if home == file:
                found.add(name)
            elif home is None:
                raise FormatError(
                    f"{label}: it omits tensor {quoted(name)}, which {quoted(file)} holds. Some "
                    "loaders would "
                    "load that tensor and some would not. Add it to the index, or save the model again."
                )
            else:
                overruled.add((file, name))
    if len(found) < len(choice.homes):
        name = next(name for name in choice.homes if name not in found)
        raise FormatError(
            f"{label}: it puts tensor {quoted(name)} in {quoted(choice.homes[name])}, which lacks it. "
            "Download the index and the shards of one revision."
        )
    if overruled:
        file, name = min(overruled)
        more = f", and so are {len(overruled) - 1:,} more" if len(overruled) > 1 else ""
        warn(
            f"{label}: it takes {quoted(name)} from {quoted(choice.homes[name])}. The copy in "
            f"{quoted(file)} is ignored{more}."
        )
    return overruled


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
        # A GGUF file has its settings inside.
        self.is_model_folder = selection.base is not None and self.gguf_metadata is None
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

    def groups(self, bulk: Bulk = Bulk.NONE) -> Iterator[Group]:
        groups = [self._group(file, bulk >= Bulk.FILES) for file in self._shards]
        if self.parallel or len(groups) == 1:
            return iter(groups)
        whole = Group()  # In one group, the tensors of different shards share lanes and threads.
        for group in groups:
            whole.extend(group)
        return iter([whole])

    def check_unchanged(self) -> None:
        for opened in self._inputs:
            opened.check_unchanged()
