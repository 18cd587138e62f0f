"""The files of a Trainer's checkpoint: what the callback adds to them, and what they prove without its record."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist
import transformers

from .._base.libraries import is_instance
from .._base.parsing import JsonMapping, JsonObject
from .._base.text import label_of
from .._base.writing import write_text
from .._checkpoints import stored
from .._checkpoints.record import RECORD, CheckpointRecord, Entries, as_text, entries_of, from_text
from .._compare import diff
from .._digest import digest
from .._errors import MismatchError, warn
from .._manifest import Manifest, extras_of
from ._resume import Faults, ResumeCheck, course_faults, file_faults
from ._state import Training, has_ranks, in_step, on_all_ranks, parameter_names

T = TypeVar("T")

#: The training arguments that change what the run computes from here on, or that a resume overrides in silence.
ARGUMENTS = (
    *("max_steps", "num_train_epochs", "gradient_accumulation_steps", "per_device_train_batch_size"),
    *("learning_rate", "lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps", "warmup_ratio"),
    *("optim", "optim_args", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon", "max_grad_norm"),
    *("bf16", "fp16", "label_smoothing_factor", "neftune_noise_alpha", "average_tokens_across_devices"),
    *("dataloader_drop_last", "train_sampling_strategy", "group_by_length"),
)
#: The Trainer removes this mark once the checkpoint that it saves at a SIGTERM is complete.
_MARK = "checkpoint-is-incomplete.txt"


def position(epochs: float | None, epoch_length: int, is_sized: bool) -> list[int]:
    """The epoch and the number of the next batch, from the Trainer's count of epochs."""
    epoch, batch = divmod(round((epochs or 0) * epoch_length), max(epoch_length, 1))
    if epoch and not batch and not is_sized:  # A stream has not ended just because max_steps is reached.
        return [epoch - 1, epoch_length]
    return [epoch, batch]


def alone(step: Callable[[], T]) -> list[T]:
    return [step()]


def digest_files(checkpoint: str, is_together: bool, threads: int | None) -> dict[str, str]:
    """Ranks that save together share out the files that each can see."""
    rank = dist.get_rank() if has_ranks() else 0

    def listing() -> list[str]:
        return [name for name in stored.files_in(checkpoint) if name != _MARK]

    if not is_together:
        # The other ranks may be writing the files of their generators right now.
        files = [name for name in listing() if not (has_ranks() and "rng" in name)]
        return {} if rank else stored.file_digests(checkpoint, files, threads)
    listings = list(map(set, on_all_ranks(listing)))
    own = []
    for number, name in enumerate(sorted(set().union(*listings))):
        holders = [holder for holder, names in enumerate(listings) if name in names]
        if holders[number % len(holders)] == rank:
            own.append(name)
    digests: dict[str, str] = {}
    for each in on_all_ranks(lambda: stored.file_digests(checkpoint, own, threads)):
        digests |= each
    return dict(sorted(digests.items()))


def _part_in(file: str) -> str:
    for word, part in (
        ("optim", "optimizer"),
        ("scheduler", "scheduler"),
        ("scaler", "scaler"),
        ("rng", "rng"),
    ):
        if word in file:
            return part
    return "weights"


def _written_faults(checkpoint: str, record: CheckpointRecord, threads: int | None) -> Faults:
    files = stored.files_in(checkpoint)
    if not record.files.keys() <= set(files):  # The machines have no shared disk, so none can read it all.
        return Faults()
    names = {}
    for outcome in stored.judge_contents(checkpoint, files, record, threads):
        # A subclass of the Trainer may save in a format that rxhash does not read, which is no damage.
        for difference in (each for each in outcome.differences if each.kind != "unchecked"):
            names[_part_in(difference.name) if difference.is_file else difference.name] = difference.note
    return Faults(names)


