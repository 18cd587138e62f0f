"""The callback for the Trainer of transformers."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from .._base.parsing import Globs
from .._base.text import StrPath, label_of
from .._base.writing import write_text
from .._errors import MissingExtraError, StateError, warn
from .._manifest import Manifest

try:
    import transformers
except ModuleNotFoundError:
    raise MissingExtraError("TrainerCallback needs transformers. Run: pip install transformers") from None

from . import _resume
from ._resume import ResumeCheck, TrainableCheck, Training, on_all_ranks, sharding_error
from ._run import WatchedRun, warn_of_no_record

#: A hidden folder is no part of a checkpoint's digest.
FOLDER = ".rxhash"
RECORD = "resume.json"


class _TrainCall(NamedTuple):
    """The call of `Trainer.train` that is under way."""

    trainer: Any
    checkpoint: str | None
    trial: object


def _current_call() -> _TrainCall:
    """The Trainer tells its callbacks neither which checkpoint it resumes nor of its gradient scaler."""
    frame = sys._getframe()
    while caller := frame.f_back:
        frame = caller
        if {"self", "resume_from_checkpoint"} <= {*frame.f_code.co_varnames, *frame.f_code.co_cellvars}:
            found = frame.f_locals
            if isinstance(trainer := found.get("self"), transformers.Trainer):
                checkpoint = found["resume_from_checkpoint"]
                return _TrainCall(trainer, os.fspath(checkpoint) if checkpoint else None, found.get("trial"))
    raise StateError(
        "TrainerCallback was not called by the train() of a transformers.Trainer. In a loop of your own, "
        "use rxhash.watch."
    )


def _training(trainer: Any) -> Training:
    schedulers = [each for each in [trainer.lr_scheduler] if each is not None]
    return Training(
        trainer.model, [trainer.optimizer], schedulers, getattr(trainer.accelerator, "scaler", None)
    )


def _refuse_sharded(trainer: Any) -> None:
    if trainer.is_deepspeed_enabled:
        raise sharding_error("DeepSpeed")
    if trainer.is_fsdp_enabled or getattr(trainer, "is_fsdp_xla_enabled", False):
        raise sharding_error("FSDP")


def _rng_file(checkpoint: str, trainer: Any) -> str:
    return os.path.join(checkpoint, FOLDER, f"rng-{trainer.args.process_index}.json")


def _read_record(checkpoint: str) -> _resume.CheckpointRecord | None:
    path = os.path.join(checkpoint, FOLDER, RECORD)
    if not os.path.exists(path):
        return None
    with open(path, "rb") as file:
        return _resume.from_text(file.read(), label_of(path))


def _missing(checkpoint: str, *files: str) -> str:
    """Which of those files the checkpoint lacks. The Trainer resumes without them, and does not warn."""
    missing = [file for file in files if not os.path.exists(os.path.join(checkpoint, file))]
    causes = "as after an incomplete copy or with save_only_model=True"
    return f"The checkpoint has no {' or '.join(missing)}, {causes}." if missing else ""


class TrainerCallback(transformers.TrainerCallback):
    """Watches the run, writes a manifest into each checkpoint, and verifies a resume against it.

    A resume raises `MismatchError` unless the weights, optimizer, scheduler, gradient scaler and
    random generators are as they were when the checkpoint was saved.

    Args:
        log: The file for the log of `rxhash.watch`. True means `rxhash.jsonl` in `output_dir`. With
            False or None the run is not watched, and checkpoints are still checked.
        allow: What may differ after a resume: a part such as `rng`, or globs such as `optimizer.*.lr`.

    The other options are those of `rxhash.watch`. `include` and `exclude` apply only to the log.
    """

    __module__ = "rxhash.callbacks"

    def __init__(
        self,
        *,
        log: StrPath | bool | None = True,
        allow: Globs = (),
        every: int = 1,
        trace: bool = False,
        background: bool = False,
        include: Globs = None,
        exclude: Globs = None,
        on_device: bool = False,
        threads: int | None = None,
    ) -> None:
        self._verdict = ResumeCheck(allow)
        self._run = WatchedRun(log, every, trace, background, include, exclude, on_device, threads)
        self._unchecked_rng: _TrainCall | None = None
        self._trainable: TrainableCheck | None = None
        self._undo: list[Callable[[], None]] = []

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._stop(is_left_over=True)  # The Trainer does not tell its callbacks when an error ends a run.
        call = _current_call()
        trainer = call.trainer
        _refuse_sharded(trainer)
        record = self._check_state(trainer, call.checkpoint) if call.checkpoint else None
        folder = trainer._get_output_dir(call.trial)
        self._run.start(_training(trainer), folder, args.process_index, record, state.global_step)
        # `on_save` would miss the checkpoint that is saved at a SIGTERM, and other callbacks run before it.
        self._follow(trainer, "_save_checkpoint", lambda: self._save(trainer, folder))
        if record:
            label = label_of(str(call.checkpoint))
            self._trainable = TrainableCheck(label, record, trainer.model, self._verdict)
            # At an epoch's start, the data loader draws from the generators before any event comes.
            self._unchecked_rng = call
            self._follow(trainer, "_load_rng_state", self._check_rng)

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._check_rng()  # This has work to do only if the Trainer never tried to restore the generators.

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        check, self._trainable = self._trainable, None
        if check:
            check.finish()

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._run.wait()  # load_best_model_at_end changes the weights before `on_train_end`.

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._stop()

    def _follow(self, trainer: Any, name: str, action: Callable[[], None]) -> None:
        """Until training ends, call `action` after each call of a method of this one trainer."""
        method, own = getattr(trainer, name), vars(trainer).get(name)

        @functools.wraps(method)
        def followed(*arguments: Any, **options: Any) -> object:
            result = method(*arguments, **options)
            if undo in self._undo:
                action()
            return result

        def undo() -> None:
            if vars(trainer).get(name) is followed:  # Otherwise someone has wrapped it in turn.
                delattr(trainer, name)
                if own is not None:
                    setattr(trainer, name, own)

        setattr(trainer, name, followed)
        self._undo.append(undo)

    def _stop(self, is_left_over: bool = False) -> None:
        self._unchecked_rng = self._trainable = None
        while self._undo:
            self._undo.pop()()
        self._run.stop(is_left_over)

    def _save(self, trainer: Any, folder: str) -> None:
        """Each rank writes its own files, because not all ranks need get here at the same step."""
        checkpoint = os.path.join(folder, f"checkpoint-{trainer.state.global_step}")
        os.makedirs(os.path.join(checkpoint, FOLDER), exist_ok=True)
        _resume.manifest(_resume.states(trainer.args.device)).save(_rng_file(checkpoint, trainer))
        if trainer.args.should_save:
            path = os.path.join(checkpoint, FOLDER, RECORD)
            with contextlib.suppress(FileNotFoundError):  # An earlier run's record describes replaced files.
                os.unlink(path)
            record = self._run.record(_training(trainer), trainer.state.global_step)
            write_text(path, _resume.as_text(record))

    def _check_state(self, trainer: Any, checkpoint: str) -> _resume.CheckpointRecord | None:
        # Without a shared disk, only some ranks may have the file.
        record = next(filter(None, on_all_ranks(lambda: _read_record(checkpoint))), None)
        if record is None:
            warn_of_no_record(label_of(checkpoint))
            return None
        self._verdict.check(
            label_of(checkpoint),
            lambda: (record.manifest, self._run.manifest(_training(trainer))),
            _missing(checkpoint, "optimizer.pt", "scheduler.pt"),
        )
        return record

    def _check_rng(self) -> None:
        call, self._unchecked_rng = self._unchecked_rng, None
        if call is None or call.checkpoint is None:
            return
        args, path = call.trainer.args, _rng_file(call.checkpoint, call.trainer)

        def sides() -> tuple[Manifest, Manifest] | None:
            if os.path.exists(path):
                return Manifest.load(path), _resume.manifest(_resume.states(args.device))
            warn(
                f"{label_of(path)} is missing, so the RNG state of rank {args.process_index} is not checked."
            )
            return None

        file = f"rng_state_{args.process_index}.pth" if args.world_size > 1 else "rng_state.pth"
        if hint := _missing(call.checkpoint, file):
            hint += " A change in the number of ranks has the same effect."
        self._verdict.check(label_of(call.checkpoint), sides, hint)
