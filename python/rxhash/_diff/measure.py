"""Says how far two tensors are apart: in dtype and shape, and in their values."""

from __future__ import annotations

import math

from .._base.text import printable
from .._hashing.statistics import compare
from .._hashing.workers import Workers
from .._manifest import TensorDigest
from .findings import Statistics
from .sides import SideTensor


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
