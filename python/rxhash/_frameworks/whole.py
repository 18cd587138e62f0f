"""The walk for `whole=True`, in which all that an object holds becomes a tensor, a value or an error.

docs/reference/digests.md defines the names and the texts that are made here, so neither may change.
"""

from __future__ import annotations

import copyreg
import dataclasses
import functools
import json
import re
import sys
import types
from collections import UserDict, deque
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

from .._base.extras import Extra, canonical_text, extra_of_text, is_numpy_scalar, uncovered
from .._base.libraries import is_instance
from .._base.text import first_line, masked_name
from .._errors import FormatError, WrongTypeError
from .._tensor.base import Refused, Tensor
from .._tensor.pickled import Inert, Named, PickledTensor, full_name
from .._tensor.source import Group
from .framework import SCALARS, Contents, attributes_of, hidden_arrays, slots_of
from .walk import MAX_DEPTH, MAX_REVISITS, Walk, without_credential

# Takes a live object apart as pickle would, so that it has the digest of its saved form.


def _named(value: Any) -> Named:
    name = full_name(value.__module__, value.__qualname__)
    found: object = functools.reduce(
        lambda holder, part: getattr(holder, part, None),
        value.__qualname__.split("."),
        sys.modules.get(value.__module__),
    )
    if not isinstance(value, type) and found is not value:
        raise TypeError("a lambda or a nested function has no name that stands for it")
    return Named(name)


def _reduced(value: Any) -> Inert | Named:
    """It raises whatever the object raises if it can't be pickled."""
    if isinstance(value, type | types.FunctionType):
        return _named(value)
    reducer = copyreg.dispatch_table.get(type(value))
    parts: Any = reducer(value) if reducer else value.__reduce_ex__(4)
    if isinstance(parts, str):
        return Named(full_name(getattr(value, "__module__", None) or type(value).__module__, parts))
    padded: Any = (*parts, None, None, None)
    maker, arguments, state, items, pairs = padded[:5]
    keywords = {}
    if getattr(maker, "__name__", "") == "__newobj__":
        maker, *arguments = arguments
    elif getattr(maker, "__name__", "") == "__newobj_ex__":
        maker, arguments, keywords = arguments
    return Inert(maker, tuple(arguments), keywords, state, list(items or ()), dict(pairs or ()))


#: A container of more plain values than this, such as a vocabulary, is one entry.
MAX_ITEMS = 256
#: A string key like this could be taken for a key of another type, or can't be stored.
_AMBIGUOUS = re.compile(
    r'(-?\d+|true|false|null|NaN|-?Infinity|-?\d+e[-+]\d+|)\Z|["<\[{]|.*[\ud800-\udfff]', re.S
)


class _Branch(NamedTuple):
    #: Each child, after the text of its key.
    children: list[tuple[str, _Node]]
    is_sequence: bool
    #: Whether it holds nothing but plain values, at any depth.
    is_plain: bool


class _Array(NamedTuple):
    value: object
    #: Arrays that were set on it, as quantisers keep their scales.
    attributes: _Branch | None


#: A plain value is its text, and what can't be covered is an `Extra` that says why.
_Node: TypeAlias = str | _Branch | _Array | Extra


class _Endless(Exception):
    """The object nests too deeply, or repeats its own parts too often."""


def _is_plain(node: _Node) -> bool:
    return isinstance(node, str) or (isinstance(node, _Branch) and node.is_plain)


def _text(node: Any) -> str:
    """The text of a plain value, which is compact JSON wherever JSON can hold the value."""
    if isinstance(node, str):
        return node
    if node.is_sequence:
        return f"[{','.join(_text(child) for _, child in node.children)}]"
    return (
        "{" + ",".join(f"{key}:{text}" for key, text in sorted((k, _text(v)) for k, v in node.children)) + "}"
    )


def _is_one_value(branch: _Branch) -> bool:
    children = branch.children
    is_flat = (branch.is_sequence or not children) and all(isinstance(child, str) for _, child in children)
    return branch.is_plain and (is_flat or len(children) > MAX_ITEMS)


def _part_of_name(key: str, child: _Node) -> str:
    """Dots in the names of arrays count as nesting, as they do in a state dict."""
    if not key.startswith('"'):
        return key
    bare: str = json.loads(key)
    return key if _AMBIGUOUS.match(bare) or ("." in bare and _is_plain(child)) else bare


def _is_leaf(value: object) -> bool:
    is_builtin = type(value) in SCALARS or type(value) in (complex, range, slice)
    is_path, is_dtype = is_instance(value, "pathlib", "PurePath"), is_instance(value, "numpy", "dtype")
    return is_builtin or is_path or is_dtype or is_numpy_scalar(value)


