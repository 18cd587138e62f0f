"""What `scan` returns, and its text. Pickles name this module."""

from __future__ import annotations

import dataclasses
import math
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NoReturn

from .._base.text import counted
from .._diff.findings import Unchecked
from .._diff.report.text import unchecked_lines
from .._diff.report.wording import fold, template
from .checksums.outcome import Checksum, checksum_count, checksum_lines
from .problem import Problem
from .values import TensorValues

# The text of a scan: a verdict, then the problems and the notes, folded to fit one screen.

MAX_LINES = 16


def _verdict(
    problems: Sequence[Problem], notes: int, scanned: int, unchecked: int, checksums: Sequence[Checksum]
) -> str:
    facts = f"{counted(scanned, 'tensor')} scanned{checksum_count(checksums)}"
    facts += f"; files and other values unchecked: {unchecked:,}" if unchecked else ""
    if not problems:
        return f"HEALTHY{', with ' + counted(notes, 'note') if notes else ''} ({facts})"
    kinds = [f"{count:,} {kind}" for kind, count in Counter(each.kind for each in problems).items()]
    return f"BROKEN: {', '.join(kinds + [counted(notes, 'note')] * bool(notes))} ({facts})"


def _describe(group: list[Problem], tensors: Mapping[str, TensorValues]) -> str:
    first, details = group[0], []
    text = fold(each.name for each in group) + (f" ({len(group):,})" if len(group) > 1 else "")
    if first.other is not None:
        text += f" equals {fold(dict.fromkeys(each.other or '' for each in group))}"
    if first.kind in ("nan", "inf") and first.name in tensors:
        details.append(counted(sum(getattr(tensors[each.name], first.kind) for each in group), "value"))
    details += [first.detail] if first.detail else []
    return f"{text}: {', '.join(details)}" if details else text


def _lines(problems: list[Problem], tensors: Mapping[str, TensorValues], most: int) -> list[str]:
    """The problems have one kind, and are all notes or all faults."""
    label = f"note: {problems[0].kind}" if problems[0].is_note else problems[0].kind
    by_pattern: dict[Hashable, list[Problem]] = {}
    for each in problems:
        key = template(each.name).text, template(each.other or "").text, each.detail
        by_pattern.setdefault(key, []).append(each)
    # The rarest details come first, so that one odd tensor is not lost among a LoRA's many zeros.
    frequency = Counter(each.detail for each in problems)
    groups = sorted(by_pattern.values(), key=lambda group: frequency[group[0].detail])
    shown = groups if len(groups) <= most else groups[: most - 1]
    texts = [_describe(group, tensors) for group in shown]
    if rest := sum(map(len, groups[len(shown) :])):
        texts.append(f"and {rest:,} more; --json or .to_dict() lists them all")
    return [f"  {label:<11} {text}" for text in texts]


def _report_text(
    heading: str,
    found: Sequence[Problem],
    tensors: Mapping[str, TensorValues],
    unchecked: Sequence[Unchecked],
    checksums: Sequence[Checksum],
) -> str:
    sections: dict[tuple[bool, str], list[Problem]] = {}
    for problem in found:
        if problem.kind != "checksum":
            sections.setdefault((problem.is_note, problem.kind), []).append(problem)
    lines = [heading, *checksum_lines(checksums, "failed")]
    for problems in sections.values():
        lines += _lines(problems, tensors, max(MAX_LINES // len(sections), 2))
    for status in ("stale", "ok", "unchecked"):
        lines += checksum_lines(checksums, status)
    named = [each._replace(name=each.name or "the object that holds the tensors") for each in unchecked]
    return "\n".join(lines + unchecked_lines(named))


def _as_json(problem: Problem) -> dict[str, str | None]:
    return {"kind": problem.kind, "name": problem.name, "other": problem.other, "detail": problem.detail}


@dataclasses.dataclass(frozen=True, repr=False)
class Scan:
    """What a scan found. `str()` gives the report, with its notes."""

    #: What can't be healthy.
    problems: list[Problem]
    #: Every tensor whose values were counted, under each of its names.
    tensors: dict[str, TensorValues]
    _notes: list[Problem]
    _unchecked: list[Unchecked]
    #: The number of tensors, in which tied ones count once.
    _scanned: int
    _checksums: tuple[Checksum, ...] = ()

    @property
    def healthy(self) -> bool:
        return not self.problems

    def to_dict(self) -> dict[str, Any]:
        """The result as plain JSON values."""
        return {
            "healthy": self.healthy,
            "scanned": self._scanned,
            "problems": list(map(_as_json, self.problems)),
            "notes": list(map(_as_json, self._notes)),
            "unchecked": len(self._unchecked),
            "unchecked_names": [each.name for each in self._unchecked],
            "checksums": [each._asdict() for each in self._checksums],
            "tensors": {
                # The norm of float64 values can overflow, and JSON has no infinity.
                name: {key: value if math.isfinite(value) else None for key, value in vars(values).items()}
                for name, values in self.tensors.items()
            },
        }

    def _verdict(self) -> str:
        return _verdict(self.problems, len(self._notes), self._scanned, len(self._unchecked), self._checksums)

    def __str__(self) -> str:
        return _report_text(
            self._verdict(), self.problems + self._notes, self.tensors, self._unchecked, self._checksums
        )

    def __repr__(self) -> str:
        return f"<Scan: {self._verdict()}>"

    def __bool__(self) -> NoReturn:
        raise TypeError("A Scan is neither true nor false. Test its .healthy.")
