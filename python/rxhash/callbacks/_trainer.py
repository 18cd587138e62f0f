"""The callback for the Trainer of transformers."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from .._base.parsing import Globs, JsonObject
from .._base.text import StrPath, label_of
from .._checkpoints.record import FOLDER, RECORD, CheckpointRecord
from .._errors import MismatchError, MissingExtraError, StateError
from .._manifest import Manifest

try:
    import transformers
except ModuleNotFoundError:
    raise MissingExtraError("TrainerCallback needs transformers. Run: pip install transformers") from None

from . import _data, _state, _trainer_files
from ._resume import Faults, ResumeCheck, TrainableCheck, course_faults, state_faults, step_faults
from ._run import WatchedRun
from ._state import Training, in_step, on_all_ranks
from ._sync import SyncCheck
from ._trainer_files import ARGUMENTS, position

#: A resume within an epoch looks at this many later steps, to see whether fetching a batch draws random numbers.
_FETCHES = 3

_COMMON_ARGUMENTS = [each.name for each in dataclasses.fields(transformers.TrainingArguments)]
#: A resume takes these from the saved optimizer, whatever the arguments say.
_OVERRIDDEN = ("learning_rate", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon")

_Around = Callable[[], contextlib.AbstractContextManager[None]]


class _TrainCall(NamedTuple):
    """The call of `Trainer.train` that is under way."""

    trainer: Any
    checkpoint: str | None
    trial: object
    #: The epoch that the loop is about to enter, and how many of its batches it will skip.
    position: list[int]
    #: How many batches the loop takes an epoch to have.
    epoch_length: int


def _current_call() -> _TrainCall:
    """The Trainer tells its callbacks neither which checkpoint it resumes nor of its gradient scaler."""
    frame = sys._getframe()
    while frame.f_back:
        frame = frame.f_back
        names = {*frame.f_code.co_varnames, *frame.f_code.co_cellvars}
        if not {"self", "resume_from_checkpoint", "epochs_trained"} <= names:
            continue
        found = frame.f_locals
        trainer = found["self"]
        if isinstance(trainer, transformers.Trainer):
            checkpoint = found["resume_from_checkpoint"]
            loader = trainer.callback_handler.train_dataloader
            unsized = trainer.args.max_steps * trainer.args.gradient_accumulation_steps
            return _TrainCall(
                trainer,
                os.fspath(checkpoint) if checkpoint else None,
                found.get("trial"),
                [found["epochs_trained"], found["steps_trained_in_current_epoch"]],
                len(loader) if transformers.trainer_utils.has_length(loader) else unsized,
            )
    raise StateError(
        "TrainerCallback was not called by the train() of a transformers.Trainer. In a loop of your own, "
        "use rxhash.watch."
    )


def _training(trainer: Any) -> Training:
    schedulers = [each for each in [trainer.lr_scheduler] if each is not None]
    return Training(
        trainer.model, [trainer.optimizer], schedulers, getattr(trainer.accelerator, "scaler", None)
    )


def _arguments(trainer: Any) -> JsonObject:
    args = trainer.args
    values = {name: getattr(args, name, None) for name in ARGUMENTS}
    values["world_size"] = args.world_size
    values["per_device_train_batch_size"] = trainer._train_batch_size // max(args.n_gpu, 1)
    if args.max_steps > 0:
        del values["num_train_epochs"]
    # A subclass adds the settings of its method, such as the beta of DPO.
    added = {each.name for each in dataclasses.fields(args)} - set(_COMMON_ARGUMENTS)
    settings = _state.plain_settings("arguments", {name: getattr(args, name, None) for name in added})
    config = getattr(trainer.model, "config", None)
    if isinstance(config, transformers.PretrainedConfig):
        settings |= _state.plain_settings("arguments.config", config.to_dict())
    return _state.as_json(settings | {f"arguments.{name}": value for name, value in values.items()})


def _rng_file(checkpoint: str, trainer: Any) -> str:
    return os.path.join(checkpoint, FOLDER, f"rng-{trainer.args.process_index}.json")


class _Feed:
    """Follows what decides the batches of the current epoch, where the arguments don't settle that."""

    def __init__(self, loader: Any) -> None:
        self._generator = _data.order_generator(loader)
        self.is_sized = transformers.trainer_utils.has_length(loader)
        self._inner = getattr(loader, "base_dataloader", loader)
        #: A stream can't be sampled, but its first rows are seen again when a resume skips them.
        self.taps_stream = _data.is_stream(getattr(loader, "dataset", loader)) and (
            getattr(self._inner, "num_workers", None) == 0
        )
        self._found: JsonObject = {}
        if self.taps_stream:
            self._collate = self._inner.collate_fn
            self._inner.collate_fn = self._tapped

    def _tapped(self, rows: object) -> object:
        if "data.stream" not in self._found:
            self._found["data.stream"] = _data.digest_of_rows(rows)
        return self._collate(rows)

    def begin_epoch(self) -> None:
        self._found = {}
        if self._generator is not None:
            self._found["data.order"] = _data.digest_of_generator(self._generator)

    def course(self, is_between_epochs: bool = False) -> JsonObject:
        if not is_between_epochs:
            return dict(self._found)
        # The global generator is checked with the others.
        if self._generator is None or self._generator is torch.default_generator:
            return {}
        return {"data.order": _data.digest_of_generator(self._generator)}

    def close(self) -> None:
        if self.taps_stream:
            self._inner.collate_fn = self._collate


