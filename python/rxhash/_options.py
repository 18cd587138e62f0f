"""The options that pick and reshape tensors before they are digested."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeAlias

from . import _manifest
from ._errors import FormatError, WrongTypeError
from ._manifest import Manifest, TensorDigest
from ._sources.base import Group, Tensor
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


class Options:
    """Parsed options, and a record of which patterns have matched something so far."""

    def __init__(self, include: Globs = None, exclude: Globs = None) -> None:
        self.include = {pattern: glob(pattern) for pattern in strings(include, "include")}
        self.exclude = {pattern: glob(pattern) for pattern in strings(exclude, "exclude")}
        if include is not None and not self.include:
            raise FormatError("include is empty, so nothing would be digested. Give a pattern, or None.")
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
        if self.include or self.exclude:
            tensors = [tensor for tensor in tensors if self.keeps(tensor.name)]
            buffers = [tensor for tensor in buffers if self.keeps(tensor.name)]
            extras = {name: digest for name, digest in extras.items() if self.keeps(name)}
        return Plan(tensors, {}, buffers, extras)

    def apply(self, manifest: Manifest) -> Manifest:
        """Apply what can be applied without the tensors' bytes."""
        if not self.record():
            return manifest
        rows: list[TensorDigest] = [row for row in manifest.tensors.values() if self.keeps(row.name)]
        buffers = [row for row in manifest.buffers.values() if self.keeps(row.name)]
        extras = {name: digest for name, digest in manifest.extras.items() if self.keeps(name)}
        return _manifest.build(manifest.scheme, rows, {}, buffers, extras, manifest.options | self.record())
