"""One side of a comparison: its digests, and its bytes where they can be read again."""

from __future__ import annotations

from functools import cached_property
from typing import Any, NamedTuple

from .._hashing.digester import Digested
from .._hashing.digests import hash_tensors
from .._hashing.workers import Workers
from .._manifest import TensorDigest
from .._tensor.base import Tensor
from .._tensor.source import Source
from .._tensor.views import renamed


class SideTensor(NamedTuple):
    """A tensor of one side: its digest, and its bytes if they are still at hand."""

    row: TensorDigest
    data: Tensor | None


class Side:
    def __init__(self, source: Source, digested: Digested, work: Workers) -> None:
        self.source, self.manifest, self._digested = source, digested.manifest, digested
        #: For looking closer, which is no part of the progress that was announced.
        self.work = Workers(work.threads)

    @cached_property
    def data(self) -> dict[str, Tensor]:
        return {tensor.name: tensor for tensor in self._digested.tensors()}

    @cached_property
    def names(self) -> dict[str, str]:
        """Every name and alias, with the name that its tensor is listed under."""
        return {name: name for name in self.manifest.tensors} | self.manifest.aliases

    def row(self, name: str) -> TensorDigest:
        return self.manifest.tensors[self.names[name]]

    def held(self, name: str) -> SideTensor:
        return SideTensor(self.row(name), self.data.get(self.names[name]))

    def digest_as(self, tensor: Tensor, name: str) -> str:
        """The digest that a tensor would have here under this name."""
        return hash_tensors(self.manifest.scheme, [renamed(tensor, name)], self.work).rows()[0][4]

    def contents(self, names: list[str]) -> dict[str, tuple[Any, ...]]:
        """For each name, a key that is equal for equal tensors. Under `strict` that takes their bytes."""
        if self.manifest.scheme != "strict":
            return {name: self.row(name)[1:] for name in names}
        held = {name: data for name in names if (data := self.held(name).data)}
        rows = hash_tensors("tree", list(held.values()), self.work).rows()
        return {name: row[1:] for name, row in zip(held, rows, strict=True)}


def are_equal(expected: Side, name: str, actual: Side, other: str) -> bool | None:
    """None if it can't be known: `strict` digests of different names, and the bytes of neither."""
    ours, theirs = expected.row(name), actual.row(other)
    if expected.manifest.scheme != "strict" or ours.name == theirs.name or ours[1:4] != theirs[1:4]:
        return ours[1:] == theirs[1:]
    for side, own, target in ((actual, other, ours), (expected, name, theirs)):
        if data := side.held(own).data:
            return side.digest_as(data, target.name) == target.digest
    return None
