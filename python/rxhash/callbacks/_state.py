"""The training state that a resume must bring back, and the record of it that a checkpoint stores."""

from __future__ import annotations

import json
import random
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from .. import _manifest
from .._base.libraries import is_instance
from .._base.parsing import JsonObject, check_version, is_count, parse_json
from .._base.text import first_line
from .._digest import digest
from .._errors import FormatError
from .._frameworks.torch.modules import contents_of
from .._frameworks.torch.tensors import is_dtensor
from .._manifest import Manifest
from .._watch.events import is_texts

# Lists what a resume must bring back, under names that begin with the part: `optimizer.`, `weights.`.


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


# Reads, digests and sets the global random generators of Python, NumPy and torch.


def _device_module(device: torch.device) -> Any:
    """`torch.cuda` or the like, if the device has a generator of its own."""
    module = getattr(torch, device.type, None)
    return module if device.type != "cpu" and hasattr(module, "get_rng_state") else None


def states(device: torch.device) -> JsonObject:
    """The state of each generator that this rank draws from, as JSON. Reading them draws nothing."""
    found = {
        "python": random.getstate(),
        "numpy": np.random.get_state(legacy=False),
        "torch": torch.get_rng_state().numpy().tobytes().hex(),
    }
    if module := _device_module(device):
        found[device.type] = module.get_rng_state(device).numpy().tobytes().hex()
    plain: JsonObject = json.loads(json.dumps(found, default=np.ndarray.tolist))
    return plain


def manifest(generators: JsonObject) -> Manifest:
    """One entry for each generator, such as `rng.numpy`."""
    texts = {name: json.dumps(state, sort_keys=True).encode() for name, state in generators.items()}
    return digest({f"rng.{name}": np.frombuffer(text, np.uint8) for name, text in texts.items()})


def restore(generators: JsonObject, device: torch.device, label: str) -> None:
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


# What a callback stores in a checkpoint: the manifest of the training state, and the step of the log.

FORMAT = "rxhash-resume"
VERSION = 1


class SavedRng(NamedTuple):
    """The generators of one rank."""

    manifest: Manifest
    states: JsonObject


class CheckpointRecord(NamedTuple):
    #: How many steps the watched optimizer had taken. A step that a gradient scaler skips is not one.
    step: int
    #: A digest of the log's record of that step, if the log has one.
    logged: str | None
    #: The weights, optimizers, schedulers and gradient scaler.
    manifest: Manifest
    #: The parameters that did not require gradients.
    frozen: list[str]
    #: One for each rank. It is empty for the Trainer, which saves the generators itself.
    rng: tuple[SavedRng, ...] = ()


def as_text(record: CheckpointRecord) -> str:
    data = {
        "format": FORMAT,
        "version": VERSION,
        "step": record.step,
        "logged": record.logged,
        "manifest": _manifest.to_json(record.manifest),
        "frozen": record.frozen,
        "rng": [{"manifest": _manifest.to_json(each.manifest), "states": each.states} for each in record.rng],
    }
    return json.dumps(data) + "\n"


def _damaged(label: str) -> FormatError:
    return FormatError(
        f"{label}: the record of the rxhash callback is damaged. Restore it, or remove it to resume unchecked."
    )


def from_text(text: object, label: str) -> CheckpointRecord:
    if not isinstance(text, str | bytes):
        raise _damaged(label)
    data = parse_json(text.encode(errors="replace") if isinstance(text, str) else text, label)
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise _damaged(label)
    check_version(data, VERSION, label)
    step, logged, ranks = data.get("step"), data.get("logged"), data.get("rng")
    if not (is_count(step) and isinstance(logged, str | None) and isinstance(ranks, list)):
        raise _damaged(label)
    if not all(isinstance(each, dict) and isinstance(each.get("states"), dict) for each in ranks):
        raise _damaged(label)
    frozen = data.get("frozen")
    if not isinstance(frozen, list) or not is_texts(frozen):
        raise _damaged(label)
    rng = tuple(SavedRng(_manifest.from_json(each.get("manifest"), label), each["states"]) for each in ranks)
    return CheckpointRecord(step, logged, _manifest.from_json(data.get("manifest"), label), frozen, rng)
