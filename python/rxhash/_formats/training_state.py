"""Finds the model in a checkpoint that also holds its optimizer and the rest of a run's state.

A tensor is set aside only if its name shows it to be such state. Any other may be a part of the model.
"""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from .. import _manifest
from .._manifest import Manifest, Recorded
from .._tensor.source import Bulk, Group, Source
from .._tensor.views import renamed

#: torch's optimizers have `param_groups`, and Megatron keeps those in another file.
_OPTIMIZER = re.compile(
    r"(?:[^.]+\.){1,2}?(?=param_groups\.)|(?:[^.]+\.)?optim\w*\.(?=(?:state|distributed)\.)"
)
#: What accelerate and the Trainer write beside the model.
_OPTIMIZER_FILE = re.compile(r"optimizer(_\d+|\.bin|\.pt)")
_PROGRESS = re.compile(
    r"(?:(?:[a-z]+_)*(?:schedulers?|scaler|rng|random|dataloader|sampler|steps?|epoch|iter|iteration|loss)"
    r"(?:_states?)?(?:_dict)?(?:_\d+)?|(?:train|trainer|rerun)_state\w*)(?:[./]|$)"
)
#: An average of the weights is another copy of them.
_AVERAGE = re.compile(r"(?:\w+_)?ema(?:_\w+)?\.")
_MODEL_KEY = re.compile(r"model|module|^state_dict")
#: What accelerate and Lightning put before a model's names in a distributed checkpoint.
_USUAL_KEYS = ("model.", "state_dict.")


class Nesting(NamedTuple):
    """Where a checkpoint has its model."""

    #: What stands before each of the model's names. It may be empty.
    prefix: str
    #: The names that are no part of the model, each with the key that holds it.
    state: dict[str, str]

    def inner(self, name: str) -> str:
        return name.removeprefix(self.prefix)


def _key_of(name: str) -> str:
    return re.split(r"[./]", name, maxsplit=1)[0]


def _state_keys(names: Collection[str], prefix: str, optimizers: tuple[str, ...]) -> dict[str, str]:
    """Those of the names that are training state, if the model is under `prefix`."""
    parent = prefix[: prefix.rfind(".", 0, -1) + 1]
    state = {}
    for name in names:
        if prefix and name.startswith(prefix):
            continue
        own = name.removeprefix(parent)
        is_progress = _PROGRESS.match(own) and not name.endswith(("weight", "bias"))
        if name.startswith(optimizers) or is_progress or (prefix and _AVERAGE.match(own)):
            state[name] = name.removesuffix(own) + _key_of(own)
    return state


def _prefixes(tensors: Collection[str], optimizers: tuple[str, ...]) -> set[str]:
    """The keys that may hold the model. One lies inside another only if an optimizer does too."""
    prefixes = set()
    for name in tensors:
        keys = name.split(".")[:-1]
        if keys and not name.startswith(optimizers):
            prefixes.add(f"{keys[0]}.")
        if keys[1:] and any(each.startswith(f"{keys[0]}.") for each in optimizers):
            prefixes.add(f"{keys[0]}.{keys[1]}.")
    return {each for each in prefixes if not each.startswith(optimizers) and not _AVERAGE.match(each)}


def _names_in(source: Source) -> tuple[list[str], list[str]]:
    """The names of its tensors, and of its plain values."""
    if isinstance(source, Recorded):
        return [*source.manifest.tensors, *source.manifest.aliases], list(source.manifest.extras)
    whole = Group()
    for group in source.groups():
        whole.extend(group)
    return [*(each.name for each in whole.tensors), *(whole.aliases or ())], list(whole.extras)


def optimizer_kept_apart(path: str, checkpoint: Source, key: str) -> str | None:
    """The file or subfolder in which a run's folder has the optimizer, if its checkpoint has nothing under `key`."""
    if not os.path.isdir(path) or not checkpoint.rereadable:
        return None
    parts = sorted(filter(_OPTIMIZER_FILE.fullmatch, os.listdir(path)))
    if not parts or key in map(_key_of, itertools.chain(*_names_in(checkpoint))):
        return None
    return os.path.join(path, parts[0])


