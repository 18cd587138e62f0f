"""Checks a resumed run against the record in its checkpoint."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from typing import TypeVar

import torch
import torch.distributed as dist

from .._base.parsing import Globs, glob, strings
from .._base.text import counted, listed, quoted
from .._compare import diff
from .._errors import FormatError, MismatchError, warn
from .._manifest import Manifest
from .._ranks.collectives import Ranks
from ._state import CheckpointRecord, frozen_in

# Compares a restored state with a checkpoint's manifest, and names what did not come back.

T = TypeVar("T")

PARTS = ("weights", "optimizer", "scheduler", "scaler", "rng", "trainable")


def on_all_ranks(step: Callable[[], T]) -> list[T]:
    """Each rank's result. An error on one rank is raised on all, so that none trains on alone."""
    is_distributed = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
    return Ranks(None).gather(step) if is_distributed else [step()]


def _part_of(name: str) -> str:
    return name.partition(".")[0]


def _entries(manifest: Manifest) -> dict[str, object]:
    """The content under each name. A tied tensor is listed under all of its names."""
    entries: dict[str, object] = {name: tensor[1:] for name, tensor in manifest.tensors.items()}
    return entries | {alias: entries[name] for alias, name in manifest.aliases.items()} | manifest.extras


class ResumeCheck:
    """Judges resumes by the user's `allow`."""

    def __init__(self, allow: Globs) -> None:
        self._allowed = strings(allow, "allow")
        for pattern in self._allowed:
            if not any(map(glob(_part_of(pattern)), PARTS)):
                raise FormatError(
                    f"allow has {quoted(pattern)}, which names no part of a checkpoint. Give one of "
                    f"{', '.join(PARTS)}, or a glob that starts with one, such as 'optimizer.*.lr'."
                )

    def allows(self, name: str) -> bool:
        return any(glob(each)(name) or glob(f"{each}.*")(name) for each in self._allowed)

    def differences(self, saved: Manifest, restored: Manifest) -> list[str]:
        """The names that differ, or that only one side has, and are not allowed to."""
        names = {name for name, _ in _entries(saved).items() ^ _entries(restored).items()}
        return sorted(name for name in names if not self.allows(name))

    def check(
        self,
        label: str,
        sides: Callable[[], tuple[Manifest, Manifest] | None],
        hint: str = "",
        parts: Collection[str] = PARTS,
    ) -> None:
        """Raise `MismatchError` on every rank if the saved and the restored side differ on any.

        `sides` gives None on a rank that has nothing to compare with.
        """

        def compare() -> tuple[list[str], tuple[Manifest, Manifest] | None]:
            if (pair := sides()) is None:
                return [], None
            names = [name for name in self.differences(*pair) if _part_of(name) in parts]
            return names, pair if names else None

        found = on_all_ranks(compare)
        if failed := {rank: pair for rank, (_, pair) in enumerate(found) if pair}:
            names = sorted({name for each, _ in found for name in each})
            ranks = list(failed) if len(found) > 1 else []
            hints = _other_dtypes(names, *failed[min(failed)]), hint
            message = _message(label, names, ranks, "\n".join(filter(None, hints)))
            raise MismatchError(message, diff(*failed[min(failed)]), names=names, ranks=ranks)


def _other_dtypes(names: list[str], saved: Manifest, restored: Manifest) -> str:
    """Says which of those tensors came back in another dtype, if any did."""
    both = [name for name in names if name in saved.tensors and name in restored.tensors]
    if not (cast := [name for name in both if saved.tensors[name].dtype != restored.tensors[name].dtype]):
        return ""
    was, now = saved.tensors[cast[0]].dtype, restored.tensors[cast[0]].dtype
    text = f"{counted(len(cast), 'tensor')} came back in another dtype: {quoted(cast[0])} was {was} and is {now}."
    if _part_of(cast[0]) == "optimizer":
        text += " When torch loads an optimizer's state, it casts that to the dtype of the parameters."
    return text


def _message(label: str, names: Iterable[str], ranks: list[int], hint: str) -> str:
    by_part = {part: own for part in PARTS if (own := [name for name in names if _part_of(name) == part])}
    where = f" on rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}" if ranks else ""
    lines = [f"{label}: the resume did not bring back the {' or the '.join(by_part)}{where}."]
    lines += [f"  {part}: {listed(own)}" for part, own in by_part.items()]
    advice = "If that is intended, pass those parts or names, or globs for them, as the callback's allow=."
    return "\n".join(filter(None, [*lines, hint, advice]))


# Warns if a resumed run trains other parameters than the run that was saved.


class TrainableCheck:
    """Is made when training starts, and finished after the first batch, when every callback has had its turn.

    It only warns, because the run that was saved might have made the same change at this very point.
    """

    def __init__(
        self, label: str, record: CheckpointRecord, model: torch.nn.Module, verdict: ResumeCheck
    ) -> None:
        self._label, self._model, self._verdict = label, model, verdict
        self._saved, self._at_start = set(record.frozen), frozen_in(model)

    def finish(self) -> None:
        now = frozen_in(self._model)
        # A parameter that came back frozen and was unfrozen since is following a schedule.
        thawed = self._saved - now - self._at_start
        for names, was, state in (
            (now - self._saved, "trainable", "frozen"),
            (thawed, "frozen", "trainable"),
        ):
            if own := sorted(name for name in names if not self._verdict.allows(f"trainable.{name}")):
                warn(
                    f"{self._label}: parameters that were {was} when it was saved are {state} after the "
                    f"resume: {listed(own, 8)}. A checkpoint does not restore requires_grad, so set it "
                    "again, or pass allow='trainable' if the change is intended."
                )
