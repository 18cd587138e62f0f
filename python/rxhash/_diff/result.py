"""What `diff` and `verify` return. Pickles name this module for `Diff` and for `Finding`."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import NoReturn, TypeAlias

from .._base.globs import Globs, glob, strings
from .._base.text import quoted
from .._errors import FormatError
from .findings import KINDS, Comparison
from .findings import Finding as Finding
from .report import render, verdict


@dataclasses.dataclass(frozen=True, repr=False)
class Diff(Comparison):
    """The findings of a comparison. `str()` gives the report."""

    def __str__(self) -> str:
        return render(self)

    def __repr__(self) -> str:
        return f"<Diff: {verdict(self)}>"

    def __bool__(self) -> NoReturn:
        raise TypeError("A Diff is neither true nor false. Test its .identical, or call rxhash.verify().")


AllowRules: TypeAlias = list[tuple[str, Callable[[str], object]]]


def parse_allow(allow: Globs) -> AllowRules:
    rules = []
    for rule in strings(allow, "allow"):
        kind, colon, pattern = rule.strip().partition(":")
        if kind not in KINDS:
            raise FormatError(
                f"allow: {quoted(kind)} is not a kind of finding. The kinds are {', '.join(KINDS)}."
            )
        rules.append((kind, glob(pattern if colon else "*")))
    return rules


def with_allowed(diff: Diff, rules: AllowRules) -> Diff:
    allowed = (f for f in diff.findings if any(kind == f.kind and matches(f.name) for kind, matches in rules))
    return dataclasses.replace(diff, _allowed=frozenset(allowed))
