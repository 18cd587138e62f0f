"""Describes a DTensor as a global tensor, of which this rank holds some rectangular tiles."""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable
from typing import TYPE_CHECKING, TypeAlias

import torch

from .._base.dtypes import BITS
from .._frameworks.torch.tensors import from_torch
from .._tensor.base import Refused, Tensor
from .._tensor.mosaic import Tile
from .._tensor.views import Outline, cast_to, part_of

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

#: The indices that this rank holds under each layout seen so far. Most tensors of a model share a few layouts.
LayoutCache: TypeAlias = dict[Hashable, list[tuple[int, int]]]


class Sharded(Outline):
    """A whole tensor, of which this rank can read only the tiles that it holds."""

    __slots__ = ("tie", "tiles")

    def __init__(
        self, name: str, dtype: str, shape: tuple[int, ...], bits: int, tiles: list[tuple[Tile, Tensor]]
    ) -> None:
        super().__init__(name, dtype, shape, math.prod(shape) * bits // 8)
        self.tiles = [(tile, tensor) for tile, tensor in tiles if tensor.nbytes]
        #: Tied DTensors have equal values here, even on a rank whose shard is empty.
        self.tie: Hashable | None = None

    def identity(self) -> Hashable | None:
        return self.tie if self.nbytes else None


@cast_to.register
def _cast_each_tile(whole: Sharded, dtype: str) -> Tensor:
    tiles = [(tile, cast_to(tensor, dtype)) for tile, tensor in whole.tiles]
    return Sharded(whole.name, dtype, whole.shape, BITS[dtype], tiles)


@part_of.register
def _part_of_each_tile(whole: Sharded, name: str, axis: int, start: int, size: int | None) -> Tensor:
    def changed(values: tuple[int, ...], new: int) -> tuple[int, ...]:
        return (*values[:axis], *(() if size is None else (new,)), *values[axis + 1 :])

    tiles = []
    for (offsets, sizes), tensor in whole.tiles:
        low = max(start, offsets[axis])
        high = min(start + (1 if size is None else size), offsets[axis] + sizes[axis])
        if low < high:
            own = part_of(tensor, name, axis, low - offsets[axis], None if size is None else high - low)
            tiles.append((Tile(changed(offsets, low - start), changed(sizes, high - low)), own))
    bits = 8 * whole.nbytes // (math.prod(whole.shape) or 1)
    part = Sharded(name, whole.dtype, changed(whole.shape, size or 0), bits, tiles)
    part.tie = whole.tie, axis, start, size
    return part


def _local_indices(dtensor: DTensor, axis: int, layouts: LayoutCache) -> list[tuple[int, int]]:
    """The start and length of each run of an axis's indices that this rank holds, in their local order."""
    from torch.distributed.tensor import Replicate, distribute_tensor

    size, mesh = dtensor.shape[axis], dtensor.device_mesh
    placements = tuple(
        each if getattr(each, "dim", None) in (axis, axis - dtensor.ndim) else Replicate()
        for each in dtensor.placements
    )
    if all(each.is_replicate() for each in placements):
        return [(0, size)]
    key = mesh, placements, size, axis, dtensor.ndim
    if key not in layouts:
        # Letting torch shard the indices themselves covers every layout, and needs no communication.
        indices = torch.arange(size).view([size if each == axis else 1 for each in range(dtensor.ndim)])
        held = distribute_tensor(indices, mesh, placements, src_data_rank=None).to_local().flatten().tolist()
        runs = (list(run) for _, run in itertools.groupby(enumerate(held), lambda each: each[1] - each[0]))
        layouts[key] = [(run[0][1], len(run)) for run in runs]
    return layouts[key]


def from_dtensor(name: str, dtensor: DTensor, layouts: LayoutCache) -> Tensor:
    """The DTensor as a `Sharded`, or as a `Refused` that says why it can't be read."""
    if any(placement.is_partial() for placement in dtensor.placements):
        return Refused(name, "is a partial DTensor, whose values are not yet summed. Redistribute it first.")
    with torch.no_grad():
        shard = dtensor.to_local()
    shard = shard.wait() if hasattr(shard, "wait") else shard
    local = from_torch(name, shard)
    if isinstance(local, Refused):
        return local
    if local.dtype == "F4":
        return Refused(name, "is a DTensor of packed F4. View it as uint8.")
    tiles: list[tuple[Tile, Tensor]] = []
    if dtensor.device_mesh.get_coordinate() is not None:
        runs = [_local_indices(dtensor, axis, layouts) for axis in range(dtensor.ndim)]
        lengths = tuple(sum(length for _, length in each) for each in runs)
        if lengths != local.shape and (local.nbytes or 0 not in lengths):
            return Refused(
                name,
                f"has a shard of shape {list(local.shape)} where its placements give {list(lengths)}. "
                "Shard it as torch.chunk does.",
            )
        for choice in itertools.product(*(list(enumerate(each)) for each in runs)):
            own = local
            for axis, (number, (_, length)) in enumerate(choice):
                if len(runs[axis]) > 1:
                    own = part_of(own, name, axis, sum(each for _, each in runs[axis][:number]), length)
            tiles.append((Tile(tuple(run[0] for _, run in choice), own.shape), own))
    whole = Sharded(name, local.dtype, tuple(dtensor.shape), 8 * shard.itemsize, tiles)
    whole.tie = (
        shard.untyped_storage()._cdata,
        shard.storage_offset(),
        local.identity(),
        whole.shape,
        dtensor.placements,
    )
    return whole
