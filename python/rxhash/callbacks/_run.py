"""Watches a run for a callback, and numbers its steps across resumes."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from .._base.json_digest import json_digest
from .._base.parsing import Globs, strings
from .._base.text import StrPath, is_url, label_of, shown
from .._digest import digest
from .._errors import FormatError, WrongTypeError, warn
from .._manifest import Manifest
from .._watch.handle import Watch, watch
from .._watch.stepping import is_inside_another_step
from ._resume import CheckpointRecord, Training, frozen_in, refuse_sharded, state_of, unwrapped

LOG = "rxhash.jsonl"


def warn_of_no_record(label: str) -> None:
    warn(
        f"{label} has no rxhash manifest, so this resume is not checked. It was saved without the callback, "
        "or the run was killed while saving it."
    )


def _fingerprint(manifest: Manifest) -> str:
    """One digest of all that `rxhash log` compares in a record."""
    buffers = {name: buffer.digest for name, buffer in manifest.buffers.items()}
    return json_digest([manifest.digest, buffers, manifest.extras])


class WatchedRun:
    """The options for `watch`, and the watch itself while training is under way."""

    def __init__(
        self,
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
        self._log, self._every, self._trace, self._background = log, every, trace, background
        self._hashing: dict[str, Any] = {"on_device": on_device, "threads": threads}
        self._filters: dict[str, Any] = {
            name: None if globs is None else strings(globs, name)
            for name, globs in (("include", include), ("exclude", exclude))
        }
        self._step, self._has_started = 0, False
        #: A digest of this step's record, for a checkpoint that is saved while no watch is open.
        self._last_logged: str | None = None
        self._watch: Watch | None = None
        self._hooks: list[torch.utils.hooks.RemovableHandle] = []

    def manifest(self, training: Training) -> Manifest:
        refuse_sharded(training)
        return digest(state_of(training), whole=True, **self._hashing)

    def _logged(self, watching: Watch) -> str | None:
        return _fingerprint(watching.latest) if self._step % self._every == 0 else None

    def record(self, training: Training, step: int) -> CheckpointRecord:
        """`step` is the library's own count, which serves if no training has been watched."""
        logged = self._logged(self._watch) if self._watch else self._last_logged
        frozen = sorted(frozen_in(training.model))
        return CheckpointRecord(
            self._step if self._has_started else step, logged, self.manifest(training), frozen
        )

    def _log_path(self, folder: str, rank: int) -> str | None:
        # Replicas have the same weights, but each has its own batches and activations to trace.
        if not self._log or (rank and not self._trace):
            return None
        path = os.path.join(folder, LOG) if self._log is True else os.fspath(self._log)
        if is_url(path):
            raise FormatError(f"{label_of(path)}: a log can't be written to a URL. Give log= a local file.")
        os.makedirs(os.path.dirname(os.path.abspath(path)), exist_ok=True)
        stem, suffix = os.path.splitext(path)
        return f"{stem}.rank{rank}{suffix}" if rank else path

    def _is_as_logged(self, model: torch.nn.Module, resumed: CheckpointRecord | None, rank: int) -> bool:
        """Whether a record taken now would equal the one that the first run took at this step.

        That record was taken inside `optimizer.step()`. An average of the weights, or another optimizer,
        may have changed the model between then and the checkpoint.
        """
        if resumed is None or resumed.logged is None:
            return True
        if rank and any(getattr(each, "track_running_stats", False) for each in model.modules()):
            return False  # The checkpoint has the running statistics of rank 0 alone.
        return _fingerprint(digest(model, **self._filters, **self._hashing)) == resumed.logged

    def start(
        self, training: Training, folder: str, rank: int, resumed: CheckpointRecord | None, step: int
    ) -> None:
        """Count the last optimizer's steps, from the checkpoint's record or else from `step`."""
        self.stop(is_left_over=True)
        model = training.model
        refuse_sharded(training)
        if not training.optimizers:
            return
        optimizer = unwrapped(training.optimizers[-1])
        self._step = resumed.step if resumed else step
        self._has_started, self._last_logged = True, resumed.logged if resumed else None
        untraced: Callable[[Callable[..., None]], Callable[..., None]] = torch.compiler.disable

        def count(*_: object) -> None:
            self._step += not is_inside_another_step(optimizer)
            self._last_logged = None

        def begin() -> None:
            options: dict[str, Any] = {
                "every": self._every,
                "trace": self._trace,
                "background": self._background,
            }
            options |= self._filters | self._hashing
            self._watch = watch(model, optimizer, log=path, start=self._step, **options)

        def begin_after_a_step(stepped: Any, *_: object) -> None:
            if stepped is optimizer and self._watch is None and not is_inside_another_step(optimizer):
                begin()

        self._hooks.append(optimizer.register_step_post_hook(untraced(count)))
        if (path := self._log_path(folder, rank)) is None:
            return
        if self._is_as_logged(model, resumed, rank):
            begin()
        else:  # A global hook runs after the optimizer's own, so it is free to add to those.
            self._hooks.append(register_optimizer_step_post_hook(untraced(begin_after_a_step)))

    def wait(self) -> None:
        if self._watch:
            self._watch.wait()

    def stop(self, is_left_over: bool = False) -> None:
        """A run that is left over from a crash gets no closing record: the model now holds the next run's weights."""
        while self._hooks:
            self._hooks.pop().remove()
        watching, self._watch = self._watch, None
        if watching:
            watching._close(reads_model=not is_left_over)
            self._last_logged = self._logged(watching)
