"""The plan of where an engine keeps each box of a reference, and the digests of what lies in those places."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import torch

from .._base.text import counted
from .._errors import FormatError
from .._frameworks.torch.tensors import from_torch
from .._hashing.digests import hash_tensors
from .._hashing.workers import Workers
from .._tensor.base import Refused, Tensor, require_readable
from .._tensor.views import cut_of
from .boxes import BlockLink, Box, TooIrregular, as_boxes, covered
from .messages import Listed, Slice
from .tracer import (
    Block,
    Copied,
    Filled,
    LoadingTracer,
    Opaque,
    Refusals,
    WithoutStorage,
    run_loader,
    storage_of,
)

# Turns the trace of a loader into a plan: which box of the reference lies where in which parameter.


class _Place(NamedTuple):
    """A view of a parameter, as `as_strided` takes it, whose elements are in the order of a box's."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


class PlacedBox(NamedTuple):
    tensor: int
    box: Box
    casts: tuple[str, ...]
    place: _Place


@dataclasses.dataclass
class _Parameter:
    """One parameter of the twin, or a buffer that the loader writes."""

    #: Tied parameters have several names.
    names: list[str]
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    pieces: list[PlacedBox] = dataclasses.field(default_factory=list)
    padding: list[tuple[_Place, float]] = dataclasses.field(default_factory=list)
    #: The tensors of the reference that reach it in a way that can't be followed, each with that way.
    untraced: dict[int, str] = dataclasses.field(default_factory=dict)
    #: Says so if some of its elements get no value from the reference.
    gap: str = ""


class LoadingPlan(NamedTuple):
    """It holds no tensor and no digest, so it stays true while the weights change."""

    names: list[str]
    parameters: list[_Parameter]
    refused: dict[int, str]
    #: An error of the loader's that came after it had seen some tensors.
    error: str


def _add(
    parameter: _Parameter, content: Copied | Filled | Opaque, first: int, listing: Sequence[Listed]
) -> None:
    def place(link: BlockLink) -> _Place:
        sizes, _, strides = zip(*link.axes, strict=True) if link.axes else ((), (), ())
        return _Place(sizes, strides, link.there - first)

    if isinstance(content, Filled):
        parameter.padding.append((place(content.link.turned()), content.value))
    elif isinstance(content, Opaque):
        parameter.untraced |= dict.fromkeys(
            content.tensors, f"the loader computes it with {content.operation}"
        )
    else:
        try:
            boxes = as_boxes(content.link.turned(), listing[content.tensor].shape)
        except TooIrregular:
            parameter.untraced[content.tensor] = "the loader reorders it too finely to follow"
        else:
            parameter.pieces += (
                PlacedBox(content.tensor, box, content.casts, place(link)) for box, link in boxes
            )


def _gap(tensor: torch.Tensor, block: Block) -> str:
    if not (block.sources() or (block.is_written and block.filled)):
        return "no tensor of the reference is loaded into it"
    links = [
        each.link for each in (*block.copied, *block.filled) if not isinstance(each, Opaque) or each.tensors
    ]
    try:
        rest = tensor.numel() - covered(links, block.count)
    except TooIrregular:
        return "rxhash can't tell whether the reference fills it"
    return f"the reference has no value for {rest:,} of its {counted(tensor.numel(), 'element')}" * (rest > 0)


def _parameter(name: str, tensor: torch.Tensor, block: Block, listing: Sequence[Listed]) -> _Parameter:
    parameter = _Parameter([name], tensor.dtype, tuple(tensor.shape), tensor.stride())
    if tensor.itemsize != block.tensor.itemsize or tensor.numel() != block.count:
        parameter.untraced = dict.fromkeys(block.sources(), "it shares its memory with other parameters")
    elif block.sources() or block.is_written:
        for content in (*block.copied, *block.filled):
            _add(parameter, content, int(tensor.storage_offset()), listing)
    # A loader may copy a tensor in, and then overwrite it with what it computes from it.
    parameter.pieces = [each for each in parameter.pieces if each.tensor not in parameter.untraced]
    parameter.gap = _gap(tensor, block)
    return parameter


def _tensors(module: torch.nn.Module) -> list[tuple[str, torch.Tensor]]:
    return [*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)]


class Builder(Protocol):
    def loading(self) -> AbstractContextManager[object]:
        """The settings under which the engine builds one model and loads it."""

    def build(self) -> Any:
        """A new model like the one that is served, with nothing loaded."""


