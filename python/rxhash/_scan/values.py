"""What the pass over a source has learnt: the figures of each tensor, and the inventory that checks are given.

Pickles name this module.
"""

from __future__ import annotations

import dataclasses
import math
from typing import NamedTuple

from .._diff.findings import Unchecked
from .._diff.quantized.layout import Entry
from .._hashing.statistics import ValueCounts
from .._hashing.workers import Workers
from .._tensor.base import Tensor
from .._tensor.source import Source


@dataclasses.dataclass(frozen=True)
class TensorValues:
    """Three counts of elements, and the size of the finite ones. Both sizes are 0 if none is finite."""

    nan: int
    inf: int
    zeros: int
    absmax: float
    rms: float


# What the pass over a source has learnt, which every check is given.


class CountedTensor(NamedTuple):
    """One tensor whose values were counted."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    survey: ValueCounts
    #: Whether it is a module's non-persistent buffer, which no checkpoint holds.
    is_unsaved: bool
    #: It has its bytes if they can be read again cheaply, and otherwise its `tree` digest.
    data: Tensor | None
    digest: str | None

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def finite(self) -> int:
        return self.elements - self.survey.nan - self.survey.infinite

    @property
    def is_matrix(self) -> bool:
        """A shape such as [1, 1, 768] is that of a vector."""
        return sum(size > 1 for size in self.shape) > 1 and 0 not in self.shape

    @property
    def is_floating(self) -> bool:
        return self.dtype.startswith(("F", "BF", "C"))


class Inventory(NamedTuple):
    #: It is still open.
    source: Source
    entries: list[CountedTensor]
    #: The further names of tied tensors, each with the name of its entry.
    aliases: dict[str, str]
    unchecked: list[Unchecked]
    #: Whether `include` or `exclude` may have left a part of the model out.
    is_partial: bool
    workers: Workers
    #: The tensors of quantised blocks whose scales can be read. They have no entry.
    quantized: list[Tensor]
    #: The dtype and shape of each tensor that holds codes of fewer than 8 bits, or blocks of them.
    uncounted: dict[str, Entry]
