"""Lists what a resume must bring back, under names that begin with the part: `optimizer.`, `weights.`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from .._base.libraries import is_instance
from .._errors import FormatError
from .._frameworks.torch.modules import contents_of
from .._frameworks.torch.tensors import is_dtensor


class Training(NamedTuple):
    """The live objects of a run."""

    model: torch.nn.Module
    optimizers: Sequence[Any]
    schedulers: Sequence[Any]
    scaler: Any


def sharding_error(library: str) -> FormatError:
    return FormatError(
        f"The rxhash callback does not support {library}, where each rank holds only a part of the state. "
        "Remove the callback. rxhash.watch and rxhash.distributed.digest read a model of DTensors."
    )


def refuse_sharded(training: Training) -> None:
    if any(map(is_dtensor, training.model.parameters())):
        raise sharding_error("FSDP2 or tensor parallelism")
    for optimizer in training.optimizers:
        if is_instance(unwrapped(optimizer), "torch.distributed.optim", "ZeroRedundancyOptimizer"):
            raise sharding_error("ZeroRedundancyOptimizer")


def unwrapped(optimizer: Any) -> Any:
    """The optimizer inside the wrappers of Accelerate and Lightning."""
    while hasattr(optimizer, "optimizer"):
        optimizer = optimizer.optimizer
    return optimizer


def _optimizer_state(optimizer: Any, names: Mapping[int, str]) -> dict[str, object]:
    """Its `state_dict`, with each parameter's name in place of its number."""
    saved = dict(optimizer.state_dict())
    if "state" not in saved or "param_groups" not in saved:
        return saved
    # With names, state that was loaded into the wrong parameter is a difference.
    named = {
        number: names.get(id(parameter), number)
        for group, live in zip(saved["param_groups"], optimizer.param_groups, strict=False)
        for number, parameter in zip(group["params"], live["params"], strict=False)
    }
    saved["state"] = {named.get(number, number): each for number, each in saved["state"].items()}
    saved["param_groups"] = [
        {key: value for key, value in group.items() if key != "param_names"}
        | {"params": ",".join(str(named.get(number, number)) for number in group["params"])}
        for group in saved["param_groups"]
    ]
    return saved


def _part(name: str, states: Sequence[object]) -> dict[str, object]:
    """A part's states are numbered only if there are several."""
    return {name: states[0] if len(states) == 1 else states} if states else {}


def frozen_in(model: torch.nn.Module) -> set[str]:
    """The parameters that do not require gradients, under their names in the weights."""
    weights = contents_of(model).children
    assert isinstance(weights, Mapping)
    return {
        str(name)
        for name, value in weights.items()
        if isinstance(value, torch.nn.Parameter) and not value.requires_grad
    }


def state_of(training: Training) -> dict[str, object]:
    """What a checkpoint is meant to hold. Caches and other buffers that are not persistent are left out."""
    weights = contents_of(training.model).children
    assert isinstance(weights, Mapping)
    names = {id(value): name for name, value in reversed(list(weights.items()))}
    scaler = training.scaler.state_dict() if training.scaler is not None else None
    return (
        {"weights": weights}
        | _part("optimizer", [_optimizer_state(unwrapped(each), names) for each in training.optimizers])
        | _part("scheduler", [each.state_dict() for each in training.schedulers])
        | _part("scaler", [scaler] if scaler else [])
    )
