"""DeepSpeed. ZeRO-1 and 2 leave the weights whole, and ZeRO-3 gives each rank a flat range of each."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ...._base.libraries import is_instance
from ...._errors import FormatError
from .stack import (
    OptimizerShare,
    Piece,
    Slot,
    Stack,
    Substitute,
    flat_shard,
    shard_of,
    split_state,
    unplaced,
    unreadable,
)


def _zero3_parameter(parameter: Any) -> torch.Tensor:
    part = getattr(parameter, "ds_tensor", None)
    # Small parameters stay gathered, and so do all within GatheredParameters.
    is_full_size = parameter.numel() == getattr(parameter, "ds_numel", None)
    if is_full_size and (part is None or parameter.ds_status.name == "AVAILABLE"):
        whole: torch.Tensor = parameter.detach()
        return whole
    remedy = "Read it inside deepspeed.zero.GatheredParameters."
    if part is None:
        return unreadable(parameter, f"is a ZeRO-3 placeholder with no partition. {remedy}")
    if part.final_location == "nvme" or (part.numel() != part.ds_numel and part.dtype == parameter.dtype):
        return unreadable(parameter, f"has a ZeRO-3 partition that is offloaded. {remedy}")
    if part.dtype != parameter.dtype or hasattr(part, "ds_quant_scale"):
        return unreadable(parameter, f"has a ZeRO-3 partition that is quantised. {remedy}")
    rank = torch.distributed.get_rank(parameter.ds_process_group)
    return flat_shard(parameter.ds_shape, rank * part.ds_numel, part, id(parameter))


def _is_parallel_expert(parameter: torch.Tensor) -> bool:
    """Each rank numbers its own experts from 0, so one name stands for different experts."""
    marks = parameter.__dict__
    return marks.get("allreduce") is False and marks.get("group_name", "ep_size_1") != "ep_size_1"


def _may_be_placeholder(tensor: torch.Tensor) -> bool:
    """`state_dict()` strips ZeRO-3's marks from its empty placeholders, and all models would hash alike."""
    if type(tensor) is not torch.Tensor or tensor.is_nested or tensor.shape != (0,):
        return False
    partitioning = sys.modules.get("deepspeed.runtime.zero.partition_parameters")
    return partitioning is not None and partitioning.Init.param_id > 0 and tensor.is_floating_point()


def _is_stage(module: Any) -> bool:
    return is_instance(module, "deepspeed.runtime.pipe.module", "PipelineModule") and module.num_stages > 1


# DeepSpeed's optimizers step flat float32 copies of the parameters, of which ZeRO gives each rank a range.

#: How many elements of a master are compared with its parameter at a time.
_BATCH = 4 << 20
_LOSS_SCALE = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


class _Range(NamedTuple):
    """The elements of one parameter that lie in a flat master."""

    parameter: Any
    #: Where they start in the master, where they start in the parameter, and their number.
    offset: int
    start: int
    length: int
    #: The same elements as the model has them.
    live: torch.Tensor


def _have_same_bits(master: torch.Tensor, live: torch.Tensor) -> bool:
    for ours, theirs in zip(torch.split(master, _BATCH), torch.split(live, _BATCH), strict=True):
        if not torch.equal(ours.view(torch.uint8), theirs.to(ours.device).view(torch.uint8)):
            return False
    return True


def _slot(held: _Range, master: torch.Tensor, state: Mapping[str, Any], is_whole: bool = False) -> Slot:
    parameter = held.parameter
    shape = getattr(parameter, "ds_shape", parameter.shape)
    is_split = _is_parallel_expert(parameter) or parameter.__dict__.get("tensor_model_parallel")

    def cut(flat: torch.Tensor) -> torch.Tensor:
        if is_split:
            return unreadable(flat, "belongs to a parallel expert or layer, which rxhash can't place.")
        if flat.numel() < held.offset + held.length:
            return unreadable(flat, "is offloaded. Bring the optimizer's state back first.")
        values = flat.detach()[held.offset : held.offset + held.length]
        return values.view(shape) if is_whole else flat_shard(shape, held.start, values)

    own = split_state(state, master.numel(), cut)
    copy = cut(master)
    if master.dtype != parameter.dtype or getattr(copy, "refusal", None):
        return Slot(parameter, own, copy)
    # A master of the model's own dtype only repeats the weights, and an unsharded optimizer has none.
    values = master.detach()[held.offset : held.offset + held.length]
    is_repeat = not held.length or (held.live.shape == values.shape and _have_same_bits(values, held.live))
    return Slot(parameter, own, None if is_repeat else "not the parameter's values")