class TrainerCallback(transformers.TrainerCallback):
    """Watches the run, writes a record into each checkpoint, and verifies a resume against it.

    A resume raises `MismatchError` unless the weights, optimizer, scheduler, gradient scaler and
    random generators are as they were when the checkpoint was saved, and the run goes on at the
    same step, with the same data and arguments.

    Args:
        log: The file for the log of `rxhash.watch`. True means `rxhash.jsonl` in `output_dir`. With
            False or None the run is not watched, and checkpoints are still checked.
        allow: What may differ after a resume: a part such as `rng`, or globs such as `optimizer.*.lr`.
        sync: With a trainer of TRL that generates with vLLM, check the engine after each weight sync.

    The other options are those of `rxhash.watch`. `include` and `exclude` apply only to the log.
    """

    __module__ = "rxhash.callbacks"

    def __init__(
        self,
        *,
        log: StrPath | bool | None = True,
        allow: Globs = (),
        sync: bool = False,
        every: int = 1,
        trace: bool = False,
        background: bool = False,
        include: Globs = None,
        exclude: Globs = None,
        on_device: bool = False,
        threads: int | None = None,
    ) -> None:
        self._verdict = ResumeCheck(allow)
        self._run = WatchedRun(
            self._verdict, log, every, trace, background, include, exclude, on_device, threads
        )
        self._checks_syncs = sync
        self._on_device = on_device
        self._trainable: TrainableCheck | None = None
        #: The checks of a resume that must wait until the Trainer has restored the generators.
        self._first_step_check: Callable[[], None] | None = None
        self._feed: _Feed | None = None
        self._is_first_fetch = True
        self._fetches_to_check = 0
        self._undo: list[Callable[[], None]] = []

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._forget()
        self._run.stop(is_left_over=True)  # The Trainer does not tell its callbacks when an error ends a run.
        call = in_step(_current_call)
        trainer = call.trainer
        if self._checks_syncs:
            self._follow_syncs(SyncCheck(trainer, self._on_device, self._run.threads))
        loader = trainer.callback_handler.train_dataloader
        course = _arguments(trainer) | _data.describe([loader], args.device)
        feed = self._feed = _Feed(loader)
        self._undo.append(feed.close)
        record = self._check_resume(call, call.checkpoint, course, feed) if call.checkpoint else None
        folder = trainer._get_output_dir(call.trial)
        self._run.start(_training(trainer), folder, args.process_index, record, state.global_step)
        # `on_save` comes after older checkpoints are deleted, and not at all for one that is saved at a SIGTERM.
        self._around(trainer, "_save_checkpoint", lambda: self._saving(call, folder, course, feed))
        if args.torch_compile:
            self._show_batches(trainer)

    def _show_batches(self, trainer: Any) -> None:
        train = trainer.training_step

        def training_step(model: object, inputs: object, *arguments: Any, **options: Any) -> object:
            self._run.see_batch(inputs)
            return train(model, inputs, *arguments, **options)

        self._replace(trainer, "training_step", training_step)

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._is_first_fetch = True
        if self._feed:
            self._feed.begin_epoch()

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._check_first_step()  # This has work to do only if the Trainer never tried to restore the generators.

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._run.end_step(state.global_step)
        check = self._trainable
        self._trainable = None
        if check:
            check.finish()

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._run.wait()  # load_best_model_at_end changes the weights before `on_train_end`.

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._forget()
        self._run.finish()

    def _follow_syncs(self, check: SyncCheck) -> None:
        self._replace(check.generation, "_iter_named_params", check.stream)
        self._around(check.generation, "sync_weights", check.syncing)
        self._around(check.generation, "generate", check.generating)

    def _around(self, owner: Any, name: str, context: _Around) -> Callable[[], None]:
        """Until training ends, run each call of a method of this one object within `context`."""
        method = getattr(owner, name)

        def within(*arguments: Any, **options: Any) -> object:
            with context():
                return method(*arguments, **options)

        return self._replace(owner, name, within)

    def _replace(self, owner: Any, name: str, replacement: Callable[..., object]) -> Callable[[], None]:
        method = getattr(owner, name)
        own = vars(owner).get(name)

        @functools.wraps(method)
        def followed(*arguments: Any, **options: Any) -> object:
            return (replacement if undo in self._undo else method)(*arguments, **options)

        def undo() -> None:
            if vars(owner).get(name) is followed:  # Otherwise someone has wrapped it in turn.
                delattr(owner, name)
                if own is not None:
                    setattr(owner, name, own)

        setattr(owner, name, followed)
        self._undo.append(undo)
        return undo

    def _forget(self) -> None:
        self._first_step_check = None
        self._trainable = None
        self._feed = None
        while self._undo:
            self._undo.pop()()

    @contextlib.contextmanager
    def _keeping_older_checkpoints(self, trainer: Any) -> Iterator[None]:
        limit = trainer.args.save_total_limit

        @contextlib.contextmanager
        def lifting_the_limit() -> Iterator[None]:
            yield  # This call writes the arguments into the checkpoint, so until here they are the user's.
            trainer.args.save_total_limit = None

        undo = self._around(trainer, "save_model", lifting_the_limit)
        try:
            yield
        finally:
            trainer.args.save_total_limit = limit
            self._undo.remove(undo)
            undo()

    @contextlib.contextmanager
    def _saving(self, call: _TrainCall, folder: str, course: JsonObject, feed: _Feed) -> Iterator[None]:
        trainer = call.trainer
        args = trainer.args
        state = trainer.state
        training = _training(trainer)
        checkpoint = os.path.join(folder, f"checkpoint-{state.global_step}")
        # At a SIGTERM each rank saves when its own timer says so, and must not wait for the others.
        is_spread = _state.is_spread(training)
        is_together = is_spread or trainer.control.should_save
        gather = on_all_ranks if is_together else _trainer_files.alone

        def prepare() -> None:
            if args.should_save:
                with contextlib.suppress(FileNotFoundError):  # An earlier run's record describes other files.
                    os.unlink(os.path.join(checkpoint, RECORD))

        if is_together:
            self._run.end_step(state.global_step)
            self._run.compare_replicas(is_saving=True)
        gather(prepare)
        with self._keeping_older_checkpoints(trainer):
            yield
        place = position(state.epoch, call.epoch_length, feed.is_sized)
        course = course | {"step": state.global_step, "data.position": place} | feed.course(place[1] == 0)
        records = []

        def describe() -> None:
            if is_spread or args.should_save:
                records.append(self._run.record(training, course))
            os.makedirs(os.path.join(checkpoint, FOLDER), exist_ok=True)
            _state.rng_manifest(_state.rng_states(args.device)).save(_rng_file(checkpoint, trainer))

        gather(describe)
        files = _trainer_files.digest_files(checkpoint, is_together, self._run.threads)

        def conclude() -> None:
            if args.should_save:
                record = records[0]._replace(files=files)
                _trainer_files.seal(trainer, folder, checkpoint, record, self._verdict, self._run.threads)

        gather(conclude)

    def _check_resume(
        self, call: _TrainCall, checkpoint: str, course: JsonObject, feed: _Feed
    ) -> CheckpointRecord | None:
        trainer = call.trainer
        label = label_of(checkpoint)
        step = trainer.state.global_step
        training = _training(trainer)
        # Without a shared disk, only some ranks may have the file.
        record = next(filter(None, on_all_ranks(lambda: _trainer_files.read_record(checkpoint))), None)
        _trainer_files.load_skipped_optimizer(trainer, checkpoint)
        try:
            live = in_step(lambda: self._run.manifest(training))
        except MismatchError as error:
            text = f"{label}: its ranks' files are not of one step. {error}"
            raise MismatchError(text, names=error.names, ranks=error.ranks) from None
        if record:
            faults = state_faults(record.manifest, live).because(
                _trainer_files.lost_files(trainer, checkpoint)
            )
        else:
            faults = _trainer_files.own_file_faults(trainer, checkpoint, training, live, self._run.threads)
        now = course | {"step": step, "data.position": call.position}

        def find() -> Faults:
            found = faults | step_faults(checkpoint, "checkpoint-", step)
            if record and record.course:
                found |= course_faults(record.course, now)
            else:
                found |= _trainer_files.own_course_faults(
                    trainer,
                    checkpoint,
                    record,
                    now,
                    position(trainer.state.epoch, call.epoch_length, feed.is_sized),
                )
            if "arguments.world_size" in found.names:
                found |= Faults({"rng": "each rank has generators of its own"})
            overridden = [name for name in _OVERRIDDEN if f"arguments.{name}" in found.names]
            if overridden:
                found = found.because(
                    f"The new {' and '.join(overridden)} would have no effect, as the Trainer keeps the checkpoint's."
                )
            if trainer.args.process_index == 0:
                found |= self._run.log_faults(
                    os.path.dirname(os.path.abspath(checkpoint)), step, record, live
                )
            return found

        self._verdict.check(label, find)
        if record:
            self._trainable = TrainableCheck(label, record, trainer.model, self._verdict)
        if (
            record
            and record.course
            and not (feed.taps_stream or (course["data.rows"] and record.course.get("data.rows")))
        ):
            self._verdict.warn_of_unread_rows(label)
        self._first_step_check = lambda: self._verdict.check(
            label, lambda: self._first_step_faults(trainer, checkpoint, record, feed)
        )
        # At an epoch's start, the data loader draws from the generators before any event comes.
        self._around(trainer, "_load_rng_state", self._restoring_rng)
        self._fetches_to_check = _FETCHES if call.position[1] else 0
        self._around(trainer, "get_batch_samples", lambda: self._fetching(label, trainer.args.device))
        return record

    @contextlib.contextmanager
    def _restoring_rng(self) -> Iterator[None]:
        yield
        self._check_first_step()

    def _check_first_step(self) -> None:
        check = self._first_step_check
        self._first_step_check = None
        if check:
            check()

    def _first_step_faults(
        self, trainer: Any, checkpoint: str, record: CheckpointRecord | None, feed: _Feed
    ) -> Faults:
        args = trainer.args
        path = _rng_file(checkpoint, trainer)
        file = f"rng_state_{args.process_index}.pth" if args.world_size > 1 else "rng_state.pth"
        hint = _trainer_files.missing(checkpoint, file)
        faults = Faults()
        if os.path.exists(path):
            faults = state_faults(Manifest.load(path), _state.rng_manifest(_state.rng_states(args.device)))
        elif hint:  # Where the Trainer finds its file, it sets each generator or raises.
            faults = Faults({"rng": f"rank {args.process_index} has no saved generators"})
        faults = faults.because(hint)
        if record and args.process_index == 0:
            faults |= course_faults(record.course, feed.course())
        return faults

    @contextlib.contextmanager
    def _fetching(self, label: str, device: torch.device) -> Iterator[None]:
        """Within an epoch, the Trainer fetches the first batches before it restores the generators."""
        # An epoch's first fetch always draws, to seed the loader's workers.
        is_checked = self._fetches_to_check > 0 and not self._is_first_fetch
        self._is_first_fetch = False
        before = _state.rng_states(device) if is_checked else None
        yield
        if is_checked:
            self._fetches_to_check -= 1
            text = (
                "the dataset or the collator draws random numbers, and within an epoch the Trainer fetches the "
                "first batches before it restores the generators"
            )
            has_drawn = before != _state.rng_states(device)
            self._verdict.check(label, lambda: Faults({"rng.batches": text} if has_drawn else {}))
