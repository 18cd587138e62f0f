"""One side of a comparison, with its bytes where they can be read again, and how far two tensors are apart."""

from __future__ import annotations

import math
from collections.abc import Container, Mapping
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

from .._base.dtypes import BITS
from .._base.side_file import SideFile
from .._base.text import printable
from .._hashing.digester import Digested, Digester
from .._hashing.digests import hash_tensors
from .._hashing.statistics import compare
from .._hashing.workers import Workers
from .._manifest import TensorDigest, build, extras_of
from .._tensor.base import Tensor
from .._tensor.source import Source
from .._tensor.views import renamed
from .findings import Difference, Statistics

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


class Clues(NamedTuple):
    """What the digest's pass has learnt of a tensor."""

    is_proved_finite: bool
    #: No order of the elements, or of packed codes, changes it. It is None if the pass did not take it.
    nibble_sum: int | None


class Side:
    """The expected or the actual source, after it has been digested. `module` is what it is, if it is one."""

    def __init__(self, source: Source, digested: Digested, digester: Digester, module: Any = None) -> None:
        self.source = source
        self.manifest = digested.manifest
        self.module = module
        self._digested = digested
        self._digester = digester
        self._entries: dict[str, TensorDigest] = {}
        #: The names that `include` and `exclude` left out of it, and each option's patterns that matched.
        self.left_out = digester.transforms.left_out
        self.matched = digester.transforms.matched
        #: Whether the source keeps the further names of tied tensors, as far as it shows.
        self.lists_ties = bool(self.manifest.aliases)
        #: These report no progress, because reading a tensor again is not in the total that was announced.
        self.workers = Workers(digester.workers.threads)

    def rebuilt(
        self,
        without: Container[str] = (),
        ties: Mapping[str, str] | None = None,
        files: Mapping[str, SideFile] | None = None,
    ) -> Side:
        """The same side as a loader sees it: `without` some names, with more `ties`, or with other `files`."""
        old = self.manifest
        aliases = {alias: name for alias, name in old.aliases.items() if alias not in without}
        needed = set(aliases.values())
        rows = [row for name, row in old.tensors.items() if name not in without or name in needed]
        aliases |= {name: self.names[twin] for name, twin in (ties or {}).items() if twin in self.names}
        extras = {name: extra for name, extra in extras_of(old).items() if name not in without}
        buffers = old.buffers.values()
        manifest = build(
            old.scheme, rows, aliases, buffers, extras, old.options, files or old._files, old._is_model_folder
        )
        side = Side(self.source, self._digested._replace(manifest=manifest), self._digester, self.module)
        side.lists_ties = self.lists_ties
        return side

    @cached_property
    def declared_ties(self) -> tuple[str, ...]:
        """The names that a module's class says are tied to others, as transformers' classes do."""
        names: list[str] = []
        for each in () if self.module is None else self.module.modules():
            # transformers 4 has only the second, which is a list there.
            names += vars(each).get("all_tied_weights_keys", getattr(each, "_tied_weights_keys", None)) or ()
        return tuple(names)

    @cached_property
    def data(self) -> dict[str, Tensor]:
        """The tensors that can be read again. It is empty if the side has only digests."""
        return {tensor.name: tensor for tensor in self._digested.tensors()}

    @cached_property
    def names(self) -> dict[str, str]:
        """Every name and alias, with the name that its tensor is listed under."""
        return dict(zip(self.listed, self.listed, strict=True), **self.manifest.aliases)

    @cached_property
    def listed(self) -> list[str]:
        """The names without the aliases, in order."""
        return self.manifest._table.names()

    def entry(self, name: str) -> TensorDigest:
        """It is made on demand, as a comparison of large models may need few."""
        if name not in self._entries:
            row = self.manifest._table.row(self.manifest.aliases.get(name, name))
            if row is None:
                raise KeyError(name)
            self._entries[name] = TensorDigest(*row)
        return self._entries[name]

    def tensor(self, name: str) -> SideTensor:
        entry = self.entry(name)
        return SideTensor(entry, self.data.get(entry.name))

    def clues(self, name: str) -> Clues:
        return Clues(*self.manifest._table.clues(self.manifest.aliases.get(name, name)))

    def find(self, name: str) -> SideTensor | None:
        """The tensor or the buffer of that name, if it has one."""
        if name in self.names:
            return self.tensor(name)
        if name in self.manifest.buffers:
            return SideTensor(self.manifest.buffers[name], self.data.get(name))
        return None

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


def describe_dtype(dtype: str) -> str:
    return printable(dtype.lower())


def describe_cast(old: str, new: str) -> str:
    return f"{describe_dtype(old)} to {describe_dtype(new)}"


def _kind_of_cast(old: str, new: str) -> str:
    return "widened" if BITS.get(new, 0) > BITS.get(old, 0) else "rounded"


def cast_difference(name: str, other: str | None, old: str, new: str) -> Difference:
    """For a cast that is proved to do no more than round."""
    return Difference(_kind_of_cast(old, new), name, other, describe_cast(old, new), dtype=new)


def new_layout(old: TensorDigest, new: TensorDigest) -> tuple[str, ...]:
    """The kinds by which `allow` names a new dtype and a new shape."""
    kinds = []
    if old.dtype != new.dtype:
        kinds.append(_kind_of_cast(old.dtype, new.dtype))
    if old.shape != new.shape:
        kinds.append("reshaped")
    return tuple(kinds)


def describe_change(old: TensorDigest, new: TensorDigest) -> str:
    """How the dtype and the shape changed. It is empty if neither did."""
    details = []
    if old.dtype != new.dtype:
        details.append(describe_cast(old.dtype, new.dtype))
    if old.shape != new.shape:
        details.append(f"{list(old.shape)} to {list(new.shape)}")
    return ", ".join(details)


def value_statistics(ours: SideTensor, theirs: SideTensor, workers: Workers) -> Statistics | None:
    """What `values=True` reports. It is None unless both tensors have numbers at hand, in one shape."""
    # A match should not wait for NumPy to load.
    import numpy as np

    from .._tensor.numbers import has_numbers

    old, new = ours.entry, theirs.entry
    if ours.data is None or theirs.data is None or old.shape != new.shape or not old.nbytes:
        return None
    if not (has_numbers(old.dtype) and has_numbers(new.dtype)):
        return None
    found = compare(ours.data, theirs.data, workers)
    relative = found.error_norm / found.norm if found.norm else math.inf if found.error_norm else 0.0
    return {
        "fraction": found.differing / math.prod(old.shape),
        "differing": found.differing,
        "max_abs": found.largest if math.isfinite(found.largest) else None,
        "index": None if found.worst is None else list(map(int, np.unravel_index(found.worst, old.shape))),
        "rel_l2": relative if math.isfinite(relative) else None,
        "new_nan": found.new_nan,
        "new_inf": found.new_infinite,
        "norm": found.norm if math.isfinite(found.norm) else None,
        "error_norm": found.error_norm if math.isfinite(found.error_norm) else None,
    }
