"""Python objects as sources: a lone tensor, a mapping, or an iterable of names and tensors."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from .._errors import FormatError, WrongTypeError
from .._plain import json_digest
from .._text import quoted
from .base import BytesTensor, Group, Refused, Source, Tensor

MAX_DEPTH = 100
#: A small pickle can nest one list in itself so often that walking it would never end.
MAX_REVISITS = 200_000
_PLAIN = (str, int, float, type(None), dict, list, tuple)


def as_tensor(name: str, value: object) -> Tensor | None:
    """The value as a tensor, or None if it is no array."""
    if isinstance(value, _PLAIN):
        return None
    if "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor):
        from .torch_tensors import from_torch

        return from_torch(name, value)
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


class _Flattener:
    def __init__(self, label: str) -> None:
        self.label, self.group = label, Group([])
        self.names: set[str] = set()
        self.visited: dict[int, object] = {}
        self.revisits = 0
        self.torch: Any = None
        #: The commonest types, which skip the general tests.
        self.readers: dict[type, Callable[[str, Any], Tensor]] = {}
        if "numpy" in sys.modules:
            from .arrays import from_array

            self.readers[sys.modules["numpy"].ndarray] = from_array
        if "torch" in sys.modules:
            from . import torch_tensors

            self.torch = torch_tensors
            self.readers |= dict.fromkeys(torch_tensors.PLAIN, torch_tensors.from_torch)

    def add(self, name: str, value: Any, depth: int) -> None:
        tensor: Tensor | None
        if reader := self.readers.get(type(value)):
            tensor = reader(name, value)
        else:
            value = self.torch.unwrapped(value) if self.torch else value
            if isinstance(value, Mapping | list | tuple) and (len(value) or not depth):
                self.walk(f"{name}." if depth else "", value, depth + 1)
                return
            tensor = None if depth and _is_numpy_scalar(value) else as_tensor(name, value)
        if name in self.names:
            raise FormatError(f"{self.label}: two values flatten to the name {quoted(name)}. Rename one.")
        self.names.add(name)
        if tensor is None:
            self.group.extras[name] = extra_digest(value)
        else:
            self.group.tensors.append(tensor)

    def walk(self, prefix: str, container: Any, depth: int) -> None:
        self.revisits += len(container) if id(container) in self.visited else 0
        self.visited[id(container)] = container
        if depth > MAX_DEPTH or self.revisits > MAX_REVISITS:
            raise FormatError(
                f"{self.label}: at {quoted(prefix)} it nests more than {MAX_DEPTH} levels deep, or "
                "repeats its "
                "own parts without end. Pass only the part that holds the tensors."
            )
        for key, value in container.items() if isinstance(container, Mapping) else enumerate(container):
            self.add(f"{prefix}{key}", value, depth)


def flatten(root: Any, label: str) -> Group:
    """Name each value inside nested mappings and lists by its dotted path. A lone tensor is named ""."""
    flattener = _Flattener(label)
    flattener.add("", root, 0)
    return flattener.group


def checker_entries(model: Any) -> list[tuple[str, Any]]:
    """A model as weight checkers list it: parameters and then buffers, each object once."""
    entries: dict[int, tuple[str, Any]] = {}
    for method in ("named_parameters", "named_buffers"):
        for name, value in getattr(model, method, tuple)():
            entries.setdefault(id(value), (name, value))
    return list(entries.values())


def checker_group(entries: Iterable[tuple[str, Any]]) -> Group:
    flattener = _Flattener("The model")
    for name, value in entries:
        flattener.add(name, value, 1)
    flattener.group.finds_ties = False
    return flattener.group


class Pairs(Source):
    """An iterable of `(name, tensor)`. A sender may reuse a buffer as soon as it is asked for more."""

    rereadable = keeps_tensors = False
    #: Tensors up to this size are copied and set aside, so that many can share the lanes.
    SMALL = 256 << 10
    ENOUGH = 16 << 20

    def __init__(self, pairs: Iterable[Any]) -> None:
        super().__init__("the iterable")
        self._pairs = pairs

    def _tensors(self) -> Iterator[Tensor]:
        names = set()
        for pair in self._pairs:
            if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)):
                raise WrongTypeError(
                    f"The iterable yields a {type(pair).__name__} where a (name, tensor) pair is due. "
                    "Pass pairs, as named_parameters() gives them, or a mapping."
                )
            inner = flatten(pair[1], "The iterable")
            if not inner.tensors or isinstance(pair[1], _PLAIN):
                raise WrongTypeError(f"The iterable's {quoted(pair[0])} is no tensor. Yield only tensors.")
            for tensor in inner.tensors:
                tensor.name = f"{pair[0]}.{tensor.name}" if tensor.name else pair[0]
                if tensor.name in names:
                    raise FormatError(
                        f"The iterable yields the name {quoted(tensor.name)} twice. Rename one."
                    )
                names.add(tensor.name)
                yield tensor

    def groups(self) -> Iterator[Group]:
        held, size = list[Tensor](), 0
        for tensor in self._tensors():
            if tensor.nbytes > self.SMALL or isinstance(tensor, Refused):
                yield Group([tensor])
                continue
            data = memoryview(bytes(tensor.read(0, tensor.nbytes)))
            held.append(BytesTensor(tensor.name, tensor.dtype, tensor.shape, data, tensor.from_numpy))
            size += tensor.nbytes
            if size >= self.ENOUGH:
                yield Group(held)
                held, size = [], 0
        yield Group(held)
