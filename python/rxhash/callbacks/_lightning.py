"""The callback for Lightning, under either of its import names."""

from __future__ import annotations

import copy
import importlib
import importlib.util
import os
import sys
from typing import TYPE_CHECKING, Any

from .._base.libraries import is_instance
from .._base.parsing import Globs, JsonMapping, JsonObject
from .._base.text import StrPath, counted, label_of, listed
from .._checkpoints import stored
from .._checkpoints.record import KEY, CheckpointRecord, SavedRng, as_text, entries_of, from_text, part_of
from .._errors import MissingExtraError, warn
from .._manifest import Manifest

_PACKAGES = {"lightning": "lightning.pytorch", "pytorch_lightning": "pytorch_lightning"}


def _base_classes() -> list[type]:
    """The `Callback` of each package that is in use, or else of each that is installed."""
    names = [name for name in _PACKAGES.values() if sys.modules.get(name)]
    names = names or [name for package, name in _PACKAGES.items() if importlib.util.find_spec(package)]
    if not names:
        raise MissingExtraError("LightningCallback needs Lightning. Run: pip install lightning")
    return [importlib.import_module(name).Callback for name in names]


if TYPE_CHECKING:
    _Callback = object
else:
    _Callback = type("_Callback", tuple(_base_classes()), {})

# These need torch, which a user who lacks Lightning may lack as well.
from . import _data, _state  # noqa: E402
from ._resume import (  # noqa: E402
    Faults,
    ResumeCheck,
    TrainableCheck,
    course_faults,
    file_faults,
    state_faults,
)
from ._run import WatchedRun  # noqa: E402
from ._state import Training, in_step, on_all_ranks  # noqa: E402

#: The Tuner undoes its trial steps through checkpoints with these names, and then changes the settings.
_TUNER_FILES = (".lr_find_", ".scale_batch_size_")


def _training(trainer: Any) -> Training:
    schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
    scaler = getattr(trainer.precision_plugin, "scaler", None)
    # FSDP1's wrapper holds the parameters that it has taken from the module.
    is_wrapped = is_instance(trainer.strategy.model, "torch.distributed.fsdp", "FullyShardedDataParallel")
    model = trainer.strategy.model if is_wrapped else trainer.lightning_module
    return Training(model, trainer.optimizers, schedulers, scaler)


def _resumed_path(trainer: Any) -> str | None:
    path = trainer.ckpt_path
    is_resume = trainer.state.fn == "fit" and path and not os.path.basename(path).startswith(_TUNER_FILES)
    return label_of(path) if is_resume else None


def _is_between_epochs(checkpoint: dict[str, Any]) -> bool:
    """Whether a resume from this checkpoint starts with a new epoch."""
    loop = checkpoint.get("loops", {}).get("fit_loop", {})
    epochs = loop.get("epoch_progress", {}).get("total", {})
    batches = loop.get("epoch_loop.batch_progress", {})
    counts = batches.get("total", {})
    # From the end of the last batch, Lightning goes straight to the next epoch. From the validation that
    # follows that batch, it first finishes the old epoch.
    is_at_last_batch = batches.get("is_last_batch") and counts.get("completed") != counts.get("processed")
    return bool(is_at_last_batch or epochs.get("processed") == epochs.get("started"))


def _loaders(trainer: Any) -> list[Any]:
    combined = trainer.fit_loop._combined_loader
    return [] if combined is None else list(combined.flattened)


def _position(loops: JsonMapping, trainer: Any) -> list[int]:
    """The epoch and the number of the next batch, from a checkpoint's counters."""
    loop = loops.get("fit_loop", {})
    started = loop.get("epoch_progress", {}).get("total", {}).get("started", 0)
    batches = loop.get("epoch_loop.batch_progress", {})
    done = batches.get("current", {}).get("processed", 0)
    if batches.get("is_last_batch") or not 0 < done < trainer.num_training_batches:
        return [started, 0]
    return [started - 1, done]


def _course(trainer: Any) -> JsonObject:
    """Every rank must call it."""
    loaders = _loaders(trainer)
    values = {
        "accumulate_grad_batches": trainer.accumulate_grad_batches,
        "world_size": trainer.world_size,
        "precision": trainer.precision,
        "gradient_clip_val": trainer.gradient_clip_val,
        "limit_train_batches": trainer.limit_train_batches,
    }
    if trainer.lr_scheduler_configs:  # Only a schedule can depend on the length of the run.
        values["max_steps"] = trainer.max_steps
        values["max_epochs"] = trainer.max_epochs
    data = {}
    if not trainer.reload_dataloaders_every_n_epochs:  # Otherwise each epoch may rightly have other data.
        values["batch_size"] = [getattr(each, "batch_size", None) for each in loaders]
        data = _data.describe(loaders, trainer.strategy.root_device)
    settings = _state.plain_settings("arguments.hparams", trainer.lightning_module.hparams)
    return _state.as_json(settings | {f"arguments.{name}": value for name, value in values.items()}) | data


