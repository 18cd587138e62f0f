"""What a file must give to add a library that shards models: a `Stack`, which describes tensors as `Shard`s.

A stack only looks at what this rank holds. It never communicates, and it changes nothing in the model.
"""

from __future__ import annotations

import gc
import math
import sys
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch

from ...._tensor.views import boxes
from ...framework import SCALARS, Contents


class Piece(NamedTuple):
    """A rectangle of a global tensor. `values` has as many axes as that tensor."""

    offsets: tuple[int, ...]
    values: torch.Tensor


class Shard(torch.Tensor):
    """A global tensor, of which this rank holds some pieces. Ranks that hold the same piece are replicas.

    It is a meta tensor of the global shape and dtype, so it can stand where a parameter stood, and nothing
    can take it for the values.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    pieces: list[Piece]
    #: Tied tensors have equal values here, even on a rank that holds nothing of them.
    tie: Hashable | None
    #: Why not even all ranks together can read it, as the rest of a sentence that starts with its name.
    refusal: str | None
    #: False if each rank can refuse it by itself, so that a call on one rank need not wait for the others.
    needs_all_ranks: bool

    def detach(self) -> Shard:
        return self

    def with_axes(self, order: Sequence[int]) -> Shard:
        """The same tensor with its axes in another order, as `permute` would give it."""
        pieces = []
        for offsets, values in self.pieces:
            pieces.append(Piece(tuple(offsets[axis] for axis in order), values.permute(*order)))
        tie = None if self.tie is None else (self.tie, tuple(order))
        permuted = shard_of([self.shape[axis] for axis in order], self.dtype, pieces, tie)
        permuted.refusal = self.refusal
        return permuted


def shard_of(
    shape: Sequence[int], dtype: torch.dtype, pieces: Iterable[Piece], tie: Hashable | None = None
) -> Shard:
    shard = torch.empty(tuple(shape), dtype=dtype, device="meta").as_subclass(Shard)
    shard.pieces = list(pieces)
    shard.tie = tie
    shard.refusal = None
    shard.needs_all_ranks = True
    return shard


def unreadable(like: torch.Tensor, refusal: str) -> Shard:
    """A shard that this rank can't read, though others may. That is no error if the options leave it out."""
    shard = shard_of(like.shape, like.dtype, [])
    shard.refusal = refusal
    return shard


def unplaced(like: torch.Tensor, refusal: str) -> Shard:
    """The same for a shard whose place in the global tensor no rank knows."""
    shard = unreadable(like, refusal)
    shard.needs_all_ranks = False
    return shard


def flat_shard(shape: Sequence[int], start: int, values: torch.Tensor, tie: Hashable | None = None) -> Shard:
    """`values` are the row-major elements from `start` on. Any that lie past the tensor's end are padding."""
    values = values.detach()
    if values.untyped_storage().nbytes() < values.nbytes:
        return unreadable(values, "has had its storage freed or offloaded. Bring it back first.")
    stop = min(start + values.numel(), math.prod(shape))
    pieces = []
    taken = 0
    for box in boxes(shape, start, stop):
        offsets = [each.start for each in box] + [0] * (len(shape) - len(box))
        sizes = [each.stop - each.start for each in box] + list(shape[len(box) :])
        count = math.prod(sizes)
        pieces.append(Piece(tuple(offsets), values[taken : taken + count].view(sizes)))
        taken += count
    return shard_of(shape, values.dtype, pieces, tie)


class Substitute(NamedTuple):
    """What one parameter or buffer of a module would be, if the stack had left it alone."""

    owner: torch.nn.Module
    name: str
    #: A `Shard`, or an ordinary tensor if this rank holds all of it. None for what the stack has added.
    value: torch.Tensor | None


#: A parameter, or the module and name of one that a stack has dissolved.
Parameter: TypeAlias = torch.Tensor | tuple[torch.nn.Module, str]


