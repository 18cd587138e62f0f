"""Reads any pickle as a record of the calls that it asks for, and turns the calls that are known into values."""

from __future__ import annotations

import _compat_pickle
import contextlib
import functools
import io
import pathlib
import pickle
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar, TypeAlias

from ..._tensor.pickled import Inert, Named, PickledDict, PickledSize, full_name

# Reads any pickle as a record of the calls that it asks for. None of them is made, and nothing is imported.

#: The kinds of the calls that have no name: a reference to data outside the pickle, and a call of an object.
PERSISTENT, OF_OBJECT = "<persistent>", "<call>"


class _Call:
    """Each class or function that a pickle names becomes a subclass, whose instances keep what they are given."""

    kind: ClassVar[str]
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    state: Any
    items: list[Any]
    pairs: list[tuple[Any, Any]]

    def __new__(cls, /, *arguments: Any, **keywords: Any) -> Any:
        if cls.kind == "builtins.getattr" and list(map(type, arguments)) == [type, str]:
            # Before protocol 4, this is how a pickle names a class inside a class.
            return stand_in(f"{arguments[0].kind}.{arguments[1]}")
        self = super().__new__(cls)
        self.arguments, self.keywords, self.state, self.items, self.pairs = arguments, keywords, None, [], []
        return self

    def __call__(self, *arguments: Any) -> Any:
        return stand_in(OF_OBJECT)(self, *arguments)

    def __setstate__(self, state: Any) -> None:
        if self.state is not None:
            raise pickle.UnpicklingError("it gives one object two states")
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.pairs.append((key, value))

    def extend(self, items: Iterable[Any]) -> None:
        self.items.extend(items)


@functools.lru_cache(256)
def stand_in(name: str) -> type[_Call]:
    """Files can share these, because a pickle's ways to change an object all fail on the class itself."""
    return type("Call", (_Call,), {"kind": name})


class _RecordingUnpickler(pickle.Unpickler):
    def __init__(self, data: bytes) -> None:
        super().__init__(io.BytesIO(data), encoding="utf-8")
        self.references: list[Any] = []

    def find_class(self, module: str, name: str) -> Any:
        # Protocol 2 writes the names that Python 2 had.
        renamed = _compat_pickle.NAME_MAPPING.get((module, name))
        return stand_in(full_name(*renamed or (_compat_pickle.IMPORT_MAPPING.get(module, module), name)))

    def persistent_load(self, key: Any) -> Any:
        if key[0] == "module":  # torch's old format stores a module's source code beside its class.
            return key[1]
        self.references.append(key)
        return stand_in(PERSISTENT)(key)


def calls_in(data: bytes) -> tuple[Any, list[Any]]:
    """What a pickle holds, and its references to data outside it. The caller has checked its claims."""
    unpickler = _RecordingUnpickler(data)
    return unpickler.load(), unpickler.references


# Turns a pickle's calls into values. A call that is in none of the tables stays inert data.

#: Gives the value that a call stands for. It is shown the call with its parts already rebuilt.
Builder: TypeAlias = Callable[[Inert], object]
#: What a builder raises for a call that is not in the form that it knows.
_UNEXPECTED = (TypeError, ValueError, LookupError, AttributeError, OverflowError)
_DICTS = ("collections.OrderedDict", "collections.defaultdict", "collections.Counter")
_NAMESPACES = ("argparse.Namespace", "types.SimpleNamespace")


def _bytes(call: Inert) -> bytes:
    match call.arguments:
        case ():
            return b""
        case (bytes(data),):
            return data
        case (str(text), "latin1" | "latin-1"):
            return text.encode("latin-1")
    raise ValueError("these are no plain bytes")


def _of_arguments(make: Callable[..., object]) -> Builder:
    def build(call: Inert) -> object:
        if call.parts().keys() - {"__class__", "__args__"}:
            raise ValueError("it holds more than its arguments")
        return make(*call.arguments)

    return build


