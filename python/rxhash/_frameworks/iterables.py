"""An iterable of tensors, with or without their names, as a weight sync or `model.parameters()` gives it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeGuard

from .. import _native
from .._base.extras import is_numpy_scalar
from .._base.text import quoted
from .._errors import FormatError, WrongTypeError
from .._tensor.base import Refused, Tensor
from .._tensor.source import ITERABLE, Group, Source
from .._tensor.stored import BytesTensor
from .walk import Walk, as_tensor

#: Tensors up to this size are copied and set aside, so that many can share the lanes.
SMALL = 256 << 10
#: How much is set aside before it is hashed, which is little enough to be in the cache still.
ENOUGH = 2 << 20


def _is_pair(item: object) -> TypeGuard[Sequence[Any]]:
    return isinstance(item, tuple | list) and len(item) == 2 and isinstance(item[0], str)


class IterableSource(Source):
    """Each tensor is read before the next is asked for, so a sender may reuse its buffer."""

    rereadable = keeps_tensors = False

    def __init__(self, items: Iterable[object]) -> None:
        super().__init__(ITERABLE)
        self._items, self._walk = items, Walk("The iterable")
        self._position, self._has_names = 0, False
        self._names: set[str] = set()
        self._held, self._held_size = Group(), 0

    def _named(self, item: object) -> tuple[str, object]:
        position, self._position = self._position, self._position + 1
        self._has_names |= not position and _is_pair(item)
        if self._has_names and _is_pair(item):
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

    def take(self, item: object) -> Iterator[Group]:
        """The groups that must be hashed before the item's memory may change. Small tensors wait for later."""
        for tensor in self._tensors(*self._named(item)):
            if tensor.name in self._names:
                raise FormatError(f"The iterable yields the name {quoted(tensor.name)} twice. Rename one.")
            self._names.add(tensor.name)
            if tensor.nbytes > SMALL or isinstance(tensor, Refused):
                yield Group([tensor], aliases={})
                continue
            span = tensor.span(0, tensor.nbytes)
            data = memoryview(_native.read(tensor.read(0, tensor.nbytes) if span is None else span))
            self._held.tensors.append(
                BytesTensor(tensor.name, tensor.dtype, tensor.shape, data, tensor.from_numpy)
            )
            self._held_size += tensor.nbytes
        if self._held_size >= ENOUGH:
            yield self.take_rest()

    def take_rest(self) -> Group:
        held, self._held, self._held_size = self._held, Group(), 0
        return held

    def groups(self, in_bulk: bool = False) -> Iterator[Group]:
        for item in self._items:
            yield from self.take(item)
        yield self.take_rest()
