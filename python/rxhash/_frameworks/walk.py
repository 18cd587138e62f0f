"""Walks nested Python objects as their own libraries do, and names each value by its dotted path."""

from __future__ import annotations

import enum
import functools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

from .. import _native
from .._base.extras import BOUND_TO, UNREAD, add_extra, extra_of, extra_of_text, is_numpy_scalar
from .._base.text import masked_name, quoted
from .._errors import FormatError, WrongTypeError
from .._tensor.base import Refused, Tensor
from .._tensor.pickled import Inert, Named, PickledTensor, text_of
from .._tensor.source import Bulk, Group
from .._tensor.views import before_cast, renamed
from .framework import SCALARS, Contents, ShardMemory, hidden_arrays, holds_arrays
from .table import frameworks, reader_of, unpacked

T = TypeVar("T")

MAX_DEPTH = 100
#: A small pickle can nest one list in itself so often that walking it would never end.
MAX_REVISITS = 200_000
_DETACHED = (
    "is this rank's shard of a live model's parameter, as state_dict() and detach() give it, and nothing says "
    "where it lies. Pass the model itself, in its wrapper, on every rank."
)
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


def without_credential(tensor: Tensor, label: str) -> Tensor:
    """A digest covers a tensor's name as it is, and a manifest lists it, so that name can't be masked."""
    if "://" not in tensor.name or masked_name(tensor.name) == tensor.name:
        return tensor
    return Refused(masked_name(tensor.name), "has a credential in its name. Rename it, or exclude it.", label)


class DetachedShard(NamedTuple):
    """The value of a refused tensor that is one rank's part of another. Only the caller can say where it lies."""

    part: Tensor


def _first(answers: Iterable[T | None]) -> T | None:
    return next((answer for answer in answers if answer is not None), None)