def _listed(items: object = ()) -> tuple[object, ...]:
    """A `range` could stand for any number of items, so only a list or a tuple is taken."""
    if not isinstance(items, list | tuple):
        raise TypeError("its items are not listed")
    return tuple(items)


_SET = _of_arguments(lambda *items: frozenset(_listed(*items)))
PYTHON: dict[str, Builder] = {
    "_codecs.encode": _bytes,
    "builtins.bytes": _bytes,
    "builtins.bytearray": _bytes,
    "builtins.set": _SET,
    "builtins.frozenset": _SET,
    "builtins.complex": _of_arguments(complex),
    "builtins.range": _of_arguments(range),
    "builtins.slice": _of_arguments(slice),
    "collections.deque": lambda call: [*_listed(*call.arguments[:1]), *call.items],
    "random.Random": lambda call: {"state": call.state},
    "torch.Size": _of_arguments(lambda *sizes: PickledSize(_listed(*sizes))),
    **{f"pathlib.{kind}Path": _of_arguments(pathlib.PurePosixPath) for kind in ("", "Posix", "PurePosix")},
    **{f"pathlib.{kind}Path": _of_arguments(pathlib.PureWindowsPath) for kind in ("Windows", "PureWindows")},
}


def _is_mapping(call: _Call) -> bool:
    if call.items or call.keywords or not isinstance(call.state, dict | None):
        return False
    if call.kind in _DICTS:
        return True
    # An empty subclass of dict looks like any other object, so Lightning's is known by its name.
    is_known = call.kind in _NAMESPACES or call.kind.endswith(".AttributeDict")
    return not call.arguments and (is_known or bool(call.pairs))


class Rebuilder:
    def __init__(self, lenient: Mapping[str, Builder], strict: Mapping[str, Builder]) -> None:
        """A call that a `lenient` builder doesn't understand stays inert. With a `strict` one it is an error."""
        self._lenient, self._strict = lenient, strict
        self._done: dict[int, Any] = {}

    def value(self, raw: Any) -> Any:
        if isinstance(raw, str | int | float | bytes | None):
            return raw
        if id(raw) not in self._done:
            self._done[id(raw)] = self._rebuild(raw)
        return self._done[id(raw)]

    def _rebuild(self, raw: Any) -> object:
        if isinstance(raw, type) and issubclass(raw, _Call):
            return Named(raw.kind)
        if isinstance(raw, _Call):
            return self._mapping(raw) if _is_mapping(raw) else self._object(raw)
        # A container is noted before it is filled, since it may hold itself.
        if isinstance(raw, list):
            items = self._done[id(raw)] = list[object]()
            items += map(self.value, raw)
            return items
        if isinstance(raw, dict):
            entries = self._done[id(raw)] = dict[object, object]()
            entries.update((self.value(key), self.value(each)) for key, each in raw.items())
            return entries
        if isinstance(raw, tuple | set | frozenset):
            return type(raw)(map(self.value, raw))
        return bytes(raw)  # Protocol 5 has buffers of its own.

    def _mapping(self, call: _Call) -> PickledDict:
        mapping = self._done[id(call)] = PickledDict()
        if call.arguments and call.kind != "collections.defaultdict":
            mapping.update(self.value(call.arguments[0]))
        mapping.update((self.value(key), self.value(each)) for key, each in call.pairs)
        (mapping if call.kind in _NAMESPACES else mapping.attributes).update(self.value(call.state) or {})
        return mapping

    def _object(self, call: _Call) -> object:
        inert = self._done[id(call)] = Inert(Named(call.kind))
        inert.arguments, inert.keywords = tuple(map(self.value, call.arguments)), self.value(call.keywords)
        inert.state, inert.items = self.value(call.state), self.value(call.items)
        inert.pairs = {self.value(key): self.value(each) for key, each in call.pairs}
        if build := self._strict.get(call.kind):
            return build(inert)
        if build := self._lenient.get(call.kind):
            with contextlib.suppress(*_UNEXPECTED):
                return build(inert)
        return inert
