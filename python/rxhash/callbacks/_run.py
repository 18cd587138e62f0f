"""Watches a run for a callback: it logs each step, and compares the replicas and the optimizers with the model."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Hashable
from typing import Any

import torch

from .. import distributed
from .._base.json_digest import json_digest
from .._base.parsing import Globs, JsonMapping, strings
from .._base.text import StrPath, first_line, is_url, label_of, shown
from .._checkpoints.record import CheckpointRecord, Entries, entries_of
from .._digest import digest
from .._errors import FormatError, MismatchError, WrongTypeError, warn
from .._frameworks.torch.stacks.table import is_sharded
from .._manifest import Manifest
from .._ranks.model import require_agreement
from .._watch.handle import Watch, watch
from .._watch.log import LogWriter, logged_at
from .._watch.stepping import Driven, unheld_message, unheld_parameters
from . import _state
from ._resume import Faults, ResumeCheck
from ._state import Training, has_ranks, in_step, on_all_ranks

LOG = "rxhash.jsonl"


def _fingerprint(manifest: Manifest) -> str:
    """One digest of all that `rxhash log` compares in a record."""
    buffers = {name: buffer.digest for name, buffer in manifest.buffers.items()}
    return json_digest([manifest.digest, buffers, manifest.extras])


def _drift_error(step: int, everyone: list[Entries]) -> MismatchError:
    names = sorted({name for each in everyone for name in each})
    claims: list[tuple[str, dict[int, Hashable]]] = []
    for name in names:
        claims.append((name, {rank: str(each.get(name)) for rank, each in enumerate(everyone)}))
    try:
        require_agreement(claims, list(range(len(everyone))))
    except MismatchError as error:
        lines = [f"At step {step}: {error}"]
        ranks = error.ranks
        if not ranks:
            ranks = [rank for rank, each in enumerate(everyone) if each != everyone[0]]
            lines += [f"Rank {rank} differs from rank 0." for rank in ranks[:8]]
        lines.append("If the ranks hold one apart on purpose, give the callback allow='replicas.NAME'.")
        return MismatchError("\n".join(lines), names=error.names, ranks=ranks)
    raise AssertionError("the ranks' summaries differed")


class WatchedRun:
    """The options for `watch`, and the watch itself while training is under way."""

    def __init__(
        self,
        verdict: ResumeCheck,
        log: StrPath | bool | None,
        every: int,
        trace: bool,
        background: bool,
        include: Globs,
        exclude: Globs,
        on_device: bool,
        threads: int | None,
    ) -> None:
        if type(every) is not int or every < 1:
            raise FormatError(f"every is {shown(every)}. Give a number of steps, 1 or more.")
        if not isinstance(log, str | os.PathLike | bool | None):
            raise WrongTypeError(f"log is {shown(log)}. Give a path, True for the default one, or False.")
        if trace and not log:
            raise FormatError(
                "trace=True records into the log, which is turned off. Leave out one of the two."
            )
        self._verdict = verdict
        self._log = log
        self._every = every
        self._trace = trace
        self._background = background
        self.threads = threads
        self._hashing: dict[str, Any] = {"on_device": on_device, "threads": threads}
        self._filters: dict[str, Any] = {
            name: None if globs is None else strings(globs, name)
            for name, globs in (("include", include), ("exclude", exclude))
        }
        #: The run under way. It is None before and after.
        self._training: Training | None = None
        self._is_sharded = False
        self._path: str | None = None
        self._watch: Watch | None = None
        #: The step as the log counts it, and as the library does, which may count each of several optimizers.
        self._step: int | None = None
        self._their_step = 0
        self._has_checked_optimizers = False
        #: The step of a record that the ranks have yet to compare.
        self._uncompared: int | None = None
        #: A digest of this step's record, for a checkpoint that is saved while no watch is open.
        self._last_logged: str | None = None

    def manifest(self, training: Training) -> Manifest:
        return _state.state_manifest(training, self._hashing)

    def _is_recorded(self) -> bool:
        return self._watch is not None and self._watch._recorded_step == self._step

    def _logged(self) -> str | None:
        if self._watch is None:
            return self._last_logged
        self._watch.wait()
        return _fingerprint(self._watch.latest) if self._is_recorded() else None

    def record(self, training: Training, course: JsonMapping) -> CheckpointRecord:
        """Every rank must call it if the state is spread over them."""
        manifest = self.manifest(training)
        names = [_state.parameter_names(each, training.model) for each in training.optimizers[:1]]
        step = course["step"] if self._step is None else self._step
        logged = self._logged()
        # A rank that saves by itself at a SIGTERM does so before this callback hears of the step.
        if self._training is not None and course["step"] != self._their_step:
            step += 1
            logged = None
        return CheckpointRecord(
            step,
            logged,
            manifest,
            sorted(_state.frozen_in(training.model)),
            course=course,
            parameters=names[0] if names else [],
        )

    def log_faults(self, folder: str, step: int, record: CheckpointRecord | None, live: Manifest) -> Faults:
        """Compares a checkpoint with the log of the run that saved it, which had `folder` as its own."""
        path = os.path.join(folder, LOG) if isinstance(self._log, bool | None) else os.fspath(self._log)
        if not os.path.isfile(path) or self._verdict.allows("log"):
            return Faults()
        step = record.step if record else step
        try:
            with warnings.catch_warnings(action="ignore"):  # A kill may well have cut the last line short.
                logged = logged_at(path, step)
        except FormatError as error:
            return Faults({"log": first_line(error)})
        if logged is None:
            return Faults()
        if record and record.logged:
            agrees = _fingerprint(logged) == record.logged
        else:
            ours = entries_of(live)
            agrees = all(
                ours.get(f"weights.{each.name}", each[1:]) == each[1:] for each in logged.tensors.values()
            )
        if agrees:
            return Faults()
        return Faults({"log": f"{label_of(path)} has other weights at step {step} than this checkpoint"})

    def _log_path(self, folder: str, rank: int) -> str | None:
        # Replicas have the same weights, but each has its own batches and activations to trace.
        if not self._log or (rank and (self._is_sharded or not self._trace)):
            return None
        path = os.path.join(folder, LOG) if self._log is True else os.fspath(self._log)
        if is_url(path):
            raise FormatError(f"{label_of(path)}: a log can't be written to a URL. Give log= a local file.")
        os.makedirs(os.path.dirname(os.path.abspath(path)), exist_ok=True)
        stem, suffix = os.path.splitext(path)
        path = f"{stem}.rank{rank}{suffix}" if rank else path
        LogWriter(path)  # It refuses a file that is no log, and here the other ranks learn of that.
        return path

    def _reading(self) -> contextlib.AbstractContextManager[None]:
        if self._training and self._is_sharded:
            return _state.first_ranks_buffers(self._training.model)
        return contextlib.nullcontext()

    def _is_as_logged(self, model: torch.nn.Module) -> bool:
        """Whether a record taken now would equal the one that the first run took at this step.

        An average of the weights may have changed since, and a checkpoint has the buffers of one rank alone.
        """
        if self._last_logged is None:
            return True
        with self._reading():
            take = distributed.digest if self._is_sharded else digest
            found = on_all_ranks(lambda: _fingerprint(take(model, **self._filters, **self._hashing)))
        has_own_logs = self._trace and has_ranks() and not self._is_sharded
        if has_own_logs and any(getattr(each, "track_running_stats", False) for each in model.modules()):
            return False
        return found[0] == self._last_logged

    def start(
        self, training: Training, folder: str, rank: int, resumed: CheckpointRecord | None, step: int
    ) -> None:
        """Count the steps from the checkpoint's record, or else from `step`, which is the library's own count."""
        self.stop(is_left_over=True)
        if not training.optimizers:
            return
        in_step(
            lambda: _state.state_of(training)
        )  # What can't be read is refused now, and not at the first save.
        self._training = training
        self._is_sharded = in_step(lambda: is_sharded(training.model))
        self._step = resumed.step if resumed else step
        self._their_step = step
        self._has_checked_optimizers = False
        self._last_logged = resumed.logged if resumed else None
        self._path = in_step(lambda: self._log_path(folder, rank))
        if self._log and self._is_as_logged(training.model):
            with self._reading():
                in_step(self._begin)
            self.compare_replicas()

    def _begin(self) -> None:
        assert self._training is not None
        assert self._step is not None
        self._watch = watch(
            self._training.model,
            Driven(list(self._training.optimizers)),
            log=self._path,
            start=self._step,
            every=self._every,
            trace=self._trace,
            background=self._background,
            **self._filters,
            **self._hashing,
        )
        self._uncompared = self._step

    def see_batch(self, batch: object) -> None:
        if self._watch and self._watch._tracer:
            self._watch._tracer.see_batch(batch)

    def _record_step(self, step: int) -> None:
        with self._reading():
            if self._watch:
                self._watch._end_step(step)
            else:
                self._begin()
        self._uncompared = step

    def end_step(self, their_step: int) -> None:
        """Every rank calls it after each batch. It counts a step once."""
        if self._training is None or self._step is None or their_step == self._their_step:
            return
        step = self._step + 1
        self._step = step
        self._their_step = their_step
        self._last_logged = None
        if self._watch and step % self._every:
            self._watch._end_step(step)
        elif self._log:
            self.compare_replicas()  # A record in the background has had a step's time to finish.
            in_step(lambda: self._record_step(step))
        if not self._background:
            self.compare_replicas()
        if not self._has_checked_optimizers:
            self._has_checked_optimizers = True
            self._check_optimizers(self._training)

    def _check_optimizers(self, training: Training) -> None:
        found = on_all_ranks(lambda: unheld_parameters(training.model, training.optimizers))
        names = dict.fromkeys(name for each in found for name in each)
        unheld = [name for name in names if not self._verdict.allows(f"trainable.{name}")]
        if unheld:
            warn(unheld_message(unheld))

    def _compared(self, manifest: Manifest) -> Entries:
        """The parameters that all ranks should share. They may rightly hold buffers apart."""
        assert self._training is not None
        model = self._training.model
        local = getattr(model, "_ddp_params_and_buffers_to_ignore", ())
        entries = entries_of(manifest)
        compared = {}
        for name, value in _state.weights_of(model).items():
            if isinstance(value, torch.nn.Parameter) and name in entries and name not in local:
                compared[name] = entries[name]
        return {name: each for name, each in compared.items() if not self._verdict.allows(f"replicas.{name}")}

    def compare_replicas(self, is_saving: bool = False) -> None:
        """Every rank calls it. The digest of a sharded model has compared its replicas already."""
        step = self._uncompared
        self._uncompared = None
        training = self._training
        if training is None or self._is_sharded or not has_ranks():
            return
        watching = self._watch
        if step is not None and watching is not None:
            self._require_agreement(step, in_step(lambda: self._compared(watching.latest)))
        # The record may have left tensors out, and other callbacks have run since.
        if is_saving and self._step is not None:
            own = in_step(lambda: self._compared(digest(training.model, **self._hashing)))
            self._require_agreement(self._step, own)

    def _require_agreement(self, step: int, own: Entries) -> None:
        if len(set(on_all_ranks(lambda: json_digest(own)))) > 1:
            raise _drift_error(step, on_all_ranks(lambda: own))

    def wait(self) -> None:
        if self._watch:
            self._watch.wait()

    def finish(self) -> None:
        """Every rank calls it when training ends well."""
        self.compare_replicas()
        with self._reading() if self._watch else contextlib.nullcontext():
            in_step(self.stop)

    def stop(self, is_left_over: bool = False) -> None:
        """A run that is left over from a crash gets no closing record: the model now holds the next run's weights."""
        watching = self._watch
        try:
            if watching:
                watching._close(reads_model=not is_left_over)
                self._last_logged = self._logged()
        finally:
            self._watch = None
            self._training = None
            self._uncompared = None
