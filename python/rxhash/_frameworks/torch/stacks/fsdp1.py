"""FSDP1, which joins the parameters of a module into one flat parameter and gives each rank a range of it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp._common_utils import clean_tensor_name

from .stack import Stack, Substitute, flat_shard, unreadable


def _placed(flat: Any, index: int, values: torch.Tensor, is_whole: bool) -> torch.Tensor:
    """One of the parameters in `flat`, given this rank's elements of it."""
    shape = flat._shapes[index]
    if flat._param_extensions[index] is not None:
        return unreadable(
            values, "is tensor-parallel inside FSDP1, which rxhash can't read. Pass its sharded state dict."
        )
    # FSDP1 keeps the elements in the order that they had in memory, which differs for channels_last.
    in_memory = list(range(len(shape)))
    if not flat._contiguities[index]:
        in_memory.sort(key=lambda axis: -flat._strides[index][axis])
    stored_shape = [shape[axis] for axis in in_memory]
    back = [in_memory.index(axis) for axis in range(len(shape))]
    if is_whole:
        return values.view(stored_shape).permute(back)
    start = flat._shard_param_infos[index].intra_param_start_idx or 0
    shard = flat_shard(stored_shape, start, values, (id(flat), index))
    return shard if back == sorted(back) else shard.with_axes(back)


def _range_of(flat: Any, index: int, local: torch.Tensor) -> torch.Tensor:
    """One parameter's elements in a tensor that is laid out as this rank's shard of `flat`."""
    place = flat._shard_param_infos[index]
    if not place.in_shard:
        return local.new_empty(0)
    return local[place.offset_in_shard : place.offset_in_shard + place.numel_in_shard]


def _parameter(handle: Any, index: int) -> torch.Tensor:
    flat = handle.flat_param
    name, owner, _ = flat._param_infos[index]
    live = owner._parameters.get(name)
    is_whole = not handle.uses_sharded_strategy
    state = handle._training_state.name
    is_summoned = state == "SUMMON_FULL_PARAMS" and not handle.is_sharded(flat)
    if is_summoned and flat._param_extensions[index] is None:
        whole: torch.Tensor = live.detach()
        return whole
    # While a pass runs, the flat parameter is a gathered copy, perhaps in a narrower dtype.
    local = getattr(flat, "_local_shard", flat).detach()
    if local.untyped_storage().nbytes() < local.nbytes:
        return unreadable(local, "has had its storage freed or offloaded. Bring it back first.")
    values = _range_of(flat, index, local)
    is_at_rest = state == "IDLE" and flat.data_ptr() == local.data_ptr()
    if is_at_rest and handle._use_orig_params and not handle._skipped_use_sharded_views:
        # What someone has assigned to the parameter reaches the flat one only at the next forward pass.
        if is_whole:
            return live.detach()  # type: ignore[no-any-return]
        if live.numel() == values.numel():
            values = live.detach().reshape(-1)
    return _placed(flat, index, values, is_whole)


def _parameters(handle: Any) -> Iterator[Substitute]:
    flat = handle.flat_param
    found = {}
    for index, (name, owner, _) in enumerate(flat._param_infos):
        found[owner, name] = _parameter(handle, index)
        yield Substitute(owner, name, found[owner, name])
    for tied in flat._shared_param_infos:
        yield Substitute(tied.module, tied.param_name, found[tied.prim_module, tied.prim_param_name])


def _buffers(wrapper: Any) -> Iterator[Substitute]:
    """Mixed precision narrows the buffers for good at the first pass, and FSDP1 saves them widened again."""
    for path, owner in wrapper.named_modules():
        for name, buffer in owner.named_buffers(recurse=False):
            dtype = wrapper._buffer_name_to_orig_dtype.get(clean_tensor_name(f"{path}.{name}"), buffer.dtype)
            is_narrowed = buffer.dtype == wrapper.mixed_precision.buffer_dtype and buffer.dtype != dtype
            if is_narrowed and name not in owner._non_persistent_buffers_set:
                yield Substitute(owner, name, buffer.to(dtype))


class _Fsdp1(Stack):
    def wrapped(self, module: torch.nn.Module) -> torch.nn.Module | None:
        return module.module if isinstance(module, FullyShardedDataParallel) else None

    def tensor(self, tensor: torch.Tensor) -> torch.Tensor | None:
        marks = tensor.__dict__
        if not marks.get("_is_flat_param") and not marks.get("_fsdp_flattened"):
            return None
        return unreadable(
            tensor,
            "belongs to an FSDP1 flat parameter, whose layout only its wrapper knows. Pass the outermost "
            "FullyShardedDataParallel module.",
        )

    def substitutes(self, module: Any) -> Iterator[Substitute]:
        if not isinstance(module, FullyShardedDataParallel):
            return
        if module._handle is not None:
            yield Substitute(module.module, "_flat_param", None)
            yield from _parameters(module._handle)
        if module._is_root and module.mixed_precision.buffer_dtype is not None:
            yield from _buffers(module)


STACK = _Fsdp1()
