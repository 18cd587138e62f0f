"""A view that casts floats by rounding toward zero. Importing this module loads NumPy."""

from __future__ import annotations

import numpy as np

from .. import _native
from .float_bits import words
from .numbers import numbers
from .views import Cast, cast_bytes


class Truncated(Cast):
    """Its base in a floating dtype that has a sign bit, with no value further from zero than it was."""

    __slots__ = ()

    def span(self, start: int, stop: int) -> _native.Span | None:
        return None

    def convert(self, data: memoryview) -> memoryview:
        nearest = memoryview(cast_bytes(data, self.base.dtype, self.dtype))
        has_grown = np.abs(numbers(self.dtype, nearest)) > np.abs(numbers(self.base.dtype, data))
        # Of a float's two neighbours, the one whose bits are less by one is nearer to zero.
        return memoryview((words(self.dtype, nearest) - has_grown).tobytes())
