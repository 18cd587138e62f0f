"""Megatron-Core, whose models say in `sharded_state_dict()` where each of their shards lies.

The names are those of Megatron's own checkpoint, in which layers and experts are the leading axes of one tensor.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import (
    LocalNonpersistentObject,
    ShardedBase,
    ShardedObject,
    ShardedTensor,
    ShardedTensorFactory,
    is_main_replica,
)
from megatron.core.distributed import DistributedDataParallel
from megatron.core.distributed.data_parallel_base import _BaseDataParallel
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear, VocabParallelEmbedding
from megatron.core.transformer.module import Float16Module, MegatronModule
from torch.overrides import TorchFunctionMode

from ...._base.libraries import is_instance
from ...._base.text import first_line
from ...framework import Contents, holds_arrays
from .stack import Instances, Piece, Shard, Stack, shard_of, unreadable
from .table import world_size

_STALE = (
    "may be stale, because with overlap_param_gather a step's weights arrive during the next forward pass. "
    "First call start_param_sync(force_sync=True) on each stage, on every rank."
)
_TWICE = "is held twice by one rank. Give each model's sharded_state_dict() a prefix of its own."
_OPTIMIZER = (
    "is in Megatron's optimizer, which doesn't know where its state lies in the model. In its place, pass "
    "what optimizer.sharded_state_dict() returns for a checkpoint."
)
_UNINITIALISED = (
    "is padded with uninitialised memory, which differs at each call. Ask for the optimizer's state with "
    "metadata={'distrib_optim_sharding_type': 'fully_reshardable'}, or leave it out with exclude=."
)


class _Padding(NamedTuple):
    """Stands for a shard with which the distributed optimizer fills a gap in the tensor of this name."""

    key: str


class _WithoutCopies(TorchFunctionMode):
    """The factories of grouped experts would copy all of them to transpose them, and a view serves as well."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        return args[0] if function is torch.Tensor.contiguous else function(*args, **(kwargs or {}))


def _built(entries: Sequence[Any]) -> Iterator[Any]:
    """A factory takes a fused tensor apart, such as the two halves of a SwiGLU."""
    for entry in entries:
        if isinstance(entry, ShardedTensorFactory):
            with _WithoutCopies():
                parts = entry.build()
            yield from nested_values([parts])
        else:
            yield entry


def _global_tensor(parts: list[Any]) -> Shard:
    """One tensor of the checkpoint, from this rank's `ShardedTensor`s of it."""
    pieces: dict[tuple[int, ...], torch.Tensor] = {}
    first = parts[0]
    outline = torch.empty(first.global_shape, dtype=first.dtype, device="meta")
    for part in parts:
        if part.data is None or part.flattened_range is not None:
            return unreadable(outline, "has a shard with no data, or a flattened one. Pass the model itself.")
        if (tuple(part.global_shape), part.data.dtype) != (outline.shape, outline.dtype):
            return unreadable(outline, "has shards of different dtypes or shapes. Make its layers alike.")
        values = part.data.detach()[(None,) * part.prepend_axis_num]
        earlier = pieces.setdefault(tuple(part.global_offset), values)
        if earlier is not values and not earlier.is_set_to(values):
            return unreadable(outline, _TWICE)
    return shard_of(outline.shape, outline.dtype, map(Piece._make, pieces.items()))


def _as_checkpoint(entries: Sequence[Any], others: dict[Any, object]) -> Contents:
    """What `dist_checkpointing.save` would write of these entries, beside other values."""
    parts: dict[str, list[Any]] = {}
    children = dict(others)
    pickled: dict[str, object] = {}
    for entry in _built(entries):
        if isinstance(entry, ShardedTensor):
            parts.setdefault(entry.key, []).append(entry)
        elif isinstance(entry, ShardedObject) and is_main_replica(entry.replica_id):
            # The checkpoint pickles each in a list, so the arrays in it are not among its tensors.
            if holds_arrays(entry.data, set()):
                pickled[f"{entry.unique_key}.0"] = entry.data
            else:
                children[entry.unique_key] = [entry.data]
    for key, own in parts.items():
        tensor = _global_tensor(own)
        children[key] = unreadable(tensor, _TWICE) if key in children else tensor
    for entry in entries:
        if isinstance(entry, _Padding):
            children[entry.key] = unreadable(torch.empty(1), _UNINITIALISED)
    return Contents(children, unread=list(pickled), attributes=pickled)


