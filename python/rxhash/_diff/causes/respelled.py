"""A view for the causes that must reckon with how `strict` digests spell a dtype."""

from __future__ import annotations

from ..._tensor.base import Tensor


class Respelled(Tensor):
    """A NumPy array as torch would hold it, or the reverse. Only its `strict` digest differs."""

    __slots__ = ("base",)

    def __init__(self, base: Tensor) -> None:
        super().__init__(base.name, base.dtype, base.shape, base.nbytes, not base.from_numpy)
        self.base = base

    def read(self, start: int, stop: int) -> memoryview:
        return self.base.read(start, stop)
