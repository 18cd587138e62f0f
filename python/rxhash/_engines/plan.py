"""Turns the trace of a loader into a plan: which box of the reference lies where in which parameter."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from .._base.text import counted
from .._errors import FormatError
from .._frameworks.torch.tensors import from_torch
from .._hashing.digests import hash_tensors
from .._hashing.workers import Workers
from .._tensor.base import Refused, Tensor, require_readable
from .._tensor.views import cut_of, renamed
from .boxes import BlockLink, Box, TooIrregular, as_boxes, covered
from .messages import Listed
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

#: The method by which both engines turn a loaded layer into what their kernels read.
PROCESS = "process_weights_after_loading"


class Place(NamedTuple):
    """A view of a parameter, as `as_strided` takes it, whose elements are in the order of a box's."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


class PlacedBox(NamedTuple):
    tensor: int
    box: Box
    casts: tuple[str, ...]
    place: Place


@dataclasses.dataclass
class PlannedParameter:
    """One parameter of the twin, or a buffer that the loader writes."""

    #: Tied parameters have several names.
    names: list[str]
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    pieces: list[PlacedBox] = dataclasses.field(default_factory=list)
    padding: list[tuple[Place, float]] = dataclasses.field(default_factory=list)
    #: The tensors of the reference that reach it in a way that can't be followed, each with that way.
    untraced: dict[int, str] = dataclasses.field(default_factory=dict)
    #: Says so if some of its elements get no value from the reference.
    gap: str = ""


class LoadingPlan(NamedTuple):
    """It holds no tensor and no digest, so it stays true while the weights change."""

    names: list[str]
    parameters: list[PlannedParameter]
    refused: dict[int, str]
    #: An error of the loader's that came after it had seen some tensors.
    error: str
    #: The plain attributes that the loader makes from parameters, each with the names of those.
    derived: dict[str, list[str]]


def _add(
    parameter: PlannedParameter, content: Copied | Filled | Opaque, first: int, listing: Sequence[Listed]
) -> None:
    def place(link: BlockLink) -> Place:
        sizes, _, strides = zip(*link.axes, strict=True) if link.axes else ((), (), ())
        return Place(sizes, strides, link.there - first)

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


def _parameter(name: str, tensor: torch.Tensor, block: Block, listing: Sequence[Listed]) -> PlannedParameter:
    parameter = PlannedParameter([name], tensor.dtype, tuple(tensor.shape), tensor.stride())
    if tensor.itemsize != block.tensor.itemsize or tensor.numel() != block.count:
        parameter.untraced = dict.fromkeys(block.sources(), "it shares its memory with other parameters")
    elif block.sources() or block.is_written:
        for content in (*block.copied, *block.filled):
            _add(parameter, content, int(tensor.storage_offset()), listing)
    # A loader may copy a tensor in, and then overwrite it with what it computes from it.
    parameter.pieces = [each for each in parameter.pieces if each.tensor not in parameter.untraced]
    parameter.gap = _gap(tensor, block)
    return parameter


def registered(model: torch.nn.Module) -> list[tuple[str, torch.Tensor]]:
    """Its parameters and then its buffers. A tied one has each of its names, and a shared module only its first."""
    modules = list(model.named_modules())
    found = [
        (joined(path, name), each) for path, module in modules for name, each in module._parameters.items()
    ]
    found += (
        (joined(path, name), each) for path, module in modules for name, each in module._buffers.items()
    )
    return [(name, each) for name, each in found if each is not None]


def parameters_of(model: torch.nn.Module) -> list[tuple[str, torch.Tensor]]:
    return [(name, each) for name, each in registered(model) if isinstance(each, torch.nn.Parameter)]