class Walk:
    """One walk, which gathers what it finds in `group`."""

    def __init__(self, label: str, for_whole: bool = False, bulk: Bulk = Bulk.NONE) -> None:
        """With `bulk`, the group is complete only after `finish`."""
        self.label = label
        self.group = Group(columns=_native.Columns() if bulk >= Bulk.LIVE else None)
        self._bulk = bulk
        self._frameworks = tuple(each for each in frameworks() if each.serves_whole or not for_whole)
        self._by_type = {kind: each for each in self._frameworks for kind in each.tensor_types}
        self._names: set[str] = set()
        self._visited: dict[int, object] = {}
        self._revisits = 0
        #: The outermost container, which is the first that a walk asks about.
        self.root: object = None

    @functools.cached_property
    def _shard_memory(self) -> dict[type, ShardMemory]:
        found = {each: each.live_shards() for each in set(self._by_type.values())}
        return {kind: found[each] for kind, each in self._by_type.items()}

    @functools.cached_property
    def intake(self) -> _native.Intake:
        """Which values go into columns. `add` would give each of them one tensor, and nothing else."""
        shunned = {storage for each in self._shard_memory.values() for storage in each.storages}
        sharding = self._frameworks if self._bulk is Bulk.SHARDS else ()
        unwrappers = {kind: unwrap for each in sharding for kind, unwrap in each.unwrappers().items()}
        return _native.Intake(reader_of(self._frameworks), shunned, unwrappers)

    def contents(self, value: object) -> Contents | None:
        """What a container holds, or None if the value is no container."""
        # torchao registers enums as pytrees, each of which then holds itself.
        if type(value) in SCALARS or type(value) in self._by_type or isinstance(value, type | enum.Enum):
            return None
        if isinstance(value, Inert | Named | PickledTensor):
            return None
        if self.root is None:
            self.root = value
        found = _first(
            each.contents_within(value, self.root) or each.contents(value) for each in self._frameworks
        )
        if found is None and not hasattr(type(value), "__array__"):
            return _first(each.pytree(value) for each in self._frameworks)
        return found

    def tensor(self, name: str, value: object) -> Tensor | None:
        """The value as a tensor of the source, or None if it is no array."""
        tensor = self.array(name, value)
        if tensor is None or isinstance(tensor, Refused) or not self.knows(value):
            return tensor
        if value in self._shard_memory[type(value)]:
            return Refused(name, _DETACHED, value=DetachedShard(tensor))
        return tensor

    def array(self, name: str, value: object) -> Tensor | None:
        """The same, whatever it may be a part of."""
        if framework := self._by_type.get(type(value)):
            return framework.tensor(name, value)
        if isinstance(value, PickledTensor):
            return renamed(value.tensor, name)
        if isinstance(value, str | int | float | dict | list | tuple | type | None):
            return None
        found = _first(each.tensor(name, value) for each in self._frameworks)
        if found is None and hasattr(value, "shape") and hasattr(value, "dtype"):
            raise WrongTypeError(
                f"{quoted(name)} is a {type(value).__name__}, a kind of array that rxhash can't read. "
                "Convert it to a NumPy array or a torch tensor."
            )
        return found

    def batch(self, value: object) -> object | None:
        """What to walk for a list that a library takes or returns as one thing."""
        if not isinstance(value, list | tuple) or not value:
            return None
        return _first(each.batch(value) for each in self._frameworks)

    def knows(self, value: object) -> bool:
        return type(value) in self._by_type

    def is_plain_tensor(self, value: object) -> bool:
        """Whether any array among its attributes is the user's, and no part of the tensor itself."""
        return type(value) in self._by_type or isinstance(value, PickledTensor)

    def alone(self, name: str, value: object, depth: int) -> Group:
        """What one value holds. Nothing of it or of earlier values is kept."""
        self.add(name, value, depth)
        found, self.group = self.group, Group()
        self._names.clear()
        self._visited.clear()
        self.root = None
        return found

    def add(self, name: str, value: object, depth: int) -> None:
        prefix, tensor = f"{name}." if depth else "", None
        if (contents := self.contents(value)) is None:
            # Inside a container a NumPy scalar is a plain value, as a learning rate is.
            tensor = None if depth and is_numpy_scalar(value) else self.tensor(name, value)
            if tensor is not None and getattr(value, "__dict__", None) and self.is_plain_tensor(value):
                self._add_unread(prefix, hidden_arrays(value, ()))  # Quantisers keep their scales there.
            elif isinstance(value, Inert):
                self._add_tensors_of(prefix, value, depth + 1)
        else:
            self.add_contents(prefix, value, contents, depth + 1)
            if contents.children or not depth:
                return
            value = {} if isinstance(contents.children, Mapping) else []
        if name in self._names:
            raise self._repeated(name)
        self._names.add(name)
        if tensor is None:
            text = text_of(value)
            add_extra(self.group.extras, name, UNREAD if text is None else extra_of_text(text, name))
        else:
            self.group.tensors.append(without_credential(tensor, self.label))

    def _repeated(self, name: str) -> FormatError:
        return FormatError(f"{self.label}: two values flatten to the name {quoted(name)}. Rename one.")

    def _left_over(
        self, prefix: str, pairs: Iterable[tuple[T, object]]
    ) -> Iterator[tuple[int, tuple[T, object]]]:
        """The pairs that don't go into columns, each with its position."""
        columns = self.group.columns
        if columns is None:
            yield from enumerate(pairs)
            return
        rest = iter(pairs)
        position = -1
        while True:
            before = len(columns)
            pair = columns.extend(self.intake, prefix, rest, len(self.group.tensors))
            if pair is None:
                return
            position += len(columns) - before + 1
            yield position, pair

    def finish(self) -> Group:
        """Tensors that may be tied leave the columns, since the options decide which name such a tensor keeps."""
        group = self.group
        if not group.columns:
            return group
        if group.columns.repeats_a_name(list(self._names)):
            raise self._repeated(Counter([*self._names, *group.columns.names()]).most_common(1)[0][0])
        storages = {id(getattr(before_cast(each), "storage", None)) for each in group.tensors}
        tied = unpacked(group.columns.split_off_tied(storages))
        if tied:
            in_order = sorted([*tied, *enumerate(group.tensors)], key=lambda pair: pair[0])
            group.tensors = [tensor for _, tensor in in_order]
        return group

    def add_contents(self, prefix: str, container: object, contents: Contents, depth: int) -> None:
        children = contents.children
        self._revisits += len(children) if id(container) in self._visited else 0
        self._visited[id(container)] = container
        if depth > MAX_DEPTH or self._revisits > MAX_REVISITS:
            raise FormatError(
                f"{self.label}: at {quoted(prefix)} it nests more than {MAX_DEPTH} levels deep, or "
                "repeats its own parts without end. Pass only the part that holds the tensors."
            )
        pairs = children.items() if isinstance(children, Mapping) else enumerate(children)
        for position, (key, value) in self._left_over(prefix, pairs):
            if isinstance(key, str | int) or not _ADDRESS.search(f"{key}"):
                self.add(f"{prefix}{key}", value, depth)
            else:  # Such a key reads differently in each process. An optimizer keys its state by tensors.
                self.add(f"{prefix}<key {position}>", key, depth)
                self.add(f"{prefix}<value {position}>", value, depth)
        if contents.buffers:
            buffers = {prefix + name: value for name, value in contents.buffers.items()}
            self.group.buffers += flatten(buffers, self.label).tensors
        for entry, parameter in contents.bindings.items():
            add_extra(self.group.extras, prefix + entry + BOUND_TO, extra_of(parameter))
        self._add_unread(prefix, contents.unread)
        if contents.may_hide_arrays:
            self._add_unread(prefix, hidden_arrays(container, children))

    def _add_tensors_of(self, prefix: str, unknown: Inert, depth: int) -> None:
        """An object of an unknown class is unchecked, but the tensors in it are digested, each object's once."""
        if id(unknown) in self._visited:
            return
        parts = unknown.parts().items()
        holders = {key: each for key, each in parts if holds_arrays(each, {id(unknown)}, 3 * MAX_DEPTH)}
        self.add_contents(prefix, unknown, Contents(holders), depth)

    def _add_unread(self, prefix: str, names: Iterable[str]) -> None:
        for name in names:
            if prefix + name not in self._names:
                add_extra(self.group.extras, prefix + name, UNREAD)


