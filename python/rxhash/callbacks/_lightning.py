"""The callback for Lightning, under either of its import names."""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from .._base.parsing import Globs
from .._base.text import StrPath, counted, label_of, listed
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
from . import _resume  # noqa: E402
from ._resume import PARTS, ResumeCheck, TrainableCheck, Training, on_all_ranks, sharding_error  # noqa: E402
from ._run import WatchedRun, warn_of_no_record  # noqa: E402

#: The record's key in a checkpoint. Its value is one string, which `weights_only` loading accepts.
KEY = "rxhash"
_SHARDING = {
    "DeepSpeedStrategy": "DeepSpeed",
    "FSDPStrategy": "FSDP",
    "XLAFSDPStrategy": "FSDP",
    "ModelParallelStrategy": "FSDP2 or tensor parallelism",
}
#: The Tuner undoes its trial steps through checkpoints with these names, and then changes the settings.
_TUNER_FILES = (".lr_find_", ".scale_batch_size_")


def _training(trainer: Any) -> Training:
    schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
    scaler = getattr(trainer.precision_plugin, "scaler", None)
    return Training(trainer.lightning_module, trainer.optimizers, schedulers, scaler)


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


class LightningCallback(_Callback):
    """Watches the run, writes a manifest into each checkpoint, and verifies a resume against it.

    A resume raises `MismatchError` unless the weights, optimizers, schedulers and gradient scaler are
    as they were when the checkpoint was saved. Lightning does not restore the random generators, so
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
        self._verdict, self._restores_rng = ResumeCheck(allow), restore_rng
        self._run = WatchedRun(log, every, trace, background, include, exclude, on_device, threads)
        self._forget_resume()

    def _forget_resume(self) -> None:
        self._loaded: _resume.CheckpointRecord | None = None
        self._is_checked = False
        #: This rank's saved generators, until they have been seen to come back.
        self._awaited_rng: _resume.SavedRng | None = None
        self._is_rng_due = self._is_scheduler_due = False
        self._trainable: TrainableCheck | None = None

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._forget_resume()
        for kind in type(trainer.strategy).__mro__:
            if stage == "fit" and kind.__name__ in _SHARDING:
                raise sharding_error(_SHARDING[kind.__name__])

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        def own_rng() -> _resume.SavedRng:
            states = _resume.states(trainer.strategy.root_device)
            return _resume.SavedRng(_resume.manifest(states), states)

        rng = tuple(on_all_ranks(own_rng))
        if trainer.is_global_zero:  # Only its checkpoint is written.
            record = self._run.record(_training(trainer), trainer.global_step)
            checkpoint[KEY] = _resume.as_text(record._replace(rng=rng))

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if not (label := _resumed_path(trainer)) or KEY not in checkpoint:
            return
        self._loaded = record = _resume.from_text(checkpoint[KEY], label)
        if len(record.rng) != trainer.world_size:
            warn(
                f"{label} has the RNG state of {counted(len(record.rng), 'rank')}, and this run has "
                f"{trainer.world_size}, so the RNG state is neither restored nor checked."
            )
            return
        self._awaited_rng = record.rng[trainer.global_rank]
        # Lightning is about to start the data loader, which draws a seed. The first run drew that seed
        # after a checkpoint between two epochs, but before a checkpoint within one.
        if self._restores_rng and _is_between_epochs(checkpoint):
            self._restore_rng(trainer)
        self._look_for_rng(trainer)

    def on_sanity_check_start(self, trainer: Any, pl_module: Any) -> None:
        self._check_state(trainer)  # Validation may change buffers.

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._check_state(trainer)
        if self._restores_rng and self._awaited_rng:
            self._restore_rng(trainer)
        self._look_for_rng(trainer)
        self._is_rng_due = True
        if self._loaded:
            label = str(_resumed_path(trainer))
            self._trainable = TrainableCheck(label, self._loaded, pl_module, self._verdict)
        folder = trainer.log_dir or trainer.default_root_dir
        self._run.start(_training(trainer), folder, trainer.global_rank, self._loaded, trainer.global_step)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        if self._is_scheduler_due:
            self._is_scheduler_due = False
            self._check_parts(trainer, ["scheduler"])
        if self._is_rng_due and (names := self._look_for_rng(trainer)):
            warn(
                f"{_resumed_path(trainer)}: the RNG state did not come back ({listed(names)}), as Lightning does "
                "not restore it. Dropout and shuffling will differ from a run that was not interrupted. Pass "
                "restore_rng=True to restore it, or allow='rng' to accept this."
            )
        self._awaited_rng, self._is_rng_due = None, False

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        check, self._trainable = self._trainable, None
        if check:
            check.finish()

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._run.stop()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._run.stop()

    def _check_state(self, trainer: Any) -> None:
        if self._is_checked or not (label := _resumed_path(trainer)):
            return
        self._is_checked = True
        if self._loaded is None:
            warn_of_no_record(label)
            return
        # StochasticWeightAveraging sets up its scheduler only when the epoch starts.
        had_one = any(name.startswith("scheduler.") for name in self._loaded.manifest.extras)
        self._is_scheduler_due = had_one and not trainer.lr_scheduler_configs
        self._check_parts(trainer, set(PARTS) - {"scheduler"} if self._is_scheduler_due else PARTS)

    def _check_parts(self, trainer: Any, parts: Collection[str]) -> None:
        record, training = self._loaded, _training(trainer)
        assert record is not None
        self._verdict.check(
            str(_resumed_path(trainer)), lambda: (record.manifest, self._run.manifest(training)), parts=parts
        )

    def _restore_rng(self, trainer: Any) -> None:
        saved, self._awaited_rng = self._awaited_rng, None
        label, device = str(_resumed_path(trainer)), trainer.strategy.root_device

        def sides() -> tuple[Manifest, Manifest]:
            assert saved is not None
            _resume.restore(saved.states, device, label)
            return saved.manifest, _resume.manifest(_resume.states(device))

        self._verdict.check(label, sides)

    def _look_for_rng(self, trainer: Any) -> list[str]:
        """The generators that have yet to come back. The user's own hooks may restore them."""
        if self._awaited_rng is None or self._restores_rng:
            return []
        current = _resume.manifest(_resume.states(trainer.strategy.root_device))
        if not (names := self._verdict.differences(self._awaited_rng.manifest, current)):
            self._awaited_rng = None
        return names