def _zero2_slots(optimizer: Any, groups: list[Any], masters: list[torch.Tensor]) -> list[list[Slot]]:
    found = []
    for parameters, master in zip(groups, masters, strict=True):
        slots = []
        for parameter in parameters:
            mapping = parameter._hp_mapping
            held = _Range(parameter, 0, 0, 0, parameter)
            if mapping is not None:
                start = mapping.lp_fragment_address.start
                length = mapping.lp_fragment_address.numel
                live = parameter.detach().reshape(-1)[start : start + length]
                held = _Range(parameter, mapping.hp_fragment_address.start, start, length, live)
            slots.append(_slot(held, master, optimizer.optimizer.state.get(master, {})))
        found.append(slots)
    return found


def _zero3_slots(optimizer: Any) -> list[list[Slot]]:
    found: list[list[Slot]] = [[] for _ in optimizer.optimizer.param_groups]
    backup = getattr(optimizer, "backup_optimizer", None)
    for number, parameters in enumerate(optimizer.fp16_groups):
        master = optimizer.fp32_partitioned_groups_flat[number]
        state = optimizer.optimizer.state.get(master) or (backup.state.get(master, {}) if backup else {})
        offset = 0
        for parameter in parameters:
            part = parameter.ds_tensor
            start = torch.distributed.get_rank(parameter.ds_process_group) * part.ds_numel
            length = max(min(part.ds_numel, parameter.ds_numel - start), 0)
            held = _Range(parameter, offset, start, length, part.detach()[:length])
            found[optimizer.sub_group_to_group_id[number]].append(_slot(held, master, state))
            offset += part.ds_numel
    return found


def _fused_slots(optimizer: Any) -> list[list[Slot]]:
    found = []
    for parameters, master in zip(optimizer.fp16_groups, optimizer.fp32_groups_flat, strict=True):
        slots = []
        offset = 0
        for parameter in parameters:
            held = _Range(parameter, offset, 0, parameter.numel(), parameter.detach().reshape(-1))
            slots.append(_slot(held, master, optimizer.optimizer.state.get(master, {}), is_whole=True))
            offset += parameter.numel()
        found.append(slots)
    return found


def _unfused_slots(optimizer: Any) -> list[list[Slot]]:
    found = []
    for parameters, masters in zip(optimizer.fp16_groups, optimizer.fp32_groups, strict=True):
        slots = []
        for parameter, master in zip(parameters, masters, strict=True):
            slots.append(Slot(parameter, optimizer.optimizer.state.get(master, {}), master))
        found.append(slots)
    return found


#: By the class's name, since a subclass may keep its state elsewhere.
_SLOTS: dict[str, Callable[[Any], list[list[Slot]]]] = {
    "DeepSpeedZeroOptimizer": lambda own: _zero2_slots(
        own, own.bit16_groups, own.single_partition_of_fp32_groups
    ),
    "BF16_Optimizer": lambda own: _zero2_slots(own, own.bf16_groups, own.fp32_groups_flat_partition),
    "DeepSpeedZeroOptimizer_Stage3": _zero3_slots,
    "FP16_Optimizer": _fused_slots,
    "FP16_UnfusedOptimizer": _unfused_slots,
}


