"""Walks nested Python objects as their own libraries do, and names each value by its dotted path."""

from __future__ import annotations

import dataclasses
import functools
import sys
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

from .._errors import FormatError, WrongTypeError
from .._extras import UNREAD, extra_of, is_numpy_scalar
from .._text import first_line, quoted
from .base import BytesTensor, Group, Tensor, is_instance

MAX_DEPTH = 100
#: A small pickle can nest one list in itself so often that walking it would never end.
MAX_REVISITS = 200_000
PLAIN = (str, int, float, type(None), dict, list, tuple)
_SCALARS = frozenset({str, int, float, bool, type(None)})

Children: TypeAlias = Mapping[Any, Any] | list[Any] | tuple[Any, ...] | deque[Any]


def as_tensor(name: str, value: Any) -> Tensor | None:
    """The value as a tensor, or None if it is no array."""
    if isinstance(value, (*PLAIN, type)):
        return None
    if "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor):
        from .torch_tensors import from_torch

        return from_torch(name, value)
    if not hasattr(type(value), "__array__"):
        try:
            value = memoryview(value)
        except TypeError:
            if hasattr(value, "shape") and hasattr(value, "dtype"):
                raise WrongTypeError(
                    f"{quoted(name)} is a {type(value).__name__}, a kind of array that rxhash can't read. "
                    "Convert it to a NumPy array or a torch tensor."
                ) from None
            return None
        if value.format in ("B", "c") and value.ndim == 1 and value.contiguous:
            return BytesTensor(name, "U8", (value.nbytes,), value, from_numpy=True)
    from .arrays import from_array

    return from_array(name, value)


def _attributes(value: object) -> dict[str, Any]:
    return dict(getattr(value, "__dict__", {}))


def _random_state(value: Any) -> Children | None:
    """The state of a generator of random numbers."""
    if is_instance(value, "torch", "Generator"):
        return {"state": value.get_state()}
    if is_instance(value, "numpy.random", "RandomState"):
        return dict(value.get_state(legacy=False))
    if is_instance(value, "numpy.random", "Generator") or is_instance(value, "numpy.random", "BitGenerator"):
        return dict(getattr(value, "bit_generator", value).state)
    if is_instance(value, "random", "Random") and not is_instance(value, "random", "SystemRandom"):
        return {"state": value.getstate()}
    if is_instance(value, "jax", "Array") and str(value.dtype).startswith("key<"):
        return {"key": sys.modules["jax"].random.key_data(value), "kind": str(value.dtype)}
    return None


def _key_name(key: object) -> object:
    """What a pytree's path entry stands for: an attribute's name, a key or an index."""
    return next((getattr(key, field) for field in ("name", "key", "idx") if hasattr(key, field)), key)


def _with_context(children: Iterable[tuple[Any, Any]], context: object) -> Children:
    named = [(_key_name(key), child) for key, child in children]
    found = dict(named) if len(dict(named)) == len(named) else dict(enumerate(child for _, child in named))
    return found if context is None else found | {"__context__": context}


def _pytree_children(value: object) -> Children | None:
    """The children of a node that is registered with torch or JAX, and the static data beside them."""
    if node := getattr(sys.modules.get("torch.utils._pytree"), "SUPPORTED_NODES", {}).get(type(value)):
        if node.flatten_with_keys_fn:
            return _with_context(*node.flatten_with_keys_fn(value))
        children, context = node.flatten_fn(value)
        return _with_context(enumerate(children), context)
    if trees := sys.modules.get("jax.tree_util"):
        leaves, structure = trees.tree_flatten_with_path(value, is_leaf=lambda each: each is not value)
        if node := structure.node_data():
            return _with_context(((path[0], child) for path, child in leaves), node[1])
    return None


def _has_state_dict(value: object) -> bool:
    return callable(getattr(type(value), "state_dict", None))


def _children(value: Any) -> Children | None:
    """What a container holds, or None if the value is no container."""
    if isinstance(value, Mapping | list | tuple | deque):
        return value
    if type(value) in _SCALARS or isinstance(value, type):
        return None
    if "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor):
        from .torch_tensors import inner_tensors

        return inner_tensors(value)
    if (state := _random_state(value)) is not None:
        return state
    if hasattr(type(value), "__array__"):
        return None
    if dataclasses.is_dataclass(value):
        fields = (field.name for field in dataclasses.fields(value) if hasattr(value, field.name))
        return {name: getattr(value, name) for name in fields} | _attributes(value)
    if isinstance(value, types.SimpleNamespace) or is_instance(value, "argparse", "Namespace"):
        return _attributes(value)
    return _pytree_children(value)


def is_container(value: object) -> bool:
    return _has_state_dict(value) or _children(value) is not None


