"""Says how two tensors differ. It loads NumPy on first use, which a match should not wait for."""

from __future__ import annotations

from typing import Any

from .sides import SideTensor


def value_statistics(ours: SideTensor, theirs: SideTensor) -> dict[str, Any] | None:
    from .._tensor.numbers import has_numbers
    from .contents import statistics

    if ours.data is None or theirs.data is None or ours.row.shape != theirs.row.shape or not ours.row.nbytes:
        return None
    is_numeric = has_numbers(ours.row.dtype) and has_numbers(theirs.row.dtype)
    return statistics(ours.data, theirs.data) if is_numeric else None


def describe_buffer(ours: SideTensor, theirs: SideTensor, values: bool) -> tuple[str, dict[str, Any] | None]:
    from .causes import describe_change

    return describe_change(ours, theirs), value_statistics(ours, theirs) if values else None
