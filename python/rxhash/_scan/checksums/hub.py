"""The hashes that the Hugging Face client records when it downloads, in its cache or in a `--local-dir`."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from ..._base.parsing import JsonMapping
from ..._errors import RxhashError
from ..._hashing.whole_files import HashRecipe
from ..._io.folders import LocalFolder
from .claims import Claim
from .files import Files
from .outcome import Checksum

KIND = "hub"
_HASH = re.compile("[0-9a-f]{40}|[0-9a-f]{64}")
_MAX_LINKS = 40
_REMEDY = "Download it again with `hf download --force-download`"
_DIFFERS = f"its hash is not the one that the hub gave, so it was damaged or edited. {_REMEDY}"
_REWRITTEN = f"it has been changed since it was downloaded, perhaps by you. {_REMEDY} to get the original"


def _claim(name: str, digest: str) -> Claim:
    # Sixty-four digits are an LFS file's plain SHA-256, or git's own hash in a SHA-256 repository.
    recipes = (
        (HashRecipe(as_git="sha1"),) if len(digest) == 40 else (HashRecipe(), HashRecipe(as_git="sha256"))
    )
    return Claim(name, KIND, digest, _DIFFERS, recipes)


def _hops(path: str) -> Iterator[Path]:
    """A file's own place, and then that of each link's target."""
    for _ in range(_MAX_LINKS):
        parent, name = os.path.split(path)
        yield (place := Path(os.path.realpath(parent), name))
        if not os.path.islink(place):
            return
        path = os.path.join(place.parent, os.readlink(place))


def _is_blob(place: Path) -> bool:
    # A blob may link on to a store that all repositories share, whose names are no SHA-256.
    return place.parent.name == "blobs" and os.path.isdir(place.parent.parent / "snapshots")


def _snapshot_of(place: Path) -> Path | None:
    fitting = (each for each in place.parents if each.parent.name == "snapshots")
    return next((each for each in fitting if _HASH.fullmatch(each.name)), None)


def _read_tree(snapshot: Path) -> JsonMapping:
    """The hub's listing of the commit. The client itself ignores one that it can't read."""
    try:
        tree = LocalFolder(str(snapshot.parent.parent)).json(f"trees/{snapshot.name}.json")
    except (RxhashError, OSError):
        return {}
    is_known = isinstance(tree, dict) and tree.get("format_version") == 1
    return tree["files"] if is_known and isinstance(tree.get("files"), dict) else {}


def _in_cache(name: str, path: str, tree_of: Callable[[Path], JsonMapping]) -> Claim | Checksum | None:
    recorded, is_cached = list[str](), False
    for place in _hops(path):
        if snapshot := _snapshot_of(place):
            is_cached, entry = True, tree_of(snapshot).get(place.relative_to(snapshot).as_posix())
            if isinstance(entry, dict):
                # An LFS file's `blob_id` is the hash of its pointer.
                is_pointer = any(entry.get(key) for key in ("lfs_sha256", "lfs_size", "xet_hash"))
                recorded.append(str(entry.get("lfs_sha256" if is_pointer else "blob_id")))
        elif _is_blob(place):
            is_cached = True
            recorded.append(place.name)
            break
    if not is_cached:
        return None
    if not os.path.exists(path):
        return Checksum(name, KIND, "failed", f"the blob that it links to is gone. {_REMEDY}")
    if digest := next(filter(_HASH.fullmatch, recorded), None):
        return _claim(name, digest)
    return Checksum(name, KIND, "unchecked", "the cache records no hash for it")


def _in_local_dir(name: str, path: str) -> Claim | Checksum | None:
    place = next(_hops(path))
    for root in place.parents:
        record = f".cache/huggingface/download/{place.relative_to(root).as_posix()}.metadata"
        if not os.path.isfile(root / record):
            continue
        try:
            _, digest, time = (LocalFolder(str(root)).read_if_small(record, 4096) or b"").decode().split()
            # By this same test, the client decides whether its record still stands for the file.
            is_current = os.stat(path).st_mtime - 1 <= float(time)
        except (ValueError, OSError):
            digest, is_current = "", False
        if not _HASH.fullmatch(digest):
            return Checksum(name, KIND, "unchecked", "the record of its download holds no hash")
        claim = _claim(name, digest)
        return claim if is_current else claim._replace(complaint=_REWRITTEN, status_if_wrong="stale")
    return None


def find(files: Files) -> Iterator[Claim | Checksum]:
    tree_of = functools.cache(_read_tree)
    for name in files.names:
        if found := _in_cache(name, files.path(name), tree_of) or _in_local_dir(name, files.path(name)):
            yield found
