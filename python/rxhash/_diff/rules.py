"""Renaming rules: edits of whole dotted components that turn one side's names into the other's."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from .._text import quoted

# A name is matched between two marks, so that an edit can hold on to its start or its end.
_START, _END = "\x02", "\x03"
_MAX_COMPONENTS = 40


class Rule(NamedTuple):
    edits: tuple[tuple[str, str], ...]

    def apply(self, name: str) -> str | None:
        text = f".{_START}.{name}.{_END}."
        for old, new in self.edits:
            if old not in text:
                return None
            text = text.replace(old, new, 1)
        return text[3:-3]

    @property
    def only_wraps(self) -> bool:
        """Whether it only adds or drops components, as wrappers and task heads do."""
        sets = [(set(old.split(".")), set(new.split("."))) for old, new in self.edits]
        return all(old <= new or new <= old for old, new in sets)

    @property
    def renumbers(self) -> bool:
        return any(re.sub(r"\d+", "", old) == re.sub(r"\d+", "", new) for old, new in self.edits)

    def __str__(self) -> str:
        def describe(old: str, new: str) -> str:
            if old.startswith(f".{_START}.") and not old.endswith(f"{_END}."):
                old, new, where = old[3:], new[3:], "the prefix "
            elif old.endswith(f".{_END}."):
                old, new, where = (
                    *(each[:-3].removeprefix(f".{_START}.") for each in (old, new)),
                    "the ending ",
                )
            else:
                where = ""
            if old and new:
                return f"{where}{quoted(old)} becomes {quoted(new)}"
            return f"{where}{quoted(old)} is dropped" if old else f"{where}{quoted(new)} is added"

        return ", and ".join(describe(*edit) for edit in self.edits)


def between(name: str, other: str) -> Rule | None:
    """The rule that turns `name` into `other`, if they have a component in common."""
    old, new = ([_START, *each.split("."), _END] for each in (name, other))
    if max(len(old), len(new)) > _MAX_COMPONENTS or len(set(old) & set(new)) < 3:
        return None
    edits = []
    for tag, i, j, k, m in difflib.SequenceMatcher(None, old, new, autojunk=False).get_opcodes():
        if tag == "equal":
            continue
        # An insertion holds on to a neighbour, but not to a layer's number.
        before = i == 1 or (i == j < len(old) - 1 and old[j].isdigit())
        after = j == len(old) - 1 or (i == j and not before)
        edits.append(
            tuple(
                f".{'.'.join(parts)}." for parts in (old[i - before : j + after], new[k - before : m + after])
            )
        )
    rule = Rule(tuple((first, second) for first, second in edits))
    return rule if edits and rule.apply(name) == other else None


def _suffixes(name: str) -> Iterator[str]:
    """Longest first."""
    at = 0
    for _ in range(_MAX_COMPONENTS):
        yield name[at:]
        if not (at := name.find(".", at) + 1):
            return


def lookalikes(sample: list[str], others: Iterable[str]) -> Iterator[tuple[str, str]]:
    """For each sampled name, a few of the others that share the longest ending with it."""
    wanted: dict[str, list[str]] = {suffix: [] for name in sample for suffix in _suffixes(name)}
    for other in others:
        for suffix in _suffixes(other):
            if suffix in wanted and len(wanted[suffix]) < 3:
                wanted[suffix].append(other)
    for name in sample:
        yield from ((name, other) for other in next(filter(None, map(wanted.get, _suffixes(name))), []))