def _trace(
    builder: Builder, tensors: Mapping[int, Listed]
) -> tuple[torch.nn.Module, LoadingTracer, Refusals]:
    with builder.loading():
        with WithoutStorage() as building:
            twin = builder.build()
        tracer = LoadingTracer((tensor for _, tensor in _tensors(twin)), building.zeros)
        return twin, tracer, run_loader(tracer, tensors, twin.load_weights)


def make_plan(builder: Builder, listing: Sequence[Listed]) -> LoadingPlan:
    twin, tracer, refusals = _trace(builder, dict(enumerate(listing)))
    if (refused := refusals.by_tensor) and not refusals.error:
        # A loader that was interrupted forgets tensors that it had put aside, so it gets one clean run.
        twin, tracer, last = _trace(
            builder, {at: each for at, each in enumerate(listing) if at not in refused}
        )
        refusals = Refusals(refused | last.by_tensor, last.error)
    found: dict[object, _Parameter] = {}
    # The tensors are listed anew, because a loader may replace one.
    for name, tensor in _tensors(twin):
        block = tracer.blocks.get(storage_of(tensor)) or Block(tensor)
        if (key := (storage_of(tensor), tensor.storage_offset(), tensor.shape)) in found:
            found[key].names.append(name)
        elif tensor.numel() and (block.sources() or isinstance(tensor, torch.nn.Parameter)):
            found[key] = _parameter(name, tensor, block, listing)
    if refusals.error and not (refusals.by_tensor or any(each.pieces for each in found.values())):
        raise FormatError(f"its loader failed on the reference's names and shapes ({refusals.error})")
    return LoadingPlan(
        [each.name for each in listing], list(found.values()), refusals.by_tensor, refusals.error
    )


# Finds a plan's places in the model that the engine really serves, and digests them. It only reads.

#: The kernels that read a weight as it was loaded. Others may repack it and keep its shape.
_PLAIN_BACKENDS = ("TRITON", "BATCHED_TRITON", "NONE")
_CACHE_SCALE = re.compile(r"\.(q|k|v|prob)_(scale|zero_point)$")


def _plain_name(name: str) -> str:
    """An engine wraps layers when LoRA is enabled."""
    return name.replace(".base_layer.", ".")


def _without_ones(tensor_shape: tuple[int, ...], strides: tuple[int, ...]) -> list[tuple[int, int]]:
    return [axis for axis in zip(tensor_shape, strides, strict=True) if axis[0] != 1]


def _views(parameter: _Parameter, live: torch.Tensor, places: list[_Place]) -> list[torch.Tensor] | None:
    """The places in the live tensor, or None if the engine has changed its form since loading."""
    if live.dtype != parameter.dtype or isinstance(from_torch("", live), Refused):
        return None
    live, layout = live.detach().as_subclass(torch.Tensor), _without_ones(parameter.shape, parameter.strides)
    # The fp8 kernels keep the bytes of a weight, under a transposed view.
    forms = [live, live.t()] if live.ndim == 2 and live.itemsize == 1 else [live]
    if any(_without_ones(tuple(each.shape), each.stride()) == layout for each in forms):
        return [
            live.as_strided(shape, strides, live.storage_offset() + offset)
            for shape, strides, offset in places
        ]
    if live.shape != parameter.shape:
        return None
    # The same values may lie at other strides, as when rows are padded for speed.
    views = []
    for place in places:
        if (cut := cut_of(parameter.shape, *place)) is None:
            return None
        offset = sum(start * step for start, step in zip(cut.starts, live.stride(), strict=True))
        views.append(
            live.as_strided(
                place.shape, [live.stride(axis) for axis in cut.axes], live.storage_offset() + offset
            )
        )
    return views


def _repacker(module: torch.nn.Module | None) -> str:
    """The kernels that may have rearranged the module's weights in place, if any."""
    method = getattr(module, "quant_method", None)
    for key in ("unquantized_backend", "fp8_backend"):
        backend = getattr(getattr(method, key, None), "name", "NONE")
        if backend not in _PLAIN_BACKENDS:
            return backend
    return ""


def _attributes(modules: Mapping[str, torch.nn.Module]) -> Iterator[str]:
    """Tensors that an engine derives after loading, or holds for LoRA, are plain attributes."""
    for path, module in modules.items():
        for name, value in vars(module).items():
            first = value[0] if isinstance(value, tuple | list) and value else value
            if isinstance(first, torch.Tensor) and first.numel() and "cache" not in name:
                yield f"{path}.{name}".removeprefix(".")


