"""What `diff` and `verify` return. Pickles name this module for `Diff` and for `Finding`."""

from __future__ import annotations

import dataclasses
from typing import Any, NoReturn

from .findings import Finding as Finding
from .report.text import report_text, verdict
from .summary import Summary


@dataclasses.dataclass(frozen=True, repr=False)
class Diff:
    """The findings of a comparison. `str()` gives the report."""

    _summary: Summary

    @property
    def findings(self) -> list[Finding]:
        """Everything that differs, by kind and then by name."""
        return self._summary.findings

    @property
    def identical(self) -> bool:
        return not self.findings

    @property
    def unchecked(self) -> list[str]:
        """The files, keys and values that the verdict does not cover, with those that matter most first."""
        return [entry.name for entry in self._summary.unchecked_entries]

    def to_dict(self) -> dict[str, Any]:
        """The result as plain JSON values."""
        summary = self._summary
        return {
            "identical": self.identical,
            "passed": summary.passes,
            "expected": summary.expected,
            "actual": summary.actual,
            "compared": summary.compared,
            "unchecked": summary.unchecked,
            "unchecked_names": self.unchecked,
            "options": summary.options,
            "findings": [
                {
                    "kind": finding.kind,
                    "cause": finding.cause,
                    "name": finding.name,
                    "other": finding.other,
                    "detail": finding.detail,
                    "allowed": finding in summary.allowed,
                }
                | ({"values": finding.values} if finding.values else {})
                for finding in self.findings
            ],
        }

    def __str__(self) -> str:
        return render(self)

    def __repr__(self) -> str:
        return f"<Diff: {verdict(self._summary)}>"

    def _repr_html_(self) -> str:
        """What a notebook shows: the page that `--html` writes."""
        from .report.page import notebook_html

        return notebook_html(self._summary)

    def __bool__(self) -> NoReturn:
        raise TypeError("A Diff is neither true nor false. Test its .identical, or call rxhash.verify().")

    def __getstate__(self) -> dict[str, object]:
        return dict(vars(self._summary))

    def __setstate__(self, state: dict[str, Any]) -> None:
        # The first release stored the same fields, most of them with an underscore before the name.
        fields = {name.removeprefix("_"): value for name, value in state.items()}
        object.__setattr__(self, "_summary", Summary(**fields))


def passes(diff: Diff) -> bool:
    """Whether `verify` and the commands accept this result."""
    return diff._summary.passes


def ranks_at_fault(diff: Diff) -> tuple[int, ...]:
    return diff._summary.ranks


def render_page(diff: Diff, sources: tuple[str, str]) -> str:
    """The report as an HTML page. `sources` name the expected and the actual side."""
    from .report.page import report_page

    return report_page(diff._summary, sources)


def render(diff: Diff, with_map: bool = False) -> str:
    """The report, to which `with_map` adds the map of layers."""
    return report_text(diff._summary, with_map)
