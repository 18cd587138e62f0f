"""What a module must give to add a library whose live objects are read: a `Framework`."""

from __future__ import annotations

import contextlib
import functools
import sys
import types
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from .._base.extras import is_numpy_scalar
from .._tensor.base import Tensor
from .._tensor.pickled import PickledDict, PickledTensor

#: Values by their names or positions.
_Children: TypeAlias = Mapping[Any, object] | Sequence[object]


class Contents(NamedTuple):
    """What a container holds."""

    children: _Children
    #: Tensors that are compared, but are outside the digest.
    buffers: Mapping[str, object] = types.MappingProxyType({})
    #: The names of what it holds besides, which is reported as unchecked.
    unread: Sequence[str] = ()
    #: Whether its attributes may hold arrays that its children leave out.
    may_hide_arrays: bool = False
    #: The values of what is `unread`, for `whole=True`.
    attributes: Mapping[str, object] = types.MappingProxyType({})
    #: For each entry of an optimizer's state, the name of its parameter. No digest covers these.
    bindings: Mapping[str, str] = types.MappingProxyType({})


class ShardMemory:
    """The tensors that look whole, but lie in the memory of a live model's shard."""

    #: The `id` of each storage that holds any.
    storages: Collection[int] = ()

    def __contains__(self, tensor: Any) -> bool:
        return False


class Framework:
    """Each method returns None for a value that it does not know."""

    #: The commonest types of its tensors. A value of exactly such a type skips all other tests.
    tensor_types: tuple[type, ...] = ()
    #: False if `whole=True` takes its objects as pickle stores them, and not by their `contents`.
    serves_whole = True
    #: The dtypes in which the core can read such a value by itself, each with its name.
    simple_dtypes: Mapping[Any, str] = types.MappingProxyType({})
    #: For tensors that have storages, the attributes that mark one as a shard. None for arrays that export a buffer.
    marks: frozenset[str] | None = None

    def contents(self, value: Any) -> Contents | None:
        """What one of the library's own containers holds."""
        return None

    def contents_within(self, value: Any, root: object) -> Contents | None:
        """The same for what depends on other parts of the source, as an optimizer does on its model."""
        return None

    def tensor(self, name: str, value: Any) -> Tensor | None:
        return None

    def live_shards(self) -> ShardMemory:
        return ShardMemory()

    def unwrappers(self) -> Mapping[type, Callable[[Any], object]]:
        """For a type of shard, a function that gives its local tensor and tag (see `Bulk.SHARDS`), or else None."""
        return {}

    def batch(self, items: Sequence[Any]) -> object | None:
        """What to walk for a list that the user passed, if it is one of the library's batches or results."""
        return None

    def pytree(self, value: object) -> Contents | None:
        """What a class that users have registered with the library holds. This is asked last."""
        return None


def _key_name(key: object) -> object:
    """What a pytree's path entry stands for: an attribute's name, a key or an index."""
    return next((getattr(key, field) for field in ("name", "key", "idx") if hasattr(key, field)), key)


def pytree_node(children: Iterable[tuple[object, object]], context: object) -> Contents:
    """A node's children by their keys, and the static data beside them."""
    named = [(_key_name(key), child) for key, child in children]
    found: dict[object, object] = dict(named)
    if len(found) < len(named):
        found = dict(enumerate(child for _, child in named))
    return Contents(found if context is None else found | {"__context__": context})


# Finds arrays that hang on an object where no walk reads them, so that they can be named as unchecked.

#: Types that hold nothing further.
SCALARS: frozenset[type] = frozenset({str, int, float, bool, type(None)})


@functools.lru_cache(256)
def _slots(kind: type) -> dict[str, types.MemberDescriptorType]:
    found = {}
    for base in reversed(kind.__mro__):
        if "__slots__" in vars(base):
            for name, member in vars(base).items():
                if isinstance(member, types.MemberDescriptorType):
                    found[name] = member
    return found


def slots_of(value: object) -> dict[str, object]:
    """They are read without `getattr`, which runs a class's own code and so may raise."""
    found = {}
    kind: type = type(value)
    for name, slot in _slots(kind).items():
        with contextlib.suppress(AttributeError):  # The slot is empty.
            found[name] = slot.__get__(value)
    return found


def attributes_of(value: object) -> dict[str, object]:
    if isinstance(value, PickledDict | PickledTensor):
        return value.attributes
    return dict(getattr(value, "__dict__", {})) | slots_of(value)


#: A module has a dozen of these, all empty as a rule.
_HOOK_HOLDERS = frozenset({dict, OrderedDict, set})
_OPAQUE = (type, types.ModuleType, types.FunctionType)


@functools.lru_cache(256)
def _is_array_type(kind: type) -> bool:
    generator = getattr(sys.modules.get("torch"), "Generator", PickledTensor)
    return hasattr(kind, "__array__") or issubclass(kind, (PickledTensor, generator))


def arrays_in(value: object, seen: set[int], depth: int = 8) -> Iterator[object]:
    """The arrays that an attribute holds, apart from those whose `id` has been seen."""
    if type(value) in SCALARS or id(value) in seen or isinstance(value, _OPAQUE):
        return
    if _is_array_type(type(value)):  # type: ignore[arg-type]
        yield from () if is_numpy_scalar(value) else (value,)
        return
    seen.add(id(value))
    if isinstance(value, dict):
        inner: Iterable[object] = value.values()
    elif isinstance(value, (list, tuple, deque, set, frozenset)):
        inner = value
    elif isinstance(value, functools.partial):
        inner = (*value.args, *value.keywords.values())
    else:
        inner = attributes_of(value).values()
    for each in inner if depth else ():
        if type(each) not in SCALARS and (type(each) not in _HOOK_HOLDERS or each):
            yield from arrays_in(each, seen, depth - 1)


def holds_arrays(value: object, seen: set[int], depth: int = 8) -> bool:
    return next(arrays_in(value, seen, depth), None) is not None


#: An optimizer's parameters belong to its model. DeepSpeed and Megatron hang their own copies on a parameter.
_HELD_FOR_OTHERS = frozenset(
    {
        "param_groups",
        "_hp_mapping",
        "_z3_optimizer",
        "_zero_optimizer",
        "grad_accum",
        "main_grad",
        "main_param",
    }
)


def hidden_arrays(holder: object, walked: _Children) -> list[str]:
    """The names of the attributes that hold arrays which are not among what was walked."""
    attributes = {}
    for key, each in attributes_of(holder).items():
        is_for_others = key in _HELD_FOR_OTHERS or key.startswith("ds_") or hasattr(each, "param_groups")
        if type(each) not in SCALARS and not is_for_others:
            attributes[key] = each
    if not any(holds_arrays(each, set()) for each in attributes.values()):
        return []
    names, values = (walked, walked.values()) if isinstance(walked, Mapping) else ((), walked)
    seen = set(map(id, arrays_in(list(values), set())))
    return [key for key, each in attributes.items() if key not in names and holds_arrays(each, seen)]
