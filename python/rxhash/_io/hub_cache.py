"""Finds a repository in the cache that the Hugging Face libraries keep on this machine. It asks no server."""

from __future__ import annotations

import errno
import re

from .._base.text import printable

_REPOSITORY = re.compile(r"[\w.-]+(/[\w.-]+)?")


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


def refuse_model_id(path: str) -> None:
    """`path` does not exist. If it is the id of a cached model, say how to name that model."""
    if _REPOSITORY.fullmatch(path) and (folder := cached_snapshot(path)):
        raise FileNotFoundError(
            errno.ENOENT,
            f"No such file or directory, but a model with this id is in the Hugging Face cache. For the "
            f"hub's copy give hf://{path}, and for the cached one {printable(folder)}",
            path,
        )
