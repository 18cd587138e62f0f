"""Reads a training checkpoint's files under the names of its record, and checks them against that record."""

from __future__ import annotations

import math
import os
import re
import zipfile
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

from .._base.text import StrPath, first_line, label_of
from .._diff.comparison import Request
from .._diff.findings import Difference, Unchecked
from .._diff.summary import Advice, Context
from .._diff.verdict import Evidence, Ledger, Outcome, Sort
from .._errors import ChoiceError, FormatError, NeedsOptionError, TransferError, UnreadFormatError
from .._formats.unpickling.any_pickle import content_of
from .._hashing.digester import Digester
from .._hashing.options import DigestOptions
from .._hashing.whole_files import WHOLE_FILE, hash_files
from .._hashing.workers import Workers
from .._hashing.zeros import tree_of_zeros
from .._io.inputs import open_seekable
from .._io.opening import locate, open_file, read_bytes
from .record import KEY, RECORD, CheckpointRecord, Entries, entries_of, from_text, is_own_record, part_of

#: Where the Trainer keeps each part besides the weights, and what the part's names begin with there.
#: DeepSpeed keeps them in files of its own, one for each rank.
STATE_FILES = {
    "optimizer.pt": ("optimizer", ""),
    "optimizer.bin": ("optimizer", ""),
    "optimizer_0/.metadata": ("optimizer", "optimizer."),
    "scheduler.pt": ("scheduler", ""),
    "scaler.pt": ("scaler", ""),
}
#: Lightning's WeightAveraging saves the average as `state_dict`, and the weights that train here.
_UNAVERAGED = "current_model_state."
_NUMBERED_STATE = re.compile(r"state\.(\d{1,9})\.")


def files_in(checkpoint: StrPath) -> list[str]:
    """The path of each file within a checkpoint's folder, apart from the record."""
    location = locate(checkpoint)
    if location is None or not location.is_folder:
        raise FormatError(
            f"{label_of(checkpoint)}: this is no folder, and the callback's record describes a checkpoint's "
            "whole folder. Give that folder."
        )
    files = []
    with location.folder as folder:
        for walked in folder.walk(location.path):
            if walked.error:
                raise walked.error
            inner = walked.path.removeprefix(location.path)
            files += [inner + name for name in walked.files]
    return sorted(name for name in files if name != RECORD)


def file_digests(checkpoint: str, files: Sequence[str], threads: int | None) -> dict[str, str]:
    jobs = [(f"{checkpoint}/{name}", WHOLE_FILE) for name in files]
    digests = {}
    for name, outcome in zip(files, hash_files(jobs, Workers(threads)), strict=True):
        if isinstance(outcome, Exception):
            raise outcome
        digests[name] = outcome
    return digests


def read_entries(source: object, threads: int | None, include: Sequence[str] | None = None) -> Entries:
    """All that a file or an object holds, or the tensors and values of a distributed checkpoint."""
    is_distributed = isinstance(source, str) and source.endswith("/.metadata")
    options = DigestOptions.among({"whole": not is_distributed, "include": include, "threads": threads})
    digester = Digester(options)
    with digester.open(source) as opened:  # Unlike a user's pattern, one of these may match nothing.
        return entries_of(digester.read(opened).manifest)


def as_part(entries: Entries, prefix: str, part: str, parameters: Sequence[str] = ()) -> Entries:
    """The entries under `prefix`, as a record names them. A parameter's name takes the place of its number."""
    found = {}
    for name, content in entries.items():
        if not name.startswith(prefix):
            continue
        inner = name.removeprefix(prefix)
        numbered = _NUMBERED_STATE.match(inner)
        if numbered and int(numbered[1]) < len(parameters):
            # A model of numbered layers has names such as `0.weight`, which must not be taken for a number.
            rest = inner[numbered.end() :]
            if not any(inner.startswith(f"state.{each}.") for each in parameters):
                inner = f"state.{parameters[int(numbered[1])]}.{rest}"
        found[f"{part}.{inner}"] = content
    return found


def read_state_file(checkpoint: str, file: str, parameters: Sequence[str], threads: int | None) -> Entries:
    part, prefix = STATE_FILES[file]
    return as_part(read_entries(f"{checkpoint}/{file}", threads), prefix, part, parameters)


def _pickle_of_lightning(checkpoint: str) -> str:
    """A sharded checkpoint is a folder, in which one file has all but the weights and the optimizers."""
    location = locate(checkpoint)
    return f"{checkpoint}/meta.pt" if location and location.is_folder else checkpoint


