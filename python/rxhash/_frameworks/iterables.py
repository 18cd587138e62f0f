"""An iterable of tensors, with or without their names, as a weight sync or `model.parameters()` gives it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeGuard

from .. import _native
from .._base.extras import is_numpy_scalar
from .._base.text import quoted
from .._errors import FormatError, WrongTypeError
from .._tensor.base import BytesTensor, Refused, Tensor
from .._tensor.source import ITERABLE, BulkRow, Group, MemoryBulk, Source
from .table import plain_tensor
from .walk import Walk, as_tensor

#: Tensors up to this size are copied and set aside, so that many can share the lanes.
SMALL = 256 << 10
#: How much is set aside before it is hashed, which is little enough to be in the cache still.
ENOUGH = 2 << 20


def is_pair(item: object) -> TypeGuard[Sequence[Any]]:
    return isinstance(item, tuple | list) and len(item) == 2 and isinstance(item[0], str)


def _copy_of(tensor: Tensor) -> Tensor:
    span = tensor.span(0, tensor.nbytes)
    data = memoryview(_native.read(tensor.read(0, tensor.nbytes) if span is None else span))
    return BytesTensor(tensor.name, tensor.dtype, tensor.shape, data, tensor.from_numpy)


class IterableSource(Source):
    """Each tensor is read before the next is asked for, so a sender may reuse its buffer."""

    rereadable = keeps_tensors = False

    def __init__(self, items: Iterable[object], calls_back: bool = False) -> None:
        super().__init__(ITERABLE)
        self._items, self._walk = items, Walk("The iterable")
        self._position, self._has_names = 0, False
        self._names: set[str] = set()
        self._calls_back = calls_back
        self._held, self._held_size = Group(aliases={}), 0
        self._rows, self._spans = list[BulkRow](), list["_native.Span"]()

    def _named(self, item: object) -> tuple[str, object]:
        position, self._position = self._position, self._position + 1
        self._has_names |= not position and is_pair(item)
        if self._has_names and is_pair(item):
            return item[0], item[1]
        if not self._has_names and as_tensor(str(position), item):
            return str(position), item
        raise WrongTypeError(
            f"The iterable yields a {type(item).__name__} at position {position}. Yield only "
            "(name, tensor) pairs, as named_parameters() does, or only tensors."
        )

    def _tensors(self, name: str, value: object) -> list[Tensor]:
        if not self._walk.knows(value):  # The sender may have imported its library only now.
            self._walk = Walk("The iterable")
        found = self._walk.alone(name, value, int(not is_numpy_scalar(value)))
        if not found.tensors or isinstance(value, dict | list | tuple):
            raise WrongTypeError(f"The iterable's {quoted(name)} is no tensor. Yield only tensors.")
        self._held.buffers += found.buffers
        self._held.extras |= found.extras
        return found.tensors

    def _claim(self, name: str) -> None:
        if name in self._names:
            raise FormatError(f"The iterable yields the name {quoted(name)} twice. Rename one.")
        self._names.add(name)

    def take(self, item: object, in_bulk: bool) -> Iterator[Group]:
        """The groups that must be hashed before the item's memory may change.

        Small tensors are copied and wait for the next large one, whose spare lanes they fill.
        """
        name, value = self._named(item)
        if in_bulk and (plain := plain_tensor(name, value)):
            row, span, owner = plain
            self._claim(name)
            self._rows.append(row)
            self._spans.append(span if row[3] > SMALL else _native.read(span))
            self._held_size += row[3]
            if row[3] > SMALL:
                yield self.take_rest(owner)
        else:
            for tensor in self._tensors(name, value):
                self._claim(tensor.name)
                is_small = tensor.nbytes <= SMALL and not isinstance(tensor, Refused)
                self._held.tensors.append(_copy_of(tensor) if is_small else tensor)
                self._held_size += tensor.nbytes
                if not is_small:
                    yield self.take_rest()
        if self._held_size >= ENOUGH:
            yield self.take_rest()

    def take_rest(self, *owners: object) -> Group:
        """All that has been set aside. `owners` keep the memory of what was not copied alive."""
        held = self._held
        if self._rows:
            held.bulk.append(MemoryBulk(self._rows, self._spans, sum(row[3] for row in self._rows), owners))
        self._held, self._rows, self._spans, self._held_size = Group(aliases={}), [], [], 0
        return held

    def groups(self, in_bulk: bool = False) -> Iterator[Group]:
        for item in self._items:
            yield from self.take(item, in_bulk and not self._calls_back)
        yield self.take_rest()
