"""Lists every file of a folder that a signature covers, and all that it can't cover."""

from __future__ import annotations

import os
from collections.abc import Container
from typing import NamedTuple

from .._base.text import StrPath, is_url
from .._io.folders import Folder, PathKind

MAX_SIGNED_PATHS = 1_000_000


class FolderListing(NamedTuple):
    files: list[str]
    #: The ignored paths that are there.
    ignored: list[str]
    #: Those of `files` that are symbolic links.
    links: list[str]
    #: Whatever is neither a file nor a folder, with what it is.
    oddities: dict[str, str]


def list_folder(folder: Folder, base: str, ignored: Container[str]) -> FolderListing:
    """A link to a folder is never followed, and a subfolder that can't be listed is an error."""
    found = FolderListing([], [], [], {})
    for parent, files, folders, error in folder.walk(base, MAX_SIGNED_PATHS, MAX_SIGNED_PATHS):
        if error:
            raise error
        plain_folders = []
        for position, name in enumerate(files + folders):
            path = parent.removeprefix(base) + name
            if path in ignored:
                found.ignored.append(path)
                continue
            kind = folder.kind_of(parent + name)
            if kind is PathKind.LINK_TO_FILE:
                found.files.append(path)
                found.links.append(path)
            elif kind is not PathKind.PLAIN:
                found.oddities[path] = kind.value
            elif position < len(files):  # In a store, a file and a folder may share a name.
                found.files.append(path)
            else:
                plain_folders.append(name)
        folders[:] = plain_folders
    return found


def path_inside(root: str, place: StrPath) -> str | None:
    """The path that `place` has in the folder, if it lies there. If it is a link itself, that is not followed."""
    if is_url(place):
        return None
    parent, name = os.path.split(os.fsdecode(place))
    path, top = os.path.join(os.path.realpath(parent), name), os.path.join(os.path.realpath(root), "")
    return path.removeprefix(top).replace(os.sep, "/") if path.startswith(top) else None


def is_own_link(root: str, path: str) -> bool:
    """Whether a link stays in the folder, or leads from a Hugging Face snapshot to that repository's blobs."""
    link = os.path.join(root := os.path.realpath(root), path)
    if path_inside(root, os.path.realpath(link)):
        return True
    repository, is_snapshot, _ = root.rpartition(f"{os.sep}snapshots{os.sep}")
    target = os.path.join(os.path.dirname(link), os.readlink(link))
    return bool(is_snapshot and path_inside(os.path.join(repository, "blobs"), target))
