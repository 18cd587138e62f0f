"""Spares a comparison half of its hashing. Equal bytes have one digest, and comparing them takes far less time."""

from __future__ import annotations

from collections.abc import Iterable

from .. import _native
from .._frameworks.table import unpacked
from .._tensor.base import BytesTensor, Tensor
from .._tensor.source import Group
from .digests import Promise, begin_group, hash_group, joined
from .workers import Workers

#: For a smaller tensor, Python's work would take more time than this saves.
LEAST = 256 << 10


def _large(group: Group) -> list[Tensor]:
    """They are taken out of its columns."""
    return [each for _, each in unpacked(group.columns.split_off_large(LEAST))] if group.columns else []


class Twins:
    """The large tensors in memory of one side. It serves one comparison, in which none of the user's code runs."""

    def __init__(self, scheme: str, groups: Iterable[Group]) -> None:
        self._scheme = scheme
        tensors = [each for group in groups for each in (*_large(group), *group.tensors)]
        in_memory = [each for each in tensors if each.access().is_borrowed or isinstance(each, BytesTensor)]
        self._twins = {each.name: each for each in in_memory if each.nbytes >= LEAST}
        self._tables: dict[str, _native.Table] = {}

    def _equal_twins(self, tensors: list[Tensor], workers: Workers) -> set[str]:
        same = set()
        pairs = {}
        for tensor in tensors:
            twin = self._twins.get(tensor.name)
            if twin is None or (twin.dtype, twin.shape) != (tensor.dtype, tensor.shape):
                continue
            if tensor.identity() is not None and tensor.identity() == twin.identity():
                same.add(tensor.name)
                continue
            spans = tensor.span(0, tensor.nbytes), twin.span(0, twin.nbytes)
            if not any(each is None for each in spans):
                pairs[tensor.name] = spans
        are_equal = _native.are_equal(list(pairs.values()), workers.run)
        return same | {name for name, is_equal in zip(pairs, are_equal, strict=True) if is_equal}

    def begin(self, group: Group, workers: Workers) -> Promise:
        """As `begin_group`."""
        tensors = [*_large(group), *group.tensors]
        equal = self._equal_twins(tensors, workers)
        new = sorted(equal - self._tables.keys())
        table = hash_group(self._scheme, Group(self._twins[name] for name in new), workers)
        self._tables |= zip(new, table.each_row(), strict=True)
        rest = begin_group(
            self._scheme, group.with_tensors(t for t in tensors if t.name not in equal), workers
        )
        return lambda: joined(self._scheme, [rest(), *(self._tables[name] for name in equal)])