def _plateau_faults(trainer: Any) -> Faults:
    """Lightning steps such a scheduler after it has saved the epoch, and a resume does not make up for that."""
    for config in trainer.lr_scheduler_configs:
        is_due = config.reduce_on_plateau and config.interval == "epoch" and config.strict
        if is_due and config.scheduler.last_epoch < trainer.current_epoch // config.frequency:
            text = "Lightning saved it before ReduceLROnPlateau had seen that epoch's metric, which is lost"
            return Faults({"scheduler.last_epoch": text})
    return Faults()


def _own_file_faults(trainer: Any, live: Manifest, threads: int | None) -> Faults:
    """Compares the resumed run with a checkpoint that has no record, be it a file or a sharded folder."""
    path = os.fspath(trainer.ckpt_path)
    training = _training(trainer)
    optimizers = [_state.parameter_names(each, training.model) for each in training.optimizers]
    scaler = type(trainer.precision_plugin).__qualname__
    saved = stored.read_lightning(path, optimizers, len(training.schedulers), threads, scaler)
    faults = Faults()
    for part in "weights", "optimizer", "scheduler", "scaler":
        faults |= file_faults(saved, entries_of(live), part)
    return faults


class LightningCallback(_Callback):
    """Watches the run, writes a record into each checkpoint, and verifies a resume against it.

    A resume raises `MismatchError` unless the weights, optimizers, schedulers and gradient scaler are
    as they were when the checkpoint was saved, and the run goes on at the same step, with the same
    data and arguments. Lightning does not restore the random generators, so
    a difference in those is only a warning, unless `restore_rng` is set.

    Args:
        log: The file for the log of `rxhash.watch`. True means `rxhash.jsonl` in `trainer.log_dir`.
            With False or None the run is not watched, and checkpoints are still checked.
        allow: What may differ after a resume: a part such as `rng`, or globs such as `optimizer.*.lr`.
        restore_rng: On a resume, set the generators of Python, NumPy and torch to their saved states.

    The other options are those of `rxhash.watch`. `include` and `exclude` apply only to the log.
    """

    __module__ = "rxhash.callbacks"

    def __init__(
        self,
        *,
        log: StrPath | bool | None = True,
        allow: Globs = (),
        restore_rng: bool = False,
        every: int = 1,
        trace: bool = False,
        background: bool = False,
        include: Globs = None,
        exclude: Globs = None,
        on_device: bool = False,
        threads: int | None = None,
    ) -> None:
        self._verdict = ResumeCheck(allow)
        self._restores_rng = restore_rng
        self._run = WatchedRun(
            self._verdict, log, every, trace, background, include, exclude, on_device, threads
        )
        self._course: JsonObject = {}
        self._forget_resume()

    def _forget_resume(self) -> None:
        self._loaded: CheckpointRecord | None = None
        #: The counters of the checkpoint that is resumed.
        self._loops: JsonMapping = {}
        #: The restored state, and how it differs from the saved one. Validation may change buffers afterwards.
        self._restored: tuple[Manifest, Faults] | None = None
        #: This rank's saved generators, until they have been seen to come back.
        self._awaited_rng: SavedRng | None = None
        self._is_rng_due = False
        self._is_scheduler_due = False
        self._trainable: TrainableCheck | None = None

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._forget_resume()

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        training = _training(trainer)
        self._run.end_step(
            trainer.global_step
        )  # Another callback may save before this one hears of the step.
        self._run.compare_replicas(is_saving=True)
        place = _position(checkpoint.get("loops", {}), trainer)
        course = self._course | {"step": trainer.global_step, "data.position": place}

        def own_rng() -> SavedRng:
            states = _state.rng_states(trainer.strategy.root_device)
            return SavedRng(_state.rng_manifest(states), states)

        rng = tuple(on_all_ranks(own_rng))

        def store() -> None:
            if trainer.is_global_zero or _state.is_spread(training):  # Only rank 0's record is written.
                checkpoint[KEY] = as_text(self._run.record(training, course)._replace(rng=rng))

        in_step(store)

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        label = _resumed_path(trainer)
        if not label:
            return
        self._loops = copy.deepcopy(checkpoint.get("loops", {}))
        record = in_step(lambda: from_text(checkpoint[KEY], label) if KEY in checkpoint else None)
        self._loaded = record
        if record is None or len(record.rng) != trainer.world_size:
            return
        self._awaited_rng = record.rng[trainer.global_rank]
        # Lightning is about to start the data loader, which draws a seed. The first run drew that seed
        # after a checkpoint between two epochs, but before a checkpoint within one.
        if self._restores_rng and _is_between_epochs(checkpoint):
            self._restore_rng(trainer)
        self._look_for_rng(trainer)

    def on_sanity_check_start(self, trainer: Any, pl_module: Any) -> None:
        self._read_restored(trainer)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._read_restored(trainer)
        self._course = _course(trainer)
        label = _resumed_path(trainer)
        if label:
            self._verdict.check(label, lambda: self._resume_faults(trainer))
        if self._restores_rng and self._awaited_rng:
            self._restore_rng(trainer)
        self._look_for_rng(trainer)
        self._is_rng_due = True
        training = _training(trainer)
        if label and self._loaded:
            self._trainable = TrainableCheck(label, self._loaded, training.model, self._verdict)
            if [] in (self._course.get("data.rows"), self._loaded.course.get("data.rows")):
                self._verdict.warn_of_unread_rows(label)
        elif label and not self._verdict.allows("rng"):
            warn(
                f"{label} was saved without the callback, so it has no RNG state. Dropout and shuffling will "
                "differ from a run that was not interrupted. Pass allow='rng' to accept this."
            )
        folder = trainer.log_dir or trainer.default_root_dir
        self._run.start(training, folder, trainer.global_rank, self._loaded, trainer.global_step)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        self._run.see_batch(batch)
        if self._is_scheduler_due and self._loaded:
            self._is_scheduler_due = False
            live = in_step(lambda: self._run.manifest(_training(trainer)))
            faults = state_faults(self._loaded.manifest, live)
            names = {name: "" for name in faults.names if part_of(name) == "scheduler"}
            self._verdict.check(str(_resumed_path(trainer)), lambda: faults._replace(names=names))
        if self._is_rng_due and _resumed_path(trainer):
            self._verdict.check(str(_resumed_path(trainer)), lambda: _plateau_faults(trainer))
        names_due = self._look_for_rng(trainer) if self._is_rng_due else []
        if names_due:
            warn(
                f"{_resumed_path(trainer)}: the RNG state did not come back ({listed(names_due)}), as Lightning does "
                "not restore it. Dropout and shuffling will differ from a run that was not interrupted. Pass "
                "restore_rng=True to restore it, or allow='rng' to accept this."
            )
        self._awaited_rng = None
        self._is_rng_due = False

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._run.end_step(trainer.global_step)
        check = self._trainable
        self._trainable = None
        if check:
            check.finish()

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._run.finish()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._run.stop(is_left_over=_state.has_ranks())  # The other ranks may be anywhere.

    def _read_restored(self, trainer: Any) -> None:
        if self._restored or not _resumed_path(trainer):
            return
        live = in_step(lambda: self._run.manifest(_training(trainer)))
        if self._loaded is None:
            self._restored = live, in_step(lambda: _own_file_faults(trainer, live, self._run.threads))
            return
        faults = state_faults(self._loaded.manifest, live)
        # StochasticWeightAveraging sets up its scheduler only when the epoch starts.
        had_one = any(part_of(name) == "scheduler" for name in self._loaded.manifest.extras)
        self._is_scheduler_due = had_one and not trainer.lr_scheduler_configs
        if self._is_scheduler_due:
            faults = faults._replace(
                names={name: "" for name in faults.names if part_of(name) != "scheduler"}
            )
        self._restored = live, faults

    def _resume_faults(self, trainer: Any) -> Faults:
        assert self._restored is not None
        live, faults = self._restored
        record = self._loaded
        epoch, batch = _position(self._loops, trainer)
        saved: JsonObject = {"data.position": [epoch, batch]}
        if record:
            saved |= record.course
            if len(record.rng) != trainer.world_size:
                text = (
                    f"it was saved for {counted(len(record.rng), 'rank')}, and each has generators of its own"
                )
                faults |= Faults({"rng": text})
        # Lightning restores its counters, but starts a loader that has no state from its first batch.
        starts_anew = batch and not all(hasattr(each, "load_state_dict") for each in _loaders(trainer))
        now = self._course | {
            "step": trainer.global_step,
            "data.position": [epoch, 0 if starts_anew else batch],
        }
        faults |= course_faults(saved, now)
        if starts_anew:
            faults = faults.because(
                "Within an epoch, Lightning starts a DataLoader from its first batch. Save between epochs, or "
                "use a loader that has a state, such as torchdata's StatefulDataLoader."
            )
        if trainer.is_global_zero:
            folder = os.path.dirname(os.path.abspath(trainer.ckpt_path)).removesuffix(f"{os.sep}checkpoints")
            faults |= self._run.log_faults(folder, trainer.global_step, record, live)
        return faults

    def _restore_rng(self, trainer: Any) -> None:
        saved = self._awaited_rng
        self._awaited_rng = None
        label = str(_resumed_path(trainer))
        device = trainer.strategy.root_device

        def restore() -> Faults:
            assert saved is not None
            _state.restore_rng(saved.states, device, label)
            return state_faults(saved.manifest, _state.rng_manifest(_state.rng_states(device)))

        self._verdict.check(label, restore)

    def _look_for_rng(self, trainer: Any) -> list[str]:
        """The generators that have yet to come back. The user's own hooks may restore them."""
        if self._awaited_rng is None or self._restores_rng:
            return []
        current = _state.rng_manifest(_state.rng_states(trainer.strategy.root_device))
        names = sorted(self._verdict.failing(state_faults(self._awaited_rng.manifest, current)).names)
        if not names:
            self._awaited_rng = None
        return names
