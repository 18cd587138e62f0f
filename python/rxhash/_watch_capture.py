"""Takes one record for `watch`, at once or partly in the background."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

import torch

from ._digest import Job
from ._errors import StateError
from ._manifest import Manifest
from ._options import Plan
from ._sources.base import Source, Tensor
from ._sources.torch_devices import on_callers_streams
from ._sources.torch_modules import has_dtensors
from ._sources.torch_tensors import TorchTensor
from ._text import listed
from ._watch_survey import Survey, storages, survey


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
    def __init__(self, model: Any, options: dict[str, Any]) -> None:
        self._model, self._options = model, options
        self.is_collective = "group" in options or "shards" in options or has_dtensors(model)
        # The ranks of a sharded model all get the same record, so one log is enough.
        self.writes_log = not self.is_collective or torch.distributed.get_rank(options.get("group")) == 0

    def now(self) -> Manifest:
        if self.is_collective:
            from .distributed import digest

            return digest(self._model, **self._options)
        return Job(**self._options).digest(self._model)

    def survey(self, names: Collection[str]) -> Survey:
        """Look at those tensors as they are now. For a sharded model, every rank must call it."""
        if self.is_collective:
            return self._survey_on_all_ranks(names)
        job = Job(**self._options)
        source, whole = job.open(self._model), Plan([], {}, [], {})
        if isinstance(source, Source) and source.rereadable and names:
            for group in source.groups():
                whole.extend(job.options.plan(group))
        return survey(self._model, {tensor.name: [tensor] for tensor in whole.tensors}, whole.aliases, names)

    def _survey_on_all_ranks(self, names: Collection[str]) -> Survey:
        from .distributed._call import Call
        from .distributed._team import Team

        options = dict(self._options)
        team, shards = Team(options.pop("group", None)), options.pop("shards", None)
        call = Call(team, self._model, shards, options)
        parts = {name: [tensor for _, tensor in tiles] for name, tiles in call.local.items()}
        found = team.gather(lambda: survey(self._model, parts, call.plan.aliases, names))
        return Survey(
            {name for each in found for name in each.buffers}, {flaw for each in found for flaw in each.flaws}
        )

    def begin(self, step: int) -> Callable[[], Manifest]:
        """Hash what the next pass may change. The result hashes the rest, on any thread."""
        if not isinstance(self._model, torch.nn.Module):
            manifest = self.now()
            return lambda: manifest
        job, steady = Job(**self._options), _steady_storages(self._model)
        source = job.open(self._model)
        assert isinstance(source, Source)
        plan = job.options.plan(next(source.groups()))
        later: list[TorchTensor] = []
        at_once: list[Tensor] = []
        for tensor in plan.tensors:
            if isinstance(tensor, TorchTensor) and tensor.storage._cdata in steady:
                later.append(tensor)
            else:
                at_once.append(tensor)
        taken, buffers = job.hash(at_once), job.hash(plan.buffers)
        versions = list(map(_version, later))
        streams = on_callers_streams({tensor.tensor.device for tensor in later})

        def finish() -> Manifest:
            with streams():
                table = job.hash(later)
            # Writes through `.data` don't count as versions, so this catches many mistakes but not all.
            if changed := [
                t.name for t, before in zip(later, versions, strict=True) if _version(t) != before
            ]:
                raise StateError(
                    f"Step {step} has no record: {listed(changed)} changed while being hashed in the "
                    "background. "
                    "Call .wait() before changing parameters, or use background=False."
                )
            return job.manifest([taken, table], plan, buffers)

        return finish
