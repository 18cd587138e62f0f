"""Renaming rules: edits of whole dotted components that turn one side's names into the other's."""

from __future__ import annotations

import difflib
from typing import NamedTuple

from ..._base.text import quoted

# A name is matched between two marks, so that an edit can hold on to its start or its end.
_START, _END = "\x02", "\x03"
_MAX_COMPONENTS = 40
# Rules are limited in number, which keeps the time linear.
_MAX_RULES = 48
_MAX_ATTEMPTS = 1000


class Rule(NamedTuple):
    edits: tuple[tuple[str, str], ...]

    def apply(self, name: str) -> str | None:
        text = f".{_START}.{name}.{_END}."
        for old, new in self.edits:
            if old not in text:
                return None
            text = text.replace(old, new, 1)
        return text[3:-3]

    def beyond(self, other: Rule) -> Rule | None:
        """What this rule does in addition, if it does all that `other` does and more."""
        rest = tuple(edit for edit in self.edits if edit not in other.edits)
        return Rule(rest) if set(other.edits) < set(self.edits) else None

    @property
    def only_adds_base_layer(self) -> bool:
        """Whether it only adds or drops the component under which PEFT keeps a wrapped weight."""
        return all(set(old.split(".")) ^ set(new.split(".")) == {"base_layer"} for old, new in self.edits)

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


def _edit(old: list[str], new: list[str], i: int, j: int, k: int, m: int) -> tuple[str, str]:
    """The edit that replaces `old[i:j]` with `new[k:m]`."""
    # An insertion holds on to a neighbour, but not to a layer's number.
    before = i == 1 or (i == j < len(old) - 1 and old[j].isdigit())
    after = j == len(old) - 1 or (i == j and not before)
    return f".{'.'.join(old[i - before : j + after])}.", f".{'.'.join(new[k - before : m + after])}."


def between(name: str, other: str) -> Rule | None:
    """The rule that turns `name` into `other`, if they have a component in common."""
    old, new = ([_START, *each.split("."), _END] for each in (name, other))
    if max(len(old), len(new)) > _MAX_COMPONENTS or len(set(old) & set(new)) < 3:
        return None
    opcodes = difflib.SequenceMatcher(None, old, new, autojunk=False).get_opcodes()
    spans: list[tuple[int, int, int, int]] = []
    for tag, i, j, k, m in opcodes:
        if tag == "equal":
            continue
        if spans:
            # A component that leaves one place and turns up at the next has moved, which is one edit.
            first, last, other_first, other_last = spans[-1]
            if set(old[first:last]) & set(new[k:m]) or set(new[other_first:other_last]) & set(old[i:j]):
                i, _, k, _ = spans.pop()
        spans.append((i, j, k, m))
    rule = Rule(tuple(_edit(old, new, *span) for span in spans))
    return rule if spans and rule.apply(name) == other else None


class RuleBook:
    """Describes pairs of names by as few rules as it can."""

    def __init__(self) -> None:
        self._rules: list[Rule] = []
        self._attempts = 0

    def rule_for(self, name: str, other: str) -> Rule | None:
        rule = next((rule for rule in self._rules if rule.apply(name) == other), None)
        if rule is None and len(self._rules) < _MAX_RULES and self._attempts < _MAX_ATTEMPTS:
            self._attempts += 1
            if rule := between(name, other):
                self._rules.append(rule)
        return rule
