"""Compares a resumed run with its checkpoint, and says on every rank what did not come back."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import torch

from .._base.parsing import Globs, JsonMapping, glob, strings
from .._base.text import counted, listed, nearest, quoted, shortened
from .._checkpoints.record import CheckpointRecord, Entries, entries_of, part_of
from .._compare import diff
from .._errors import FormatError, MismatchError, warn
from .._manifest import Manifest
from ._state import frozen_in, on_all_ranks

#: The parts that a checkpoint holds, and those that say how the run goes on.
STATE = ("weights", "optimizer", "scheduler", "scaler", "rng")
COURSE = ("step", "data", "arguments", "log")
PARTS = (*STATE, *COURSE, "trainable", "replicas")
#: A message spells out an `allow` of up to this many names.
_MOST_NAMES = 8
#: What it means if these differ. Their values are digests, which tell a reader nothing.
_DIGESTS = {
    "data.order": "the generator that shuffles this epoch is in another state, as no checkpoint holds it",
    "data.stream": "the stream begins with other rows",
}


class Faults(NamedTuple):
    """What one rank has found."""

    #: Each name that differs. Its text, if it has one, says how.
    names: Mapping[str, str] = {}
    #: Sentences on the cause.
    hints: tuple[str, ...] = ()
    #: The saved and the restored side, for the error's `diff`.
    sides: tuple[Manifest, Manifest] | None = None

    def __or__(self, other: Faults) -> Faults:
        return Faults({**self.names, **other.names}, self.hints + other.hints, self.sides or other.sides)

    def because(self, hint: str) -> Faults:
        return self._replace(hints=(*self.hints, hint)) if self.names and hint else self

    def message(self, heading: str) -> str:
        names = sorted(self.names)
        lines = [heading]
        for part in PARTS:
            own = [name for name in names if part_of(name) == part]
            bare = [name for name in own if not self.names[name]]
            if bare:
                lines.append(f"  {part}: {listed(bare)}")
            lines += [f"  {name}: {self.names[name]}" for name in own if self.names[name]]
        lines += dict.fromkeys(self.hints)
        if len(names) <= _MOST_NAMES:
            lines.append(f"If that is intended, give the callback allow={names!r}.")
        else:
            lines.append(
                "If that is intended, pass those parts or names, or globs for them, as the callback's allow=."
            )
        return "\n".join(lines)


def entry_faults(saved: Entries, restored: Entries) -> Faults:
    """The names that differ, or that only one side has."""
    return Faults({name: "" for name, _ in saved.items() ^ restored.items()})


def _other_dtypes(saved: Manifest, restored: Manifest) -> str:
    cast = []
    for name, tensor in saved.tensors.items():
        if name in restored.tensors and tensor.dtype != restored.tensors[name].dtype:
            cast.append(name)
    if not cast:
        return ""
    was = saved.tensors[cast[0]].dtype
    now = restored.tensors[cast[0]].dtype
    text = f"{counted(len(cast), 'tensor')} came back in another dtype: {quoted(cast[0])} was {was} and is {now}."
    if part_of(cast[0]) == "optimizer":
        text += " When torch loads an optimizer's state, it casts that to the dtype of the parameters."
    return text


def _moved_moments(names: Iterable[str], saved: Entries, restored: Entries) -> str:
    """Says so if a moment holds exactly what one other moment held."""
    moments = sorted(name for name in names if part_of(name) == "optimizer" and name in restored)
    owners: dict[object, list[str]] = {}
    for name, content in saved.items():
        if isinstance(content, tuple) and content[1]:  # Every parameter has the same scalar for its step.
            owners.setdefault(content, []).append(name)
    for name in moments:
        others = owners.get(restored[name], [])
        if len(others) == 1 and others[0] in moments:
            return (
                f"{quoted(name)} holds what {quoted(others[0])} held. An optimizer's state is loaded by "
                "position, so give the optimizer its parameters in the same order as before."
            )
    return ""


def state_faults(saved: Manifest, restored: Manifest) -> Faults:
    ours = entries_of(saved)
    theirs = entries_of(restored)
    faults = entry_faults(ours, theirs)
    if not faults.names:
        return faults
    faults = faults.because(_other_dtypes(saved, restored)).because(
        _moved_moments(faults.names, ours, theirs)
    )
    return faults._replace(sides=(saved, restored))


def _shown(name: str, value: object) -> str:
    if name == "data.position" and isinstance(value, list) and len(value) == 2:
        return f"batch {value[1]!r} of epoch {value[0]!r}"
    return shortened(json.dumps(value), 60)


def course_faults(saved: JsonMapping, now: JsonMapping) -> Faults:
    """Compares the values that both have. A checkpoint without a record gives only some of them."""
    names = {}
    for name in saved.keys() & now.keys():
        was = saved[name]
        if name == "data.rows" and isinstance(was, list):
            # The two runs may have had the time to read different numbers of groups.
            if any(ours != theirs for ours, theirs in zip(was, now[name], strict=False)):
                names[name] = "the dataset holds other rows"
        elif was != now[name] and name in _DIGESTS:
            names[name] = _DIGESTS[name]
        elif was != now[name]:
            names[name] = f"was {_shown(name, was)}, is {_shown(name, now[name])}"
    return Faults(names)


def step_faults(checkpoint: str, prefix: str, step: int) -> Faults:
    """A checkpoint whose name gives another step was renamed, or filled with an earlier one's files."""
    number = os.path.basename(os.path.normpath(checkpoint)).removeprefix(prefix)
    if prefix + number in checkpoint and number.isdecimal() and int(number) != step:
        return Faults({"step": f"the folder's name says {number}, and the run goes on from {step}"})
    return Faults()


