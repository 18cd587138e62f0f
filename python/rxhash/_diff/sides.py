"""One side of a comparison: its digests, and its bytes where they can be read again."""

from __future__ import annotations

from functools import cached_property
from typing import NamedTuple, TypeAlias

from .._hashing.digester import Digested
from .._hashing.digests import hash_tensors
from .._hashing.workers import Workers
from .._manifest import Manifest, TensorDigest
from .._tensor.base import Tensor
from .._tensor.source import Source
from .._tensor.views import renamed

#: A dtype, a shape and a length in bytes.
Layout: TypeAlias = tuple[str, tuple[int, ...], int]
#: A layout and a digest. Equal tensors have equal contents, whatever their names.
Content: TypeAlias = tuple[str, tuple[int, ...], int, str]


def layout_of(entry: TensorDigest) -> Layout:
    return entry.dtype, entry.shape, entry.nbytes


def content_of(entry: TensorDigest) -> Content:
    return entry.dtype, entry.shape, entry.nbytes, entry.digest


class SideTensor(NamedTuple):
    """A tensor of one side: its entry in the manifest, and its bytes if they are still at hand."""

    entry: TensorDigest
    data: Tensor | None


class Side:
    """The expected or the actual source, after it has been digested."""

    def __init__(self, source: Source, digested: Digested, workers: Workers) -> None:
        self.source, self.manifest, self._digested = source, digested.manifest, digested
        #: These report no progress, because reading a tensor again is not in the total that was announced.
        self.workers = Workers(workers.threads)

    def with_manifest(self, manifest: Manifest) -> Side:
        """The same side, with a manifest that lists some of its tensors or more names for them."""
        return Side(self.source, self._digested._replace(manifest=manifest), self.workers)

    @cached_property
    def data(self) -> dict[str, Tensor]:
        """The tensors that can be read again. It is empty if the side has only digests."""
        return {tensor.name: tensor for tensor in self._digested.tensors()}

    @cached_property
    def names(self) -> dict[str, str]:
        """Every name and alias, with the name that its tensor is listed under."""
        return {name: name for name in self.manifest.tensors} | self.manifest.aliases

    def entry(self, name: str) -> TensorDigest:
        return self.manifest.tensors[self.names[name]]

    def tensor(self, name: str) -> SideTensor:
        return SideTensor(self.entry(name), self.data.get(self.names[name]))

    def digest_as(self, tensor: Tensor, name: str) -> str:
        """The digest that a tensor would have here under this name."""
        (row,) = hash_tensors(self.manifest.scheme, [renamed(tensor, name)], self.workers).rows()
        return TensorDigest(*row).digest

    def contents(self, names: list[str]) -> dict[str, Content]:
        """The content of each named tensor.

        A `strict` digest covers the name, so under that scheme the tensors are hashed again without it,
        and those whose bytes are not at hand are left out.
        """
        if self.manifest.scheme != "strict":
            return {name: content_of(self.entry(name)) for name in names}
        readable = {name: data for name in names if (data := self.tensor(name).data)}
        rows = hash_tensors("tree", list(readable.values()), self.workers).rows()
        return {name: content_of(TensorDigest(*row)) for name, row in zip(readable, rows, strict=True)}


def are_equal(expected: Side, name: str, actual: Side, other: str) -> bool | None:
    """Whether two tensors are equal. None if only `strict` digests of different names are at hand."""
    ours, theirs = expected.entry(name), actual.entry(other)
    if (
        expected.manifest.scheme != "strict"
        or ours.name == theirs.name
        or layout_of(ours) != layout_of(theirs)
    ):
        return content_of(ours) == content_of(theirs)
    for side, own_name, target in ((actual, other, ours), (expected, name, theirs)):
        if data := side.tensor(own_name).data:
            return side.digest_as(data, target.name) == target.digest
    return None
