"""The processes that make one call together: this one alone, or every rank if the call is given shards.

A check is written once, against `Team`. Whatever reads a sharded tensor's values runs inside `on_rank`, so it may
take any path and use any threads, and the other ranks need not follow it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from .._hashing.digester import Digested, Digester
from .._tensor.base import Tensor
from .._tensor.source import Source

T = TypeVar("T")


class Team:
    """This process alone. In a team of ranks, all must take each step, and an error on one is raised on all."""

    def together(self, step: Callable[[], T]) -> T:
        """This rank's result of a step that needs no other rank."""
        return step()

    def on_each_rank(self, step: Callable[[], T]) -> list[T]:
        return [step()]

    def on_rank(self, rank: int, step: Callable[[], T]) -> T:
        """One rank takes the step, in which it can read sharded tensors, and all get its result."""
        return step()

    def deciding_ranks(self, standpoint: Callable[[], str]) -> list[int]:
        """Ranks whose standpoints are equal would find the same, so the first of them stands for the others."""
        return [0]

    def digest_stored(self, digester: Digester, source: Source) -> Digested:
        """For a checkpoint that every rank can read."""
        return digester.read(source)

    def digest_shards(self, digester: Digester, source: Source) -> Digested:
        """The digest of the whole model. Its tensors can be read inside `on_rank`."""
        return digester.read(source)

    def tensors(self, digester: Digester, source: Source) -> list[Tensor]:
        """Those tensors alone."""
        return digester.whole(source).tensors


ALONE = Team()
