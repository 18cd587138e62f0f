"""What `diff` and `verify` return. Pickles name this module for `Diff` and for `Finding`."""

from __future__ import annotations

import dataclasses
from functools import cached_property
from typing import Any, NoReturn

from .findings import Finding as Finding
from .report.text import report_text
from .report.wording import finding_of, verdict
from .summary import Summary


@dataclasses.dataclass(frozen=True, repr=False)
class Diff:
    """The findings of a comparison. `str()` gives the report."""

    _summary: Summary

    @cached_property
    def findings(self) -> list[Finding]:
        """Everything that differs, by kind and then by name."""
        return [finding_of(each, self._summary.context) for each in self._summary.differences]

    @property
    def passed(self) -> bool:
        """The verdict: whether `verify` accepts this result."""
        return self._summary.passes

    @property
    def identical(self) -> bool:
        """Whether there are no findings, not even accepted ones."""
        return not self._summary.differences

    @property
    def unchecked(self) -> list[str]:
        """What lies outside the verdict, with the names that matter most first."""
        return [entry.name for entry in self._summary.outside]

    def to_dict(self) -> dict[str, Any]:
        """The result as plain JSON values."""
        summary = self._summary
        context = summary.context
        findings = []
        for finding, difference in zip(self.findings, summary.differences, strict=True):
            entry: dict[str, Any] = {
                "kind": finding.kind,
                "cause": finding.cause,
                "name": finding.name,
                "other": finding.other,
                "detail": finding.detail,
                "allowed": difference.is_accepted,
            }
            if difference.both_values:
                entry["expected"], entry["actual"] = difference.both_values
            if finding.values:
                entry["values"] = finding.values
            if finding.where:
                entry["where"] = finding.where
            findings.append(entry)
        result = {
            "identical": self.identical,
            "passed": self.passed,
            "expected": context.expected,
            "actual": context.actual,
            "compared": summary.compared,
            "unchecked": summary.outside_count,
            "unchecked_names": self.unchecked,
            "options": context.options,
            "findings": findings,
        }
        if context.signature:
            result["signature"] = {
                "key": context.signature.key,
                "files_compared": context.signature.files_compared,
                "files_unchecked": list(context.signature.files_unchecked),
            }
        if context.log:
            result["step"] = context.log.step if self.passed else None
            result["log"] = {
                "run": context.log.run,
                "nearest_step": context.log.step,
                "replaced": context.log.is_replaced,
                "tensors": [each._asdict() for each in context.log.spans],
            }
        return result

    def __str__(self) -> str:
        return report_text(self._summary)

    def __repr__(self) -> str:
        return f"<Diff: {verdict(self._summary)}>"

    def _repr_html_(self) -> str:
        """What a notebook shows: the page that `--html` writes."""
        from .report.page import notebook_html

        return notebook_html(self._summary)

    def __bool__(self) -> NoReturn:
        raise TypeError("A Diff is neither true nor false. Test its .passed, or call rxhash.verify().")

    def __reduce__(self) -> tuple[object, ...]:
        return Diff, (self._summary,)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Only the pickles of releases up to 0.1 come this way."""
        from .migration import summary_from

        object.__setattr__(self, "_summary", summary_from(state))
