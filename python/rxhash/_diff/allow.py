"""The `allow` option, which names the findings that don't fail a check."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

from .._base.globs import Globs, glob, strings
from .._base.text import quoted
from .._errors import FormatError
from .findings import CAUSE_NAMES, Finding
from .summary import KINDS, Summary


class AllowRule(NamedTuple):
    #: A kind, or a cause.
    kind: str
    matches_name: Callable[[str], object]

    def accepts(self, finding: Finding) -> bool:
        return self.kind in (finding.kind, finding.cause) and bool(self.matches_name(finding.name))


def parse_allow(allow: Globs) -> list[AllowRule]:
    rules = []
    for rule in strings(allow, "allow"):
        kind, colon, pattern = rule.strip().partition(":")
        if kind not in (*KINDS, *CAUSE_NAMES):
            raise FormatError(
                f"allow= (--allow): {quoted(kind)} is not a kind of finding. The kinds are "
                f"{', '.join(KINDS)}, and the causes {', '.join(CAUSE_NAMES)}."
            )
        if kind == "unchecked" and not pattern.strip("*?"):
            raise FormatError(
                "allow= (--allow): what is unchecked can be allowed only by name, not all at once. Write "
                "unchecked:NAME, where NAME is a name from the report or a glob such as 'lm_head.*'."
            )
        rules.append(AllowRule(kind, glob(pattern if colon else "*")))
    return rules


def with_allowed(summary: Summary, rules: Sequence[AllowRule]) -> Summary:
    allowed = (finding for finding in summary.findings if any(rule.accepts(finding) for rule in rules))
    return dataclasses.replace(summary, allowed=summary.allowed.union(allowed))
