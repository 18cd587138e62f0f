"""Takes one record for `watch`, at once or partly in the background."""

from __future__ import annotations

import contextlib
import math
import os
import socket
import time
import types
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeVar, cast

import torch

from .._base.text import label_of, listed
from .._errors import StateError
from .._frameworks.torch.devices import after_queued_work
from .._frameworks.torch.stacks.table import is_sharded
from .._frameworks.torch.tensors import PLAIN, TorchTensor, is_dtensor
from .._hashing import statistics
from .._hashing.digester import Digester
from .._hashing.gpu.rows import HAS_A_NORM, largest_magnitudes
from .._hashing.options import DigestOptions
from .._hashing.workers import Workers
from .._manifest import Manifest
from .._ranks.choice import has_process_group, needs_ranks
from .._ranks.collectives import Ranks
from .._ranks.digest import digest_on_all_ranks
from .._ranks.opening import ShardAxes, open_on_all_ranks, tiles_of
from .._tensor.base import Tensor
from .._tensor.numbers import INFINITY, NAN, has_numbers
from .._tensor.source import Group
from .._tensor.views import before_cast

if TYPE_CHECKING:
    from torch._C._distributed_c10d import Store
    from torch.distributed.tensor import DTensor

T = TypeVar("T")
#: How many seconds a rank that closes its watch waits for the others to close theirs.
CLOSING = 10.0

# Finds out for `watch` what digests can't tell: which tensors are buffers, and which are not finite.


class _TensorSurvey(NamedTuple):
    """The names of the tensors that are buffers, and of those that hold a value that is not finite."""

    buffers: set[str]
    #: Each name with `NAN` or `INFINITY`. A sharded tensor may come with both.
    flaws: set[tuple[str, str]]


def _storages(tensors: Iterable[object]) -> set[int]:
    """An identity for the storage of each plain, dense tensor."""
    plain = (each for each in tensors if isinstance(each, torch.Tensor) and type(each) in PLAIN)
    return {each.untyped_storage()._cdata for each in plain if each.layout is torch.strided}


def _modules(value: object) -> Iterator[torch.nn.Module]:
    """The module itself, or the modules in a mapping or a list."""
    if isinstance(value, torch.nn.Module):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _modules(each)


def _buffers(module: torch.nn.Module) -> Iterator[torch.Tensor]:
    """Megatron's wrapper has an attribute of its own in the place of this method."""
    return torch.nn.Module.buffers(module)


def _buffer_storages(model: object) -> set[int]:
    def local(tensors: Iterable[torch.Tensor]) -> set[int]:
        return _storages(
            cast("DTensor", each.detach()).to_local() if is_dtensor(each) else each for each in tensors
        )

    modules = list(_modules(model))
    buffers = local(buffer for module in modules for buffer in _buffers(module))
    # Some trainers keep all parameters as views of one flat buffer.
    return buffers and buffers - local(each for module in modules for each in module.parameters())


def flaws_of(tensors: Sequence[Tensor], workers: Workers) -> list[set[str]]:
    """Which of `NAN` and `INFINITY` each tensor holds."""
    flaws: list[set[str]] = [set() for _ in tensors]
    on_devices, on_host = dict[torch.device, dict[int, torch.Tensor]](), dict[int, Tensor]()
    for at, each in enumerate(tensors):
        if not each.nbytes:
            continue
        if isinstance(each, TorchTensor) and not each.tensor.is_cpu and each.tensor.dtype in HAS_A_NORM:
            each.check_storage()
            on_devices.setdefault(each.tensor.device, {})[at] = each.tensor
        elif each.dtype.startswith(("F", "BF", "C")) and has_numbers(each.dtype):
            on_host[at] = each
    for own in on_devices.values():
        for at, largest in zip(own, largest_magnitudes(list(own.values())), strict=True):
            flaws[at] = set() if math.isfinite(largest) else {NAN if math.isnan(largest) else INFINITY}
    for at, found in zip(on_host, statistics.survey(list(on_host.values()), workers), strict=True):
        flaws[at] = {flaw for flaw, count in ((NAN, found.nan), (INFINITY, found.infinite)) if count}
    return flaws


def _named_flaws(tensors: Sequence[tuple[str, Tensor]], workers: Workers) -> set[tuple[str, str]]:
    """As `Survey.flaws`. A tensor that comes under several names is read once."""
    distinct = {id(tensor): before_cast(tensor) for _, tensor in tensors}
    flaws = dict(zip(distinct, flaws_of(list(distinct.values()), workers), strict=True))
    return {(name, flaw) for name, tensor in tensors for flaw in flaws[id(tensor)]}