def seal(
    trainer: Any,
    folder: str,
    checkpoint: str,
    record: CheckpointRecord,
    verdict: ResumeCheck,
    threads: int | None,
) -> None:
    """Write the record. Then apply `save_total_limit`, but only if the new files hold what the run holds."""
    unwritten = Faults()
    if (
        record.files
        and not trainer.args.save_only_model
        and not any("optim" in name for name in record.files)
    ):
        unwritten = Faults({"optimizer": "no file of it was written"})
        record = record._replace(files={**record.files, "optimizer.pt": ""})  # So `verify` finds it missing.
    write_text(os.path.join(checkpoint, RECORD), as_text(record))
    limit = trainer.args.save_total_limit
    if not limit:
        return
    faults = verdict.failing(unwritten | _written_faults(checkpoint, record, threads))
    if faults.names:
        heading = f"{label_of(checkpoint)}: its files don't hold the run's state, so no older checkpoint was deleted."
        raise MismatchError(faults.message(heading), names=sorted(faults.names))
    if hasattr(trainer, "_rotate_checkpoints"):  # It is a method up to transformers 4.
        trainer._rotate_checkpoints(use_mtime=False, output_dir=folder)
    else:
        best = trainer.state.best_model_checkpoint
        transformers.trainer_utils.rotate_checkpoints(folder, limit, best, use_mtime=True)


def read_record(checkpoint: str) -> CheckpointRecord | None:
    path = os.path.join(checkpoint, RECORD)
    if not os.path.exists(path):
        return None
    with open(path, "rb") as file:
        return from_text(file.read(), label_of(path))


def missing(checkpoint: str, *files: str) -> str:
    """Which of those files the checkpoint lacks. The Trainer resumes without them, and does not warn."""
    lost = [file for file in files if not os.path.exists(os.path.join(checkpoint, file))]
    causes = "as after an incomplete copy or with save_only_model=True"
    return f"The checkpoint has no {' or '.join(lost)}, {causes}." if lost else ""


def lost_files(trainer: Any, checkpoint: str) -> str:
    if trainer.is_deepspeed_enabled:  # It raises by itself.
        return ""
    if any(name.startswith("optimizer") for name in os.listdir(checkpoint)):
        return missing(checkpoint, "scheduler.pt")
    return missing(
        checkpoint, "optimizer file" if trainer.is_fsdp_enabled else "optimizer.pt", "scheduler.pt"
    )


def load_skipped_optimizer(trainer: Any, checkpoint: str) -> None:
    """Under FSDP1, accelerate asks a sharded checkpoint only for the state that the new optimizer has, which is none.

    Every rank calls it. The state that it loads is then checked like any other.
    """
    is_fsdp1 = is_instance(trainer.model, "torch.distributed.fsdp", "FullyShardedDataParallel")
    if not is_fsdp1 or lost_files(trainer, checkpoint):
        return
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

    optimizer = trainer.optimizer.optimizer

    def is_skipped() -> bool:
        path = os.path.join(checkpoint, "optimizer_0", ".metadata")
        if optimizer.state or not os.path.exists(path):
            return False
        with open(path, "rb") as file:  # Plain SGD saves no state. The names stand in the file as plain text.
            return b"optimizer.state." in file.read()

    if not all(on_all_ranks(is_skipped)):
        return
    get_optimizer_state_dict(trainer.model, optimizer)  # This gives each parameter a state to load into.
    trainer._load_optimizer_and_scheduler(checkpoint)
    warn(
        f"{label_of(checkpoint)}: under FSDP1 the Trainer resumed with an empty optimizer, so the rxhash callback "
        "has loaded its state. A resume without the callback loses that state."
    )


