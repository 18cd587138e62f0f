"""An iterable of tensors, with or without their names, as a weight sync or `model.parameters()` gives it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeGuard

from .. import _native
from .._base.extras import is_numpy_scalar
from .._base.text import quoted
from .._errors import FormatError, WrongTypeError
from .._tensor.base import BytesTensor, Refused, Tensor
from .._tensor.source import ITERABLE, Bulk, Group, Source
from .walk import Walk, as_tensor

if TYPE_CHECKING:
    from .torch.devices import CallersQueue

#: Tensors up to this size are copied and set aside, so that many can share the lanes while the sender goes on.
SMALL = 1 << 20
#: How much is set aside before it is hashed, which is little enough to be in the cache still.
ENOUGH = 15 * _native.LEAF
#: The same on a GPU, whose threads take a leaf each. A launch for less takes as long.
ENOUGH_ON_A_DEVICE = 1 << 30


def is_pair(item: object) -> TypeGuard[Sequence[Any]]:
    return isinstance(item, tuple | list) and len(item) == 2 and isinstance(item[0], str)


def is_pairs(item: object) -> TypeGuard[Sequence[Any]]:
    return isinstance(item, tuple | list) and all(map(is_pair, item))


def pairs_in(item: object) -> Iterable[object]:
    """A sender may yield its tensors in buckets: lists of pairs, or mappings."""
    if is_pair(item):
        return [item]
    if isinstance(item, Mapping):
        return item.items()
    return item if is_pairs(item) else [item]


def _copy_of(tensor: Tensor) -> Tensor:
    span = tensor.span(0, tensor.nbytes)
    data = memoryview(_native.read(tensor.read(0, tensor.nbytes) if span is None else span))
    return BytesTensor(tensor.name, tensor.dtype, tensor.shape, data, tensor.from_numpy)


class IterableSource(Source):
    """Each tensor is read or copied before the next is asked for, so a sender may reuse its buffer."""

    rereadable = keeps_tensors = False

    def __init__(self, items: Iterable[object], on_device: bool) -> None:
        super().__init__(ITERABLE)
        self._items = items
        self._on_device = on_device
        self._walk = Walk("The iterable")
        self._position = 0
        self._has_names = False
        self._names: set[str] = set()
        #: What has been set aside on the host: in columns, and otherwise.
        self._columns = _native.Columns()
        self._held = Group(aliases={})
        self._held_size = 0
        #: What has been set aside on a device, and the queue in which that was done.
        self._clones = _native.Columns()
        self._queue: CallersQueue | None = None

    def _named(self, item: object) -> tuple[str, object]:
        position = self._position
        self._position += 1
        if is_pair(item) and (self._has_names or not position):
            self._has_names = True
            return item[0], item[1]
        if not self._has_names and as_tensor(str(position), item):
            return str(position), item
        raise WrongTypeError(
            f"The iterable yields a {type(item).__name__} at position {position}. Yield only "
            "(name, tensor) pairs, as named_parameters() does, or lists of them, or only tensors."
        )

    def _tensors(self, name: str, value: object) -> list[Tensor]:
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

    def take(self, item: object, bulk: Bulk) -> Iterator[Group]:
        """The groups that must be begun before the item's memory may change."""
        for pair in pairs_in(item):
            name, value = self._named(pair)
            if not self._walk.knows(value):  # The sender may have imported its library only now.
                self._walk = Walk("The iterable")
            if self._on_device and getattr(value, "is_cpu", True) is False:
                yield from self._take_on_device(name, value, bulk)
                continue
            is_copied = None if bulk < Bulk.LIVE else self._columns.add(self._walk.intake, name, value, SMALL)
            if is_copied is None:
                is_copied = self._take_objects(name, value, SMALL)
            else:
                self._claim(name)
            # What waits fills the spare lanes of a large tensor.
            if not is_copied or self._held_size + self._columns.nbytes >= ENOUGH:
                yield self._from_host()

    def _take_objects(self, name: str, value: object, most: int) -> bool:
        """Whether all were copied."""
        are_copied = True
        for tensor in self._tensors(name, value):
            self._claim(tensor.name)
            is_small = tensor.nbytes <= most and not isinstance(tensor, Refused)
            self._held.tensors.append(_copy_of(tensor) if is_small else tensor)
            self._held_size += tensor.nbytes
            are_copied &= is_small
        return are_copied

    def _take_on_device(self, name: str, value: Any, bulk: Bulk) -> Iterator[Group]:
        """All is queued behind the sender's work, and nothing waits for the device."""
        import torch

        from .torch.devices import CallersQueue

        queue = CallersQueue.now(value.device)
        if queue != self._queue:
            yield from self._from_device()
            self._queue = queue
        intake = self._walk.intake
        if bulk < Bulk.LIVE or _native.Columns().add(intake, name, value, 0) is None:
            self._take_objects(name, value, 0)
            group = self._from_host()
            group.queue = queue.entered
            yield group
            return
        self._claim(name)
        clone = None
        if self._clones.nbytes + value.nbytes < ENOUGH_ON_A_DEVICE:
            with contextlib.suppress(torch.OutOfMemoryError):
                clone = value.detach().clone()
        self._clones.add(intake, name, value if clone is None else clone, 0)
        if clone is None:
            yield from self._from_device()

    def _from_device(self) -> Iterator[Group]:
        if self._clones and self._queue:
            group = Group(aliases={}, columns=self._clones)
            group.queue = self._queue.entered
            self._clones = _native.Columns()
            yield group

    def _from_host(self) -> Group:
        held = self._held
        held.columns = self._columns
        self._columns = _native.Columns()
        self._held = Group(aliases={})
        self._held_size = 0
        return held

    def take_rest(self) -> Iterator[Group]:
        """All that has been set aside."""
        yield from self._from_device()
        yield self._from_host()

    def groups(self, bulk: Bulk = Bulk.NONE) -> Iterator[Group]:
        for item in self._items:
            yield from self.take(item, bulk)
        yield from self.take_rest()
