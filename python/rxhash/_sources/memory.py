"""Python objects as sources: a lone tensor, a mapping, or an iterable of names and tensors."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from .._errors import FormatError, WrongTypeError
from .._plain import json_digest
from .._text import quoted
from .base import BytesTensor, Group, Source, Tensor

MAX_DEPTH = 100
#: A small pickle can nest one list in itself so often that walking it would never end.
MAX_REVISITS = 200_000
_PLAIN = (str, int, float, type(None), dict, list, tuple)


def as_tensor(name: str, value: object) -> Tensor | None:
    """The value as a tensor, or None if it is no array."""
    if isinstance(value, _PLAIN):
        return None
    if not hasattr(type(value), "__array__"):
        try:
            value = memoryview(value)  # type: ignore[arg-type]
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


def _is_numpy_scalar(value: object) -> bool:
    return "numpy" in sys.modules and isinstance(value, sys.modules["numpy"].generic)


def extra_digest(value: Any) -> str | None:
    with contextlib.suppress(FormatError):
        return json_digest(value.item() if _is_numpy_scalar(value) else value)
    return None


def flatten(root: Mapping[Any, Any] | list[Any] | tuple[Any, ...], label: str) -> Group:
    """Name each value inside nested mappings and lists by its dotted path."""
    group, names = Group([]), set()
    visited: dict[int, object] = {}
    revisits = 0

    def walk(prefix: str, container: Any, depth: int) -> None:
        nonlocal revisits
        revisits += len(container) if id(container) in visited else 0
        visited[id(container)] = container
        if depth > MAX_DEPTH or revisits > MAX_REVISITS:
            raise FormatError(
                f"{label}: at {quoted(prefix)} it nests more than {MAX_DEPTH} levels deep, or repeats its "
                "own parts without end. Pass only the part that holds the tensors."
            )
        for key, value in container.items() if isinstance(container, Mapping) else enumerate(container):
            name = f"{prefix}{key}"
            tensor = None if _is_numpy_scalar(value) else as_tensor(name, value)
            if tensor is None and isinstance(value, Mapping | list | tuple) and len(value):
                walk(f"{name}.", value, depth + 1)
                continue
            if name in names:
                raise FormatError(f"{label}: two values flatten to the name {quoted(name)}. Rename one.")
            names.add(name)
            if tensor is None:
                group.extras[name] = extra_digest(value)
            else:
                group.tensors.append(tensor)

    walk("", root, 1)
    return group


class Pairs(Source):
    """An iterable of `(name, tensor)`. A sender may reuse a buffer as soon as it is asked for more."""

    rereadable = False
    #: Tensors up to this size are copied and set aside, so that many can share the lanes.
    SMALL = 256 << 10
    ENOUGH = 16 << 20

    def __init__(self, pairs: Iterable[Any]) -> None:
        super().__init__("the iterable")
        self._pairs = pairs

    def groups(self) -> Iterator[Group]:
        names, held, size = set(), list[Tensor](), 0
        for pair in self._pairs:
            is_pair = isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)
            tensor = as_tensor(*pair) if is_pair else None
            if tensor is None:
                what = (
                    f"a {type(pair[1]).__name__} named {quoted(pair[0])}" if is_pair else type(pair).__name__
                )
                raise WrongTypeError(
                    f"The iterable yields {what} where a (name, tensor) pair is due. "
                    "Pass pairs, as named_parameters() gives them, or a mapping."
                )
            if tensor.name in names:
                raise FormatError(f"The iterable yields the name {quoted(tensor.name)} twice. Rename one.")
            names.add(tensor.name)
            if tensor.nbytes > self.SMALL:
                yield Group([tensor])
                continue
            data = memoryview(bytes(tensor.read(0, tensor.nbytes)))
            held.append(BytesTensor(tensor.name, tensor.dtype, tensor.shape, data, tensor.from_numpy))
            size += tensor.nbytes
            if size >= self.ENOUGH:
                yield Group(held)
                held, size = [], 0
        yield Group(held)
