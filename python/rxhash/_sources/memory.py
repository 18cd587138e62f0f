"""A model as weight checkers list it, and an iterable of names and tensors."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from .._errors import FormatError, WrongTypeError
from .._extras import Extra
from .._text import quoted
from .base import BytesTensor, Group, Refused, Source, Tensor
from .walk import PLAIN, Walk
from .walk import as_tensor as as_tensor
from .walk import flatten as flatten


def checker_entries(model: Any) -> list[tuple[str, Any]]:
    """A model as weight checkers list it: parameters and then buffers, each object once."""
    entries: dict[int, tuple[str, Any]] = {}
    for method in ("named_parameters", "named_buffers"):
        for name, value in getattr(model, method, tuple)():
            entries.setdefault(id(value), (name, value))
    return list(entries.values())


def checker_group(entries: Iterable[tuple[str, Any]]) -> Group:
    walk = Walk("The model")
    for name, value in entries:
        walk.add(name, value, 1)
    walk.group.aliases = {}
    return walk.group


class Pairs(Source):
    """An iterable of `(name, tensor)`. A sender may reuse a buffer as soon as it is asked for more."""

    rereadable = keeps_tensors = False
    #: Tensors up to this size are copied and set aside, so that many can share the lanes.
    SMALL = 256 << 10
    ENOUGH = 16 << 20

    def __init__(self, pairs: Iterable[Any]) -> None:
        super().__init__("the iterable")
        self._pairs, self._extras = pairs, dict[str, Extra]()
        self._buffers: list[Tensor] = []

    def _tensors(self) -> Iterator[Tensor]:
        names = set()
        for pair in self._pairs:
            if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)):
                raise WrongTypeError(
                    f"The iterable yields a {type(pair).__name__} where a (name, tensor) pair is due. "
                    "Pass pairs, as named_parameters() gives them, or a mapping."
                )
            inner = flatten(pair[1], "The iterable")
            if not inner.tensors or isinstance(pair[1], PLAIN):
                raise WrongTypeError(f"The iterable's {quoted(pair[0])} is no tensor. Yield only tensors.")
            self._extras |= {f"{pair[0]}.{name}": extra for name, extra in inner.extras.items()}
            for tensor in inner.buffers:
                tensor.name = f"{pair[0]}.{tensor.name}"
                self._buffers.append(tensor)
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
        yield Group(held, self._buffers, self._extras)
