"""Turns whatever a user passes into a source: stored things by their format, live ones by their library."""

from __future__ import annotations

import os

from ._base.libraries import is_engine
from ._errors import FormatError
from ._formats.opening import open_stored
from ._formats.table import read_shard
from ._io.inputs import Input
from ._manifest import Manifest, Recorded
from ._tensor.base import Tensor
from ._tensor.source import Group, Reading, Source


def walk(value: object, label: str) -> Group:
    """Name all that a Python object holds. A digest of safetensors need not load the means for that."""
    from ._frameworks.walk import flatten

    return flatten(value, label)


def walk_whole(value: object, label: str) -> Group:
    """As `walk`, with the names and values of `whole=True`."""
    from ._frameworks.whole import flatten_whole

    return flatten_whole(value, label)


def open_source(given: object, reading: Reading) -> Source:
    """The caller closes the source."""
    if is_engine(given):
        raise FormatError(
            "No values leave a running engine, so it can only be digested, or checked against the weights that "
            "it should hold: rxhash verify vllm://HOST:PORT --against SOURCE."
        )
    if isinstance(given, str | os.PathLike):
        return open_stored(given, reading)
    if isinstance(given, Manifest):
        return Recorded(given)
    from ._frameworks.opening import open_object

    return open_object(given, reading) or open_stored(given, reading)


def values_in(opened: Input) -> tuple[dict[str, Tensor], list[str]]:
    """One file's tensors by name, and the names of its other values, for commands that pick by `--key`."""
    group = read_shard(opened, Reading(walk)).group()
    return {tensor.name: tensor for tensor in group.tensors}, list(group.extras)