def _deepspeed_faults(engine: Any, checkpoint: str, live: Entries, threads: int | None) -> Faults:
    """Each rank compares its own partition with its own file, which names no parameters."""
    with open(os.path.join(checkpoint, "latest"), encoding="utf-8") as file:
        tag = file.read().strip()
    common = engine._get_ckpt_name(checkpoint, tag)
    path, key = common, "optimizer"
    if engine.zero_optimization() or os.path.exists(engine._get_zero_ckpt_name(checkpoint, tag)):
        path, key = engine._get_zero_ckpt_name(checkpoint, tag), "optimizer_state_dict"
    saved = stored.as_part(stored.read_entries(path, threads, [f"{key}.*"]), f"{key}.", "optimizer")
    partition = dict(engine.optimizer.state_dict())
    if "fp32_flat_groups" in partition:  # ZeRO-3 marks these as it marks its placeholders.
        partition["fp32_flat_groups"] = [each.detach() for each in partition["fp32_flat_groups"]]
    held = stored.read_entries({"optimizer": partition}, threads)
    faults = file_faults(saved, held, "optimizer")
    if engine.lr_scheduler is not None:
        schedule = stored.read_entries(common, threads, ["lr_scheduler.*"])
        faults |= file_faults(stored.as_part(schedule, "lr_scheduler.", "scheduler"), live, "scheduler")
    return faults


def own_file_faults(
    trainer: Any, checkpoint: str, training: Training, live: Manifest, threads: int | None
) -> Faults:
    """Every rank calls it, to compare the resumed run with the files of a checkpoint that has no record."""
    weights = in_step(lambda: diff(checkpoint, training.model, tensors_only=True, threads=threads))
    names = {f"weights.{each.name}": "" for each in weights._summary.failing}
    faults = Faults(names or ({} if weights.passed else {"weights": "none could be compared"}))

    def of_state() -> Faults:
        entries = entries_of(live)
        parameters = parameter_names(trainer.optimizer, training.model)
        found = Faults()
        waiting = {"optimizer", "scheduler"} | ({"scaler"} if "scaler.scale" in entries else set())
        if trainer.is_deepspeed_enabled:
            engine = trainer.model_wrapped
            found |= _deepspeed_faults(engine, checkpoint, entries, threads)
            waiting -= {"optimizer"} if engine.lr_scheduler is None else {"optimizer", "scheduler"}
        for file, (part, _) in stored.STATE_FILES.items():
            if part in waiting and os.path.exists(os.path.join(checkpoint, file)):
                waiting.remove(part)
                saved = stored.read_state_file(checkpoint, file, parameters, threads)
                found |= file_faults(saved, entries, part)
        counts = [int(each["step"]) for each in trainer.optimizer.state.values() if "step" in each]
        step = trainer.state.global_step
        # Only a gradient scaler withholds steps from an optimizer.
        if counts and (max(counts) > step or (max(counts) < step and "scaler.scale" not in entries)):
            found |= Faults({"optimizer.step": f"it has taken {max(counts)} steps, and the run {step}"})
        found |= Faults(dict.fromkeys(waiting, "the checkpoint has neither a file nor a record of it"))
        return found.because(lost_files(trainer, checkpoint))

    return faults | in_step(of_state)


def _saved_arguments(checkpoint: str) -> JsonObject:
    """The plain values in training_args.bin, which is a pickle and therefore read without being run."""
    path = os.path.join(checkpoint, "training_args.bin")
    values: JsonObject = {}
    if not os.path.exists(path):
        return values
    for name, extra in extras_of(digest(path, whole=True)).items():
        if name.count(".") <= 1 and extra.text is not None:
            with contextlib.suppress(ValueError):
                values[name.rpartition(".")[2]] = json.loads(extra.text)
    return values


def own_course_faults(
    trainer: Any, checkpoint: str, record: CheckpointRecord | None, now: JsonMapping, place: list[int]
) -> Faults:
    """What the Trainer's own files, and a record of version 1, say of the step, the data and the arguments."""
    values = _saved_arguments(checkpoint)
    saved = {f"arguments.{name}": values[name] for name in ARGUMENTS if name in values}
    saved["data.position"] = place
    seeds = {}
    if "seed" in values:
        saved["data.seed"] = values["seed"] if values.get("data_seed") is None else values["data_seed"]
        seeds["data.seed"] = trainer.args.seed if trainer.args.data_seed is None else trainer.args.data_seed
    # Version 1 did not count the steps that a gradient scaler withheld.
    if record and (record.step > now["step"] or "scaler.scale" not in record.manifest.extras):
        saved["step"] = record.step
    return course_faults(saved, {**now, **seeds})
