"""Digests the state that a resume must bring back, under names that begin with the part: `optimizer.`, `weights.`."""

from __future__ import annotations

import contextlib
import json
import random
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from .. import distributed
from .._base.libraries import is_instance
from .._base.parsing import JsonObject
from .._base.text import first_line
from .._checkpoints.record import entries_of
from .._digest import digest
from .._errors import FormatError
from .._frameworks.torch import optimizers
from .._frameworks.torch.modules import contents_of
from .._frameworks.torch.stacks.table import is_shard, is_sharded
from .._manifest import Manifest
from .._ranks.collectives import Ranks
from .._watch.stepping import joined, named_modules

T = TypeVar("T")


def has_ranks() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def on_all_ranks(step: Callable[[], T]) -> list[T]:
    """Each rank's result. An error on one rank is raised on all, so that none trains on alone."""
    return Ranks(None).gather(step) if has_ranks() else [step()]


def in_step(step: Callable[[], T]) -> T:
    """As `on_all_ranks`, for a result that stays on this rank."""
    return Ranks(None).keep_and_gather(lambda: (step(), None))[0] if has_ranks() else step()


#: Settings that say where things are, what is logged or how fast it goes, and those that may be credentials.
_NO_EFFECT = re.compile(
    r"^_|(^|_)(dir|path|file|root|host|port|url|timeout|proc|workers|log|logging|verbose|cache|version|resume|ckpt"
    r"|name|id|id2label|label2id|dtype|token|key|secret|password)(_|$)"
)
#: A choice, such as a kind of loss. Longer text is a path, a prompt or a credential.
_WORD = re.compile(r"[a-zA-Z][\w-]{0,23}")


def as_json(values: Mapping[str, object]) -> JsonObject:
    """The values as they are once a record has been written and read."""

    def plain(value: object) -> object:
        return value.tolist() if isinstance(value, np.ndarray | np.generic) else type(value).__name__

    converted: JsonObject = json.loads(json.dumps(values, default=plain))
    return converted


def plain_settings(prefix: str, values: Mapping[str, object]) -> JsonObject:
    """Those of a library's or a user's settings that may change what a run computes."""
    kept: JsonObject = {}
    for name, value in values.items():
        if _NO_EFFECT.search(str(name)):
            continue
        if isinstance(value, Mapping):
            kept |= plain_settings(f"{prefix}.{name}", value)
        elif isinstance(value, bool | int | float | None) or (
            isinstance(value, str) and _WORD.fullmatch(value)
        ):
            kept[f"{prefix}.{name}"] = value if value == value else "NaN"
    return kept


class Training(NamedTuple):
    """The live objects of a run."""

    model: torch.nn.Module
    optimizers: Sequence[Any]
    schedulers: Sequence[Any]
    scaler: Any


def _unwrapped(optimizer: Any) -> Any:
    """The optimizer inside all wrappers but DeepSpeed's, which holds state of its own."""
    while hasattr(optimizer, "optimizer"):
        if is_instance(optimizer, "deepspeed.runtime.base_optimizer", "DeepSpeedOptimizer"):
            break
        optimizer = optimizer.optimizer
    if is_instance(optimizer, "torch.distributed.optim", "ZeroRedundancyOptimizer"):
        raise FormatError(
            "The rxhash callback can't read the state of a ZeroRedundancyOptimizer, which is spread over the "
            "ranks. Use FSDP or DeepSpeed's ZeRO, or watch the run with rxhash.watch."
        )
    return optimizer


def parameter_names(optimizer: Any, model: torch.nn.Module) -> list[str]:
    """The names of its parameters, in the order by which it numbers them. One that the model lacks keeps its number."""
    names = optimizers.parameter_names(_unwrapped(optimizer), [model])
    return [name or str(number) for number, name in enumerate(names)]


def _optimizer_state(optimizer: Any, model: torch.nn.Module) -> dict[str, Any]:
    """Its unsharded `state_dict`, with each parameter's name in place of its number."""
    children = optimizers.optimizer_contents(_unwrapped(optimizer), [model]).children
    assert isinstance(children, Mapping)
    saved: dict[Any, Any] = dict(children)
    if "state" not in saved or "param_groups" not in saved:
        return saved
    # With names, state that was loaded into the wrong parameter is a difference.
    names = dict(enumerate(optimizers.parameter_names(_unwrapped(optimizer), [model])))
    for key in saved.keys() & {"state", "master"}:
        saved[key] = {names.get(number) or number: each for number, each in saved[key].items()}
    groups = []
    for group in saved["param_groups"]:
        settings = {key: value for key, value in group.items() if key != "param_names"}
        settings["params"] = ",".join(str(names.get(number) or number) for number in group["params"])
        groups.append(settings)
    return saved | {"param_groups": groups}


