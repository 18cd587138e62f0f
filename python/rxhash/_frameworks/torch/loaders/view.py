"""What a library's file gives: the module under the names and in the layout of one checkpoint."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias, cast

import torch

from ...._tensor.base import Refused, Tensor
from ...._tensor.views import Cut, cut_of
from ..stacks.stack import Shard
from ..stacks.table import described, is_shard
from ..tensors import DTYPE_NAMES, SHARDED, from_torch


class Listing(NamedTuple):
    """What is known of the checkpoint that a module is compared with."""

    #: The shape of each tensor, under each of its names. It is None for one that the options leave out.
    shapes: Mapping[str, tuple[int, ...] | None]
    #: The names of its plain values.
    values: frozenset[str] = frozenset()
    #: The names of the other files of its folder.
    files: frozenset[str] = frozenset()
    #: The text of its config.json, and the class that this names.
    config: bytes | None = None
    architecture: str = ""
    #: The metadata in the headers of its safetensors files.
    metadata: Mapping[str, str] = {}
    #: Its 16-bit float dtype, if it has one.
    half: torch.dtype | None = None


class Fault(NamedTuple):
    """A difference that the tensors don't show, as a finding's kind, name and detail."""

    kind: str
    name: str
    detail: str


def _never(name: str) -> bool:
    return False


@dataclasses.dataclass
class CheckpointView:
    """Every live tensor is in `entries` or in `left_out`, so that none is passed over."""

    #: How the report says which rules were followed.
    description: str
    #: By the checkpoint's names: the module's own values, views of them, or rxhash's own tensors.
    entries: dict[str, Any]
    #: Whether the checkpoint holds a tied tensor once. Otherwise each name has a copy.
    keeps_ties: bool = True
    #: The module's names that no such checkpoint holds, each with the reason.
    left_out: dict[str, str] = dataclasses.field(default_factory=dict)
    #: The checkpoint's names that the loader does not put into the module, each with the reason.
    ignored: dict[str, str] = dataclasses.field(default_factory=dict)
    #: Names in `entries` that the loader ties to a tensor of the checkpoint, with that tensor's name.
    ties: dict[str, str] = dataclasses.field(default_factory=dict)
    #: Whether the loader keeps this entry in float32, whatever dtype the checkpoint has it in.
    is_kept_wide: Callable[[str], bool] = _never
    faults: list[Fault] = dataclasses.field(default_factory=list)
    #: Whether the entries are the module's own, so that comparing it as it is would find nothing else.
    is_plain: bool = False
    #: What the module would write as its adapter_config.json.
    adapter_config: dict[str, Any] | None = None


# Runs a library's own conversion of tensors, such as the unstacking of experts, without copying a model.
#
# The conversion first runs on stand-ins that have no storage. A result that is a view of a stand-in becomes
# the same view of the live tensor. Any other result is computed only when it is read.

Conversion: TypeAlias = Callable[[Mapping[str, torch.Tensor]], dict[str, torch.Tensor]]


class _WithoutCopies(torch.overrides.TorchFunctionMode):
    """Conversions make their results contiguous for a file's sake. rxhash reads strided tensors as they are."""

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        return args[0] if func is torch.Tensor.contiguous else func(*args, **(kwargs or {}))


def stand_in(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor with no storage and the same layout. For a sharded tensor it has that of the whole tensor."""
    if is_shard(tensor):
        return torch.empty(tuple(tensor.shape), dtype=tensor.dtype, device="meta")
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def rehearse(conversion: Conversion, stand_ins: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    with torch.no_grad(), _WithoutCopies():
        return conversion(stand_ins)


class PartOfSharded(Refused):
    """A box of a sharded tensor, which only all ranks together can read."""

    __slots__ = ("cut",)

    def __init__(self, name: str, tensor: torch.Tensor, cut: Cut) -> None:
        shard = cast(Shard, described(tensor))
        # Permuting a sharded tensor moves no data between ranks, and leaves a box with its axes in order.
        order = [axis for axis in range(shard.ndim) if axis not in cut.axes] + list(cut.axes)
        if list(cut.axes) != sorted(cut.axes):
            shard = shard.with_axes(order)
            starts, sizes = (tuple(each[axis] for axis in order) for each in (cut.starts, cut.sizes))
            cut = Cut(starts, sizes, tuple(range(len(order) - len(cut.axes), len(order))))
        super().__init__(name, f"is part of a sharded tensor. {SHARDED}", value=shard)
        self.cut = cut


class _Computed(Tensor):
    __slots__ = ("_compute",)

    def __init__(self, name: str, like: torch.Tensor, compute: Callable[[], torch.Tensor]) -> None:
        super().__init__(name, DTYPE_NAMES[like.dtype], tuple(like.shape), like.nbytes)
        self._compute = compute

    def read(self, start: int, stop: int) -> memoryview:
        return from_torch(self.name, self._compute()).read(start, stop)


class Converter:
    """Converts the tensors of one module. It keeps only the last few results that had to be computed."""

    def __init__(self, live: Mapping[str, torch.Tensor]) -> None:
        self._live = live

        @functools.lru_cache(2)
        def compute(conversion: Conversion, inputs: tuple[str, ...]) -> dict[str, torch.Tensor]:
            return rehearse(conversion, {name: live[name].detach() for name in inputs})

        self._compute = compute

    def results(self, conversion: Conversion, inputs: tuple[str, ...]) -> dict[str, torch.Tensor | Tensor]:
        """What the conversion makes of these live tensors. It is empty if it would lose some of their values."""
        live = {name: self._live[name] for name in inputs}
        stand_ins = {name: stand_in(tensor) for name, tensor in live.items()}
        owners = {tensor.untyped_storage()._cdata: live[name] for name, tensor in stand_ins.items()}
        outlines = rehearse(conversion, stand_ins)
        if sum(each.numel() for each in outlines.values()) < sum(each.numel() for each in live.values()):
            return {}
        refused = (from_torch(name, each) for name, each in live.items() if not is_shard(each))
        if unreadable := next((each for each in refused if isinstance(each, Refused)), None):
            return {name: Refused(name, unreadable.cause) for name in outlines}
        is_sharded = any(map(is_shard, live.values()))

        def result(name: str, outline: torch.Tensor) -> torch.Tensor | Tensor:
            owner = owners.get(outline.untyped_storage()._cdata)
            place = outline.shape, outline.stride(), int(outline.storage_offset())
            if owner is None and not is_sharded:
                return _Computed(name, outline, lambda: self._compute(conversion, inputs)[name])
            if owner is not None and not is_shard(owner):
                return owner.detach().as_strided(*place[:2], owner.storage_offset() + place[2])
            if owner is not None and (cut := cut_of(owner.shape, *place)):
                return PartOfSharded(name, owner, cut)
            return Refused(
                name,
                "is saved in an order that no rank holds by itself. Compare the model's full state dict, or "
                "leave this tensor out with exclude=.",
            )

        return {name: result(name, outline) for name, outline in outlines.items()}
