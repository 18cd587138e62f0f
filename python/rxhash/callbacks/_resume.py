"""The training state that a resume must bring back, its record in a checkpoint, and the check of a resume."""

from __future__ import annotations

import json
import random
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from .. import _manifest
from .._base.libraries import is_instance
from .._base.parsing import Globs, JsonObject, check_version, glob, is_count, parse_json, strings
from .._base.text import counted, first_line, listed, quoted
from .._compare import diff
from .._digest import digest
from .._errors import FormatError, MismatchError, warn
from .._frameworks.torch.modules import contents_of
from .._frameworks.torch.tensors import is_dtensor
from .._manifest import Manifest
from .._ranks.collectives import Ranks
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


# Compares a restored state with a checkpoint's manifest, and names what did not come back.

T = TypeVar("T")

PARTS = ("weights", "optimizer", "scheduler", "scaler", "rng", "trainable")


def on_all_ranks(step: Callable[[], T]) -> list[T]:
    """Each rank's result. An error on one rank is raised on all, so that none trains on alone."""
    is_distributed = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
    return Ranks(None).gather(step) if is_distributed else [step()]


def _part_of(name: str) -> str:
    return name.partition(".")[0]


def _entries(manifest: Manifest) -> dict[str, object]:
    """The content under each name. A tied tensor is listed under all of its names."""
    entries: dict[str, object] = {name: tensor[1:] for name, tensor in manifest.tensors.items()}
    return entries | {alias: entries[name] for alias, name in manifest.aliases.items()} | manifest.extras


class ResumeCheck:
    """Judges resumes by the user's `allow`."""

    def __init__(self, allow: Globs) -> None:
        self._allowed = strings(allow, "allow")
        for pattern in self._allowed:
            if not any(map(glob(_part_of(pattern)), PARTS)):
                raise FormatError(
                    f"allow has {quoted(pattern)}, which names no part of a checkpoint. Give one of "
                    f"{', '.join(PARTS)}, or a glob that starts with one, such as 'optimizer.*.lr'."
                )

    def allows(self, name: str) -> bool:
        return any(glob(each)(name) or glob(f"{each}.*")(name) for each in self._allowed)

    def differences(self, saved: Manifest, restored: Manifest) -> list[str]:
        """The names that differ, or that only one side has, and are not allowed to."""
        names = {name for name, _ in _entries(saved).items() ^ _entries(restored).items()}
        return sorted(name for name in names if not self.allows(name))

    def check(
        self,
        label: str,
        sides: Callable[[], tuple[Manifest, Manifest] | None],
        hint: str = "",
        parts: Collection[str] = PARTS,
    ) -> None:
        """Raise `MismatchError` on every rank if the saved and the restored side differ on any.

        `sides` gives None on a rank that has nothing to compare with.
        """

        def compare() -> tuple[list[str], tuple[Manifest, Manifest] | None]:
            if (pair := sides()) is None:
                return [], None
            names = [name for name in self.differences(*pair) if _part_of(name) in parts]
            return names, pair if names else None

        found = on_all_ranks(compare)
        if failed := {rank: pair for rank, (_, pair) in enumerate(found) if pair}:
            names = sorted({name for each, _ in found for name in each})
            ranks = list(failed) if len(found) > 1 else []
            hints = _other_dtypes(names, *failed[min(failed)]), hint
            message = _message(label, names, ranks, "\n".join(filter(None, hints)))
            raise MismatchError(message, diff(*failed[min(failed)]), names=names, ranks=ranks)


def _other_dtypes(names: list[str], saved: Manifest, restored: Manifest) -> str:
    """Says which of those tensors came back in another dtype, if any did."""
    both = [name for name in names if name in saved.tensors and name in restored.tensors]
    if not (cast := [name for name in both if saved.tensors[name].dtype != restored.tensors[name].dtype]):
        return ""
    was, now = saved.tensors[cast[0]].dtype, restored.tensors[cast[0]].dtype
    text = f"{counted(len(cast), 'tensor')} came back in another dtype: {quoted(cast[0])} was {was} and is {now}."
    if _part_of(cast[0]) == "optimizer":
        text += " When torch loads an optimizer's state, it casts that to the dtype of the parameters."
    return text


def _message(label: str, names: Iterable[str], ranks: list[int], hint: str) -> str:
    by_part = {part: own for part in PARTS if (own := [name for name in names if _part_of(name) == part])}
    where = f" on rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}" if ranks else ""
    lines = [f"{label}: the resume did not bring back the {' or the '.join(by_part)}{where}."]
    lines += [f"  {part}: {listed(own)}" for part, own in by_part.items()]
    advice = "If that is intended, pass those parts or names, or globs for them, as the callback's allow=."
    return "\n".join(filter(None, [*lines, hint, advice]))


# Warns if a resumed run trains other parameters than the run that was saved.


class TrainableCheck:
    """Is made when training starts, and finished after the first batch, when every callback has had its turn.

    It only warns, because the run that was saved might have made the same change at this very point.
    """

    def __init__(
        self, label: str, record: CheckpointRecord, model: torch.nn.Module, verdict: ResumeCheck
    ) -> None:
        self._label, self._model, self._verdict = label, model, verdict
        self._saved, self._at_start = set(record.frozen), frozen_in(model)

    def finish(self) -> None:
        now = frozen_in(self._model)
        # A parameter that came back frozen and was unfrozen since is following a schedule.
        thawed = self._saved - now - self._at_start
        for names, was, state in (
            (now - self._saved, "trainable", "frozen"),
            (thawed, "frozen", "trainable"),
        ):
            if own := sorted(name for name in names if not self._verdict.allows(f"trainable.{name}")):
                warn(
                    f"{self._label}: parameters that were {was} when it was saved are {state} after the "
                    f"resume: {listed(own, 8)}. A checkpoint does not restore requires_grad, so set it "
                    "again, or pass allow='trainable' if the change is intended."
                )