# Models, and lists of their virtual stages.


def _inner(module: Any) -> Any:
    if is_instance(module, "torch._dynamo.eval_frame", "OptimizedModule"):
        return _inner(module._orig_mod)
    if isinstance(module, _BaseDataParallel | Float16Module | torch.nn.parallel.DistributedDataParallel):
        return _inner(module.module)
    return module


def _wrappers(stage: torch.nn.Module) -> Iterator[Any]:
    """Those of data parallelism. One that is not given can be found through the hooks that it has left."""
    candidates: list[object] = list(stage.modules())
    for hook in _inner(stage)._forward_pre_hooks.values():
        if inspect.isfunction(hook) and hook.__module__ == DistributedDataParallel.__module__:
            candidates += inspect.getclosurevars(hook).nonlocals.values()
    return (each for each in candidates if isinstance(each, _BaseDataParallel))


def _awaits_weights(buckets: Any) -> bool:
    if buckets.intra_distributed_optimizer_instance_size == 1:
        return False
    has_trained = any(shards is not None for shards in buckets.cached_grad_buffer_shard_list)
    return buckets.param_gather_handle is not None or (has_trained and not buckets.param_gather_dispatched)


def _refusal(stage: torch.nn.Module) -> str | None:
    """Why the stage's parameters are not what its `sharded_state_dict()` takes them for."""
    under_fsdp = (
        "is under one of Megatron's FSDP wrappers, which rxhash can't read. Check a checkpoint of it."
    )
    for wrapper in _wrappers(stage):
        if not isinstance(wrapper, DistributedDataParallel):
            return under_fsdp
        groups = wrapper.bucket_groups + wrapper.expert_parallel_bucket_groups
        if wrapper.use_forward_hook and any(map(_awaits_weights, groups)):
            return _STALE
    for parameter in stage.parameters():
        if is_instance(parameter, "torch.distributed.tensor", "DTensor") or hasattr(
            parameter, "__fsdp_param__"
        ):
            return under_fsdp
    return None


def _entries(model: Any) -> list[Any]:
    group = getattr(getattr(model, "pg_collection", None), "dp_cp", None)
    metadata = None if group is None else {"dp_cp_group": group}
    return list(nested_values(model.sharded_state_dict(metadata=metadata)))


def _refused(models: Sequence[torch.nn.Module], refusal: str) -> Contents:
    """An error raised here would leave the other ranks waiting, so each parameter carries it."""
    children = {}
    for model in models:
        for name, parameter in model.named_parameters():
            children[name] = unreadable(parameter, refusal)
    return Contents(children)


def _of_stages(stages: Sequence[torch.nn.Module]) -> Contents:
    models = [_inner(stage) for stage in stages]
    entries = []
    try:
        refusal = next(filter(None, map(_refusal, stages)), None)
        for model in models:
            entries += _entries(model)
        held = {id(getattr(entry, "data", None)) for entry in entries}
        left_out: dict[Any, object] = {}
        for model in models:
            for name, parameter in model.named_parameters():
                if id(parameter) not in held:
                    left_out[name] = unreadable(
                        parameter, "is not in the model's sharded_state_dict(). Add it."
                    )
        contents = _as_checkpoint(entries, left_out)
    except Exception as error:  # It is the model's own code, which may raise anything.
        return _refused(models, f"is in a model whose sharded_state_dict() fails ({first_line(error)}).")
    if refusal and isinstance(contents.children, dict):
        for tensor in contents.children.values():
            if isinstance(tensor, Shard):
                tensor.refusal = refusal
    return contents


