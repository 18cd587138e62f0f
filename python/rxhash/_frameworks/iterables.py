"""An iterable of tensors, with or without their names, as a weight sync or `model.parameters()` gives it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeGuard

from .._base.extras import is_numpy_scalar
from .._base.text import quoted
from .._errors import FormatError, WrongTypeError
from .._tensor.base import Refused
from .._tensor.source import Group, Source
from .._tensor.stored import BytesTensor
from .walk import Walk, as_tensor

#: Tensors up to this size are copied and set aside, so that many can share the lanes.
SMALL = 256 << 10
#: How much is set aside before it is hashed.
ENOUGH = 16 << 20


def _is_pair(item: object) -> TypeGuard[Sequence[Any]]:
    return isinstance(item, tuple | list) and len(item) == 2 and isinstance(item[0], str)


class IterableSource(Source):
    """Each tensor is read before the next is asked for, so a sender may reuse its buffer."""

    rereadable = keeps_tensors = False

    def __init__(self, items: Iterable[object]) -> None:
        super().__init__("the iterable")
        self._items = items

    def _named(self) -> Iterator[tuple[str, object]]:
        has_names = None
        for position, item in enumerate(self._items):
            has_names = _is_pair(item) if has_names is None else has_names
            if has_names and _is_pair(item):
                yield item[0], item[1]
            elif not has_names and as_tensor(str(position), item):
                yield str(position), item
            else:
                raise WrongTypeError(
                    f"The iterable yields a {type(item).__name__} at position {position}. Yield only "
                    "(name, tensor) pairs, as named_parameters() does, or only tensors."
                )

    def groups(self, in_bulk: bool = False) -> Iterator[Group]:
        names, held, size = set[str](), Group(), 0
        for name, value in self._named():
            walk = Walk("The iterable")
            walk.add(name, value, int(not is_numpy_scalar(value)))
            if not walk.group.tensors or isinstance(value, dict | list | tuple):
                raise WrongTypeError(f"The iterable's {quoted(name)} is no tensor. Yield only tensors.")
            held.extend(Group([], walk.group.buffers, walk.group.extras))
            for tensor in walk.group.tensors:
                if tensor.name in names:
                    raise FormatError(
                        f"The iterable yields the name {quoted(tensor.name)} twice. Rename one."
                    )
                names.add(tensor.name)
                if tensor.nbytes > SMALL or isinstance(tensor, Refused):
                    yield Group([tensor])
                    continue
                data = memoryview(bytes(tensor.read(0, tensor.nbytes)))
                held.tensors.append(
                    BytesTensor(tensor.name, tensor.dtype, tensor.shape, data, tensor.from_numpy)
                )
                size += tensor.nbytes
            if size >= ENOUGH:
                yield held
                held, size = Group(), 0
        yield held