def survey(
    model: object,
    parts: Mapping[str, list[Tensor]],
    aliases: Mapping[str, str],
    names: Collection[str],
    workers: Workers,
) -> _TensorSurvey:
    """Look at the tensors of those names. `parts` holds each tensor, or this process's shards of it."""
    tensors = [(name, part) for name in names for part in parts.get(aliases.get(name, name), ())]
    of_buffers = _buffer_storages(model)
    buffers = {
        name
        for name, part in tensors
        if isinstance(own := before_cast(part), TorchTensor) and own.storage._cdata in of_buffers
    }
    return _TensorSurvey(buffers, _named_flaws(tensors, workers))


def suspects_in(manifest: Manifest) -> set[str]:
    """The names of the tensors that the digest's own pass has not proved to be finite."""
    names = set(manifest._table.suspects())
    return names | {alias for alias, name in manifest.aliases.items() if name in names}


def _steady_storages(model: torch.nn.Module) -> set[int]:
    """The storages that a forward and backward pass leave alone."""
    # An embedding with max_norm rescales its weight as it is used.
    rescaled = [
        each.weight for each in model.modules() if getattr(each, "max_norm", None) and hasattr(each, "weight")
    ]
    return _storages(model.parameters()) - _storages(_buffers(model)) - _storages(rescaled)


def _version(tensor: TorchTensor) -> int:
    return 0 if tensor.tensor.is_inference() else tensor.tensor._version


def claim_log(path: str) -> Callable[[], None]:
    """Refuse a log that another rank is writing, and return what gives the claim up.

    It waits for no rank, since the others need not be watching. Another machine may have its own file of that name.
    """
    if not has_process_group() or (os.path.exists(path) and not os.path.isfile(path)):
        return lambda: None
    store = torch.distributed.distributed_c10d._get_default_store()
    key = f"rxhash/logs/{socket.gethostname()}/{os.path.realpath(path)!a}"
    own = str(torch.distributed.get_rank())
    writer = own
    with contextlib.suppress(RuntimeError):  # The rank that keeps the store may have left.
        writer = store.compare_set(key, "", own).decode()
    if writer != own:
        raise StateError(
            f"{label_of(path)}: rank {writer} is writing this log, and a second writer would spoil it. Give log= "
            "on one rank only, or another file on each. For replicas, group=None makes one log for all."
        )

    def release() -> None:
        with contextlib.suppress(RuntimeError):
            store.delete_key(key)

    return release


class Among(NamedTuple):
    """How the ranks of a watch read a model. It outlives the watch's hold on the model."""

    group: torch.distributed.ProcessGroup | None
    shards: ShardAxes
    #: The watched model, which is the only one that `shards` describes.
    model_id: int

    def readable(self, given: object, options: DigestOptions) -> object:
        """A comparison would read a sharded model with all ranks of the world, so it gets a manifest instead."""
        is_declared = self.shards is not None and id(given) == self.model_id
        if is_declared or (self.group is not None and needs_ranks(given, options.rules)):
            return digest_on_all_ranks(
                Ranks(self.group), given, self.shards if is_declared else None, options
            )
        return given


