"""Finds what differs between two sides. Digests decide; bytes are read only to explain."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence

from .._base.text import quoted
from .._manifest import Manifest, shared_values, stateless_optimizers, tensor_count
from .beside import compare_beside
from .converted.same_names import with_block_types
from .findings import Finding, Unchecked
from .fine_tune import measure_movement
from .measure import value_statistics
from .pairing.pairs import Pair, Pairing
from .quantized.search import with_quantization
from .revision import Reviser, Revision
from .sides import Side, are_equal
from .summary import KINDS, Summary


def _why_unpaired(name: str, manifest: Manifest) -> str:
    """Says so if the other side, whose manifest this is, may have the name as something other than a tensor."""
    if name in manifest.buffers:
        return "the other side has it as a non-persistent buffer"
    if name in manifest.extras:
        return "the other side has it as a plain value"
    parents = (
        itertools.accumulate(name.split("."), lambda path, part: f"{path}.{part}") if manifest.extras else ()
    )
    is_unread = any(manifest.extras.get(parent, "") is None for parent in parents)
    if is_unread:
        return "the other side could not read what holds it; if that is a manifest, make it again"
    return ""


def _tensor_findings(
    expected: Side, actual: Side, pairing: Pairing, values: bool, judged: set[str]
) -> Iterator[Finding]:
    missing, differing = pairing.missing, list[Pair]()
    for kind, names, other_side in (
        ("missing", missing, actual),
        ("unexpected", [name for name in pairing.unexpected if name not in judged], expected),
    ):
        for name in names:
            yield Finding(kind, name, detail=_why_unpaired(name, other_side.manifest))
    for pair in pairing.pairs:
        if pair.name in judged:
            continue
        if not are_equal(expected, pair.name, actual, pair.other):
            differing.append(pair)
        elif pair.name != pair.other:
            yield Finding("renamed", pair.name, pair.other, str(pair.rule or ""))
    if not differing:
        return
    # The causes load NumPy, which a match should not wait for.
    from .causes.search import find_causes

    for pair, cause, (detail, other, cause_name) in find_causes(expected, actual, differing, missing):
        if pair.rule:
            detail = f"{detail}; {pair.rule}".removeprefix("; ")
        if other is None and pair.other != pair.name:
            other = pair.other
        statistics = None
        if values and not cause.keeps_values:
            ours, theirs = expected.tensor(pair.name), actual.tensor(pair.other)
            statistics = value_statistics(ours, theirs, expected.workers)
        yield Finding(cause.kind, pair.name, other, detail, statistics, cause_name)


def _remarks(expected: Side, actual: Side) -> Iterator[str]:
    ours, theirs = (set(stateless_optimizers(side.manifest)) for side in (expected, actual))
    for prefix in sorted(ours ^ theirs):
        where = f" under {quoted(prefix.removesuffix('.'))}" if prefix else ""
        yield (
            f"No optimizer state on the {'expected' if prefix in ours else 'actual'} side{where}: that "
            "optimizer has neither taken a step nor been restored."
        )


def in_report_order(entries: Iterable[Unchecked]) -> tuple[Unchecked, ...]:
    distinct = {entry.name: entry for entry in entries}.values()
    # The model's own config comes before a trainer's state, and a file before those in subfolders.
    return tuple(
        sorted(distinct, key=lambda each: (each.weight, each.file != "config.json", "/" in each.name))
    )


def by_kind(findings: Iterable[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: (KINDS.index(finding.kind), finding.name))


def compare(expected: Side, actual: Side, values: bool, revise: Reviser | None = None) -> Summary:
    ours, theirs = expected.manifest, actual.manifest
    findings, pairing, compared, compared_values = [], None, tensor_count(ours), True
    revision = Revision()
    if ours != theirs or ours.aliases != theirs.aliases or revise:
        pairing = Pairing(expected, actual)
        if revise:
            revision = revise(expected, actual, pairing, values)
        findings = list(_tensor_findings(expected, actual, pairing, values, revision.judged))
        compared = len(pairing.pairs)
        compared_values = any(
            expected.entry(pair.name).nbytes and actual.entry(pair.other).nbytes for pair in pairing.pairs
        )
        findings = with_block_types(expected, actual, findings, values)
        findings = with_quantization(expected, actual, pairing, findings, values) + revision.findings
        shared = shared_values(ours, theirs)
        # A quantised weight may be proved though none of its tensors has the other side's name.
        shared += not compared and any(finding.cause == "quantized" for finding in findings)
        compared, compared_values = compared + shared, compared_values or shared > 0
    beside = list(compare_beside(expected, actual, pairing.rules if pairing else (), values))
    findings = by_kind(findings + [each for each in beside if isinstance(each, Finding)])
    unchecked = in_report_order(each for each in beside if isinstance(each, Unchecked))
    movement = measure_movement(expected, actual, pairing.pairs, findings) if values and pairing else None
    if findings:
        for side in (expected, actual):
            side.source.check_unchanged()
    return Summary(
        findings=findings,
        expected=str(ours),
        actual=str(theirs),
        compared=compared,
        unchecked=len(unchecked),
        options={"expected": ours.options, "actual": theirs.options},
        names=tuple(ours.tensors) if findings else (),
        has_bytes=not findings or bool(expected.data and actual.data),
        allowed=frozenset(revision.allowed),
        notes=revision.notes,
        unchecked_entries=unchecked,
        compared_values=compared_values,
        measured=values,
        movement=movement,
        remarks=tuple(_remarks(expected, actual)) if findings else (),
    )


def over_ranks(results: Sequence[Summary]) -> Summary:
    """One result from those of all ranks, in which each finding names its rank."""
    if len(results) == 1:
        return results[0]
    findings = (
        dataclasses.replace(finding, detail=f"on rank {rank}; {finding.detail}".removesuffix("; "))
        for rank, result in enumerate(results)
        for finding in result.findings
    )
    return dataclasses.replace(
        next((each for each in results if each.findings), results[0]),
        findings=by_kind(findings),
        compared=sum(each.compared for each in results),
        movement=None,
        compared_values=all(each.compared_values for each in results),
    )
