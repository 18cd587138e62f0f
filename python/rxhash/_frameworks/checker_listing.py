"""A model as weight checkers list it: its parameters and then its buffers, each object once."""

from __future__ import annotations

from collections.abc import Iterable

from .._tensor.source import Group
from .walk import Walk


def checker_entries(model: object) -> list[tuple[str, object]]:
    entries: dict[int, tuple[str, object]] = {}
    for method in ("named_parameters", "named_buffers"):
        for name, value in getattr(model, method, tuple)():
            entries.setdefault(id(value), (name, value))
    return list(entries.values())


def checker_group(entries: Iterable[tuple[str, object]]) -> Group:
    walk = Walk("The model")
    for name, value in entries:
        walk.add(name, value, 1)
    walk.group.aliases = {}
    return walk.group