class Capture:
    """Reads the watched model, on this process alone or together with the other ranks."""

    def __init__(
        self,
        model: object,
        options: DigestOptions,
        group: torch.distributed.ProcessGroup | types.EllipsisType | None,
        shards: ShardAxes,
    ) -> None:
        self._model, self.options, self._shards = model, options, shards
        self.workers = Workers(options.threads)
        self._group = None if group is ... else group
        self.among = Among(self._group, shards, id(model))
        self.is_collective = group is not ... or shards is not None or is_sharded(model)
        # The ranks of a sharded model all get the same record, so one log is enough.
        self.writes_log = not self.is_collective or torch.distributed.get_rank(self._group) == 0
        #: Tells this watch from the others that the same ranks have started.
        self._number = 0
        if self.is_collective:
            self._number = self._store().add(f"rxhash/watches/{Ranks(self._group).rank}", 1)

    def _store(self) -> Store:
        group = self._group or cast("torch.distributed.ProcessGroup", torch.distributed.group.WORLD)
        return torch.distributed.distributed_c10d._get_process_group_store(group)

    def all_ranks_close(self, step: int, reads_model: bool, is_failing: bool) -> bool:
        """Whether to read the model a last time. The ranks settle that in their store, where none can hang."""
        if not self.is_collective:
            return reads_model
        key = f"rxhash/closing/{self._number}/{step}"
        # The group may have been destroyed by now, or the rank that keeps the store may have left.
        try:
            store = self._store()
            answer = "no"
            if reads_model and not is_failing:
                if store.add(f"{key}/ranks", 1) == torch.distributed.get_world_size(self._group):
                    answer = "yes"
                else:
                    deadline = time.monotonic() + CLOSING
                    while not store.check([key]) and time.monotonic() < deadline:
                        time.sleep(0.01)
            # The first answer holds for all ranks.
            return bool(store.compare_set(key, "", answer) == b"yes")
        except (RuntimeError, ValueError, KeyError):
            return False

    def now(self) -> Manifest:
        if not self.is_collective:
            digester = Digester(self.options)
            digester.workers.takes_clues = True
            return digester.digest(self._model)
        return digest_on_all_ranks(
            Ranks(self._group), self._model, self._shards, self.options, takes_clues=True
        )

    def survey(self, names: Collection[str]) -> _TensorSurvey:
        """Look at those tensors as they are now. For a sharded model, every rank must call it."""
        if self.is_collective:
            return self._survey_on_all_ranks(names)
        digester = Digester(self.options)
        with digester.open(self._model) as source:
            whole = digester.whole(source) if source.rereadable and names else Group()
            parts = {tensor.name: [tensor] for tensor in whole.tensors}
            return survey(self._model, parts, whole.aliases or {}, names, self.workers)

    def _survey_on_all_ranks(self, names: Collection[str]) -> _TensorSurvey:
        ranks = Ranks(self._group)
        with open_on_all_ranks(ranks, self._model, self._shards, self.options) as (opened, _):
            parts = {each.name: [data for _, data in tiles_of(each)] for each in opened.group.tensors}
            found = ranks.gather(
                lambda: survey(self._model, parts, opened.group.aliases or {}, names, self.workers)
            )
        return _TensorSurvey(
            {name for each in found for name in each.buffers}, {flaw for each in found for flaw in each.flaws}
        )

    def on_each_rank(self, own: Callable[[], T]) -> list[T]:
        """The result of each rank that shares the records."""
        return Ranks(self._group).gather(own) if self.is_collective else [own()]

    def together(self, step: Callable[[], T]) -> T:
        """This rank's result. An error on one rank is raised on all."""
        if not self.is_collective:
            return step()
        return Ranks(self._group).keep_and_gather(lambda: (step(), None))[0]

    def begin(
        self, step: int, moved: Callable[[Manifest], set[str]]
    ) -> Callable[[], tuple[Manifest, set[tuple[str, str]]]]:
        """Hash what the next pass may change, and return a function that hashes the rest on any thread.

        That function also gives the `Survey.flaws` of the tensors that have `moved`.
        """
        if not isinstance(self._model, torch.nn.Module):
            manifest = self.now()
            flaws = self.survey(moved(manifest)).flaws
            return lambda: (manifest, flaws)
        digester, steady = Digester(self.options), _steady_storages(self._model)
        digester.workers.takes_clues = True
        with digester.open(self._model) as source:  # A module's tensors stay readable after this.
            group = digester.whole(source)
        later: list[Tensor] = []
        stored: list[TorchTensor] = []
        at_once: list[Tensor] = []
        for tensor in group.tensors:
            if isinstance(own := before_cast(tensor), TorchTensor) and own.storage._cdata in steady:
                stored.append(own)
                later.append(tensor)
            else:
                at_once.append(tensor)
        taken, buffers = digester.hash(at_once), digester.hash(group.buffers)
        flaws = _named_flaws([(tensor.name, tensor) for tensor in at_once], self.workers)
        versions = list(map(_version, stored))
        in_background = after_queued_work({tensor.tensor.device for tensor in stored})

        def finish() -> tuple[Manifest, set[tuple[str, str]]]:
            with in_background():
                manifest = digester.manifest([taken, digester.hash(later)], group, buffers, source)
                names = moved(manifest) & suspects_in(manifest)
                found = _named_flaws(
                    [(each.name, each) for each in later if each.name in names], self.workers
                )
            # Writes through `.data` don't count as versions, so this catches many mistakes but not all.
            if changed := [
                t.name for t, before in zip(stored, versions, strict=True) if _version(t) != before
            ]:
                raise StateError(
                    f"Step {step} has no record: {listed(changed)} changed while being hashed in the "
                    "background. "
                    "Call .wait() before changing parameters, or use background=False."
                )
            return manifest, flaws | found

        return finish