def read_lightning(
    checkpoint: str,
    optimizers: Sequence[Sequence[str]],
    schedulers: int,
    threads: int | None,
    scaler: str = "",
) -> Entries:
    """A checkpoint of Lightning's, as a record names it.

    `optimizers` has the names of each one's parameters, and `scaler` is the key of the gradient scaler's state.
    """
    keys = ["state_dict.*", f"{_UNAVERAGED}*", "optimizer_states.*", "lr_schedulers.*", f"{scaler}.*"]
    path = _pickle_of_lightning(checkpoint)
    entries = read_entries(path, threads, keys)
    if path != checkpoint:
        entries |= read_entries(f"{checkpoint}/.metadata", threads)
    candidates = (as_part(entries, prefix, "weights") for prefix in (_UNAVERAGED, "state_dict.", "model."))
    saved: Entries = next(filter(None, candidates), {})
    saved |= as_part(entries, f"{scaler}.", "scaler")
    for number, names in enumerate(optimizers):
        part = "optimizer" if len(optimizers) == 1 else f"optimizer.{number}"
        saved |= as_part(entries, f"optimizer_states.{number}.", part, names)
        saved |= as_part(entries, f"optimizer_{number}.", part, names)
    return saved | as_part(entries, "lr_schedulers.0." if schedulers == 1 else "lr_schedulers.", "scheduler")


def _read_weights(checkpoint: str, threads: int | None) -> Entries:
    manifest = Digester(DigestOptions.among({"threads": threads})).digest(checkpoint)
    return {f"weights.{name}": tensor[1:] for name, tensor in manifest.tensors.items()}


def _is_cut(path: str) -> bool:
    """A torch file is a zip archive, which ends with its directory."""
    with open_file(path) as (_, access):
        file = open_seekable(access)
        return b"PK".startswith(file.read(2)) and not zipfile.is_zipfile(file)


def _is_comparable(name: str, recorded: object, stored: object) -> bool:
    """A library may save a tensor under another name, dtype or layout, and then only its file's digest covers it."""
    if isinstance(recorded, tuple) and isinstance(stored, tuple):
        return recorded[:2] == stored[:2]
    is_value = isinstance(recorded, str) and isinstance(stored, str)
    return is_value and not name.endswith(".params")


def _elements(contents: Collection[tuple[Any, ...]]) -> int:
    """Tensors of zeros don't count, since a failed gather leaves just those."""
    return sum(math.prod(shape) for _, shape, nbytes, digest in contents if digest != tree_of_zeros(nbytes))


def _unsaved(stored: Entries, recorded: Entries, trained: Collection[str]) -> Iterator[str]:
    """The trained weights that the file has under no name, as a saved adapter has names of its own.

    One may be there in another dtype or layout, but only if the file has enough values that are nothing else.
    """
    held = set(stored.values())
    absent = {
        name: each for name in trained if isinstance(each := recorded[name], tuple) and each not in held
    }
    known = set(recorded.values())
    strangers = [each for each in stored.values() if isinstance(each, tuple) and each not in known]
    forms = {each[:2] for each in strangers}
    is_too_little = _elements(strangers) < _elements(set(absent.values()))
    return (name for name, each in absent.items() if is_too_little or each[:2] in forms)


def _judge_contents(
    name: str, read: Callable[[], Entries], recorded: Entries, trained: Collection[str] = ()
) -> Outcome:
    """Whether what was written is what the run held, which a digest that was taken from the file can't show."""
    try:
        stored = read()
    except TransferError:
        raise
    except (ChoiceError, NeedsOptionError, UnreadFormatError) as error:
        return Outcome(Sort.VALUE, differences=[Difference("unchecked", name, note=first_line(error))])
    except FormatError as error:
        return Outcome(Sort.VALUE, differences=[_about_file("changed", name, first_line(error))])
    kinds = dict.fromkeys(_unsaved(stored, recorded, trained), "changed")
    known = set(recorded.values())
    compared = 0
    for each, content in stored.items():
        is_tensor = isinstance(content, tuple)
        is_comparable = _is_comparable(each, recorded.get(each), content)
        compared += is_tensor and (is_comparable or content in known)
        if is_comparable and content != recorded[each]:
            kinds[each] = "changed" if is_tensor else "extra"
    differences = [Difference(kind, each) for each, kind in kinds.items()]
    return Outcome(Sort.VALUE, differences=differences, compared=compared, has_values=compared > 0)


def judge_contents(
    checkpoint: str, files: Sequence[str], record: CheckpointRecord, threads: int | None
) -> list[Outcome]:
    """One outcome for the weights, and one for each file of other state."""
    recorded = entries_of(record.manifest)
    optimized = {f"weights.{name}" for name in record.parameters} - {
        f"weights.{name}" for name in record.frozen
    }
    trained = optimized & recorded.keys()
    outcomes = [_judge_contents("weights", lambda: _read_weights(checkpoint, threads), recorded, trained)]
    for file in sorted(STATE_FILES.keys() & files):

        def read(file: str = file) -> Entries:
            entries = read_state_file(checkpoint, file, record.parameters, threads)
            if record.parameters:
                return entries
            return {name: each for name, each in entries.items() if not name.startswith("optimizer.state.")}

        outcomes.append(_judge_contents(file, read, recorded))
    # DeepSpeed's partitions and the generators' files name nothing of the record, so only a cut shows.
    for file in files:
        if file.endswith(("_states.pt", ".pth")) and _is_cut(f"{checkpoint}/{file}"):
            outcomes.append(
                Outcome(Sort.VALUE, differences=[_about_file("changed", file, "it is cut short")])
            )
    return outcomes