class LiveModel:
    """One look at the served model."""

    def __init__(self, model: torch.nn.Module, plan: LoadingPlan) -> None:
        self._plan = plan
        self._modules = {_plain_name(f"{path}.")[:-1]: each for path, each in model.named_modules()}
        named = *model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)
        self._tensors = {_plain_name(name): tensor for name, tensor in named}
        self._slices: list[tuple[Slice, torch.Tensor]] = []
        self._padding: list[tuple[str, torch.Tensor, float]] = []
        self._untraced: dict[str, str] = {}
        self._unfilled: dict[str, str] = {}
        self._unchecked: list[str] = []
        #: The modules in which the engine has changed the form of some parameter.
        self._reworked: set[str] = set()
        loaded = [self._tensors.get(name) for each in plan.parameters if not each.gap for name in each.names]
        self._loaded = set(map(id, loaded))
        for number, parameter in enumerate(plan.parameters):
            self._look_at(number, parameter)

    def _look_at(self, number: int, parameter: _Parameter) -> None:
        name, names = parameter.names[0], self._plan.names
        self._untraced |= {names[tensor]: why for tensor, why in parameter.untraced.items()}
        # A parameter that was tied when loading may since have been replaced under one of its names.
        tensors = {id(each): each for each in map(self._tensors.get, parameter.names) if each is not None}
        is_loaded = bool(parameter.pieces or parameter.untraced)
        if parameter.gap and not tensors.keys() <= self._loaded:
            # Engines create scales for a quantised KV cache, which few checkpoints have.
            if not is_loaded and _CACHE_SCALE.search(name):
                self._unchecked.append(name)
            else:
                self._unfilled[name] = parameter.gap
        places = [piece.place for piece in parameter.pieces] + [place for place, _ in parameter.padding]
        found: list[torch.Tensor | None] = [*tensors.values()] or [None]
        for live in found if places else ():
            if live is None or (views := _views(parameter, live, places)) is None:
                now = "gone" if live is None else f"{live.dtype} {list(live.shape)}".removeprefix("torch.")
                why = f"the engine has reworked it since loading, and {name} is now {now}"
                self._untraced |= {names[piece.tensor]: why for piece in parameter.pieces}
                self._reworked.add(name.rpartition(".")[0])
                continue
            for piece, view in zip(parameter.pieces, views, strict=False):
                self._slices.append((Slice(piece.tensor, piece.box, piece.casts, number, ""), view))
            rest = zip(parameter.padding, views[len(parameter.pieces) :], strict=True)
            self._padding += ((name, view, value) for (_, value), view in rest)

    def _doubt(self, name: str) -> tuple[str, bool]:
        """What may have rewritten a parameter, and whether that would have moved all of it."""
        path = name.rpartition(".")[0]
        module = self._modules.get(path)
        if path in self._reworked:
            return "the engine has reworked its layer since loading, as when it requantises", False
        if _repacker(module):
            return f"the {_repacker(module)} kernels may repack it after loading", True
        if getattr(getattr(module, "quant_method", None), "use_deep_gemm", False) is True:
            return "DeepGEMM may requantise it after loading", False
        return "", False

    def report(self, workers: Workers) -> dict[str, Any]:
        """The parts of an `Answer` that tell of the weights."""
        views = [view for _, view in self._slices]
        for _, view, value in self._padding:
            views += view, torch.full((), value).to(view.dtype).expand(view.shape)
        tensors: list[Tensor] = [from_torch(str(number), view) for number, view in enumerate(views)]
        require_readable(tensors)
        by_name = {row[0]: row[4] for row in hash_tensors("tree", tensors, workers).rows()}
        digests = (by_name[tensor.name] for tensor in tensors)
        slices = [each._replace(digest=next(digests)) for each, _ in self._slices]
        pairs = [(name, value, next(digests), next(digests)) for name, _, value in self._padding]
        plan, planned = self._plan, {name for each in self._plan.parameters for name in each.names}
        others = {
            id(tensor): name
            for name, tensor in self._tensors.items()
            if name not in planned and tensor.numel()
        }
        doubts = [(each.names[0], *self._doubt(each.names[0])) for each in plan.parameters]
        return {
            "slices": slices,
            "parameters": [(name, doubt) for name, doubt, _ in doubts],
            "repacked": [number for number, (_, _, is_repacked) in enumerate(doubts) if is_repacked],
            "refused": {plan.names[tensor]: why for tensor, why in plan.refused.items()},
            "untraced": self._untraced,
            "unfilled": self._unfilled,
            "spoiled": {
                name: f"its padding is not all {value:g}"
                for name, value, ours, theirs in pairs
                if ours != theirs
            },
            # A report names only the first few, and what the engine derives from weights matters most.
            "unchecked": [
                *_attributes(self._modules),
                *(name for key, name in others.items() if key not in self._loaded),
                *self._unchecked,
            ],
            "loader_error": plan.error,
        }
