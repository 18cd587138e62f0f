"""What a callback stores in a checkpoint: the manifest of the training state, and the step of the log."""

from __future__ import annotations

import json
from typing import NamedTuple

from .. import _manifest
from .._base.parsing import JsonObject, check_version, is_count, parse_json
from .._errors import FormatError
from .._manifest import Manifest
from .._watch.events import is_texts

FORMAT = "rxhash-resume"
VERSION = 1


class SavedRng(NamedTuple):
    """The generators of one rank."""

    manifest: Manifest
    states: JsonObject


class CheckpointRecord(NamedTuple):
    #: How many steps the watched optimizer had taken. A step that a gradient scaler skips is not one.
    step: int
    #: A digest of the log's record of that step, if the log has one.
    logged: str | None
    #: The weights, optimizers, schedulers and gradient scaler.
    manifest: Manifest
    #: The parameters that did not require gradients.
    frozen: list[str]
    #: One for each rank. It is empty for the Trainer, which saves the generators itself.
    rng: tuple[SavedRng, ...] = ()


def as_text(record: CheckpointRecord) -> str:
    data = {
        "format": FORMAT,
        "version": VERSION,
        "step": record.step,
        "logged": record.logged,
        "manifest": _manifest.to_json(record.manifest),
        "frozen": record.frozen,
        "rng": [{"manifest": _manifest.to_json(each.manifest), "states": each.states} for each in record.rng],
    }
    return json.dumps(data) + "\n"


def _damaged(label: str) -> FormatError:
    return FormatError(
        f"{label}: the record of the rxhash callback is damaged. Restore it, or remove it to resume unchecked."
    )


def from_text(text: object, label: str) -> CheckpointRecord:
    if not isinstance(text, str | bytes):
        raise _damaged(label)
    data = parse_json(text.encode(errors="replace") if isinstance(text, str) else text, label)
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise _damaged(label)
    check_version(data, VERSION, label)
    step, logged, ranks = data.get("step"), data.get("logged"), data.get("rng")
    if not (is_count(step) and isinstance(logged, str | None) and isinstance(ranks, list)):
        raise _damaged(label)
    if not all(isinstance(each, dict) and isinstance(each.get("states"), dict) for each in ranks):
        raise _damaged(label)
    frozen = data.get("frozen")
    if not isinstance(frozen, list) or not is_texts(frozen):
        raise _damaged(label)
    rng = tuple(SavedRng(_manifest.from_json(each.get("manifest"), label), each["states"]) for each in ranks)
    return CheckpointRecord(step, logged, _manifest.from_json(data.get("manifest"), label), frozen, rng)