def _is_model(value: object) -> bool:
    return isinstance(value, torch.nn.Module) and isinstance(_inner(value), MegatronModule)


def _are_stages(value: Any) -> bool:
    """Whether it lists the parts of one model, and not several models, such as a policy and its reference."""
    if not (isinstance(value, list | tuple | torch.nn.ModuleList) and value and all(map(_is_model, value))):
        return False
    numbers = {getattr(_inner(stage), "vp_stage", None) for stage in value}
    return len(value) == 1 or (None not in numbers and len(numbers) == len(value))


# Dicts of shards, as they are given to `dist_checkpointing.save`.

_GONE = object()


def _without_shards(value: object, entries: list[Any], within: set[int]) -> object:
    """Move the shards at any depth to `entries`, and return what remains. The value itself is not changed."""
    if isinstance(value, ShardedBase | LocalNonpersistentObject):
        entries.append(value)
        return _GONE
    if not isinstance(value, dict | list) or id(value) in within:
        return value
    mark = value.get("padding") if isinstance(value, dict) else None
    if isinstance(mark, LocalNonpersistentObject) and mark.unwrap() is True:
        entries += [_Padding(each.key) for each in nested_values(value) if isinstance(each, ShardedTensor)]
        return _GONE
    within.add(id(value))
    before = len(entries)
    rest = {}
    for key, child in value.items() if isinstance(value, dict) else enumerate(value):
        remainder = _without_shards(child, entries, within)
        if remainder is not _GONE:
            rest[key] = remainder
    if len(entries) == before:
        return value
    within.remove(id(value))
    return rest or _GONE


_LAYERS = Instances(ColumnParallelLinear, RowParallelLinear, VocabParallelEmbedding)
_MODULES = Instances(MegatronModule)


def _split_parameters(module: Any) -> Iterator[torch.Tensor]:
    """Megatron marks a parameter that it could split, even if there is only one rank to split it among."""
    config = getattr(module, "config", None)
    splits_tensors = getattr(config, "tensor_model_parallel_size", 1) > 1
    expert_sizes = ("expert_model_parallel_size", "expert_tensor_parallel_size")
    splits_experts = any((getattr(config, name, None) or 1) > 1 for name in expert_sizes)
    if not (splits_tensors or splits_experts):
        return
    for parameter in module.parameters():
        marks = parameter.__dict__
        if marks.get("allreduce") is False:
            if splits_experts:
                yield parameter
        elif splits_tensors and marks.get("tensor_model_parallel"):
            yield parameter


class _Megatron(Stack):
    def live_shards(self) -> Iterator[torch.Tensor]:
        for module in _MODULES():
            yield from _split_parameters(module)
        # These may stand in a plain module, and have no marks if their initialisation was skipped.
        for layer in _LAYERS():
            group = getattr(layer, "tp_group", None)
            if group is not None and group.size() > 1:
                yield from layer.parameters() if isinstance(layer, ColumnParallelLinear) else [layer.weight]

    def wrapped(self, module: Any) -> torch.nn.Module | None:
        return module.module if isinstance(module, _BaseDataParallel | Float16Module) else None

    def contents(self, value: Any) -> Contents | None:
        if not world_size():
            return None
        if _is_model(value):
            return _of_stages([value])
        if _are_stages(value):
            return _of_stages(list(value))
        if is_instance(value, "megatron.core.optimizer.optimizer", "MegatronOptimizer"):
            return Contents({"state": unreadable(torch.empty(1), _OPTIMIZER)})
        entries: list[Any] = []
        rest = _without_shards(value, entries, set())
        if not entries:
            return None
        return _as_checkpoint(entries, rest if isinstance(rest, dict) else {})


STACK = _Megatron()