def _about_file(kind: str, name: str, note: str) -> Difference:
    return Difference(kind, name, note=note, is_file=True)


def _judge_files(
    checkpoint: str, files: list[str], recorded: Mapping[str, str], threads: int | None
) -> Outcome:
    """Only files that the folder lists are opened, so a record can't lead out of it."""
    differences = []
    if not recorded:
        note = "a record of version 1 lists no files, so only a resume can check the rest"
        differences.append(Difference("unchecked", "state", note=note))
    digests = file_digests(checkpoint, [name for name in files if name in recorded], threads)
    for name, digest in recorded.items():
        if name not in digests:
            differences.append(_about_file("missing", name, "the record lists it"))
        elif digests[name] != digest:
            differences.append(_about_file("changed", name, "it is not the file that was saved"))
    outside = [Unchecked(name) for name in files if name not in recorded]
    return Outcome(Sort.FILE, list(recorded), files, differences, outside, has_values=bool(digests))


def _judge_folder(record: CheckpointRecord, checkpoint: str, threads: int | None) -> Ledger:
    files = files_in(checkpoint)
    outcomes = [_judge_files(checkpoint, files, record.files, threads)]
    outcomes += judge_contents(checkpoint, files, record, threads)
    return Ledger({Sort.FILE: (list(record.files), files), Sort.VALUE: ((), ())}, outcomes)


def _record_inside(checkpoint: str) -> CheckpointRecord:
    with open_file(_pickle_of_lightning(checkpoint)) as (opened, access):
        content = content_of(access, opened.label)
    if not isinstance(content, dict) or KEY not in content:
        raise FormatError(
            f"{label_of(checkpoint)}: it holds no record of the rxhash callback, and a check against itself would "
            "prove nothing. Check it against the run's log, or against the model."
        )
    return from_text(content[KEY], label_of(checkpoint))


def _count_of(part: str, recorded: Entries) -> int:
    """A part's states are numbered only if there are several."""
    keys = {name.split(".")[1] for name in recorded if name.startswith(f"{part}.")}
    return len(keys) if all(map(str.isdigit, keys)) else 1


def _judge_lightning(record: CheckpointRecord, checkpoint: str, threads: int | None) -> Ledger:
    recorded = entries_of(record.manifest)
    optimizers = [() if number else record.parameters for number in range(_count_of("optimizer", recorded))]
    stored = read_lightning(checkpoint, optimizers, _count_of("scheduler", recorded), threads)
    # The record does not say how every optimizer numbers its parameters, so such state is known by its content.
    numbered = {
        each for name, each in stored.items() if name not in recorded and part_of(name) == "optimizer"
    }
    tensors = [name for name, content in recorded.items() if isinstance(content, tuple)]
    differences = []
    for name, content in recorded.items():
        is_tensor = isinstance(content, tuple)
        if name not in stored:
            if is_tensor and not (part_of(name) == "optimizer" and content in numbered):
                differences.append(Difference("missing", name))
        elif content != stored[name] and (is_tensor or _is_comparable(name, content, stored[name])):
            differences.append(Difference("changed" if is_tensor else "extra", name))
    outcome = Outcome(Sort.TENSOR, tensors, (), differences, compared=len(tensors), has_values=bool(tensors))
    return Ledger({Sort.TENSOR: (tensors, ())}, [outcome])


def hear_record(expected: object, actual: object, request: Request) -> Evidence:
    assert isinstance(expected, str | os.PathLike), "the table of comparisons has looked at it"
    label = label_of(expected)
    options = request.options
    if not isinstance(actual, str | os.PathLike):
        raise FormatError(f"{label}: this record describes a checkpoint's folder. Give that folder's path.")
    if options.rules.record() or options.whole or request.tensors_only:
        raise FormatError(
            f"{label}: this record covers the whole checkpoint, and no option can narrow that. Accept a "
            "difference with allow= (--allow)."
        )
    checkpoint = os.fsdecode(actual).rstrip("/")
    if is_own_record(expected, actual):
        record = _record_inside(checkpoint)
        ledger = _judge_lightning(record, checkpoint, options.threads)
    else:
        record = from_text(read_bytes(expected, is_json=True), label)
        ledger = _judge_folder(record, checkpoint, options.threads)
    state = str(record.manifest)
    context = Context(state, state, {"expected": {}, "actual": {}}, Advice.NONE, has_bytes=False)
    return Evidence([ledger], context)
