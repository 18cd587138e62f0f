"""The two ways to read a checkpoint in a tar archive: as it arrives, or as a folder."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Iterator

from .._base.parsing import MAX_TEXT, check_size
from .._base.side_file import may_be_setting
from .._base.text import quoted
from .._errors import FormatError
from .._io.folders import ListedFolder
from .._io.inputs import ByteRanges, Input, Reader, open_seekable
from .._io.spool import Spool
from .._io.tar import GZIP_MAGIC, members, require_bytes
from .._tensor.source import Bulk, Group, Reading, Source
from .._tensor.views import origin_of
from .checkpoint import superseded
from .choice import choose, is_weights_name
from .safetensors import StreamedFile
from .side_files import beside_checkpoint, config_in_headers, held_size

# A checkpoint in a tar archive, which is read once, as it arrives.


class _ArchiveFolder(ListedFolder):
    """The names of all members, and the contents of the few that were kept."""

    def __init__(self, label: str, paths: list[str], contents: dict[str, bytes]) -> None:
        super().__init__(paths)
        self._label, self._contents = label, contents

    def label(self, path: str = "") -> str:
        return f"{self._label}, member {quoted(path)}" if path else self._label

    def names(self) -> list[str]:
        return [path.rpartition("/")[2] for path in self._paths]

    def open(self, path: str) -> Input:
        if (content := self._contents.get(path)) is None:
            raise FormatError(f"{self.label(path)}: it can't be read from the archive. Unpack the archive.")
        return Input(path, Reader(io.BytesIO(content), self.label(path), len(content)))


def _is_worth_keeping(path: str, size: int, held: int) -> bool:
    """Whether a member is a JSON file that decides the checkpoint, or a setting."""
    name = path.rpartition("/")[2]
    if name.endswith(".json") and (is_weights_name(name) or name in ("model_index.json", "config.json")):
        return True
    return may_be_setting(path) and size <= held_size(path) and held + size < MAX_TEXT // 2


class Archive(Source):
    """Which files count is known only at the end, so all are digested and the others dropped."""

    rereadable = False
    is_model_folder = True

    def __init__(self, opened: Input, reading: Reading) -> None:
        super().__init__(opened.label)
        self._input, self._reading = opened, reading

    def groups(self, bulk: Bulk = Bulk.NONE) -> Iterator[Group]:
        paths, kept, shards, held = [], {}, dict[str, StreamedFile](), 0
        self._input.expect_whole_read()
        for path, body in members(self._input.reader):
            paths.append(path)
            if path.lower().endswith(".safetensors"):
                member = Input(path, require_bytes(self.label, path, body))
                shards[path] = StreamedFile(member, self._reading.lenient)
                yield shards[path].group()
            elif body and _is_worth_keeping(path, body.size or 0, held):
                check_size(held := held + (body.size or 0), body.label)
                kept[path] = body.read_small_file(MAX_TEXT)
        self._choose(_ArchiveFolder(self.label, paths, kept), shards)

    def _choose(self, folder: _ArchiveFolder, shards: dict[str, StreamedFile]) -> None:
        needs_unpacking = FormatError(
            f"{self.label}: only plain safetensors checkpoints are read in an archive. Unpack it."
        )
        if not shards and any(
            is_weights_name(name) or name.endswith((".distcp", ".gguf")) for name in folder.names()
        ):
            raise needs_unpacking
        selection = choose(folder, self._reading, folder.only_subfolder())
        choices = selection.choices
        for choice in choices:
            if choice.prefix:  # Its tensors have gone by already, under names without the prefix.
                raise FormatError(
                    f"{self.label}: the model has weights in the subfolder {quoted(choice.prefix)}, and such a "
                    "model is not read in an archive. Unpack it."
                )
        if not choices or not shards.keys() >= set(selection.files):
            raise needs_unpacking
        names = {file: shards[file].names() for file in selection.files}
        overruled = superseded(folder, choices[0], names)
        self.headers = [shards[file].header for file in names]
        self.side_files = beside_checkpoint(folder, selection, overruled) | config_in_headers(self.headers)
        for file, shard in shards.items():
            for tensor in shard.stream.tensors:
                if file not in names or (file, tensor.name) in overruled:
                    self.dropped.add(origin_of(tensor))

    def check_unchanged(self) -> None:
        self._input.check_unchanged()


# A tar archive as a folder whose files can be read in any order, which `whole=True` and `.nemo` files need.


class PackedFile:
    """One member of the archive."""

    def __init__(self, archive: Input, data: ByteRanges, offset: int, size: int, label: str) -> None:
        self._archive, self._data, self._offset, self.size, self._label = archive, data, offset, size, label

    def read(self, offset: int, len: int, /) -> bytes:
        if not 0 <= offset <= self.size - len:
            raise FormatError(f"{self._label}: it is truncated. Save and pack it again.")
        return bytes(self._data.read(self._offset + offset, len))

    def check_unchanged(self) -> None:
        self._archive.check_unchanged()


class Unpacked(ListedFolder):
    """A plain archive on this machine is read in place. Any other is copied to a temporary file."""

    def __init__(self, archive: Input) -> None:
        self._label, self._members = archive.label, dict[str, PackedFile | None]()
        spool = archive.resources.enter_context(contextlib.closing(Spool()))
        file = None if archive.background or archive.start().startswith(GZIP_MAGIC) else archive.file
        archive.expect_whole_read()
        for path, body in members(archive.reader):
            if body is None:
                self._members[path] = None
                continue
            size, read = body.size or 0, body.read
            if file is None:
                offset = spool.add(lambda _, count: read(count), size, body.label)  # noqa: B023 - It runs now.
            else:
                offset = archive.reader.position
            self._members[path] = PackedFile(archive, file or spool, offset, size, body.label)
        super().__init__(self._members)

    def label(self, path: str = "") -> str:
        is_member = path and not path.endswith("/")
        return f"{self._label}, member {quoted(path)}" if is_member else self._label

    def open(self, path: str) -> Input:
        if (member := self._members[path]) is None:
            raise FormatError(
                f"{self.label(path)}: it is a link or a sparse file. Pack it with `tar -h --hard-dereference`."
            )
        return Input(path, Reader(open_seekable(member), self.label(path), member.size), member)
