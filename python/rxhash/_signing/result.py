"""The result of a check against a signature. Its verdict says how much of what was signed it covers."""

from __future__ import annotations

import dataclasses
import html
from collections.abc import Sequence
from typing import Any

from .._base.text import counted, listed, shortened
from .._diff.compare import by_kind, in_report_order
from .._diff.findings import Finding, Unchecked, Weight
from .._diff.report.text import report_text, verdict
from .._diff.result import Diff
from .._diff.summary import Summary
from .._formats.choice import is_weights_name
from .statement import Statement, in_signed_order, root_digest

MAX_FILE_LINES = 12


@dataclasses.dataclass(frozen=True, kw_only=True)
class SignedSummary(Summary):
    """`findings` and `compared` count files as well as tensors."""

    heading: str
    #: The SHA-256 of the public key as PEM.
    key: str
    file_findings: tuple[Finding, ...]
    files_compared: int
    #: The signed files whose bytes were not checked.
    files_unchecked: tuple[str, ...]


class SignedDiff(Diff):
    _summary: SignedSummary

    def to_dict(self) -> dict[str, Any]:
        summary = self._summary
        signature = {
            "key": summary.key,
            "files_compared": summary.files_compared,
            "files_unchecked": list(summary.files_unchecked),
        }
        return super().to_dict() | {"signature": signature}

    def __str__(self) -> str:
        """The files come first and apart, so that many tensors can't crowd one out."""
        summary, files = self._summary, self._summary.file_findings
        lines = [
            f"  {each.kind:<11} {shortened(each.name)}: {each.detail}" for each in files[:MAX_FILE_LINES]
        ]
        if len(files) > MAX_FILE_LINES:
            lines.append(
                f"{'':14}and {len(files) - MAX_FILE_LINES:,} more; --json or .findings lists them all"
            )
        of_files = set(files)
        tensors = [each for each in summary.findings if each not in of_files]
        rest = report_text(dataclasses.replace(summary, findings=tensors), with_map=False).split("\n")[1:]
        return "\n".join([summary.heading, *lines, *rest])

    def __repr__(self) -> str:
        return f"<Diff: {self._summary.heading}>"

    def with_own_verdict(self, page: str) -> str:
        """The page that any comparison has, under the verdict that tells of the signature."""
        from .._diff.report.heat_map import escaped

        return page.replace(escaped(verdict(self._summary)), escaped(self._summary.heading))

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(str(self))}</pre>"

    def __setstate__(self, state: dict[str, Any]) -> None:
        object.__setattr__(self, "_summary", SignedSummary(**state))


@dataclasses.dataclass
class Outcome:
    """What a check has found so far."""

    #: The signed files whose bytes were compared.
    compared: Sequence[str] = ()
    file_findings: Sequence[Finding] = ()
    tensors: Summary | None = None
    #: The paths that are there, and that the signer left out.
    ignored: Sequence[str] = ()
    advice: Sequence[str] = ()


def is_weights(path: str) -> bool:
    return is_weights_name(path.rpartition("/")[2]) or path.lower().endswith(".gguf")


def _not_checked(statement: Statement, outcome: Outcome, names: Sequence[str]) -> str:
    if outcome.compared and statement.weights.issuperset(names):
        return "the weights are in other files than the signed ones, so only their tensors were checked"
    first = min(names, key=lambda name: (name != "config.json", name in statement.weights, name))
    others = f" and {counted(len(names) - 1, 'other file')} were" if len(names) > 1 else " was"
    scope = f"tensors only: the signed {shortened(first, 60)}{others} not checked"
    # The manifest is of one checkpoint, and a folder may have had more, such as a head in a subfolder.
    if more := [name for name in names if is_weights(name) and name not in statement.weights]:
        scope += f", nor any tensors in {listed(more, 2)}"
    return scope


def _heading(
    summary: Summary, statement: Statement, key: str, outcome: Outcome, skipped: Sequence[str]
) -> str:
    counts = [counted(len(outcome.compared), "file")] if outcome.compared or not outcome.tensors else []
    counts += [counted(outcome.tensors.compared, "tensor")] if outcome.tensors else []
    facts = f"{' and '.join(counts)} compared"
    if summary.unchecked:
        facts += f"; files and other values unchecked: {summary.unchecked:,}"
    scope = f"; {_not_checked(statement, outcome, skipped)}" if skipped and outcome.tensors else ""
    if summary.passes:
        return (
            f"{'ACCEPTED' if summary.findings else 'IDENTICAL'}: as signed by key {key[:16]} ({facts}){scope}"
        )
    files, values = len(outcome.file_findings), sum(each.kind == "extra" for each in summary.findings)
    at_fault = {"file": files, "tensor": len(summary.findings) - files - values, "other value": values}
    faults = [counted(count, noun) for noun, count in at_fault.items() if count]
    return f"DIFFERENT: {' and '.join(faults) or 'it is'} not as signed by key {key[:16]} ({facts}){scope}"


def conclude(statement: Statement, key: str, outcome: Outcome) -> SignedDiff:
    signed = f"sha256:{root_digest(in_signed_order(statement.files).values())}"
    base = outcome.tensors or Summary(
        findings=[],
        expected=signed,
        actual="other files" if outcome.file_findings else signed,
        compared=0,
        unchecked=0,
        options={"expected": {}, "actual": {}},
    )
    skipped = sorted(statement.files.keys() - {*outcome.compared, *(f.name for f in outcome.file_findings)})
    unchecked = in_report_order(
        [
            *base.unchecked_entries,
            *(Unchecked(name, Weight.OTHER) for name in skipped),
            *(
                Unchecked(name, Weight.SUSPECT, "the signature leaves it out")
                for name in sorted(outcome.ignored)
            ),
        ]
    )
    summary = dataclasses.replace(
        base,
        findings=by_kind([*outcome.file_findings, *base.findings]),
        compared=base.compared + len(outcome.compared),
        unchecked=len(unchecked),
        unchecked_entries=unchecked,
        # An empty remark keeps the usual advice away, which is about options that a signature refuses.
        remarks=("",),
        notes=(*outcome.advice, *base.notes),
    )
    return SignedDiff(
        SignedSummary(
            **vars(summary),
            heading=_heading(summary, statement, key, outcome, skipped),
            key=key,
            file_findings=tuple(by_kind(outcome.file_findings)),
            files_compared=len(outcome.compared),
            files_unchecked=tuple(skipped),
        )
    )