class Slot(NamedTuple):
    """What an optimizer keeps for one parameter, as global tensors."""

    parameter: Parameter
    state: Mapping[str, object]
    #: The copy in a wider dtype that the optimizer really updates.
    master: object = None


class OptimizerShare(NamedTuple):
    """What this rank holds of an optimizer."""

    param_groups: list[dict[str, Any]]
    #: For each group, the parameters that it had before the stack replaced them.
    slots: list[list[Slot]]
    #: Whether only the model can tell in which order they were.
    has_lost_order: bool = False
    #: Further state by its name, such as a loss scale.
    beside: Mapping[str, object] = {}


def split_state(
    state: Mapping[str, Any], length: int, cut: Callable[[torch.Tensor], torch.Tensor]
) -> dict[str, object]:
    """One parameter's part of the state of a flat tensor of this length. `cut` takes it from such a tensor."""
    own: dict[str, object] = {}
    for key, value in state.items():
        if type(value) in SCALARS:
            own[key] = value
        elif isinstance(value, torch.Tensor) and (key == "step" or value.ndim == 0):
            own[key] = value.clone()  # One tensor under many names would be a tie.
        elif isinstance(value, torch.Tensor) and value.shape == (length,):
            own[key] = cut(value)
        else:
            own[key] = unreadable(
                torch.empty(0),
                "is optimizer state that is offloaded, or has no one value for each element of its parameter, "
                "so rxhash can't place it. Bring it back, or leave it out with exclude=.",
            )
    return own


class Instances:
    """The live objects of some classes and their subclasses, of which no library keeps a list."""

    def __init__(self, *roots: type) -> None:
        self._roots = roots
        self._counts: list[int] = []
        self._found: list[weakref.ref[Any]] = []

    def __call__(self) -> list[Any]:
        kinds = list(self._roots)
        for kind in kinds:
            kinds += kind.__subclasses__()
        # An object refers to its class, so the heap is searched again only if one has come or gone.
        counts = list(map(sys.getrefcount, kinds))
        if counts != self._counts or any(each() is None for each in self._found):
            referrers = gc.get_referrers(*kinds)
            self._found = [weakref.ref(each) for each in referrers if issubclass(type(each), self._roots)]
            self._counts = counts
        alive = [each() for each in self._found]
        return [each for each in alive if each is not None]


class Stack:
    """Each method returns None, or nothing, for what it does not know."""

    def wrapped(self, module: torch.nn.Module) -> torch.nn.Module | None:
        """What one of the library's wrappers holds. The wrapper is no part of the model, nor of its names."""
        return None

    def tensor(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """A tensor that says by itself what it is part of, as a `Shard`, or as an ordinary one if it is whole."""
        return None

    def unwrappers(self) -> Mapping[type, Callable[[Any], object]]:
        """As a framework's. They serve one walk, and give what `tensor` would in far less time."""
        return {}

    def has_taken_over(self, examples: Iterable[torch.nn.Module], tensors: Iterable[object]) -> bool:
        """Whether `wrapped` or `substitutes` may find anything in a model. `examples` has a module of each class."""
        return any(self.wrapped(each) is not None for each in examples)

    def live_shards(self) -> Iterable[torch.Tensor]:
        """The plain tensors in which this process's models keep their shards. `detach()` strips their marks."""
        return ()

    def substitutes(self, module: torch.nn.Module) -> Iterable[Substitute]:
        """The tensors that this module keeps in another form, for itself or for the modules within it."""
        return ()

    def contents(self, value: Any) -> Contents | None:
        """What the library describes as a whole, under names of its own, with a `Shard` for each global tensor.

        The value is a module, or any container: a list of pipeline stages, or a dict of the library's shards.
        """
        return None

    def optimizer(self, optimizer: Any, models: Sequence[torch.nn.Module]) -> OptimizerShare | None:
        """An optimizer that steps the stack's own tensors. `models` are those that were given beside it."""
        return None
