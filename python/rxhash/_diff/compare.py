"""Finds what differs between two sides."""

from .result import Diff, Finding
from .sides import Side


def compare(expected: Side, actual: Side) -> Diff:
    ours, theirs = expected.manifest, actual.manifest
    shared = [name for name in (*ours.tensors, *ours.aliases) if actual.row(name)]
    findings = []
    for kind, manifest in (("missing", ours), ("unexpected", theirs)):
        accounted = {manifest.aliases.get(name, name) for name in shared}
        findings += [Finding(kind, name) for name in manifest.tensors if name not in accounted]
    findings += [
        Finding("changed", n) for n in shared if (expected.row(n) or ())[1:] != (actual.row(n) or ())[1:]
    ]
    return Diff(findings, str(ours), str(theirs), len(shared), 0, ours.options | theirs.options)
