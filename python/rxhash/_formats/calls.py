"""Reads any pickle as a record of the calls that it asks for. None of them is made, and nothing is imported."""

from __future__ import annotations

import _compat_pickle
import functools
import io
import pickle
from collections.abc import Iterable
from typing import Any, ClassVar

from .._tensor.pickled import full_name

#: The kinds of the calls that have no name: a reference to data outside the pickle, and a call of an object.
PERSISTENT, OF_OBJECT = "<persistent>", "<call>"


class Call:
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
def stand_in(name: str) -> type[Call]:
    """Files can share these, because a pickle's ways to change an object all fail on the class itself."""
    return type("Call", (Call,), {"kind": name})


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
