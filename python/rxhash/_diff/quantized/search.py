from __future__ import annotations

from ..findings import Finding
from ..pairing.pairs import Pairing
from ..sides import Side


def with_quantization(
    expected: Side, actual: Side, pairing: Pairing, findings: list[Finding], values: bool
) -> list[Finding]:
    return findings
