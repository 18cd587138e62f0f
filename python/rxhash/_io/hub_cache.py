"""The cache that the Hugging Face libraries keep on this machine, as a stand-in for the hub. It asks no server."""

from __future__ import annotations

import contextlib
import errno
import hashlib
import os
import re
from pathlib import Path

from .._base.parsing import parse_json
from .._base.text import label_of, printable
from .._base.writing import has_weights_suffix
from .._errors import FormatError
from .folders import ListedFolder
from .inputs import STEP, Input, local_input

_REPOSITORY = re.compile(r"[\w.-]+(/[\w.-]+)?")
#: The hub names a large file by its SHA-256, and any other as git does, by a SHA-1.
_HASH = re.compile("[0-9a-f]{40}|[0-9a-f]{64}")


def cached_snapshot(repository: str, kind: str | None = None, revision: str | None = None) -> str | None:
    """The folder with those of its files that were downloaded, if there is one."""
    try:
        from huggingface_hub import snapshot_download

        # With no pattern that matches, the client doesn't demand that every file was downloaded.
        return snapshot_download(
            repository, repo_type=kind, revision=revision, local_files_only=True, ignore_patterns="*"
        )
    except (ImportError, OSError, ValueError):
        return None


def _hashes_in_listing(snapshot: Path) -> dict[str, str]:
    """The hash of each file of the commit, if the client kept the hub's listing in a form that it can read."""
    path = snapshot.parent.parent / "trees" / f"{snapshot.name}.json"
    with contextlib.suppress(OSError, FormatError, LookupError, TypeError, AttributeError):
        listing = parse_json(path.read_bytes(), label_of(path))
        if listing["format_version"] == 1:
            hashes = {}
            for name, entry in listing["files"].items():
                hashes[name] = str(entry.get("lfs_sha256") or entry["blob_id"])
            return hashes
    return {}


def _hashes_in_links(snapshot: Path) -> dict[str, str]:
    """The name of the blob that each file links to, which is its hash. A file that is no link has none."""
    hashes = {}
    for path in snapshot.rglob("*"):
        name = path.relative_to(snapshot).as_posix()
        if path.is_symlink():
            hashes[name] = path.readlink().name
        elif not path.is_dir():
            hashes[name] = ""
    return hashes


def _has_hash(opened: Input, recorded: str) -> bool:
    file = opened.file
    assert file is not None, "a local file can be read at any offset"
    state = hashlib.sha256()
    if len(recorded) == 40:
        state = hashlib.sha1(b"blob %d\0" % file.size, usedforsecurity=False)
    for offset in range(0, file.size, STEP):
        state.update(file.read(offset, min(STEP, file.size - offset)))
    file.check_unchanged()
    return state.hexdigest() == recorded


class CachedCommit(ListedFolder):
    """A snapshot that stands for the hub, and so gives only files that it has proved to be the hub's.

    Otherwise a damaged cache would pass when it is checked against `hf://`, which is then itself.
    """

    def __init__(self, snapshot: str) -> None:
        self._root = Path(snapshot)
        self._hashes = _hashes_in_listing(self._root) or _hashes_in_links(self._root)
        self._proved: set[str] = set()
        super().__init__(self._hashes)

    def label(self, path: str = "") -> str:
        return label_of(self._root / path)

    def _refusal(self, path: str, cause: str) -> FormatError:
        return FormatError(
            f"{self.label(path)}: {cause}, so the cache can't stand in for the hub. Download it with `hf download "
            f"--force-download`, or give the folder {self.label()} to read the cache as it is."
        )

    def prove_side_files(self, base: str) -> None:
        """Check the configs and their like now, since their readers pass over a file that can't be opened."""
        for path in self._hashes:
            if path.startswith(base) and not has_weights_suffix(path) and (self._root / path).exists():
                self.open(path).close()

    def open(self, path: str) -> Input:
        place = self._root / path
        if not place.exists():
            raise self._refusal(path, "this file of the repository is not in the cache")
        recorded = self._hashes.get(path, "")
        if not _HASH.fullmatch(recorded):
            raise self._refusal(path, "no hash is recorded by which to check this file")
        with contextlib.ExitStack() as on_failure:
            opened = on_failure.enter_context(local_input(str(place)))
            if path not in self._proved and not _has_hash(opened, recorded):
                raise self._refusal(path, "this file has been damaged or edited since it was downloaded")
            on_failure.pop_all()
        self._proved.add(path)
        return opened


def refuse_model_id(path: str) -> None:
    """`path` does not exist. If it may be a model's id on the hub, say how to name that model."""
    if not _REPOSITORY.fullmatch(path):
        return
    hint = f"No such file or directory. If you mean the model on the Hugging Face hub, write hf://{path}"
    snapshot = cached_snapshot(path)
    if snapshot:
        raise FileNotFoundError(errno.ENOENT, f"{hint}, or for its cached copy {printable(snapshot)}", path)
    owner, _, name = path.rpartition("/")
    is_file_name = has_weights_suffix(name) or name.endswith((".json", ".jsonl", ".sig"))
    if owner and not os.path.exists(owner) and not is_file_name:
        raise FileNotFoundError(errno.ENOENT, hint, path)
