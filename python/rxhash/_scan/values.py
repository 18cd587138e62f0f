"""The figures that a scan gives for each tensor."""

from __future__ import annotations

import dataclasses


@dataclasses.dataclass(frozen=True)
class TensorValues:
    """Three counts of elements, and the size of the finite ones. Both sizes are 0 if none is finite."""

    nan: int
    inf: int
    zeros: int
    absmax: float
    rms: float
