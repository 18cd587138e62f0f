"""Turns whatever a user passes into a source: stored things by their format, live ones by their library."""

from __future__ import annotations

import os

from ._formats.opening import open_stored
from ._formats.table import read_shard
from ._frameworks.opening import open_object
from ._frameworks.walk import flatten
from ._io.inputs import Input
from ._manifest import Manifest, Recorded
from ._tensor.base import Tensor
from ._tensor.source import Reading, Source


def open_source(given: object, reading: Reading) -> Source:
    """The caller closes the source."""
    if isinstance(given, Manifest):
        return Recorded(given)
    live = None if isinstance(given, str | os.PathLike) else open_object(given, reading)
    return live or open_stored(given, reading)


def values_in(opened: Input) -> tuple[dict[str, Tensor], list[str]]:
    """One file's tensors by name, and the names of its other values, for commands that pick by `--key`."""
    group = read_shard(opened, Reading(flatten)).group()
    return {tensor.name: tensor for tensor in group.tensors}, list(group.extras)
