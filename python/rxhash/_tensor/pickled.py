"""What a pickle holds, as plain data. The formats make these, and the walks name what is in them."""

from __future__ import annotations

import dataclasses
from typing import Any

from .base import Tensor

#: Modules that have moved, so that equal content has one name under all versions.
_MOVED = {"numpy.core": "numpy._core", "pathlib._local": "pathlib", "torch.tensor": "torch._tensor"}


def full_name(module: str, name: str) -> str:
    for old, new in _MOVED.items():
        if f"{module}.".startswith(f"{old}."):
            module = new + module.removeprefix(old)
    return f"{module}.{name}"


@dataclasses.dataclass(frozen=True)
class Named:
    """A class, function or constant that a pickle refers to. It is never imported."""

    name: str


@dataclasses.dataclass(eq=False, repr=False)
class Inert:
    """An object of a class that rxhash doesn't know, as the data from which pickle would rebuild it."""

    maker: object
    arguments: tuple[Any, ...] = ()
    keywords: dict[str, Any] = dataclasses.field(default_factory=dict)
    state: Any = None
    #: What was appended to it, and what was set in it by key.
    items: list[Any] = dataclasses.field(default_factory=list)
    pairs: dict[Any, Any] = dataclasses.field(default_factory=dict)

    def parts(self) -> dict[Any, object]:
        """Its attributes under their own names, and the rest under names that no attribute has."""
        rest = {
            "__args__": self.arguments,
            "__kwargs__": self.keywords,
            "__items__": self.items,
            "__pairs__": self.pairs,
        }
        parts: dict[Any, object] = {"__class__": self.maker} | {
            key: each for key, each in rest.items() if each
        }
        if isinstance(self.state, dict) and self.state.keys().isdisjoint(("__class__", "__state__", *rest)):
            return parts | self.state
        return parts if self.state is None else parts | {"__state__": self.state}


@dataclasses.dataclass(eq=False, repr=False)
class PickledTensor:
    """A tensor that has no name yet, with the attributes that were set on it."""

    tensor: Tensor
    attributes: dict[str, object] = dataclasses.field(default_factory=dict)


class PickledDict(dict[Any, Any]):
    """Any subclass of `dict`. Its attributes are kept apart, so that none can replace a method."""

    def __init__(self) -> None:
        super().__init__()
        self.attributes: dict[str, object] = {}