def _is_bytes_or_leaf(value: object) -> bool:
    return isinstance(value, bytes) or _is_leaf(value)


def _is_record(value: object) -> bool:
    """A pickle of a named tuple or a dataclass names its class, so the live one must do so too."""
    kind = type(value)
    if (
        isinstance(value, Mapping | PickledTensor)
        or hasattr(kind, "state_dict")
        or hasattr(kind, "__array__")
    ):
        return False
    return dataclasses.is_dataclass(kind) or (isinstance(value, tuple) and hasattr(kind, "_fields"))


def _is_own_array(value: object) -> bool:
    """Whether it is of a user's subclass of NumPy's array. NumPy's own keep only bookkeeping in attributes."""
    return is_instance(value, "numpy", "ndarray") and not type(value).__module__.startswith("numpy")


def _has_state_beside_items(value: Any) -> bool:
    """Such a subclass of a builtin counts as pickle stores it, because its items would leave something out."""
    kind = type(value)
    if isinstance(value, dict):  # Its other attributes count beside its items, live and in a file.
        return bool(slots_of(value))
    if isinstance(value, list | tuple | deque):
        names = attributes_of(value).keys()
        return bool(names) and bool(names - set(hidden_arrays(value, value)))
    if isinstance(value, UserDict):
        return bool(attributes_of(value).keys() - {"data", *value, *hidden_arrays(value, value)})
    if _is_own_array(value):  # NumPy pickles no attributes, so a class that wants them saved must see to it.
        array = sys.modules["numpy"].ndarray
        saves_itself = (
            kind.__reduce__ is not array.__reduce__ or kind.__reduce_ex__ is not array.__reduce_ex__
        )
        return saves_itself and bool(attributes_of(value))
    return isinstance(value, set | frozenset | bytes | bytearray) and bool(attributes_of(value))


def _array_attributes(value: object, walk: Walk) -> list[str]:
    """The names of the attributes that count beside an array's own values."""
    if _is_own_array(value):
        return list(attributes_of(value))
    if is_instance(value, "torch.distributed.tensor", "DTensor"):  # Its one attribute is this rank's shard.
        return []
    # The layers of bitsandbytes put what hangs on their weights into the state dict.
    is_subclass = is_instance(value, "torch", "Tensor") and not type(value).__module__.startswith(
        "bitsandbytes"
    )
    if isinstance(walk.tensor("", value), Refused):  # What hangs on a shard is only this rank's part of it.
        return []
    return hidden_arrays(value, ()) if is_subclass or walk.is_plain_tensor(value) else []


def _repeats_item(mapping: dict[Any, object], name: str, attribute: object) -> bool:
    """Many subclasses of `dict` keep each item as an attribute too."""
    if name not in mapping:
        return False
    item = mapping[name]
    if item is attribute:
        return True
    text = canonical_text(item)
    return text is not None and text == canonical_text(attribute)


def _attributes(value: object, contents: Contents) -> dict[str, object]:
    """What a container holds apart from its items."""
    found = dict(contents.attributes)
    if isinstance(value, dict) and not slots_of(value):
        own = {}
        for name, each in attributes_of(value).items():
            # In a state dict, `_metadata` only gives the versions of torch's classes.
            if name != "_metadata" and not _repeats_item(value, name, each):
                own[name] = each
        return own
    # A gradient scaler makes its tensors at its first step, from the numbers that its state has.
    if contents.may_hide_arrays and not is_instance(value, "torch.amp", "GradScaler"):
        found |= {name: attributes_of(value)[name] for name in hidden_arrays(value, contents.children)}
    return found


