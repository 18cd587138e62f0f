"""The options that pick and reshape tensors before they are digested."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple, TypeAlias

from . import _manifest
from ._errors import FormatError, WrongTypeError
from ._manifest import Manifest, TensorDigest
from ._sources.base import Group, Refused, Tensor, require_readable
from ._text import quoted, shown

Globs: TypeAlias = str | Iterable[str] | None


def glob(pattern: str) -> Callable[[str], object]:
    """A test for names. `*` crosses dots, and a name always matches itself, brackets and all."""
    return re.compile(f"{fnmatch.translate(pattern)}|{re.escape(pattern)}\\Z").match


def strings(value: Globs, option: str) -> list[str]:
    values = [value] if isinstance(value, str) else list(value) if isinstance(value, Iterable) else [value]
    if value is not None and not all(isinstance(each, str) for each in values):
        raise WrongTypeError(f"{option} is {shown(value)}. Give a string, or a list of strings.")
    return [each for each in values if each is not None]


class Plan(NamedTuple):
    """A group after the options."""

    tensors: list[Tensor]
    aliases: dict[str, str]
    buffers: list[Tensor]
    extras: dict[str, str | None]

    def extend(self, other: Plan) -> None:
        self.tensors.extend(other.tensors)
        self.aliases.update(other.aliases)
        self.buffers.extend(other.buffers)
        self.extras.update(other.extras)


def _untie(tensors: list[Tensor]) -> tuple[list[Tensor], dict[str, str]]:
    """Keep the first of the tensors that are one view of one storage. Return the others as aliases."""
    at_address: dict[int, Tensor] = {}
    views: dict[Hashable, Tensor] = {}
    aliases = {}
    for tensor in tensors:
        address = tensor.address()
        if address and (first := at_address.setdefault(address, tensor)) is not tensor:
            views.setdefault((address, first.view()), first)
            if (same := views.setdefault((address, tensor.view()), tensor)) is not tensor:
                aliases[tensor.name] = same.name
    return [tensor for tensor in tensors if tensor.name not in aliases] if aliases else tensors, aliases


class Options:
    """Parsed options, and a record of which patterns have matched something so far."""

    def __init__(self, include: Globs = None, exclude: Globs = None) -> None:
        self.include = {pattern: glob(pattern) for pattern in strings(include, "include")}
        self.exclude = {pattern: glob(pattern) for pattern in strings(exclude, "exclude")}
        if include is not None and not self.include:
            raise FormatError("include is empty, so nothing would be digested. Give a pattern, or None.")
        self.filters = bool(self.include or self.exclude)
        self.matched: set[tuple[str, str]] = set()

    def record(self) -> dict[str, Any]:
        """What a manifest stores of the options. It is empty when they change nothing."""
        record = {"include": list(self.include), "exclude": list(self.exclude)}
        return {option: value for option, value in record.items() if value}

    def check_matched(self) -> None:
        for option, patterns in (("include", self.include), ("exclude", self.exclude)):
            for pattern in patterns:
                if (option, pattern) not in self.matched:
                    raise FormatError(
                        f"The {option} pattern {quoted(pattern)} matches nothing. A glob must match the whole "
                        "name, as '*.bias' does; `rxhash hash --tensors` lists the names."
                    )

    def _matches(self, option: str, patterns: dict[str, Callable[[str], object]], name: str) -> bool:
        hits = [(option, pattern) for pattern, matches in patterns.items() if matches(name)]
        self.matched.update(hits)
        return bool(hits)

    def keeps(self, name: str) -> bool:
        excluded = self._matches("exclude", self.exclude, name)
        return (not self.include or self._matches("include", self.include, name)) and not excluded

    def plan(self, group: Group) -> Plan:
        tensors, buffers, extras = group.tensors, list(group.buffers), group.extras
        if self.filters:
            tensors = [tensor for tensor in tensors if self.keeps(tensor.name)]
            buffers = [tensor for tensor in buffers if self.keeps(tensor.name)]
            extras = {name: digest for name, digest in extras.items() if self.keeps(name)}
        require_readable(tensors)
        tensors, aliases = _untie(tensors) if group.finds_ties else (tensors, {})
        # A buffer is outside the digest, so one that can't be read only goes unchecked.
        extras = extras | {buffer.name: None for buffer in buffers if isinstance(buffer, Refused)}
        return Plan(tensors, aliases, [each for each in buffers if not isinstance(each, Refused)], extras)

    def apply(self, manifest: Manifest) -> Manifest:
        """Apply what can be applied without the tensors' bytes."""
        if not self.record():
            return manifest
        rows: dict[str, TensorDigest] = {
            name: row for name, row in manifest.tensors.items() if self.keeps(name)
        }
        aliases = {}
        for alias, name in manifest.aliases.items():
            if not self.keeps(alias):
                continue
            if name in rows:
                aliases[alias] = rows[name].name
            elif manifest.scheme != "strict":  # A strict digest covers the name, so it can't pass to another.
                rows[name] = manifest.tensors[name]._replace(name=alias)
        buffers = [row for row in manifest.buffers.values() if self.keeps(row.name)]
        extras = {name: digest for name, digest in manifest.extras.items() if self.keeps(name)}
        return _manifest.build(
            manifest.scheme, rows.values(), aliases, buffers, extras, manifest.options | self.record()
        )
