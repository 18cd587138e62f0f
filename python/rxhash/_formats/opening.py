"""Decides what a stored thing is: a folder, a file of weights, an archive, an index or a manifest.

The same decisions serve this machine, stores and streams.
"""

from __future__ import annotations

import contextlib
import os

from .. import _manifest
from .._base.writing import has_weights_suffix
from .._errors import FormatError, warn
from .._io.folders import Folder, Location
from .._io.inputs import Input
from .._io.opening import locate, open_input
from .._manifest import Recorded
from .._tensor.source import Reading, Source
from .checkpoint import Checkpoint
from .choice import Choice, FolderChoice, from_index, metadata_among
from .format import Shard
from .gguf import with_other_parts
from .layouts import is_nemo, open_folder, open_nemo
from .table import is_archive, is_json, read_shard


def _refuse_posing(opened: Input, reading: Reading) -> None:
    """A manifest that stands where weights are expected would pass with no weight being read."""
    if reading.is_expected or opened.name.lower().endswith(".json"):
        return
    if has_weights_suffix(os.path.basename(opened.name)):
        raise FormatError(
            f"{opened.label}: it is named as weights, but it is a manifest and holds none. Give the weights, or "
            "rename it to .json if you mean the manifest."
        )
    warn(f"{opened.label}: this is a manifest, so no weights were read from it.")


def _from_json(opened: Input, location: Location | None, reading: Reading) -> Source:
    data = _manifest.stored.parse(opened.read_whole(is_json=True), opened.label)
    is_index = isinstance(data, dict) and "weight_map" in data and not _manifest.is_manifest(data)
    if reading.whole and not is_index and not _manifest.is_manifest(data):
        from .whole import json_group

        return Source(opened.label, json_group(data, opened, reading))
    if is_index and reading.whole:
        raise FormatError(
            f"{opened.label}: an index file names only the weights, and whole=True (--whole) covers every "
            "file. Give the folder that holds it."
        )
    if is_index and location:
        selection = FolderChoice([from_index(location.folder, location.path, data)])
        return Checkpoint.in_folder(opened.label, location.folder, selection, reading)
    if is_index:
        raise FormatError(
            f"{opened.label}: an index file only lists the shards, and they can't be found from here. Give "
            "the folder that holds the index and its shards."
        )
    if location and not _manifest.is_manifest(data):
        raise FormatError(
            f"{opened.label}: this JSON is neither a manifest nor a checkpoint's index. "
            "Give the weights file, or the folder that holds it."
        )
    manifest = _manifest.from_json(data, opened.label)
    _refuse_posing(opened, reading)
    return Recorded(manifest)


def _from_file(opened: Input, location: Location | None, reading: Reading) -> Source:
    if is_archive(opened) and reading.whole:
        from .archive import Unpacked

        folder = opened.resources.enter_context(Unpacked(opened))
        return _whole_folder(folder, folder.only_subfolder(), reading)
    if is_archive(opened) and is_nemo(opened.name):
        return open_nemo(opened, reading)
    if is_archive(opened):
        from .archive import Archive

        return Archive(opened, reading)
    if is_json(opened):
        return _from_json(opened, location, reading)
    if reading.whole:
        from .whole import read_alone

        return Checkpoint(opened.label, {opened.name: (opened, Shard(read_alone(opened, reading)))})
    if location and len(parts := with_other_parts(location.folder, location.path, reading)) > 1:
        return Checkpoint.in_folder(opened.label, location.folder, FolderChoice([Choice(parts)]), reading)
    return Checkpoint(opened.label, {opened.name: (opened, read_shard(opened, reading))}, reading.lenient)


def _whole_folder(folder: Folder, base: str, reading: Reading) -> Source:
    from .whole import WholeFolder

    return WholeFolder(folder, base, reading)


def _distributed(folder: Folder, base: str, reading: Reading) -> Source:
    from .dcp import DistributedCheckpoint

    if reading.whole:
        return _whole_folder(folder, base, reading)
    return DistributedCheckpoint(folder, base, reading)


def _open(place: object, reading: Reading, resources: contextlib.ExitStack) -> Source:
    if (location := locate(place)) is None:
        return _from_file(resources.enter_context(open_input(place)), None, reading)
    folder, path = resources.enter_context(location.folder), location.path
    if not location.is_folder:
        opened = resources.enter_context(folder.open(path))
        if metadata_among([name := os.path.basename(path)]):
            return _distributed(folder, path.removesuffix(name), reading)
        return _from_file(opened, location, reading)
    if reading.whole:
        return _whole_folder(folder, path, reading)
    return open_folder(folder, path, reading)


def open_stored(place: object, reading: Reading) -> Source:
    """Open a path, an address or a file object."""
    with contextlib.ExitStack() as resources:
        source = _open(place, reading, resources)
        source.resources.enter_context(resources.pop_all())
        return source
