"""Turns the trace of a loader into a plan: which box of the reference lies where in which parameter."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import torch

from .._base.text import counted
from .._errors import FormatError
from .boxes import BlockLink, Box, TooIrregular, as_boxes, covered
from .messages import Listed
from .tracer import Block, Copied, Filled, LoadingTracer, Opaque, Refusals, run_loader
from .twin import WithoutStorage, storage_of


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
class Parameter:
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
    parameters: list[Parameter]
    refused: dict[int, str]
    #: An error of the loader's that came after it had seen some tensors.
    error: str


def _add(
    parameter: Parameter, content: Copied | Filled | Opaque, first: int, listing: Sequence[Listed]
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


def _parameter(name: str, tensor: torch.Tensor, block: Block, listing: Sequence[Listed]) -> Parameter:
    parameter = Parameter([name], tensor.dtype, tuple(tensor.shape), tensor.stride())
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
    found: dict[object, Parameter] = {}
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
