"""One digest of a model that is spread over ranks, with no gather. Every rank must make the same call."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from .._errors import require

require("torch", "torch", "rxhash.distributed")

from .._manifest import Manifest  # noqa: E402
from . import _call, _replicas, _team  # noqa: E402

__all__ = ["check_replicas", "digest"]

del require


def digest(
    source: Any, *, group: Any = None, shards: Mapping[str, int | None] | None = None, **options: Any
) -> Manifest:
    """The manifest of the whole model, on every rank. An error on one rank is raised on all.

    Raises `MismatchError` if ranks that should hold equal tensors or shards do not.

    Args:
        source: This rank's module or mapping, of DTensors or plain tensors. Or the path or URL of a
            checkpoint that all ranks can read, whose bytes they share out.
        shards: For plain tensors that are shards: a glob, on the names after `split`, to the axis on
            which they join in rank order. Other plain tensors count as replicas.
        options: The options of `rxhash.digest`.
    """
    return _call.Call(_team.Team(group), source, shards, options).run()


def check_replicas(model: Any, *, group: Any = None, **options: Any) -> Manifest:
    """Raise `MismatchError` unless all ranks hold the same model, and otherwise return its manifest.

    The error's `names` are the tensors that differ, and its `ranks` those that differ from the majority.
    """
    return _replicas.check(_team.Team(group), model, options)