def _owner_of(optimizer: Any, models: Sequence[torch.nn.Module]) -> Any:
    """DeepSpeed's optimizer: this one, or the one that has taken over the user's own. None if there is none."""
    if is_instance(optimizer, "deepspeed.runtime.base_optimizer", "DeepSpeedOptimizer"):
        return optimizer
    held = [each for group in optimizer.param_groups for each in group["params"]]
    are_flat = all(type(each) is torch.Tensor and each.ndim == 1 for each in held)
    if not are_flat or len(held) > len(optimizer.param_groups):
        return None
    for model in models:
        for holder in (*model.modules(), *model.parameters()):
            for name in ("optimizer", "_zero_optimizer", "_z3_optimizer"):
                owner = holder.__dict__.get(name)
                is_ours = is_instance(owner, "deepspeed.runtime.base_optimizer", "DeepSpeedOptimizer")
                if is_ours and getattr(owner, "optimizer", None) is optimizer:
                    return owner
    if torch.distributed.is_initialized():
        raise FormatError(
            "The optimizer holds one flat tensor in each group, as it does once DeepSpeed has given it this "
            "rank's partition. Pass engine.optimizer. If DeepSpeed has not taken it over, pass its state_dict()."
        )
    return None


def _share(optimizer: Any) -> OptimizerShare:
    kind = type(optimizer).__name__
    if kind not in _SLOTS or getattr(optimizer, "swap_optimizer", False):
        raise FormatError(
            f"The state of this {kind} is on NVMe, or in a layout that rxhash can't read. Pass the model without it."
        )
    scaler = getattr(optimizer, "loss_scale_config", None) or getattr(optimizer, "loss_scaler", None)
    beside = {}
    if getattr(scaler, "dynamic", False) or getattr(scaler, "dynamic_loss_scale", False):
        beside["loss_scale"] = {name: getattr(scaler, name) for name in _LOSS_SCALE}
    return OptimizerShare(optimizer.optimizer.param_groups, _SLOTS[kind](optimizer), beside=beside)


class _DeepSpeed(Stack):
    def wrapped(self, module: Any) -> torch.nn.Module | None:
        return module.module if is_instance(module, "deepspeed.runtime.engine", "DeepSpeedEngine") else None

    def tensor(self, tensor: torch.Tensor) -> torch.Tensor | None:
        if _is_parallel_expert(tensor):
            return unplaced(
                tensor,
                "is one of DeepSpeed's parallel experts, which rxhash can't place. Leave the experts out with "
                "exclude=, or check a checkpoint that has them joined.",
            )
        if "ds_id" in tensor.__dict__:
            return _zero3_parameter(tensor)
        if _may_be_placeholder(tensor):
            return unplaced(
                tensor,
                "is empty, like the placeholders in a ZeRO-3 model's state_dict(). Pass the model itself, or "
                "leave this tensor out with exclude=.",
            )
        return None

    def has_taken_over(self, examples: Iterable[torch.nn.Module], tensors: Iterable[object]) -> bool:
        if any(self.wrapped(each) is not None or _is_stage(each) for each in examples):
            return True
        return any(map(hasattr, tensors, itertools.repeat("ds_id")))

    def substitutes(self, module: Any) -> Iterator[Substitute]:
        for name, parameter in module._parameters.items():
            marks = {} if parameter is None else parameter.__dict__
            if "ds_id" in marks and not marks.get("tensor_model_parallel"):
                yield Substitute(module, name, self.tensor(parameter))
        if _is_stage(module):
            yield from self._stage(module)

    def optimizer(self, optimizer: Any, models: Sequence[torch.nn.Module]) -> OptimizerShare | None:
        if any(_is_stage(module) for model in models for module in model.modules()):
            raise FormatError(
                "Each stage of a DeepSpeed pipeline numbers its optimizer's state from 0, so rxhash can't join "
                "them. Pass the model without its optimizer."
            )
        owner = _owner_of(optimizer, models)
        return None if owner is None else _share(owner)

    def _stage(self, pipeline: torch.nn.Module) -> Iterator[Substitute]:
        """A stage names its layers by their places in the whole model, and holds each of them whole."""
        for owner in pipeline.modules():
            for name, parameter in owner.named_parameters(recurse=False):
                if not parameter.__dict__.get("tensor_model_parallel") and self.tensor(parameter) is None:
                    piece = Piece((0,) * parameter.ndim, parameter.detach())
                    yield Substitute(
                        owner, name, shard_of(parameter.shape, parameter.dtype, [piece], id(parameter))
                    )


STACK = _DeepSpeed()