class _WholeWalk:
    def __init__(self, label: str) -> None:
        self._walk, self.group = Walk(label, for_whole=True), Group(aliases={})
        self._names: set[str] = set()
        #: The depth of each container that is being walked.
        self._open: dict[int, int] = {}
        self._visited: dict[int, object] = {}
        self._revisits = 0

    def node(self, value: object) -> _Node:
        if type(value) in SCALARS or _is_leaf(value):
            return canonical_text(value) or uncovered("it has no text")
        if isinstance(value, Named):
            return f"<name {value.name}>"
        if id(value) in self._open:
            return f"<cycle {len(self._open) - self._open[id(value)]}>"
        if len(self._open) > MAX_DEPTH or self._revisits > MAX_REVISITS:
            raise _Endless
        self._open[id(value)] = len(self._open)
        try:
            return self._composite(value)
        finally:
            del self._open[id(value)]

    def _composite(self, value: object) -> _Node:
        if isinstance(value, Inert):
            return self._branch(value, Contents(value.parts()))
        if _has_state_beside_items(value):
            return self._as_pickled(value)
        if isinstance(value, set | frozenset):
            self._count(value, len(value))
            items = [text for each in value if (text := self._key(each)) is not None]
            is_plain = len(items) == len(value)
            return (
                f"<set {','.join(sorted(items))}>"
                if is_plain
                else uncovered("it is a set of arrays or the like")
            )
        if not _is_record(value):
            if (contents := self._walk.contents(value)) is not None:
                return self._branch(value, contents)
            try:
                if self._walk.tensor("", value) is not None:
                    return self._array(value)
            except WrongTypeError:
                return uncovered(f"it is a {type(value).__name__}, a kind of array that rxhash can't read")
        return self._as_pickled(value)

    def _as_pickled(self, value: object) -> _Node:
        try:
            parts = _reduced(value)
        except Exception as error:  # It is the user's code, which may raise anything.
            return uncovered(f"it is a {type(value).__name__}, which can't be pickled ({first_line(error)})")
        return self.node(parts) if isinstance(parts, Named) else self._branch(value, Contents(parts.parts()))

    def _array(self, value: object) -> _Array:
        names = _array_attributes(value, self._walk)
        found = [(json.dumps(name), self.node(attributes_of(value)[name])) for name in names]
        return _Array(value, _Branch(found, is_sequence=False, is_plain=False) if found else None)

    def _key(self, key: object) -> str | None:
        if isinstance(key, bytes):
            return canonical_text(key)
        if type(key) is tuple and (text := canonical_text(key)) and all(map(_is_bytes_or_leaf, key)):
            return text
        return _text(node) if _is_plain(node := self.node(key)) else None

    def _count(self, container: object, size: int) -> None:
        self._revisits += size if id(container) in self._visited else 0
        self._visited[id(container)] = container

    def _attribute(self, value: object) -> _Node:
        """An attribute may lead anywhere, so a walk of it that doesn't end is an error that can be excluded."""
        revisits = self._revisits
        try:
            return self.node(value)
        except _Endless:
            self._revisits = revisits
            return uncovered(f"it is a {type(value).__name__} that nests too deeply")

    def _branch(self, value: object, contents: Contents) -> _Node:
        items = contents.children
        self._count(value, len(items))
        pairs = [
            *(items.items() if isinstance(items, Mapping) else enumerate(items)),
            *contents.buffers.items(),
        ]
        children = [(self._key(key), self.node(each)) for key, each in pairs]
        attributes = {} if type(value) in (list, tuple, dict) else _attributes(value, contents)
        children += [(self._key(key), self._attribute(each)) for key, each in attributes.items()]
        named = [(key, child) for key, child in children if key is not None]
        if len(named) < len(children):
            return uncovered("its keys are arrays or the like. For an optimizer's state, pass the optimizer")
        is_sequence = not isinstance(items, Mapping) and not attributes
        return _Branch(named, is_sequence, all(_is_plain(child) for _, child in named))

    def add(self, name: str, node: _Node) -> None:
        if isinstance(node, _Branch) and not _is_one_value(node):
            for key, child in node.children:
                self.add(f"{name}.{_part_of_name(key, child)}".removeprefix("" if name else "."), child)
            return
        if not isinstance(node, _Array) and masked_name(name) != name:
            self.group.extras[masked_name(name)] = uncovered("its name holds a credential")
        elif name in self._names:
            self.group.extras[masked_name(name)] = uncovered("two values flatten to this name")
        elif isinstance(node, _Array):
            tensor: Tensor | None = self._walk.tensor(name, node.value)
            assert tensor is not None, "it was a tensor a moment ago"
            self.group.tensors.append(without_credential(tensor, self._walk.label))
        else:
            self.group.extras[name] = node if isinstance(node, Extra) else extra_of_text(_text(node), name)
        self._names.add(name)
        if isinstance(node, _Array) and node.attributes:
            self.add(name, node.attributes)


def flatten_whole(root: object, label: str) -> Group:
    """Every tensor and value inside `root`. Tied tensors are listed under each of their names."""
    walk = _WholeWalk(label)
    try:
        walk.add("", walk.node(root))
    except _Endless:
        raise FormatError(
            f"{label}: it nests more than {MAX_DEPTH} levels deep, or repeats its own parts without end. "
            "Pass only the part that holds the state."
        ) from None
    return walk.group
