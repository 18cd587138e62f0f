"""Checks thousands of small tensors a column at a time, which takes half the time of a loop."""

from __future__ import annotations

import types
from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import compress, repeat
from operator import add, attrgetter, is_, le, mul, not_
from typing import Any

import torch

from ..._base.dtypes import RAW_TORCH
from ..._tensor.source import MemoryBulk
from .tensors import DTYPE_NAMES, PLAIN

SIMPLE_DTYPES = {
    dtype: name
    for dtype, name in DTYPE_NAMES.items()
    if not (dtype.is_complex or name == "F4" or name in RAW_TORCH)
}
_SHARD_MARKS = frozenset({"ds_id", "_is_flat_param", "_fsdp_flattened"})
_INERT = frozenset({bool, int, float, str, type(None), types.FunctionType, types.MethodType})
#: From this many tensors on, their number costs more time than their bytes may.
MANY_TENSORS = 1000
#: Few enough tensors to stay in the cache from one column to the next.
_CHUNK = 256


def _keep(passed: Iterable[object], *columns: list[Any]) -> None:
    mask = list(passed)
    if not all(mask):
        for column in columns:
            column[:] = compress(column, mask)


def are_harmless(attributes: Mapping[str, object]) -> bool:
    """Whether a tensor's attributes neither mark it as a shard nor could hold further tensors."""
    return not attributes or (
        _SHARD_MARKS.isdisjoint(attributes) and _INERT.issuperset(map(type, attributes.values()))
    )


def _simple(names: list[str], tensors: list[Any]) -> tuple[list[Any], ...]:
    """Keep the tensors that can be read in place. Return their names, dtypes, lengths, addresses and storages."""
    kind = torch.Tensor
    both = names, tensors
    _keep(map(PLAIN.__contains__, map(type, tensors)), *both)
    _keep(map(attrgetter("is_cpu"), tensors), *both)
    _keep(map(is_, map(attrgetter("layout"), tensors), repeat(torch.strided)), *both)
    _keep(map(not_, map(attrgetter("is_nested"), tensors)), *both)
    _keep(map(kind.is_contiguous, tensors), *both)
    _keep(map(not_, map(kind.is_neg, tensors)), *both)
    if any(attributes := list(map(vars, tensors))):
        _keep(map(are_harmless, attributes), *both)
    dtypes = list(map(SIMPLE_DTYPES.get, map(attrgetter("dtype"), tensors)))
    _keep(dtypes, *both, dtypes)
    ends = sizes = list(map(attrgetter("nbytes"), tensors))
    if any(offsets := list(map(kind.storage_offset, tensors))):
        ends = list(map(add, sizes, map(mul, offsets, map(kind.element_size, tensors))))
    addresses = list(map(kind.data_ptr, tensors))  # Null for an empty tensor.
    storages = list(map(kind.untyped_storage, tensors))
    columns = names, dtypes, tensors, sizes, addresses, storages
    _keep(map(le, ends, map(torch.UntypedStorage.nbytes, storages)), *columns)
    _keep(addresses, *columns)
    return columns


def split_off_simple(entries: Mapping[str, object]) -> tuple[MemoryBulk, dict[str, object]] | None:
    """The tensors that need no special care, and all other entries. None where that would save no time."""
    if len(entries) < MANY_TENSORS:
        return None
    keys, values = list(entries), list(entries.values())
    if any(kind not in PLAIN and issubclass(kind, torch.Tensor) for kind in set(map(type, values))):
        return None  # A subclass may be tied to any of the others.
    names, dtypes, tensors, sizes, addresses, storages = columns = [list[Any]() for _ in range(6)]
    for at in range(0, len(keys), _CHUNK):
        for column, part in zip(
            columns, _simple(keys[at : at + _CHUNK], values[at : at + _CHUNK]), strict=True
        ):
            column += part
    if len(set(addresses)) < len(addresses):  # Ties are sorted out among the others.
        uses = Counter(addresses)
        _keep((uses[address] == 1 for address in addresses), *columns)
    others = {}
    if len(names) < len(entries):
        taken = set(names)
        others = {name: value for name, value in entries.items() if name not in taken}
    rows = zip(names, dtypes, map(attrgetter("shape"), tensors), sizes, repeat(None))
    return MemoryBulk(rows, zip(addresses, sizes, strict=True), sum(sizes), storages), others
