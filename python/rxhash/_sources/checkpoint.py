"""Joins the files that were chosen from a folder into one source."""

from __future__ import annotations

import abc
from collections.abc import Iterator

from .. import _native
from .base import Group, Source
from .choice import Folder, Selection, superseded
from .side_files import RunAll, beside_checkpoint, config_in_headers


class Shard(abc.ABC):
    """One weights file, opened."""

    #: Set for a local safetensors file, which the core can digest by itself.
    native: tuple[_native.File, _native.Header] | None = None
    header: _native.Header | None = None

    @abc.abstractmethod
    def group(self) -> Group:
        """Its tensors."""

    @abc.abstractmethod
    def names(self) -> list[str]:
        """The names of its tensors."""

    @abc.abstractmethod
    def check_unchanged(self) -> None:
        """Fail if the file is no longer as it was when opened."""


class Checkpoint(Source):
    def __init__(
        self,
        label: str,
        folder: Folder,
        selection: Selection,
        shards: dict[str, Shard],
        run_all: RunAll = map,
    ) -> None:
        super().__init__(label)
        self._shards = shards
        self._prefixes = {file: choice.prefix for choice in selection.choices for file in choice.files}
        self._overruled: set[tuple[str, str]] = set()
        for choice in selection.choices:
            if choice.index_file or len(choice.files) > 1:
                names = {file: shards[file].names() for file in choice.files}
                self._overruled |= superseded(folder, choice, names)
        self.side_files = beside_checkpoint(folder, selection, self._overruled, run_all)
        self.headers = [shard.header for shard in shards.values() if shard.header]
        self.side_files |= config_in_headers(self.headers)

    def whole_files(self) -> list[tuple[_native.File, _native.Header]] | None:
        files = [shard.native for shard in self._shards.values() if shard.native]
        as_stored = not self._overruled and not any(self._prefixes.values())
        return files if as_stored and len(files) == len(self._shards) else None

    def shard_groups(self) -> Iterator[Group]:
        for file, shard in self._shards.items():
            group, prefix = shard.group(), self._prefixes[file]
            if self._overruled:
                group.tensors = [each for each in group.tensors if (file, each.name) not in self._overruled]
            if prefix:
                for tensor in group.tensors:
                    tensor.name = prefix + tensor.name
                group.extras = {prefix + name: extra for name, extra in group.extras.items()}
            yield group

    def groups(self) -> Iterator[Group]:
        """All shards as one group, so that the tensors of different shards share lanes and threads."""
        whole = Group([])
        for group in self.shard_groups():
            whole.tensors += group.tensors
            whole.extras |= group.extras
        yield whole

    def check_unchanged(self) -> None:
        for shard in self._shards.values():
            shard.check_unchanged()
