"""Says how far two tensors are apart: in dtype and shape, and in their values."""

from __future__ import annotations

import math
from collections.abc import Sequence

from .._base.dtypes import BITS
from .._base.text import printable
from .._hashing.statistics import can_survey, compare, survey
from .._hashing.workers import Workers
from .._manifest import TensorDigest
from .causes.table import BY_KIND
from .findings import Finding, Statistics
from .pairing.pairs import Pair
from .sides import Side, SideTensor
from .summary import Movement

#: A report can list fewer tensors than this one by one, so they need no overview.
MIN_MOVED = 5


def describe_dtype(dtype: str) -> str:
    return printable(dtype.lower())


def describe_cast(old: str, new: str) -> str:
    return f"{describe_dtype(old)} to {describe_dtype(new)}"


def describe_change(old: TensorDigest, new: TensorDigest) -> str:
    """How the dtype and the shape changed. It is empty if neither did."""
    details = []
    if old.dtype != new.dtype:
        details.append(describe_cast(old.dtype, new.dtype))
    if old.shape != new.shape:
        details.append(f"{list(old.shape)} to {list(new.shape)}")
    return ", ".join(details)


def value_statistics(ours: SideTensor, theirs: SideTensor, workers: Workers) -> Statistics | None:
    """What `values=True` reports. It is None unless both tensors have numbers at hand, in one shape."""
    # A match should not wait for NumPy to load.
    import numpy as np

    from .._tensor.numbers import has_numbers

    old, new = ours.entry, theirs.entry
    if ours.data is None or theirs.data is None or old.shape != new.shape or not old.nbytes:
        return None
    if not (has_numbers(old.dtype) and has_numbers(new.dtype)):
        return None
    found = compare(ours.data, theirs.data, workers)
    relative = found.error_norm / found.norm if found.norm else math.inf if found.error_norm else 0.0
    return {
        "fraction": found.differing / math.prod(old.shape),
        "differing": found.differing,
        "max_abs": found.largest if math.isfinite(found.largest) else None,
        "index": None if found.worst is None else list(map(int, np.unravel_index(found.worst, old.shape))),
        "rel_l2": relative if math.isfinite(relative) else None,
        "new_nan": found.new_nan,
        "new_inf": found.new_infinite,
        "norm": found.norm if math.isfinite(found.norm) else None,
        "error_norm": found.error_norm if math.isfinite(found.error_norm) else None,
    }


def has_moved(finding: Finding) -> bool:
    """Whether its values were measured, and nothing explains why they differ."""
    return finding.kind == "changed" and finding.cause is None and bool(finding.values)


def is_fine_tune(findings: Sequence[Finding], compared: int) -> bool:
    """Whether most tensors moved, so that a list of them would say little."""
    moved = sum(map(has_moved, findings))
    return moved >= MIN_MOVED and 2 * moved > compared


def _holds_weights(entry: TensorDigest) -> bool:
    """Step counters, indices and the codes of quantised weights would drown the weights in a norm."""
    return entry.dtype.startswith(("F", "BF", "C")) and can_survey(entry.dtype) and BITS[entry.dtype] >= 16


def measure_movement(
    expected: Side, actual: Side, pairs: Sequence[Pair], findings: Sequence[Finding]
) -> Movement | None:
    """The overall change of a fine-tune. It reads the tensors that did not move, for their norms."""
    if not is_fine_tune(findings, len(pairs)):
        return None
    differing = {
        finding.name: finding.values or {}
        for finding in findings
        if finding.cause or (finding.kind in BY_KIND and not BY_KIND[finding.kind].keeps_values)
    }
    rounded = {finding.name for finding in findings if finding.kind == "rounded" and not finding.cause}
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
    norms += [found.norm for found in survey(to_read, expected.workers)]
    return Movement(math.hypot(*errors), math.hypot(*norms), len(norms), tuple(unmoved))
