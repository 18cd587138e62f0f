"""The files that a source stands for, and the check of the hashes that are claimed for them."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..._errors import RxhashError
from ..._formats.choice import has_own_weights, snapshot
from ..._formats.gguf import with_other_parts
from ..._hashing.whole_files import WHOLE_FILE, HashRecipe, hash_files
from ..._hashing.workers import Workers
from ..._io.folders import LocalFolder, PathKind
from ..._sources import walk
from ..._tensor.source import Reading
from .outcome import Checksum, Status, unreadable

# The files on disk that a source stands for. No other file is ever checked, whatever a checksum names.


class Files(NamedTuple):
    root: str
    #: Their paths from the root. Each is a regular file, a link to one, or a link that leads nowhere.
    names: list[str]
    is_folder: bool
    #: The subfolders that were not entered.
    skipped: list[str]
    #: In a repository of the Hugging Face cache, the path of the revision that is scanned.
    snapshot: str = ""

    def path(self, name: str) -> str:
        return os.path.join(self.root, name)

    def present(self) -> Iterator[str]:
        return (name for name in self.names if os.path.isfile(self.path(name)))


def _in_folder(root: str) -> Files:
    files = Files(root, [], True, [])
    folder = LocalFolder(root)
    entered = set()
    links = []
    for parent, names, folders, error in folder.walk(""):
        entered.add(os.path.realpath(files.path(parent)))
        try:
            kinds = {name: folder.kind_of(parent + name) for name in names + folders}
        except OSError as unlisted:
            error = unlisted
        if error:
            files.skipped.append(parent)
            folders.clear()
            continue
        files.names.extend(parent + name for name in names if kinds[name] is not PathKind.SPECIAL)
        visible = [name for name in folders if not name.startswith(".")]
        links += [f"{parent}{name}/" for name in visible if kinds[name] is PathKind.LINK_TO_FOLDER]
        folders[:] = [name for name in visible if kinds[name] is PathKind.PLAIN]
    files.skipped.extend(link for link in links if os.path.realpath(files.path(link)) not in entered)
    return _as_repository(files) if os.path.isdir(files.path("snapshots")) else files


def _as_repository(files: Files) -> Files:
    """A blob that a snapshot links to is checked under the link's name, which people know, and not twice."""
    folder = LocalFolder(files.root)
    try:
        own = folder.listing("")[0]
        revision = "" if has_own_weights(folder, "", own) else snapshot(folder, "")
    except (RxhashError, OSError):
        revision = ""
    linked = {os.path.realpath(files.path(name)) for name in files.names if name.startswith("snapshots/")}
    names = [
        name
        for name in files.names
        if not (name.startswith("blobs/") and os.path.realpath(files.path(name)) in linked)
    ]
    return files._replace(names=names, snapshot=revision)


def _companions(root: str, name: str) -> list[str]:
    """The other files that an index, or the first part of a GGUF model, stands for."""
    folder = LocalFolder(root)
    with contextlib.suppress(RxhashError, OSError):
        if not re.search(r"\.index(\.[\w-]+)?\.json$", name):
            return with_other_parts(folder, name, Reading(walk, lenient=True))
        index = folder.json(name)
        if isinstance(index, dict) and isinstance(shards := index.get("weight_map"), dict):
            return sorted(set(map(str, shards.values())).intersection(_in_folder(root).names))
    return []


def files_at(path: str) -> Files | None:
    """None for what is neither a folder nor a file, such as a pipe."""
    root, name = os.path.split(path)
    if os.path.isdir(path):
        return _in_folder(path)
    if not os.path.isfile(path) and (os.path.exists(path) or not os.path.islink(path)):
        return None
    if name == ".metadata":
        return _in_folder(root)
    return Files(root, list(dict.fromkeys([name, *_companions(root, name)])), False, [])


# Checks recorded hashes against files. A range that several of them cover is hashed once.


class Claim(NamedTuple):
    """A hash that something records for a file."""

    file: str
    kind: str
    digest: str
    #: The cause and the remedy, for when the file has another hash.
    complaint: str
    #: The ways in which the hash may have been made. Each is tried only if those before it gave another.
    recipes: tuple[HashRecipe, ...] = (WHOLE_FILE,)
    status_if_wrong: Status = "failed"


def check_claims(claims: Sequence[Claim], files: Files, workers: Workers) -> Iterator[Checksum]:
    paths = {claim.file: os.path.realpath(files.path(claim.file)) for claim in claims}
    first_tries = list(dict.fromkeys((paths[claim.file], claim.recipes[0]) for claim in claims))
    known = dict(zip(first_tries, hash_files(first_tries, workers), strict=True))

    def judge(claim: Claim) -> Checksum:
        for recipe in claim.recipes:
            job = paths[claim.file], recipe
            if job not in known:
                known[job] = next(hash_files([job], workers))
            outcome = known[job]
            if isinstance(outcome, Exception):
                return unreadable(claim.file, claim.kind, outcome)
            if outcome == claim.digest:
                return Checksum(claim.file, claim.kind, "ok")
        return Checksum(claim.file, claim.kind, claim.status_if_wrong, claim.complaint)

    return map(judge, claims)
