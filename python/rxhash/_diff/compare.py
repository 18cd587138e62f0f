"""Finds what differs between two sides. Digests decide; bytes are read only to explain."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from .._manifest import tensor_count
from .._sources.base import Source
from .pairing import Pair, Pairing
from .result import KINDS, Diff, Finding
from .sides import Held, Side, are_equal


def _values(ours: Held, theirs: Held) -> dict[str, Any] | None:
    from .._values import has_numbers
    from .contents import statistics

    if ours.data is None or theirs.data is None or ours.row.shape != theirs.row.shape or not ours.row.nbytes:
        return None
    return (
        statistics(ours.data, theirs.data)
        if has_numbers(ours.row.dtype) and has_numbers(theirs.row.dtype)
        else None
    )


def _tensor_findings(expected: Side, actual: Side, pairing: Pairing, values: bool) -> Iterator[Finding]:
    missing, differing = pairing.missing, list[Pair]()
    for kind, names, other_side in (
        ("missing", missing, actual),
        ("unexpected", pairing.unexpected, expected),
    ):
        for name in names:
            is_buffer = name in other_side.manifest.buffers
            yield Finding(kind, name, detail="the other side has it as a non-persistent buffer" * is_buffer)
    for pair in pairing.pairs:
        if not are_equal(expected, pair.name, actual, pair.other):
            differing.append(pair)
        elif pair.name != pair.other:
            yield Finding("renamed", pair.name, pair.other, str(pair.rule or ""))
    if not differing:
        return
    from .causes import Examiner  # It needs NumPy, which a match should not wait for.

    examiner = Examiner(expected, actual, differing, missing)
    for pair in differing:
        kind, detail, other = examiner.cause(pair)
        if pair.rule:
            detail = f"{detail}; {pair.rule}".removeprefix("; ")
        if other is None and pair.other != pair.name:
            other = pair.other
        wanted = values and kind not in ("widened", "reshaped")
        yield Finding(
            kind,
            pair.name,
            other,
            detail,
            _values(expected.held(pair.name), actual.held(pair.other)) if wanted else None,
        )


def _side_findings(
    expected: Side, actual: Side, pairing: Pairing | None, values: bool
) -> tuple[list[Finding], int]:
    """The findings on buffers and extras, and how many of those could not be checked."""
    ours, theirs, findings = expected.manifest, actual.manifest, []
    unchecked = len(ours.buffers) + len(theirs.buffers)
    for name, row in ours.buffers.items():
        others = (name, *(rule.apply(name) for rule in (pairing.rules if pairing else ())))
        if (other := next((each for each in others if each in theirs.buffers), None)) is None:
            continue
        unchecked -= 2
        if row[1:] == theirs.buffers[other][1:]:
            continue
        first, second = (
            Held(row, expected.data.get(name)),
            Held(theirs.buffers[other], actual.data.get(other)),
        )
        # Loaders that cast a model often leave its buffers as they are, so either form is right.
        uncast = first.data and first.data.before_cast()
        if (
            uncast
            and (uncast.dtype, uncast.shape) == second.row[1:3]
            and expected.digest_as(uncast, name) == second.row.digest
        ):
            continue
        from .causes import describe_change

        statistics = _values(first, second) if values else None
        findings.append(
            Finding(
                "buffer", name, None if other == name else other, describe_change(first, second), statistics
            )
        )
    for name in sorted(ours.extras.keys() | theirs.extras.keys()):
        digests = [side.extras.get(name, "") for side in (ours, theirs)]
        if None in digests or not (any(ours.extras.values()) and any(theirs.extras.values())):
            unchecked += 1
        elif digests[0] != digests[1]:
            absent = "" if all(digests) else f"only the {'expected' if digests[0] else 'actual'} side has it"
            findings.append(Finding("extra", name, detail=absent))
    return findings, max(unchecked, 0)


def compare(expected: Side, actual: Side, values: bool) -> Diff:
    ours, theirs = expected.manifest, actual.manifest
    findings, pairing, compared = [], None, tensor_count(ours)
    if ours != theirs or ours.aliases != theirs.aliases:
        pairing = Pairing(expected, actual)
        findings, compared = list(_tensor_findings(expected, actual, pairing, values)), len(pairing.pairs)
    beside, unchecked = _side_findings(expected, actual, pairing, values)
    findings = sorted(findings + beside, key=lambda finding: (KINDS.index(finding.kind), finding.name))
    if findings:
        for side in (expected, actual):
            if isinstance(side.source, Source):
                side.source.check_unchanged()
    options = {"expected": ours.options, "actual": theirs.options}
    has_bytes = not findings or bool(expected.data and actual.data)
    return Diff(
        findings,
        str(ours),
        str(theirs),
        compared,
        unchecked,
        options,
        tuple(ours.tensors) if findings else (),
        has_bytes,
    )
