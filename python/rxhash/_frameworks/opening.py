"""Decides how a live Python object is read."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeGuard

from .. import _manifest, _native
from .._base.extras import is_numpy_scalar
from .._base.libraries import is_instance
from .._base.text import quoted
from .._errors import FormatError, WrongTypeError
from .._manifest import Recorded
from .._tensor.base import BytesTensor, Refused, Tensor
from .._tensor.source import ITERABLE, BulkRow, Group, MemoryBulk, Reading, Source
from .table import plain_tensor
from .walk import Walk, as_tensor, flatten

# An iterable of tensors, with or without their names, as a weight sync or `model.parameters()` gives it.

#: Tensors up to this size are copied and set aside, so that many can share the lanes.
SMALL = 256 << 10
#: How much is set aside before it is hashed, which is little enough to be in the cache still.
ENOUGH = 2 << 20


def _is_pair(item: object) -> TypeGuard[Sequence[Any]]:
    return isinstance(item, tuple | list) and len(item) == 2 and isinstance(item[0], str)


def is_pairs(item: object) -> TypeGuard[Sequence[Any]]:
    return isinstance(item, tuple | list) and all(map(_is_pair, item))


def pairs_in(item: object) -> Iterable[object]:
    """A sender may yield its tensors in buckets: lists of pairs, or mappings."""
    if isinstance(item, Mapping):
        return item.items()
    return item if is_pairs(item) else [item]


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
        self._has_names |= not position and _is_pair(item)
        if self._has_names and _is_pair(item):
            return item[0], item[1]
        if not self._has_names and as_tensor(str(position), item):
            return str(position), item
        raise WrongTypeError(
            f"The iterable yields a {type(item).__name__} at position {position}. Yield only "
            "(name, tensor) pairs, as named_parameters() does, or lists of them, or only tensors."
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
        for pair in pairs_in(item):
            yield from self._take_one(pair, in_bulk)

    def _take_one(self, item: object, in_bulk: bool) -> Iterator[Group]:
        name, value = self._named(item)
        plain = plain_tensor(name, value, self._walk.shard_memory) if in_bulk else None
        if plain:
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


def is_module(value: object) -> bool:
    return is_instance(value, "torch.nn", "Module")


def is_model(value: object) -> bool:
    """A module, or a list of them, as the stages of a pipeline are."""
    if isinstance(value, list | tuple):
        return bool(value) and all(map(is_module, value))
    return is_module(value)


def _holds_tensors_too(result: Mapping[str, object]) -> bool:
    """A checkpoint may keep a manifest's keys beside its weights, and is then no manifest."""
    listings = ("tensors", "checksums", "tensor_metadata", "rank_results")
    return bool(
        flatten({key: each for key, each in result.items() if key not in listings}, "The mapping").tensors
    )


def _is_walked_whole(given: Any, walk: Walk) -> bool:
    """A list of `(name, tensor)` is not, since it has the names that it gives."""
    if isinstance(given, list | tuple | deque):
        return not all(_is_pair(each) and walk.tensor("", each[1]) for each in given)
    if is_module(given) or isinstance(given, Mapping):
        return True
    return walk.contents(given) is not None or walk.tensor("", given) is not None


def open_object(given: Any, reading: Reading) -> Source | None:
    """None for a file object, whose bytes are in some format."""
    if is_module(given) and not reading.whole:
        from .torch.framework import ModuleSource

        return ModuleSource(given, reading)
    if _manifest.is_manifest(given) and not _holds_tensors_too(given):
        return Recorded(_manifest.from_json(given, "The mapping"))
    walk = Walk("The tensor")
    batch = walk.batch(given)
    if batch is not None and not reading.whole:
        return Source("the list", flatten(batch, "The list"))
    if reading.whole and _is_walked_whole(given, walk):
        kind = (
            "module"
            if is_module(given)
            else "mapping"
            if isinstance(given, Mapping)
            else type(given).__name__
        )
        return Source(f"the {kind}", reading.walk(given, f"The {kind}"))
    if isinstance(given, list | tuple | deque) and not hasattr(given, "_fields"):
        if given and all(map(is_module, given)):  # They are the stages of a pipeline.
            return Source("the list", flatten(given, "The list"))
        # A list that holds its tensors can be read again, which explains differences better.
        has_only_tensors = bool(given) and all(walk.tensor("", each) for each in given)
        if has_only_tensors:
            return Source("the list", flatten(given, "The list"))
        return IterableSource(given, reading.calls_back)
    if (contents := walk.contents(given)) is not None:
        kind = "mapping" if isinstance(given, Mapping) else type(given).__name__
        walk.label = f"The {kind}"
        walk.add_contents("", given, contents, 1)
        return Source(f"the {kind}", walk.group)
    if walk.tensor("", given):
        walk.add("", given, 0)
        return Source("the tensor", walk.group)
    if hasattr(given, "read") or hasattr(given, "readinto"):
        return None
    if isinstance(given, set | frozenset) and any(walk.tensor("", each) for each in given):
        raise WrongTypeError(
            "A set has no order, so its tensors have no positions. Pass a list or a mapping."
        )
    if isinstance(given, Iterable):
        return IterableSource(given, reading.calls_back)
    raise WrongTypeError(
        f"A {type(given).__name__} is not a source of tensors. Pass a path, a URL, a module, "
        "a tensor or array, a mapping of them, or an iterable of (name, tensor)."
    )
