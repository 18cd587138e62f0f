"""Checks a running engine against a reference, for `diff` and `verify`."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from .._base.engines import is_engine
from .._base.text import counted
from .._diff.compare import by_kind, in_report_order
from .._diff.findings import Finding, Unchecked, Weight
from .._diff.summary import Summary
from .._errors import FormatError
from .._hashing.options import DigestOptions
from .asking import RankAnswer, ask_every_rank
from .connection import connect
from .reference import Reference
from .verdict import Verdict, wanted_parts

#: An engine's label, and the answers of its ranks.
_Answered = tuple[str, list[RankAnswer]]


def _refuse_misuse(reference: object, options: DigestOptions) -> None:
    if is_engine(reference):
        raise FormatError(
            "A running engine can't be the expected side. Give it as the source, against the weights that it "
            "should hold. To compare two servers, check each, or compare their own weight checkers' replies."
        )
    for name in ("rename", "split", "whole"):
        if getattr(options, name):
            raise FormatError(
                f"The option {name}= (--{name}) does not go with a running engine, whose own loader says "
                "which tensor goes where. Give the reference under the names that the engine loads."
            )


def _ask(engine: object, reference: Reference, on_device: bool) -> list[_Answered]:
    """Each rank of a trainer may have an engine of its own. One that several ranks name is asked by the first."""
    addresses = reference.on_each_rank(lambda: engine if isinstance(engine, str) else None)
    rank = reference.ranks.rank if reference.ranks else 0

    def ask_own() -> _Answered | None:
        if isinstance(engine, str) and addresses.index(engine) != rank:
            return None
        connection = connect(engine)
        label = (
            connection.label
            if isinstance(engine, str) or not reference.ranks
            else f"trainer rank {rank}'s engine"
        )
        return label, ask_every_rank(connection, reference.listing, on_device)

    return [each for each in reference.on_each_rank(ask_own) if each]


def _advice(findings: list[Finding], verdicts: list[Verdict], values: bool) -> Iterator[str]:
    kinds = {finding.kind for finding in findings}
    if dtypes := {finding.detail.rpartition(" ")[2] for finding in findings if finding.kind == "rounded"}:
        dtype = min(dtypes)
        yield f"The engine serves in {dtype}. If that is intended: --cast {dtype} (cast={dtype!r})"
    changed = sum(finding.kind in ("changed", "zeroed") for finding in findings)
    if changed > sum(each.compared for each in verdicts) / 2:
        yield "Most tensors differ there: it holds another step or another model, or an update did not arrive."
    if "unchecked" in kinds:
        yield "rxhash can't vouch for what is unchecked. To go on without it: --allow unchecked:NAME (allow=)"
    if "missing" in kinds and "unexpected" not in kinds and not changed:
        yield "If the engine has no use for a missing tensor, as for a draft layer: --allow missing:NAME (allow=)"
    if values and changed:
        yield "No weights leave the engine, so --values has nothing to measure."


def check_engine(engine: object, given: object, options: DigestOptions, values: bool) -> Summary:
    _refuse_misuse(given, options)
    with Reference(options) as reference:
        reference.open(given)
        engines = _ask(engine, reference, options.on_device)
        digests = reference.digests(part for _, ranks in engines for part in wanted_parts(reference, ranks))
        verdicts = [Verdict(reference, ranks, digests) for _, ranks in engines]
        beside = [Unchecked(name) for name in reference.beside if reference.filters.keeps(name)]
        beside += (Unchecked(name, Weight.OTHER) for name in reference.source.side_files)
        reference.filters.check_matched()
    if not any(each.compared or each.findings for each in verdicts):
        raise FormatError(
            "The options leave no tensor that the engine holds, and a check of nothing never passes. Change "
            "include= (--include) or exclude= (--exclude) so that some tensors remain."
        )
    labels = [label for label, _ in engines]
    findings = by_kind(
        dataclasses.replace(finding, detail=f"in {label} {finding.detail}".rstrip())
        if len(labels) > 1
        else finding
        for label, verdict in zip(labels, verdicts, strict=True)
        for finding in verdict.findings
    )
    unchecked = in_report_order([*(each for verdict in verdicts for each in verdict.unchecked), *beside])
    ranks = sum(len(each) for _, each in engines)
    return Summary(
        findings=findings,
        expected=reference.source.label,
        actual=", ".join(labels),
        compared=max(each.compared for each in verdicts),
        unchecked=len(unchecked),
        options={"expected": reference.record(), "actual": reference.filters.record()},
        names=tuple(reference.tensors) if findings else (),
        unchecked_entries=unchecked,
        measured=True,
        followed=f"{', '.join(labels)} holds the reference on {counted(ranks, 'rank')}",
        remarks=tuple(_advice(findings, verdicts, values)) or ("",) * bool(findings),
        ranks=tuple(sorted({rank for each in verdicts for rank in each.ranks_at_fault})),
    )
