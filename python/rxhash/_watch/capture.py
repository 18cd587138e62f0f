"""Takes one record for `watch`, at once or partly in the background."""

from __future__ import annotations

import types
from collections.abc import Callable, Collection

import torch

from .._base.text import listed
from .._errors import StateError
from .._frameworks.torch.devices import after_queued_work
from .._frameworks.torch.source import has_dtensors
from .._frameworks.torch.tensors import TorchTensor
from .._hashing.digester import Digester
from .._hashing.options import DigestOptions
from .._hashing.workers import Workers
from .._manifest import Manifest
from .._ranks.collectives import Ranks
from .._ranks.digest import digest_on_all_ranks
from .._ranks.opening import ShardAxes, open_on_all_ranks, tiles_of
from .._tensor.base import Tensor
from .._tensor.source import Group
from .._tensor.views import before_cast
from .events import Trace
from .survey import TensorSurvey, named_flaws, storages, survey


def _steady_storages(model: torch.nn.Module) -> set[int]:
    """The storages that a forward and backward pass leave alone."""
    # An embedding with max_norm rescales its weight as it is used.
    rescaled = [
        each.weight for each in model.modules() if getattr(each, "max_norm", None) and hasattr(each, "weight")
    ]
    return storages(model.parameters()) - storages(model.buffers()) - storages(rescaled)


def _version(tensor: TorchTensor) -> int:
    return 0 if tensor.tensor.is_inference() else tensor.tensor._version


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
        self.is_collective = group is not ... or shards is not None or has_dtensors(model)
        # The ranks of a sharded model all get the same record, so one log is enough.
        self.writes_log = not self.is_collective or torch.distributed.get_rank(self._group) == 0

    def now(self) -> Manifest:
        if not self.is_collective:
            return Digester(self.options).digest(self._model)
        return digest_on_all_ranks(Ranks(self._group), self._model, self._shards, self.options)

    def survey(self, names: Collection[str]) -> TensorSurvey:
        """Look at those tensors as they are now. For a sharded model, every rank must call it."""
        if self.is_collective:
            return self._survey_on_all_ranks(names)
        digester = Digester(self.options)
        with digester.open(self._model) as source:
            whole = digester.whole(source) if source.rereadable and names else Group()
            parts = {tensor.name: [tensor] for tensor in whole.tensors}
            return survey(self._model, parts, whole.aliases or {}, names, self.workers)

    def _survey_on_all_ranks(self, names: Collection[str]) -> TensorSurvey:
        ranks = Ranks(self._group)
        with open_on_all_ranks(ranks, self._model, self._shards, self.options) as (opened, _):
            parts = {each.name: [data for _, data in tiles_of(each)] for each in opened.group.tensors}
            found = ranks.gather(
                lambda: survey(self._model, parts, opened.group.aliases or {}, names, self.workers)
            )
        return TensorSurvey(
            {name for each in found for name in each.buffers}, {flaw for each in found for flaw in each.flaws}
        )

    def traces(self, own: Callable[[], Trace]) -> list[Trace]:
        """The trace of each rank that shares this record."""
        return Ranks(self._group).gather(own) if self.is_collective else [own()]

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
        flaws = named_flaws([(tensor.name, tensor) for tensor in at_once], self.workers)
        versions = list(map(_version, stored))
        in_background = after_queued_work({tensor.tensor.device for tensor in stored})

        def finish() -> tuple[Manifest, set[tuple[str, str]]]:
            with in_background():
                manifest = digester.manifest([taken, digester.hash(later)], group, buffers, source)
                names = moved(manifest)
                found = named_flaws([(each.name, each) for each in later if each.name in names], self.workers)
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
