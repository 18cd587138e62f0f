"""What a report calls a finding: its cause if it has one, or else its kind."""

from __future__ import annotations

from ..causes.table import BY_KIND
from ..findings import Finding

#: The causes that a healthy model has. Every other cause is damage.
HEALTHY_CAUSES = ("quantized", "merged", "converted")
#: Each label's character in the map of layers. A label without one is not drawn.
MARKS = (
    {"missing": "-", "unexpected": "+"}
    | {kind: cause.mark for kind, cause in BY_KIND.items() if cause.mark}
    | {"sliced": "/", "padded": "P", "repeated": "=", "permuted": "X", "scaled": "*", "offset": "^"}
    | {"reinterpreted": "?", "truncated": "t", "quantized": "q", "merged": "m", "converted": "c"}
)


def label(finding: Finding) -> str:
    return finding.cause or finding.kind


def is_quantization_part(finding: Finding) -> bool:
    """Whether it is a scale or the like, whose weight has a finding of its own that says more."""
    return finding.kind == "unexpected" and (
        finding.cause == "quantized" or finding.detail.startswith("part of a quantised weight")
    )


def by_label(findings: list[Finding]) -> dict[str, list[Finding]]:
    """The findings under each label, with damage before what is healthy."""
    groups: dict[str, list[Finding]] = {}
    for finding in findings:
        groups.setdefault(label(finding), []).append(finding)
    return dict(sorted(groups.items(), key=lambda each: each[0] in HEALTHY_CAUSES))