def _part(name: str, states: Sequence[object]) -> dict[str, object]:
    """A part's states are numbered only if there are several."""
    return {name: states[0] if len(states) == 1 else states} if states else {}


def weights_of(model: torch.nn.Module) -> Mapping[str, object]:
    weights = contents_of(model).children
    assert isinstance(weights, Mapping)
    return weights


def frozen_in(model: torch.nn.Module) -> set[str]:
    """The parameters that do not require gradients, under their names without any wrapper."""
    frozen = set()
    for prefix, module, _ in named_modules(model):
        for name, parameter in module._parameters.items():
            if parameter is not None and not parameter.requires_grad:
                frozen.add(joined(prefix, name))
    return frozen


def state_of(training: Training) -> dict[str, object]:
    """What a checkpoint is meant to hold. Caches and other buffers that are not persistent are left out."""
    scaler = training.scaler.state_dict() if training.scaler is not None else None
    return (
        {"weights": weights_of(training.model)}
        | _part("optimizer", [_optimizer_state(each, training.model) for each in training.optimizers])
        | _part("scheduler", [each.state_dict() for each in training.schedulers])
        | _part("scaler", [scaler] if scaler else [])
    )


@contextlib.contextmanager
def first_ranks_buffers(model: torch.nn.Module) -> Iterator[None]:
    """Let every rank show rank 0's buffers for a while, as one digest of a sharded model needs.

    Ranks rightly hold some buffers apart, such as the statistics of a batch norm.
    """
    places = {}
    for prefix, module in model.named_modules():
        for name, buffer in module._buffers.items():
            if buffer is not None and not is_shard(buffer):
                places[f"{prefix}.{name}"] = module._buffers, name
    own = {key: buffers[name] for key, (buffers, name) in places.items()}
    found = on_all_ranks(lambda: entries_of(digest(own, whole=True)) if own else {})
    apart = [key for key in found[0] if any(each.get(key, found[0][key]) != found[0][key] for each in found)]
    first: dict[str, Any] = {}
    if apart:
        first = on_all_ranks(lambda: {} if dist.get_rank() else {key: own[key].cpu() for key in apart})[0]
    try:
        for key in first.keys() & places.keys():
            buffers, name = places[key]
            buffers[name] = first[key]
        yield
    finally:
        for key in first.keys() & places.keys():
            buffers, name = places[key]
            buffers[name] = own[key]


def is_spread(training: Training) -> bool:
    """Whether only all ranks together hold the state."""
    return has_ranks() and is_sharded(state_of(training))


def state_manifest(training: Training, hashing: Mapping[str, Any]) -> Manifest:
    """Every rank must call it if the state `is_spread`."""
    state = state_of(training)
    if not is_sharded(state):
        return digest(state, whole=True, **hashing)
    with first_ranks_buffers(training.model):
        return distributed.digest(in_step(lambda: state_of(training)), whole=True, **hashing)


# Reads, digests and sets the global random generators of Python, NumPy and torch.


def _device_module(device: torch.device) -> Any:
    """`torch.cuda` or the like, if the device has a generator of its own."""
    module = getattr(torch, device.type, None)
    return module if device.type != "cpu" and hasattr(module, "get_rng_state") else None


def rng_states(device: torch.device) -> JsonObject:
    """The state of each generator that this rank draws from, as JSON. Reading them draws nothing."""
    found = {
        "python": random.getstate(),
        "numpy": np.random.get_state(legacy=False),
        "torch": torch.get_rng_state().numpy().tobytes().hex(),
    }
    if module := _device_module(device):
        found[device.type] = module.get_rng_state(device).numpy().tobytes().hex()
    return as_json(found)


def rng_manifest(generators: JsonObject) -> Manifest:
    """One entry for each generator, such as `rng.numpy`."""
    texts = {name: json.dumps(state, sort_keys=True).encode() for name, state in generators.items()}
    return digest({f"rng.{name}": np.frombuffer(text, np.uint8) for name, text in texts.items()})


def restore_rng(generators: JsonObject, device: torch.device, label: str) -> None:
    def as_tensor(name: str) -> torch.Tensor:
        return torch.frombuffer(bytearray.fromhex(generators[name]), dtype=torch.uint8)

    try:
        version, words, gaussian = generators["python"]
        random.setstate((version, tuple(words), gaussian))
        np.random.set_state(generators["numpy"])
        torch.set_rng_state(as_tensor("torch"))
        if device.type in generators and (module := _device_module(device)):
            module.set_rng_state(as_tensor(device.type), device)
    except (LookupError, TypeError, ValueError, OverflowError, RuntimeError) as error:
        raise FormatError(
            f"{label}: its RNG state can't be restored ({first_line(error)}). Resume without restore_rng."
        ) from None
