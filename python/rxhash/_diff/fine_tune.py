"""Tells a fine-tune from other differences, and measures how far it moved as a whole."""

from __future__ import annotations

import math
from collections.abc import Sequence

from .._base.dtypes import BITS
from .._hashing.statistics import can_survey, survey
from .._manifest import TensorDigest
from .comparison import Comparison
from .findings import KEEP_VALUES, Difference, Statistics
from .summary import Movement

#: A report can list fewer tensors than this one by one, so they need no overview.
MIN_MOVED = 5
#: A tensor that did not move, and whose root mean square is above this, is taken for a mask's fill value.
#: Some models save one, such as -1e4, in each layer, and it would drown the weights in a norm.
FILL_SIZE = 1e3


def has_moved(finding: Difference) -> bool:
    """Whether its values were measured, and nothing explains why they differ."""
    return finding.kind == "changed" and finding.cause is None and bool(finding.values)


def is_fine_tune(findings: Sequence[Difference], compared: int) -> bool:
    """Whether most tensors moved, so that a list of them would say little."""
    moved = sum(map(has_moved, findings))
    return moved >= MIN_MOVED and 2 * moved > compared


def _holds_weights(entry: TensorDigest) -> bool:
    """Step counters, indices and the codes of quantised weights would drown the weights in a norm."""
    return entry.dtype.startswith(("F", "BF", "C")) and can_survey(entry.dtype) and BITS[entry.dtype] >= 16


def measure_movement(comparison: Comparison, findings: Sequence[Difference]) -> Movement | None:
    """The overall change of a fine-tune. It reads the tensors that did not move, for their norms."""
    expected = comparison.expected
    actual = comparison.actual
    pairs = comparison.pairing.pairs
    if not is_fine_tune(findings, len(pairs)):
        return None
    differing: dict[str, Statistics] = {}
    rounded = set()
    for finding in findings:
        if finding.kind in (*KEEP_VALUES, "renamed", "buffer", "extra") and not finding.cause:
            continue
        if finding.values or finding.name not in differing:
            differing[finding.name] = finding.values or {}
        if finding.kind == "rounded" and finding.values and not finding.cause:
            rounded.add(finding.name)
    errors, norms, unmoved, to_read = [], [], [], []
    for pair in pairs:
        ours, values = expected.tensor(pair.name), differing.get(pair.name)
        if values is None or pair.name in rounded:
            unmoved.append(pair.name)
        if not (_holds_weights(ours.entry) and _holds_weights(actual.entry(pair.other))):
            continue
        if values is None:
            to_read += [ours.data] if ours.data else []
        elif values.get("norm") is not None and values.get("error_norm") is not None:
            norms.append(values["norm"])
            errors.append(values["error_norm"])
    if not errors:  # What changed is not weights that training could have moved.
        return None
    for tensor, found in zip(to_read, survey(to_read, expected.workers), strict=True):
        if found.norm <= FILL_SIZE * math.sqrt(math.prod(tensor.shape)):
            norms.append(found.norm)
    return Movement(math.hypot(*errors), math.hypot(*norms), len(norms), tuple(unmoved))
