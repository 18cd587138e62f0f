"""Finds what differs between two manifests."""

from .._manifest import Manifest
from .result import Diff, Finding


def compare(expected: Manifest, actual: Manifest) -> Diff:
    ours, theirs = expected.tensors, actual.tensors
    findings = [Finding("missing", name) for name in ours if name not in theirs]
    findings += [Finding("unexpected", name) for name in theirs if name not in ours]
    shared = [name for name in ours if name in theirs]
    findings += [Finding("changed", name) for name in shared if ours[name] != theirs[name]]
    return Diff(findings, str(expected), str(actual), len(shared), 0, expected.options | actual.options)
