"""A report as Markdown, as for the summary of a CI job.

Whatever comes from a file or a user stands in code, where no markup, link, mention or HTML takes effect.
"""

from __future__ import annotations

import json
import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

from ..._base.text import shortened
from ..findings import Unchecked
from ..summary import Summary
from .advice import advice_lines
from .text import unchecked_lines
from .wording import detail, fold, shown_name, template, verdict

#: Every report starts with this line, by which a file of earlier reports is known.
MARKER = "<!-- rxhash report -->"
MAX_ROWS = 100
MAX_NOTES = 30
#: The most characters of one name, detail or message.
MAX_TEXT = 600
#: The bytes that are kept free for the line that counts what was left out.
_RESERVE = 200


class TableRow(NamedTuple):
    """One finding of a comparison, or one problem of a scan."""

    fails: bool
    kind: str
    name: str
    #: The second name that it involves, if there is one.
    other: str | None
    detail: str


class Report(NamedTuple):
    #: None if an error left the check with no verdict.
    passed: bool | None
    verdict: str
    rows: Sequence[TableRow] = ()
    #: The lines that follow the table.
    notes: Sequence[str] = ()


def outside_notes(entries: Sequence[Unchecked]) -> list[str]:
    return [line.strip() for line in unchecked_lines(entries)]


def report_of(summary: Summary) -> Report:
    context = summary.context
    rows = []
    for each in summary.differences:
        rows.append(
            TableRow(not each.is_accepted, each.label, shown_name(each, context), each.other, detail(each))
        )
    notes = [*advice_lines(summary), *context.notes]
    for side, options in context.options.items():
        if options:
            notes.append(f"The {side} side's options: {json.dumps(options)}")
    return Report(summary.passes, verdict(summary), rows, notes + outside_notes(summary.outside))


def _fence(text: str, least: int) -> str:
    """More backticks than the text has in a row, so that it can't end the code that it stands in."""
    longest = max(map(len, re.findall("`+", text)), default=0)
    return "`" * max(longest + 1, least)


def _code(text: str) -> str:
    text = shortened(text, MAX_TEXT)
    if not text.strip():
        return ""
    fence = _fence(text, 1)
    return f"{fence} {text} {fence}"


def _folded(rows: Iterable[TableRow]) -> list[list[TableRow]]:
    """Rows that differ only in the numbers of their names share a line. Those that fail come first."""
    groups: dict[Hashable, list[TableRow]] = {}
    for row in rows:
        key = row.fails, row.kind, template(row.name).text, template(row.other or "").text, row.detail
        groups.setdefault(key, []).append(row)
    return sorted(groups.values(), key=lambda group: not group[0].fails)


def _table_line(group: Sequence[TableRow]) -> str:
    first = group[0]
    names = _code(fold(row.name for row in group))
    if first.other is not None and first.other != first.name:
        names += " and " + _code(fold(dict.fromkeys(row.other or "" for row in group)))
    if len(group) > 1:
        names += f" ({len(group):,})"
    cells = ["**yes**" if first.fails else "no", first.kind, names, _code(first.detail)]
    # In a table, a bar ends the cell even inside code.
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |\n"


def _table(rows: Sequence[TableRow], room: int) -> str:
    if not rows:
        return ""
    text = "| Fails | Kind | Name | Detail |\n|---|---|---|---|\n"
    rest = len(rows)
    for group in _folded(rows)[:MAX_ROWS]:
        line = _table_line(group)
        if len((text + line).encode()) > room - _RESERVE:
            break
        text += line
        rest -= len(group)
    if rest:
        text += f"\nAnd {rest:,} more, which `--json` lists.\n"
    return text + "\n"


def _notes(notes: Sequence[str], room: int) -> str:
    text = ""
    shown = 0
    for note in notes[:MAX_NOTES]:
        line = shortened(note, MAX_TEXT) + "\n"
        if len((text + line).encode()) > room - _RESERVE:
            break
        text += line
        shown += 1
    if shown < len(notes):
        text += f"And {len(notes) - shown:,} more lines.\n"
    fence = _fence(text, 3)
    return f"{fence}text\n{text}{fence}\n\n" if text else ""


def markdown_of(report: Report, command: str, inputs: Mapping[str, str], room: int) -> str:
    """`inputs` are the labels of what was checked, by their roles. Rows and notes are cut to fit `room` bytes."""
    outcome = {True: "passed", False: "failed", None: "error"}[report.passed]
    # The empty lines part the report from what an earlier writer has left unfinished.
    head = f"\n\n{MARKER}\n\n### rxhash {command}: {outcome}\n\n{_code(report.verdict)}\n\n"
    for role, label in inputs.items():
        head += f"- {role}: {_code(label)}\n"
    head += "\n"
    room -= len(head.encode())
    notes = _notes(report.notes, room // 4)
    return head + _table(report.rows, room - len(notes.encode())) + notes
