"""What a callback stores in a checkpoint. Every name in it begins with its part, as in `optimizer.state`."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeGuard

from .. import _manifest
from .._base.parsing import JsonObject, check_version, is_count, parse_json
from .._errors import FormatError
from .._manifest import Manifest

FORMAT = "rxhash-resume"
VERSION = 2
#: A hidden folder is no part of a checkpoint's digest.
FOLDER = ".rxhash"
RECORD = f"{FOLDER}/resume.json"
#: The record's key in a checkpoint of Lightning's. Its value is one string, which `weights_only` loading accepts.
KEY = "rxhash"

#: The content under each name: a tensor's dtype, shape, size and digest, or a plain value's digest.
Entries = dict[str, object]


def part_of(name: str) -> str:
    return name.partition(".")[0]


def entries_of(manifest: Manifest) -> Entries:
    """A tied tensor is listed under all of its names."""
    entries: Entries = {name: tensor[1:] for name, tensor in manifest.tensors.items()}
    for alias, name in manifest.aliases.items():
        entries[alias] = entries[name]
    return entries | manifest.extras


class SavedRng(NamedTuple):
    """The generators of one rank."""

    manifest: Manifest
    states: JsonObject


class CheckpointRecord(NamedTuple):
    """A record of version 1 has none of the fields from `course` on."""

    #: The step as the log counts it.
    step: int
    #: A digest of the log's record of that step, if the log has one.
    logged: str | None
    #: The weights, optimizers, schedulers and gradient scaler.
    manifest: Manifest
    #: The parameters that did not require gradients.
    frozen: Sequence[str]
    #: One for each rank. It is empty for the Trainer, which saves the generators itself.
    rng: tuple[SavedRng, ...] = ()
    #: The plain values that decide how the run goes on: its step, its data and its arguments.
    course: Mapping[str, Any] = {}
    #: The names of the first optimizer's parameters, in the order by which its file numbers them.
    parameters: Sequence[str] = ()
    #: The SHA-256 of each file, by its path in the checkpoint. Lightning's record lies inside its file, so has none.
    files: Mapping[str, str] = {}


def is_record(given: object) -> bool:
    """Whether it is the path of a record: in its usual place, or a local copy under any name."""
    if not isinstance(given, str | os.PathLike):
        return False
    path = os.fsdecode(given)
    if path.replace(os.sep, "/").endswith(RECORD):
        return True
    if not path.endswith(".json") or not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        return f'"format": "{FORMAT}"'.encode() in file.read(64)


def is_own_record(expected: object, actual: object) -> bool:
    """A checkpoint of Lightning's holds its record, so it is checked against that by giving it as both sides."""
    if not (isinstance(expected, str | os.PathLike) and isinstance(actual, str | os.PathLike)):
        return False
    path = os.path.abspath(expected)
    return path == os.path.abspath(actual) and os.fsdecode(path).endswith(".ckpt")


def as_text(record: CheckpointRecord) -> str:
    data = {"format": FORMAT, "version": VERSION} | record._asdict()
    data["manifest"] = _manifest.to_json(record.manifest)
    data["rng"] = [
        {"manifest": _manifest.to_json(each.manifest), "states": each.states} for each in record.rng
    ]
    return json.dumps(data) + "\n"


def _damaged(label: str) -> FormatError:
    return FormatError(
        f"{label}: the record of the rxhash callback is damaged. Restore it, or remove it to check a resume "
        "against the checkpoint's own files."
    )


def _is_names(value: object) -> TypeGuard[list[str]]:
    return isinstance(value, list) and all(isinstance(each, str) for each in value)


def _rng_from_json(ranks: object, label: str) -> tuple[SavedRng, ...]:
    if not isinstance(ranks, list):
        raise _damaged(label)
    found = []
    for each in ranks:
        if not isinstance(each, dict) or not isinstance(each.get("states"), dict):
            raise _damaged(label)
        found.append(SavedRng(_manifest.from_json(each.get("manifest"), label), each["states"]))
    return tuple(found)


def from_text(text: object, label: str) -> CheckpointRecord:
    if not isinstance(text, str | bytes):
        raise _damaged(label)
    data = parse_json(text.encode(errors="replace") if isinstance(text, str) else text, label)
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise _damaged(label)
    check_version(data, VERSION, label)
    step = data.get("step")
    logged = data.get("logged")
    frozen = data.get("frozen")
    if not (is_count(step) and isinstance(logged, str | None) and _is_names(frozen)):
        raise _damaged(label)
    manifest = _manifest.from_json(data.get("manifest"), label)
    record = CheckpointRecord(step, logged, manifest, frozen, _rng_from_json(data.get("rng"), label))
    if data["version"] == 1:
        return record
    course = data.get("course")
    parameters = data.get("parameters")
    files = data.get("files")
    if not (isinstance(course, dict) and is_count(course.get("step")) and _is_names(parameters)):
        raise _damaged(label)
    if not (isinstance(files, dict) and _is_names(list(files.values()))):
        raise _damaged(label)
    return record._replace(course=course, parameters=parameters, files=files)
