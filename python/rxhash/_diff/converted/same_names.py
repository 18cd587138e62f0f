"""Explains the pairs in which a side has one of ggml's block types, as between a GGUF file and its quantisation."""

from __future__ import annotations

import dataclasses
import re

from ..findings import Finding
from ..quantized.layout import NEEDS_BYTES
from ..sides import Side
from .recognition import NEEDS_PACKAGE, has_package, is_weighted

_BLOCK_TYPE = re.compile(r"[IT]?Q\d_\w+|[A-Z]{2}FP4")


def _judged(expected: Side, actual: Side, finding: Finding, values: bool) -> Finding:
    name, other = finding.name, finding.other or finding.name
    if finding.kind != "changed" or finding.cause or name not in expected.names or other not in actual.names:
        return finding
    ours, theirs = expected.tensor(name), actual.tensor(other)
    has_blocks = any(_BLOCK_TYPE.fullmatch(each.entry.dtype) for each in (ours, theirs))
    if not has_blocks or ours.entry.shape != theirs.entry.shape or not ours.entry.nbytes:
        return finding
    is_retyped = ours.entry.dtype != theirs.entry.dtype
    if ours.data is None or theirs.data is None or not has_package():
        need = NEEDS_BYTES if has_package() else f"checking it {NEEDS_PACKAGE}"
        return dataclasses.replace(finding, detail=f"{finding.detail}; {need}") if is_retyped else finding
    from .proof import Proof
    from .rows import Recipe, Run, row_count

    # The side with fewer bytes is the one that was quantised.
    is_reversed = ours.entry.nbytes < theirs.entry.nbytes
    source, target = (theirs.data, ours.data) if is_reversed else (ours.data, theirs.data)
    proof = Proof(source, target, is_weighted(expected if is_reversed else actual))
    recipe = Recipe((Run(0, 0, row_count(source.shape)),))
    if is_retyped:
        verdict = proof.judge(recipe, may_be_converted=False)
        finding = dataclasses.replace(finding, detail=verdict.detail, cause=verdict.cause)
    return dataclasses.replace(finding, values=proof.statistics(recipe, is_reversed) if values else None)


def with_block_types(expected: Side, actual: Side, findings: list[Finding], values: bool) -> list[Finding]:
    """The same findings. Those of a tensor that is within its type's error have the cause `quantized`."""
    dtypes = {entry.dtype for side in (expected, actual) for entry in side.manifest.tensors.values()}
    if not any(map(_BLOCK_TYPE.fullmatch, dtypes)):  # Most comparisons have none, and may have many findings.
        return findings
    return [_judged(expected, actual, finding, values) for finding in findings]
