"""FSDP1, which joins the parameters of a module into one flat parameter and gives each rank a range of it."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp._common_utils import clean_tensor_name
from torch.distributed.fsdp._flat_param import FlatParamHandle

from ...._errors import FormatError
from .stack import (
    Instances,
    OptimizerShare,
    Slot,
    Stack,
    Substitute,
    flat_shard,
    split_state,
    unplaced,
    unreadable,
)

_HANDLES = Instances(FlatParamHandle)


def _placed(
    flat: Any, index: int, values: torch.Tensor, is_whole: bool, tie: Hashable = None
) -> torch.Tensor:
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
    shard = flat_shard(stored_shape, start, values, tie)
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
    return _placed(flat, index, values, is_whole, (id(flat), index))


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


def _slot(handle: Any, index: int, state: Mapping[str, Any]) -> Slot:
    """`state` is that of the flat parameter, or with `use_orig_params` that of this rank's part of the one."""
    flat = handle.flat_param
    name, owner, _ = flat._param_infos[index]
    is_whole = not handle.uses_sharded_strategy
    if handle._use_orig_params and is_whole:
        return Slot((owner, name), state)

    def cut(local: torch.Tensor) -> torch.Tensor:
        return _placed(
            flat, index, local if handle._use_orig_params else _range_of(flat, index, local), is_whole
        )

    if handle._use_orig_params:
        length = flat._shard_param_infos[index].numel_in_shard or 0
    else:
        length = flat._sharded_size.numel()
    return Slot((owner, name), split_state(state, length, cut))


def _share(optimizer: Any, handles: list[Any]) -> OptimizerShare | None:
    #: For each tensor that an optimizer may hold: its handle, and the indices of the parameters in it.
    held: dict[int, tuple[Any, Sequence[int]]] = {}
    for handle in handles:
        flat = handle.flat_param
        held[id(flat)] = handle, range(flat._num_params)
        for index, parameter in enumerate(flat._params or ()):
            held[id(parameter)] = handle, [index]
    parameters = [each for group in optimizer.param_groups for each in group["params"]]
    is_flattened = [id(each) in held for each in parameters if each.__dict__.get("_fsdp_flattened")]
    if not is_flattened:
        return None
    if not all(is_flattened):
        raise FormatError(
            "The optimizer holds FSDP1's flat parameters, whose layout only their wrapper knows. Pass the "
            "outermost FullyShardedDataParallel module beside it, as in {'model': model, 'optimizer': optimizer}."
        )
    groups = []
    for group in optimizer.param_groups:
        slots = []
        for parameter in group["params"]:
            state = optimizer.state.get(parameter, {})
            if id(parameter) in held:
                handle, indices = held[id(parameter)]
                slots += [_slot(handle, index, state) for index in indices]
            else:
                slots.append(Slot(parameter, state))
        groups.append(slots)
    has_lost_order = any(each.__dict__.get("_is_flat_param") for each in parameters)
    return OptimizerShare(optimizer.param_groups, groups, has_lost_order)


class _Fsdp1(Stack):
    def wrapped(self, module: torch.nn.Module) -> torch.nn.Module | None:
        return module.module if isinstance(module, FullyShardedDataParallel) else None

    def tensor(self, tensor: torch.Tensor) -> torch.Tensor | None:
        marks = tensor.__dict__
        if not marks.get("_is_flat_param") and not marks.get("_fsdp_flattened"):
            return None
        return unplaced(
            tensor,
            "belongs to an FSDP1 flat parameter, whose layout only its wrapper knows. Pass the outermost "
            "FullyShardedDataParallel module.",
        )

    def live_shards(self) -> Iterator[torch.Tensor]:
        for handle in _HANDLES():
            flat = getattr(handle, "flat_param", None)  # A handle whose set-up failed has none.
            if flat is not None and handle.uses_sharded_strategy:
                yield getattr(flat, "_local_shard", flat)

    def substitutes(self, module: Any) -> Iterator[Substitute]:
        if not isinstance(module, FullyShardedDataParallel):
            return
        if module._handle is not None:
            yield Substitute(module.module, "_flat_param", None)
            yield from _parameters(module._handle)
        if module._is_root and module.mixed_precision.buffer_dtype is not None:
            yield from _buffers(module)

    def optimizer(self, optimizer: Any, models: Sequence[torch.nn.Module]) -> OptimizerShare | None:
        if not isinstance(optimizer, torch.optim.Optimizer):
            return None
        wrappers = [each for model in models for each in model.modules() if self.wrapped(each) is not None]
        return _share(optimizer, [each._handle for each in wrappers if each._handle is not None])


STACK = _Fsdp1()
