"""What a module must give to add a library whose live objects are read: a `Framework`."""

from __future__ import annotations

import types
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from .. import _native
from .._tensor.base import Tensor

#: Values by their names or positions.
Children: TypeAlias = Mapping[Any, object] | Sequence[object]


#: A tensor's span, its dtype, and whatever keeps its memory alive. A plain tuple is the quickest to make.
Contiguous: TypeAlias = tuple["_native.Span", str, object]


class Contents(NamedTuple):
    """What a container holds."""

    children: Children
    #: Tensors that are compared, but are outside the digest.
    buffers: Mapping[str, object] = types.MappingProxyType({})
    #: The names of what it holds besides, which is reported as unchecked.
    unread: Sequence[str] = ()
    #: Whether its attributes may hold arrays that its children leave out.
    may_hide_arrays: bool = False
    #: The values of what is `unread`, for `whole=True`.
    attributes: Mapping[str, object] = types.MappingProxyType({})


class Framework:
    """Each method returns None for a value that it does not know."""

    #: The commonest types of its tensors. A value of exactly such a type skips all other tests.
    tensor_types: tuple[type, ...] = ()

    def contiguous(self, value: Any) -> Contiguous | None:
        """The quick way to a value of one of `tensor_types`, if it needs no care of any kind."""
        return None

    def contents(self, value: Any) -> Contents | None:
        """What one of the library's own containers holds."""
        return None

    def tensor(self, name: str, value: Any) -> Tensor | None:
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