def arrays_in(value: object, seen: set[int], depth: int = 8) -> Iterator[object]:
    """The arrays that an attribute holds, apart from those whose `id` has been seen."""
    if type(value) in _SCALARS or id(value) in seen or isinstance(value, type | types.ModuleType):
        return
    if hasattr(type(value), "__array__") or is_instance(value, "torch", "Generator"):
        yield from () if is_numpy_scalar(value) else (value,)
        return
    seen.add(id(value))
    if isinstance(value, dict):
        inner: Iterable[object] = value.values()
    elif isinstance(value, list | tuple | deque | set | frozenset):
        inner = value
    elif isinstance(value, functools.partial):
        inner = (*value.args, *value.keywords.values())
    elif dataclasses.is_dataclass(value):
        inner = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    else:
        inner = () if isinstance(value, types.FunctionType) else _attributes(value).values()
    for each in inner if depth else ():
        yield from arrays_in(each, seen, depth - 1)


class Walk:
    """One walk, which gathers what it finds in `group`."""

    def __init__(self, label: str) -> None:
        self.label, self.group = label, Group([])
        self._names: set[str] = set()
        self._visited: dict[int, object] = {}
        self._revisits = 0
        #: The commonest types, which skip the general tests.
        self._readers: dict[type, Callable[[str, Any], Tensor]] = {}
        if "numpy" in sys.modules:
            from .arrays import from_array

            self._readers[sys.modules["numpy"].ndarray] = from_array
        if "torch" in sys.modules:
            from . import torch_tensors

            self._readers |= dict.fromkeys(torch_tensors.PLAIN, torch_tensors.from_torch)

    def add(self, name: str, value: Any, depth: int) -> None:
        tensor: Tensor | None
        prefix = f"{name}." if depth else ""
        if reader := self._readers.get(type(value)):
            tensor = reader(name, value)
            if getattr(value, "__dict__", None):  # Quantisation libraries keep their scales there.
                self._add_attributes(prefix, value, ())
        elif is_instance(value, "torch.nn", "Module"):
            return self._add_module(prefix, value, depth + 1)
        elif _has_state_dict(value) and not isinstance(value, Mapping | list | tuple):
            return self._add_stateful(name, value, depth)
        elif (children := _children(value)) is not None and (len(children) or not depth):
            self._add_children(prefix, value, children, depth + 1)
            return self._add_attributes(prefix, value, children) if children is value else None
        elif children is not None:
            tensor, value = None, {} if isinstance(children, Mapping) else []
        else:
            tensor = None if depth and is_numpy_scalar(value) else as_tensor(name, value)
        if name in self._names:
            raise FormatError(f"{self.label}: two values flatten to the name {quoted(name)}. Rename one.")
        self._names.add(name)
        if tensor is None:
            self.group.extras[name] = extra_of(value)
        else:
            self.group.tensors.append(tensor)
        return None

    def _add_children(self, prefix: str, container: object, children: Children, depth: int) -> None:
        self._revisits += len(children) if id(container) in self._visited else 0
        self._visited[id(container)] = container
        if depth > MAX_DEPTH or self._revisits > MAX_REVISITS:
            raise FormatError(
                f"{self.label}: at {quoted(prefix)} it nests more than {MAX_DEPTH} levels deep, or "
                "repeats its own parts without end. Pass only the part that holds the tensors."
            )
        for key, value in children.items() if isinstance(children, Mapping) else enumerate(children):
            self.add(f"{prefix}{key}", value, depth)

    def add_unread(self, names: Iterable[str]) -> None:
        self.group.extras |= {name: UNREAD for name in names if name not in self._names}

    def _add_module(self, prefix: str, module: Any, depth: int) -> None:
        from .torch_modules import contents_of

        contents = contents_of(module)
        self._add_children(prefix, module, contents.saved, depth)
        unsaved = {prefix + name: value for name, value in contents.unsaved.items()}
        self.group.buffers += flatten(unsaved, self.label).tensors
        self.add_unread(prefix + name for name in contents.unread)

    def _add_stateful(self, name: str, value: Any, depth: int) -> None:
        """An optimizer, a scheduler, a scaler or anything else that can say what its state is."""
        try:
            state = value.state_dict()
        except Exception as error:  # It is the user's code, which may raise anything.
            raise FormatError(
                f"{self.label}: the state_dict() of {quoted(name or type(value).__name__)} failed "
                f"({first_line(error)}). Pass its state yourself."
            ) from error
        if not isinstance(state, Mapping):
            state = {"state_dict": state}
        prefix = f"{name}." if depth else ""
        self._add_children(prefix, value, state, depth + 1)
        self._add_attributes(prefix, value, state)

    def _add_attributes(self, prefix: str, holder: object, walked: Children) -> None:
        """Name the attributes that hold arrays which are not among what was walked."""
        # An optimizer's parameters belong to its model, and so do those of whatever wraps an optimizer.
        attributes = {
            key: each
            for key, each in _attributes(holder).items()
            if type(each) not in _SCALARS and key != "param_groups" and not hasattr(each, "param_groups")
        }
        if attributes:
            seen = set(
                map(id, arrays_in(list(walked.values() if isinstance(walked, Mapping) else walked), set()))
            )
            self.add_unread(
                prefix + key
                for key, each in attributes.items()
                if not (isinstance(walked, Mapping) and key in walked)
                and next(arrays_in(each, seen), None) is not None
            )


def flatten(root: object, label: str) -> Group:
    """Everything inside `root`, by its dotted path. A lone tensor is named ""."""
    walk = Walk(label)
    walk.add("", root, 0)
    return walk.group
