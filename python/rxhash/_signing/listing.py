"""Lists every file of a folder that a signature covers, and all that it can't cover."""

from __future__ import annotations

import os
from collections.abc import Container
from typing import NamedTuple

from .._base.places import StrPath, is_url
from .._io.folders import Folder


class Listing(NamedTuple):
    files: list[str]
    #: The ignored paths that are there.
    ignored: list[str]
    #: Those of `files` that are symbolic links.
    links: list[str]
    #: Whatever is neither a file nor a folder, with what it is.
    oddities: dict[str, str]


def list_local(root: str, ignored: Container[str]) -> Listing:
    """Unlike a `Folder`, this tells links apart, and never follows one into another folder."""
    found, waiting = Listing([], [], [], {}), [""]
    while waiting:
        parent = waiting.pop()
        with os.scandir(os.path.join(root, parent)) as entries:
            for entry in entries:
                path = parent + entry.name
                if path in ignored:
                    found.ignored.append(path)
                elif entry.is_dir(follow_symlinks=False):
                    waiting.append(f"{path}/")
                elif os.path.isfile(entry):
                    found.files.append(path)
                    found.links.extend([path] * entry.is_symlink())
                elif os.path.isdir(entry):
                    found.oddities[path] = "a link to a folder"
                else:
                    found.oddities[path] = "a broken link" if entry.is_symlink() else "not a regular file"
    return found


def list_folder(folder: Folder, base: str, ignored: Container[str]) -> Listing:
    """For a folder in a store or in an archive."""
    found, waiting = Listing([], [], [], {}), [""]
    while waiting:
        parent = waiting.pop()
        files, folders = folder.listing(base + parent)
        for path in (parent + name for name in files):
            (found.ignored if path in ignored else found.files).append(path)
        for path in (parent + name for name in folders):
            if path in ignored:
                found.ignored.append(path)
            else:
                waiting.append(f"{path}/")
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
