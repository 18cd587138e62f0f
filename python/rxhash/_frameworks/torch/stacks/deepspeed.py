"""DeepSpeed. ZeRO-1 and 2 leave the weights whole, and ZeRO-3 gives each rank a flat range of each."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

import torch

from ...._base.libraries import is_instance
from .stack import Piece, Stack, Substitute, flat_shard, shard_of, unreadable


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


class _DeepSpeed(Stack):
    def wrapped(self, module: Any) -> torch.nn.Module | None:
        return module.module if is_instance(module, "deepspeed.runtime.engine", "DeepSpeedEngine") else None

    def tensor(self, tensor: torch.Tensor) -> torch.Tensor | None:
        if _is_parallel_expert(tensor):
            return unreadable(
                tensor,
                "is one of DeepSpeed's parallel experts, which rxhash can't place. Leave the experts out with "
                "exclude=, or check a checkpoint that has them joined.",
            )
        if "ds_id" in tensor.__dict__:
            return _zero3_parameter(tensor)
        if _may_be_placeholder(tensor):
            return unreadable(
                tensor,
                "is empty, like the placeholders in a ZeRO-3 model's state_dict(). Pass the model itself, or "
                "leave this tensor out with exclude=.",
            )
        return None

    def substitutes(self, module: Any) -> Iterator[Substitute]:
        for name, parameter in module._parameters.items():
            if parameter is not None and "ds_id" in parameter.__dict__:
                yield Substitute(module, name, self.tensor(parameter))
        if is_instance(module, "deepspeed.runtime.pipe.module", "PipelineModule") and module.num_stages > 1:
            yield from self._stage(module)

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