def flatten(root: object, label: str, bulk: Bulk = Bulk.NONE) -> Group:
    """Everything inside `root`, by its dotted path. A lone tensor is named ""."""
    walk = Walk(label, bulk=bulk)
    walk.add("", root, 0)
    return walk.finish()


def as_tensor(name: str, value: object) -> Tensor | None:
    """The value as a tensor, or None if it is no array."""
    return Walk(name).array(name, value)


# A model as weight checkers list it: its parameters and then its buffers, each object once.


def checker_entries(model: object) -> list[tuple[str, object]]:
    entries: dict[int, tuple[str, object]] = {}
    for method in ("named_parameters", "named_buffers"):
        for name, value in getattr(model, method, tuple)():
            entries.setdefault(id(value), (name, value))
    return list(entries.values())


def checker_group(entries: Sequence[tuple[str, object]], bulk: Bulk = Bulk.NONE) -> Group:
    """The entries keep their order, so they go into columns only if all can, and all lie on the host."""
    walk = Walk("The model")
    columns = _native.Columns()
    is_simple = bulk >= Bulk.LIVE and columns.extend(walk.intake, "", iter(entries), 0) is None
    if is_simple and not (columns.on_devices() or columns.repeats_a_name([])):
        return Group(aliases={}, columns=columns)
    for name, value in entries:
        walk.add(name, value, 1)
    walk.group.aliases = {}
    return walk.group