def own_tensors(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Its parameters, buffers and plain attributes, without those of the modules in it."""
    values = vars(module) | module._buffers | module._parameters
    return {name: value for name, value in values.items() if isinstance(value, torch.Tensor)}


def joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def layer_of(name: str) -> str:
    return name.rpartition(".")[0]


def within_reach(module: torch.nn.Module) -> list[torch.nn.Module]:
    """The modules whose weights its processing may read: those in it, and those that it only refers to."""
    referred = [each for each in vars(module).values() if isinstance(each, torch.nn.Module)]
    return [inner for each in (module, *referred) for inner in each.modules()]


def processors(module: torch.nn.Module) -> list[Any]:
    """What processes the module once it is loaded: its method of quantisation, and then the module itself."""
    owners = getattr(module, "quant_method", None), module
    # A method may be a module too, and is then no layer of its own.
    is_method = hasattr(module, "create_weights") and hasattr(module, "apply") and not own_tensors(module)
    return [] if is_method else [each for each in owners if callable(getattr(each, PROCESS, None))]


class Builder(Protocol):
    def loading(self) -> contextlib.AbstractContextManager[object]:
        """The settings under which the engine builds one model and loads it."""

    def build(self) -> Any:
        """A new model like the one that is served, with nothing loaded."""


class Twin:
    """A second model that has no storage. Make it and use it within the builder's `loading`."""

    def __init__(self, builder: Builder) -> None:
        with WithoutStorage() as building:
            self.model: torch.nn.Module = builder.build()
        self._zeros = building.zeros

    @contextlib.contextmanager
    def _unprocessed(self) -> Iterator[None]:
        """A loader that quantises processes each layer as soon as it is full. The plan is of what goes into that."""
        methods = [getattr(each, "quant_method", None) for each in self.model.modules()]
        own = {id(each): (vars(each), vars(each).get(PROCESS)) for each in methods if hasattr(each, PROCESS)}
        for attributes, _ in own.values():
            attributes[PROCESS] = lambda *_, **__: None
        try:
            yield
        finally:
            for attributes, before in own.values():
                del attributes[PROCESS]
                attributes.update({PROCESS: before} if before else {})

    def trace(self, tensors: Mapping[int, Listed]) -> tuple[LoadingTracer, Refusals]:
        tracer = LoadingTracer((tensor for _, tensor in registered(self.model)), self._zeros)
        with self._unprocessed():
            return tracer, run_loader(tracer, tensors, self.model.load_weights)  # type: ignore[arg-type]


def _derived(
    twin: Twin, tracer: LoadingTracer, parameters: Sequence[PlannedParameter]
) -> dict[str, list[str]]:
    stored = {storage_of(tensor) for _, tensor in registered(twin.model)}
    derived = {}
    for path, module in twin.model.named_modules():
        for name, value in vars(module).items():
            is_apart = isinstance(value, torch.Tensor) and storage_of(value) not in stored
            sources = tracer.sources([value]) if is_apart else ()
            if sources:
                fed = [each for each in parameters if any(piece.tensor in sources for piece in each.pieces)]
                derived[joined(path, name)] = [each.names[0] for each in fed]
    return derived


def _plan_of(
    twin: Twin, tracer: LoadingTracer, refusals: Refusals, listing: Sequence[Listed], is_complete: bool
) -> LoadingPlan:
    found: dict[object, PlannedParameter] = {}
    # The tensors are listed anew, because a loader may replace one.
    for name, tensor in registered(twin.model):
        block = tracer.blocks.get(storage_of(tensor)) or Block(tensor)
        key = storage_of(tensor), tensor.storage_offset(), tensor.shape
        if key in found:
            found[key].names.append(name)
        elif tensor.numel() and (block.sources() or (is_complete and isinstance(tensor, torch.nn.Parameter))):
            found[key] = _parameter(name, tensor, block, listing)
    parameters = list(found.values())
    names = [each.name for each in listing]
    return LoadingPlan(
        names, parameters, refusals.by_tensor, refusals.error, _derived(twin, tracer, parameters)
    )


def make_plan(builder: Builder, listing: Sequence[Listed]) -> LoadingPlan:
    with builder.loading():
        twin = Twin(builder)
        tracer, refusals = twin.trace(dict(enumerate(listing)))
    refused = refusals.by_tensor
    if refused and not refusals.error:
        # A loader that was interrupted forgets tensors that it had put aside, so it gets one clean run.
        with builder.loading():
            twin = Twin(builder)
            tracer, last = twin.trace({at: each for at, each in enumerate(listing) if at not in refused})
        refusals = Refusals(refused | last.by_tensor, last.error)
    plan = _plan_of(twin, tracer, refusals, listing, is_complete=True)
    if plan.error and not (plan.refused or any(each.pieces for each in plan.parameters)):
        raise FormatError(f"its loader failed on the reference's names and shapes ({plan.error})")
    return plan


def loaded_parameters(builder: Builder, twin: Twin, listing: Sequence[Listed]) -> LoadingPlan:
    """The plan for some tensors of a stream. It has only the parameters that they reach."""
    with builder.loading():
        tracer, refusals = twin.trace(dict(enumerate(listing)))
    return _plan_of(twin, tracer, refusals, listing, is_complete=False)


def _without_ones(tensor_shape: tuple[int, ...], strides: tuple[int, ...]) -> list[tuple[int, int]]:
    return [axis for axis in zip(tensor_shape, strides, strict=True) if axis[0] != 1]


def views_of(
    parameter: PlannedParameter, live: torch.Tensor, places: Iterable[Place]
) -> list[torch.Tensor] | None:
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


def digests_of(tensors: Iterable[torch.Tensor | Tensor], workers: Workers) -> list[str]:
    named = [
        renamed(each, str(number)) if isinstance(each, Tensor) else from_torch(str(number), each.detach())
        for number, each in enumerate(tensors)
    ]
    require_readable(named)
    by_name = {row[0]: row[4] for row in hash_tensors("tree", named, workers).rows()}
    return [by_name[each.name] for each in named]
