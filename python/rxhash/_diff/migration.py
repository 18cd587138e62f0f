"""Opens the results that releases up to 0.1 pickled, as a dict of fields.

Those releases kept some facts only in their words. The words can no longer change, so they are read here.
"""

from __future__ import annotations

from typing import Any

from .findings import Difference, Finding
from .summary import Advice, Context, OptimizerEntry, SignatureFacts, Summary

#: The fields that the context has kept as they were. The first release lacks most of them.
_KEPT = ("expected", "actual", "options", "names", "has_bytes", "measured", "followed", "notes", "movement")
_OF_PARAMETER = "of the parameter "


def _difference(finding: Finding, old: dict[str, Any]) -> Difference:
    note = finding.detail
    if finding.name in old.get("labels", ()):
        note = note.rpartition(_OF_PARAMETER)[0].removesuffix("; ")
    is_quantized = finding.cause == "quantized" or note.startswith("part of a quantised weight")
    return Difference(
        finding.kind,
        finding.name,
        finding.other,
        note,
        finding.values,
        finding.cause,
        can_be_measured="] to [" not in note,
        is_part=finding.kind == "unexpected" and is_quantized,
        is_file=finding in old.get("file_findings", ()),
        is_accepted=finding in old["allowed"],
    )


def _context(old: dict[str, Any]) -> Context:
    remarks = old.get("remarks", ())
    entries = {}
    for finding in old["findings"]:
        if finding.name in old.get("labels", ()):
            parameter = finding.detail.rpartition(_OF_PARAMETER)[2]
            entries[finding.name] = OptimizerEntry(parameter, old["labels"][finding.name])
    signature = None
    if "key" in old:
        scope = old["heading"].partition("); ")[2]
        signature = SignatureFacts(old["key"], old["files_compared"], old["files_unchecked"], scope)
    return Context(
        **{name: old[name] for name in _KEPT if name in old},
        advice=Advice.NONE if remarks else Advice.SOURCES,
        remarks=tuple(filter(None, remarks)),
        optimizer_entries=entries,
        signature=signature,
    )


def summary_from(state: dict[str, Any]) -> Summary:
    # The first release put an underscore before most names.
    old = {name.removeprefix("_"): value for name, value in state.items()}
    differences = [_difference(finding, old) for finding in old["findings"]]
    compared_values = old["compared"] > 0 and old.get("compared_values", True)
    return Summary(
        passes=compared_values and all(each.is_accepted for each in differences),
        differences=differences,
        compared=old["compared"],
        compared_values=compared_values,
        outside=old.get("unchecked_entries", ()),
        outside_count=old["unchecked"],
        context=_context(old),
    )