def nesting_of(checkpoint: Source, model: Callable[[], Source], is_dict: bool) -> Nesting | None:
    """None if the checkpoint is the model and no more. `model` is opened only if its names are needed.

    `is_dict` says that it is a mapping, which may be a run's whole state as well as a model's.
    """
    # safetensors and GGUF files are no run's state, and listing their many tensors would take time.
    if checkpoint.headers or checkpoint.gguf_metadata is not None:
        return None
    if not checkpoint.rereadable and not isinstance(checkpoint, Recorded):
        return None
    from .dcp import DistributedCheckpoint

    tensors, values = _names_in(checkpoint)
    if "pytorch-lightning_version" in values:  # The rules of its loader deal with it.
        return None
    matches = filter(None, map(_OPTIMIZER.match, (*tensors, *values)))
    optimizers = tuple({match[0] for match in matches})
    found = []
    for prefix in sorted(_prefixes(tensors, optimizers)):
        # Two keys that both hold weights leave it open which of them is meant.
        others = (name for name in tensors if not name.startswith(prefix))
        if not all(_state_keys([name], prefix, optimizers) for name in others):
            continue
        state = {name: _key_of(name) for name in values if not name.startswith(prefix)}
        state |= _state_keys([*tensors, *values], prefix, optimizers)
        if state or (prefix in _USUAL_KEYS and isinstance(checkpoint, DistributedCheckpoint)):
            found.append(Nesting(prefix, state))
    beside = _state_keys([*tensors, *values], "", optimizers) if optimizers else {}
    if not found and not beside:
        return None
    own, _ = _names_in(model())
    own_keys = set(map(_key_of, own))
    found.append(Nesting("", {name: key for name, key in beside.items() if key not in own_keys}))
    stored = set(tensors)
    if is_dict:
        # A mapping is taken for a state dict only if all its tensors lie under one key, and none outside it.
        fitting = [
            each for each in found if each.prefix and stored.issuperset(each.prefix + name for name in own)
        ]
        is_state_dict = own and fitting and stored.isdisjoint(own)
        return fitting[0] if is_state_dict and _MODEL_KEY.search(fitting[0].prefix) else None
    # A loader may rename every tensor, and then nothing speaks against the longest prefix.
    best = max(found, key=lambda each: (sum(each.prefix + name in stored for name in own), len(each.prefix)))
    return best if best.prefix or best.state else None


class _ModelWithin(Source):
    """The checkpoint stays open, and is closed by whoever opened it."""

    def __init__(self, checkpoint: Source, nesting: Nesting) -> None:
        super().__init__(checkpoint.label)
        self._checkpoint = checkpoint
        self._nesting = nesting
        self.parallel = checkpoint.parallel
        self.side_files = checkpoint.side_files
        self.is_model_folder = checkpoint.is_model_folder

    def groups(self, bulk: Bulk = Bulk.NONE) -> Iterator[Group]:
        inner = self._nesting.inner
        state = self._nesting.state
        for group in self._checkpoint.groups():
            tensors = [renamed(each, inner(each.name)) for each in group.tensors if each.name not in state]
            buffers = [renamed(each, inner(each.name)) for each in group.buffers]
            extras = {inner(name): each for name, each in group.extras.items() if name not in state}
            yield Group(tensors, buffers, extras, stream=group.stream)

    def check_unchanged(self) -> None:
        self._checkpoint.check_unchanged()


def _recorded_within(manifest: Manifest, nesting: Nesting) -> Manifest:
    inner = nesting.inner
    rows = [
        row._replace(name=inner(name)) for name, row in manifest.tensors.items() if name not in nesting.state
    ]
    aliases = {}
    for alias, name in manifest.aliases.items():
        if alias in nesting.state:
            continue
        if name in nesting.state:
            rows.append(manifest.tensors[name]._replace(name=inner(alias)))
        else:
            aliases[inner(alias)] = inner(name)
    buffers = [row._replace(name=inner(name)) for name, row in manifest.buffers.items()]
    values = _manifest.extras_of(manifest)
    extras = {inner(name): each for name, each in values.items() if name not in nesting.state}
    return _manifest.build(
        manifest.scheme,
        rows,
        aliases,
        buffers,
        extras,
        manifest.options,
        manifest._files,
        manifest._is_model_folder,
    )


def model_within(checkpoint: Source, nesting: Nesting) -> Source:
    """The model alone, under its own names. The state beside it is never read."""
    if isinstance(checkpoint, Recorded):
        return Recorded(_recorded_within(checkpoint.manifest, nesting))
    return _ModelWithin(checkpoint, nesting)
