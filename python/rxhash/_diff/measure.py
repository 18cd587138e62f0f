"""Says how far two tensors are apart: in dtype and shape, and in their values."""

from __future__ import annotations

from .._base.text import printable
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


def value_statistics(ours: SideTensor, theirs: SideTensor) -> Statistics | None:
    """What `values=True` reports. It is None unless both tensors have numbers at hand, in one shape."""
    # These modules load NumPy, which a match should not wait for.
    from .._tensor.numbers import has_numbers
    from .contents import statistics

    old, new = ours.entry, theirs.entry
    if ours.data is None or theirs.data is None or old.shape != new.shape or not old.nbytes:
        return None
    is_numeric = has_numbers(old.dtype) and has_numbers(new.dtype)
    return statistics(ours.data, theirs.data) if is_numeric else None