class ResumeCheck:
    """Judges by the user's `allow`."""

    def __init__(self, allow: Globs) -> None:
        self._allowed = strings(allow, "allow")
        for pattern in self._allowed:
            if not any(map(glob(part_of(pattern)), PARTS)):
                raise FormatError(
                    f"allow has {quoted(pattern)}, which names no part of a checkpoint."
                    f"{nearest(part_of(pattern), PARTS)} Give one of "
                    f"{', '.join(PARTS)}, or a glob that starts with one, such as 'optimizer.*.lr'."
                )

    def allows(self, name: str) -> bool:
        return any(name == each or glob(each)(name) or glob(f"{each}.*")(name) for each in self._allowed)

    def failing(self, faults: Faults) -> Faults:
        names = {name: text for name, text in faults.names.items() if not self.allows(name)}
        return faults._replace(names=names) if names else Faults()

    def check(self, label: str, find: Callable[[], Faults]) -> None:
        """Raise `MismatchError` on every rank if any finds a fault that is not allowed."""
        found = on_all_ranks(lambda: self.failing(find()))
        failed = [rank for rank, each in enumerate(found) if each.names]
        if not failed:
            return
        faults = Faults()
        for each in found:
            faults |= each
        parts = [part for part in PARTS if part in set(map(part_of, faults.names))]
        where = ""
        if len(failed) < len(found):
            where = f" on {'rank' if len(failed) == 1 else 'ranks'} {', '.join(map(str, failed))}"
        if set(parts) <= set(STATE):
            heading = f"{label}: the resume did not bring back the {' or the '.join(parts)}{where}."
        else:
            heading = f"{label}: the resume differs from the saved run in its {' and '.join(parts)}{where}."
        raise MismatchError(
            faults.message(heading),
            diff(*faults.sides) if faults.sides else None,
            names=sorted(faults.names),
            ranks=failed if len(found) > 1 else [],
        )

    def warn_of_unread_rows(self, label: str) -> None:
        if not self.allows("data.rows"):
            warn(
                f"{label}: the rows of the dataset are not checked, as they can't be read twice with the same "
                "result. Pass allow='data.rows' to accept this."
            )


def _tensors(entries: Entries, part: str) -> Entries:
    return {name: each for name, each in entries.items() if part_of(name) == part and isinstance(each, tuple)}


def file_faults(stored: Entries, live: Entries, part: str) -> Faults:
    """Compares one part of a resumed run with the checkpoint's file of it, where there is no record."""
    faults = entry_faults(_tensors(stored, part), _tensors(live, part))
    names = dict(faults.names)
    for name, content in stored.items():
        # A file lists the parameters of a group by their numbers.
        is_value = part_of(name) == part and isinstance(content, str) and ".params" not in name
        if is_value and live.get(name, content) != content:
            names[name] = ""
    return Faults(names)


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
