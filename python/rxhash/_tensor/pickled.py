"""What a pickle holds, as plain data. The formats make these, and the walks name what is in them."""

from __future__ import annotations

import dataclasses
import re
from typing import Any

from .._base.dtypes import FROM_LIBRARY, RAW_TORCH
from .._base.extras import canonical_text
from .base import Tensor

#: Modules that have moved, so that equal content has one name under all versions.
_MOVED = {"numpy.core": "numpy._core", "pathlib._local": "pathlib", "torch.tensor": "torch._tensor"}
#: A pickle doesn't say what a name stands for, so only these constants and classes are understood.
_CONSTANT = "|".join(
    [
        *FROM_LIBRARY,
        *map(str.lower, RAW_TORCH),
        r"qu?int\d+(x\d)?|per_(tensor|channel)_(affine|symmetric|affine_float_qparams)",
        r"strided|sparse_(coo|csr|csc|bsr|bsc)|_mkldnn|jagged|(contiguous|preserve)_format|channels_last(_3d)?",
    ]
)
_CLASS = (
    r"torch(\.cuda)?(\.sparse)?\.([A-Z]\w+)?Tensor|torch\.(Size|device|nn\.parameter\.Parameter)"
    r"|torch\.storage\.(Typed|Untyped)Storage|collections\.(OrderedDict|Counter)|builtins\.(set|complex|bytearray)"
)


def full_name(module: str, name: str) -> str:
    for old, new in _MOVED.items():
        if f"{module}.".startswith(f"{old}."):
            module = new + module.removeprefix(old)
    return f"{module}.{name}"


@dataclasses.dataclass(frozen=True)
class Named:
    """A class, function or constant that a pickle refers to. It is never imported."""

    name: str

    @property
    def is_constant(self) -> bool:
        return bool(re.fullmatch(rf"torch\.({_CONSTANT})", self.name))

    @property
    def is_class(self) -> bool:
        return bool(re.fullmatch(_CLASS, self.name))

    def __repr__(self) -> str:
        """As a key, it becomes a part of a tensor's name, so what is understood reads as it does live."""
        if self.is_constant:
            return self.name
        if self.is_class:
            return f"<class {self.name.removeprefix('builtins.')!r}>"
        return f"Named(name={self.name!r})"


class PickledDevice:
    """It reads as a `torch.device` does."""

    def __init__(self, kind: str, index: int | None = None) -> None:
        self._kind = kind
        self._index = index

    def __str__(self) -> str:
        return self._kind if self._index is None else f"{self._kind}:{self._index}"

    def __repr__(self) -> str:
        index = "" if self._index is None else f", index={self._index}"
        return f"device(type={self._kind!r}{index})"


class PickledSize(tuple[object, ...]):
    """It reads as a `torch.Size` does."""

    def __repr__(self) -> str:
        return f"torch.Size({list(self)})"


def text_of(value: object, depth: int = 20) -> str | None:
    """The canonical text of a value, which for a stand-in is that of the live value."""
    if isinstance(value, Named) and value.is_class:
        return f"<class {value.name}>"
    if isinstance(value, PickledDevice) or (isinstance(value, Named) and value.is_constant):
        return f"<{value!r}>"
    if not isinstance(value, tuple | set | frozenset) or not depth:
        return canonical_text(value, depth)
    texts = []
    for item in value:
        text = text_of(item, depth - 1)
        if text is None:
            return None
        texts.append(text)
    return f"[{','.join(texts)}]" if isinstance(value, tuple) else f"<set {','.join(sorted(texts))}>"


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
