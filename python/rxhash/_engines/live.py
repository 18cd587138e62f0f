"""Finds a plan's places in the model that the engine really serves, and digests them. It only reads."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from .._frameworks.torch.tensors import from_torch
from .._hashing.digests import hash_tensors
from .._hashing.workers import Workers
from .._tensor.base import Refused, Tensor, require_readable
from .._tensor.views import cut_of
from .messages import Slice
from .plan import LoadingPlan, Parameter, Place

#: The kernels that read a weight as it was loaded. Others may repack it and keep its shape.
_PLAIN_BACKENDS = ("TRITON", "BATCHED_TRITON", "NONE")
_CACHE_SCALE = re.compile(r"\.(q|k|v|prob)_(scale|zero_point)$")


def _plain_name(name: str) -> str:
    """An engine wraps layers when LoRA is enabled."""
    return name.replace(".base_layer.", ".")


def _without_ones(tensor_shape: tuple[int, ...], strides: tuple[int, ...]) -> list[tuple[int, int]]:
    return [axis for axis in zip(tensor_shape, strides, strict=True) if axis[0] != 1]


def _views(parameter: Parameter, live: torch.Tensor, places: list[Place]) -> list[torch.Tensor] | None:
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

    def _look_at(self, number: int, parameter: Parameter) -> None:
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
