"""The table of libraries that shard models. The first that knows a value describes it."""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from ...._tensor.base import Refused, Tensor
from ...._tensor.source import Bulk
from ...framework import Contents, ShardMemory
from ...walk import Walk, flatten
from .stack import Shard, Stack, unplaced

#: Each library's module, with the file that has its `STACK`.
_FILES = {
    "torch.distributed.tensor": ".dtensor",
    "torch.distributed.fsdp": ".fsdp1",
    "torch.distributed._shard.sharded_tensor": ".sharded_tensor",
    "deepspeed": ".deepspeed",
    "megatron.core": ".megatron",
}

#: A plain tensor that has none of these attributes is no shard, so the fast paths need not ask any stack.
SHARD_MARKS = frozenset({"ds_id", "group_name", "_is_flat_param", "_fsdp_flattened", "tensor_model_parallel"})


@functools.cache
def _load(file: str) -> Stack:
    stack: Stack = importlib.import_module(file, __package__).STACK
    return stack


def stacks() -> list[Stack]:
    """Those whose libraries the program has imported. No object can belong to any other."""
    return [_load(file) for library, file in _FILES.items() if sys.modules.get(library)]


def wrapped_by_stack(module: torch.nn.Module) -> torch.nn.Module | None:
    for stack in stacks():
        inner = stack.wrapped(module)
        if inner is not None:
            return inner
    return None


def contents_by_stack(value: Any) -> Contents | None:
    for stack in stacks():
        contents = stack.contents(value)
        if contents is not None:
            return contents
    return None


def world_size() -> int:
    """0 if there is no process group."""
    distributed = torch.distributed
    return distributed.get_world_size() if distributed.is_available() and distributed.is_initialized() else 0


def described(tensor: torch.Tensor) -> torch.Tensor:
    """A `Shard` if other ranks hold part of the tensor, and otherwise a tensor that can be read as it is."""
    if isinstance(tensor, Shard):
        return tensor
    # Megatron's layers and their imitators leave this mark, which doesn't say among which ranks they split.
    is_marked = tensor.__dict__.get("tensor_model_parallel") and world_size() > 1
    if is_marked and type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__:
        return unplaced(
            tensor,
            "is marked tensor_model_parallel, and nothing says where this rank's part of it lies. Pass the "
            "whole Megatron-Core model, on every rank. If another library has split it, pass the gathered tensor.",
        )
    for stack in stacks():
        found = stack.tensor(tensor)
        if found is not None:
            return found
    if "ds_id" in tensor.__dict__:
        return unplaced(tensor, "is a ZeRO-3 placeholder from another process. Read it where it was made.")
    return tensor


def _place(tensor: torch.Tensor) -> tuple[StorageWeakRef, int] | None:
    """Its storage, and its first byte there. None if it has no memory of its own to share."""
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or not tensor.numel():
        return None
    try:
        return StorageWeakRef(tensor.untyped_storage()), int(tensor.storage_offset()) * tensor.itemsize  # type: ignore[no-untyped-call]
    except (RuntimeError, NotImplementedError):
        return None


class LiveShards(ShardMemory):
    """The memory in which this process's models have their shards now. It keeps none of that memory alive."""

    def __init__(self) -> None:
        self._ranges: dict[StorageWeakRef, set[range]] = {}
        self.storages: set[int] = set()
        if world_size() < 2:
            return
        for stack in stacks():
            for shard in stack.live_shards():
                place = _place(shard)
                if place is not None:
                    storage, start = place
                    self._ranges.setdefault(storage, set()).add(range(start, start + shard.nbytes))
                    self.storages.add(id(shard.untyped_storage()))

    def __contains__(self, tensor: Any) -> bool:
        place = _place(tensor) if self._ranges else None
        if place is None:
            return False
        storage, start = place
        # Whole tensors may lie between the shards, in one buffer.
        return any(start in each for each in self._ranges.get(storage, ()))


def is_shard(value: object) -> bool:
    """Whether it is a tensor of any stack that only several ranks together can read."""
    return isinstance(value, torch.Tensor) and isinstance(described(value), Shard)


def needs_all_ranks(tensor: Tensor) -> bool:
    """Whether a tensor that a source has listed is a shard that the ranks must read, or refuse, together."""
    return isinstance(tensor, Refused) and isinstance(tensor.value, Shard) and tensor.value.needs_all_ranks


def is_sharded(source: object) -> bool:
    """Whether a module, a wrapper, a list of stages or a nested dict holds any shard. It reads no iterator."""
    if not world_size():
        return False
    is_container = isinstance(source, torch.nn.Module | torch.Tensor | Mapping | list | tuple)
    if not is_container and Walk("The model").contents(source) is None:
        return False
    return any(map(needs_all_ranks, flatten(source, "The model", Bulk.LIVE).tensors))
