"""Notes what an adapter's tensors hold, one window at a time, as they go by."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from .._tensor.base import Tensor
from .._tensor.numbers import NAN, Array, magnitudes, summarize, words
from .._tensor.source import Stage, Stream
from .._tensor.views import boxes
from .factors import factor_named

#: A header can claim any shape, so a factor with more components than this is judged as a whole.
MAX_COMPONENTS = 1 << 16
_BY_COMPONENT = ("F64", "F32", "BF16", "F16", "F8_E4M3", "F8_E5M2")


class Numbers:
    """What one tensor holds. `file` is the name of the file that it came from."""

    def __init__(self, tensor: Tensor, file: str) -> None:
        self.file, self._dtype = file, tensor.dtype
        self.nonzero = False
        self.flaw: str | None = None
        #: For a factor: whether each row of A, or column of B, is non-zero, for each expert.
        self.components: Array | None = None
        factor = factor_named(tensor.name)
        if factor and len(tensor.shape) > 1 and tensor.nbytes and tensor.dtype in _BY_COMPONENT:
            self._axes = experts, _, rank, _ = factor.axes(tensor.shape)
            if experts * rank <= MAX_COMPONENTS:
                self.components = np.zeros((experts, rank), bool)

    def add(self, offset: int, data: memoryview) -> None:
        """Take in the bytes at that offset of the tensor."""
        nonzero, flaw = summarize(self._dtype, data)
        self.nonzero |= nonzero
        if flaw and self.flaw != NAN:
            self.flaw = flaw
        if nonzero and self.components is not None and not self.components.all():
            self._add_components(self.components, offset, words(self._dtype, data))

    def _add_components(self, components: Array, offset: int, bits: Array) -> None:
        start = offset // bits.itemsize
        for box in boxes(self._axes, start, start + len(bits)):
            slices = [*box, *(slice(0, size) for size in self._axes[len(box) :])]
            shape = [each.stop - each.start for each in slices]
            block, bits = bits[: math.prod(shape)].reshape(shape), bits[math.prod(shape) :]
            found = components[slices[0], slices[2]]
            # A few elements of each component nearly always settle it, which spares reading the rest.
            for part in (block[:, :4, :, :4], block):
                if not found.all():
                    found |= magnitudes(self._dtype, part).any(axis=(1, 3))


def noting_stage(stream: Stream, numbers: dict[str, Numbers]) -> Stage:
    """A stage that shows each piece of each tensor to its entry of `numbers`."""

    def stage(data: memoryview) -> Callable[[], None]:
        pieces = [
            (each.name, start, each.read(start, stop))
            for each, start, stop in stream.in_window()
            if start < stop
        ]

        def note() -> None:
            for name, start, piece in pieces:
                numbers[name].add(start, piece)

        return note

    return stage
