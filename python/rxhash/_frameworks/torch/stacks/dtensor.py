"""torch's DTensor, which FSDP2 and torch's tensor parallelism make of each parameter."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor, Replicate, distribute_tensor

from .stack import Piece, Shard, Stack, shard_of, unreadable


class _Run(NamedTuple):
    """Consecutive indices of one axis that this rank holds."""

    start: int
    local_start: int
    length: int


#: The runs under each layout seen so far. Most tensors of a model share a few layouts.
_LAYOUTS: dict[Hashable, list[_Run]] = {}


def _runs(dtensor: DTensor, axis: int) -> list[_Run]:
    size = dtensor.shape[axis]
    mesh = dtensor.device_mesh
    placements = tuple(
        each if getattr(each, "dim", None) in (axis, axis - dtensor.ndim) else Replicate()
        for each in dtensor.placements
    )
    if all(each.is_replicate() for each in placements):
        return [_Run(0, 0, size)]
    key = (tuple(mesh.shape), tuple(mesh.get_coordinate() or ()), placements, size, axis, dtensor.ndim)
    if key not in _LAYOUTS:
        # Letting torch shard the indices themselves covers every layout, and needs no communication.
        indices = torch.arange(size).view([size if each == axis else 1 for each in range(dtensor.ndim)])
        held = distribute_tensor(indices, mesh, placements, src_data_rank=None).to_local().flatten().tolist()
        runs = []
        for _, consecutive in itertools.groupby(enumerate(held), lambda each: each[1] - each[0]):
            run = list(consecutive)
            local_start, start = run[0]
            runs.append(_Run(start, local_start, len(run)))
        _LAYOUTS[key] = runs
    return _LAYOUTS[key]


def _describe(dtensor: DTensor) -> Shard:
    if any(placement.is_partial() for placement in dtensor.placements):
        return unreadable(
            dtensor, "is a partial DTensor, whose values are not yet summed. Redistribute it first."
        )
    with torch.no_grad():
        local = dtensor.to_local()
    if hasattr(local, "wait"):
        local = local.wait()
    if type(local).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        kind = type(local).__name__
        return unreadable(dtensor, f"is a {kind}, which doesn't show its data. Convert it to a plain tensor.")
    pieces = []
    if dtensor.device_mesh.get_coordinate() is not None:
        runs = [_runs(dtensor, axis) for axis in range(dtensor.ndim)]
        lengths = [sum(run.length for run in each) for each in runs]
        if lengths != list(local.shape) and (local.numel() or 0 not in lengths):
            return unreadable(
                dtensor,
                f"has a shard of shape {list(local.shape)} where its placements give {lengths}. "
                "Shard it as torch.chunk does.",
            )
        for choice in itertools.product(*runs) if local.numel() else ():
            values = local.detach()
            for axis, run in enumerate(choice):
                if len(runs[axis]) > 1:
                    values = values.narrow(axis, run.local_start, run.length)
            pieces.append(Piece(tuple(run.start for run in choice), values))
    view = (local.untyped_storage()._cdata, local.storage_offset(), local.stride(), local.dtype)
    return shard_of(dtensor.shape, local.dtype, pieces, (view, dtensor.shape, dtensor.placements))


class _DTensors(Stack):
    def tensor(self, tensor: torch.Tensor) -> torch.Tensor | None:
        return _describe(tensor) if isinstance(tensor, DTensor) else None

    def unwrappers(self) -> Mapping[type, Callable[[Any], object]]:
        tags: dict[Hashable, object] = {}

        def unwrap(dtensor: DTensor) -> object:
            spec = dtensor._spec
            local = dtensor._local_tensor
            key = id(spec.mesh), spec.placements, dtensor.shape, local.shape, type(local)
            tag = tags.get(key)
            if tag is None:
                shard = _describe(dtensor)
                is_simple = not shard.refusal and len(shard.pieces) == min(local.numel(), 1)
                offsets = shard.pieces[0].offsets if shard.pieces else None
                tag = tags[key] = is_simple and (tuple(shard.shape), offsets)
            return (local, tag) if tag else None

        return {DTensor: unwrap}


STACK = _DTensors()
