"""Reads and compares the outputs in two files, which is the work of `rxhash parity`."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np

from .._base.dtypes import FROM_LIBRARY
from .._base.parsing import JsonObject, decode, is_count, parse_json
from .._base.text import is_url, label_of, listed, quoted
from .._errors import FormatError
from .._formats.table import RANKS, format_of, is_json
from .._io.opening import open_file, read_bytes
from .._sources import values_in
from .alignment import (
    AlignedBatches,
    Mask,
    differences_of_form,
    is_name_of_ids,
    read_mask,
    read_sides,
    same_shape,
)
from .batches import MAX_DEPTH, OutputBatch, read_batch
from .replies import (
    KEY_REMEDY,
    OUTPUT,
    Replies,
    Row,
    check_tokens,
    logprobs_of,
    paired_rows,
    part_named,
    read_replies,
)
from .statistics import (
    NO_AVERAGES,
    AverageBounds,
    check_tolerances,
    describe_drift,
    describe_failure,
    error_report,
)

# Reads the outputs that `rxhash parity` compares, and accounts for every key of their files.

#: An object with one of these keys is a saved output, which also says things about its run.
_OUTPUT_KEYS = {"loss_fn_outputs", "logprobs", "data"}
_TENSOR_DATA_KEYS = {"data", "dtype", "shape"}


class _OutputEntry(NamedTuple):
    """What a file holds under one dotted name."""

    value: object
    #: A remark describes the run, as metrics do, and is compared only if `--key` asks for it.
    is_remark: bool = False
    #: Why the value can't be compared.
    fault: str | None = None


class PairedOutputs(NamedTuple):
    """Each name's values in the two files, and the names that are left out."""

    pairs: dict[str, tuple[object, object]]
    unchecked: list[str]
    #: The mask in each file that holds one under the name that was asked for.
    masks: tuple[object, ...] = ()
    #: If both files hold replies, the rows whose tokens must agree.
    rows: tuple[tuple[list[Row], list[Row]], ...] = ()
    #: The pairs that either file calls ids or a mask, although it may store them as floats.
    named_as_ids: frozenset[str] = frozenset()


@dataclasses.dataclass
class _File:
    """The JSON that a file holds, or else its tensors."""

    label: str
    json: object = None
    tensors: dict[str, _OutputEntry] | None = None

    @functools.cached_property
    def entries(self) -> dict[str, _OutputEntry]:
        return _of_json(self.json, self.label) if self.tensors is None else self.tensors


def _is_tensor_data(value: JsonObject) -> bool:
    """Whether this is Tinker's dense `TensorData`, in which the keys for a sparse one are null."""
    others = (value[key] for key in value.keys() - _TENSOR_DATA_KEYS)
    data, shape = value.get("data"), value.get("shape")
    return (
        isinstance(data, list)
        and set(map(type, data)) <= {int, float, type(None)}
        and all(each is None for each in others)
        and isinstance(value.get("dtype"), str | None)
        and (shape is None or (_is_shape(shape) and math.prod(shape) == len(data)))
    )


def _is_shape(value: object) -> bool:
    return isinstance(value, list) and len(value) <= MAX_DEPTH and all(map(is_count, value))


def _is_remark(holder: JsonObject, key: str) -> bool:
    if key in _OUTPUT_KEYS or _OUTPUT_KEYS.isdisjoint(holder):
        return False
    is_our_record = str(holder.get("format")).startswith("rxhash-")
    value = holder[key]
    return is_our_record or key == "metrics" or value in ([], {}) or isinstance(value, str | bool | None)


def _named(parts: Iterable[tuple[str, bool, object]], label: str, depth: int) -> dict[str, _OutputEntry]:
    """Each part is a key, whether that is a remark, and its value."""
    entries: dict[str, _OutputEntry] = {}
    for key, is_remark, inner in parts:
        for rest, entry in _of_json(inner, label, depth + 1).items():
            name = f"{key}.{rest}" if rest else key
            if name in entries:
                raise FormatError(f"{label}: two values have the name {quoted(name)}. Rename one.")
            entries[name] = entry._replace(is_remark=True) if is_remark else entry
    return entries


def _of_object(value: JsonObject, label: str, depth: int) -> dict[str, _OutputEntry]:
    if _is_tensor_data(value):
        data, shape = value["data"], value.get("shape")
        batch = read_batch(np.array(data, object).reshape(shape) if data and shape else data, label)
        dtypes = [FROM_LIBRARY.get(dtype, dtype)] if (dtype := str(value.get("dtype") or "")) else []
        return {"": _OutputEntry(batch._replace(dtypes=dtypes))}
    return _named(((key, _is_remark(value, key), inner) for key, inner in value.items()), label, depth)


def _of_list(items: list[Any], kinds: set[type], label: str, depth: int) -> dict[str, _OutputEntry]:
    """A file may have millions of rows, so the usual ones are taken a column at a time."""
    if kinds == {list} and set(map(type, itertools.chain.from_iterable(items))) <= {int, float}:
        return {"": _OutputEntry(items)}
    if kinds == {dict} and items[0] and "data" not in items[0] and len(set(map(tuple, items))) == 1:
        columns = (
            (key, all(_is_remark(each, key) for each in items), [each[key] for each in items])
            for key in items[0]
        )
        return _named(columns, label, depth)
    return _of_rows((_of_json(each, label, depth + 1) for each in items), len(items))


def _of_rows(rows: Iterable[dict[str, _OutputEntry]], count: int) -> dict[str, _OutputEntry]:
    """A list of objects, such as one for each datum, as a batch for each key."""
    columns: dict[str, list[_OutputEntry]] = {}
    for row in rows:
        for name, entry in row.items():
            columns.setdefault(name, []).append(entry)
    return {
        name: _OutputEntry(
            [entry.value for entry in column],
            all(entry.is_remark for entry in column),
            "is in only some items of its list"
            if len(column) < count
            else next((entry.fault for entry in column if entry.fault), None),
        )
        for name, column in columns.items()
    }


def _of_json(value: object, label: str, depth: int = 0) -> dict[str, _OutputEntry]:
    if depth < MAX_DEPTH and isinstance(value, dict) and value:
        return _of_object(value, label, depth)
    if isinstance(value, list):
        kinds = set(map(type, value))
        if depth < MAX_DEPTH and not kinds.isdisjoint((dict, list)):
            return _of_list(value, kinds, label, depth)
        if bool in kinds and kinds <= {bool, int}:
            return {"": _OutputEntry(list(map(int, value)))}  # It is a mask, and so compared exactly.
    return {"": _OutputEntry(value)}


def _parsed(data: bytes, label: str) -> object:
    """One JSON value, or a list of the values in a file of JSON Lines."""
    text = decode(data, label)
    try:
        return parse_json(text, label)
    except FormatError:
        lines = [(number, line.strip()) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
        if len(lines) < 2 or not (lines[0][1].startswith("{") and lines[0][1].endswith("}")):
            raise
    return [parse_json(line, f"{label}, line {number}") for number, line in lines]


def _read_file(path: str, resources: contextlib.ExitStack) -> _File:
    """Its tensors can be read until `resources` is closed."""
    label = label_of(path)
    if not os.path.isfile(path) and not (is_url(path) and not label.endswith((".json", ".jsonl"))):
        # The path may be a pipe, which can't be read twice. JSON Lines would not show that it was cut short.
        return _File(label, _parsed(read_bytes(path, is_json=not label.endswith(".jsonl")), label))
    opened, _ = resources.enter_context(open_file(path))
    start = opened.start()
    if is_json(opened) or (b"[" in start[:8] and bytes(3) not in start[:8]):
        return _File(label, _parsed(opened.read_whole(is_json=True), opened.label))
    # A file that is named as one of the formats is left to the reader, which says what is wrong with it.
    if not format_of(opened) and opened.name.lower().rpartition(".")[2] not in RANKS:
        raise FormatError(
            f"{label}: it is not JSON, safetensors, or a NumPy or torch file. Save the numbers as a JSON "
            "list, or with numpy.save."
        )
    tensors, others = values_in(opened)
    plain = _OutputEntry(None, fault="is not a tensor, and only tensors are read from this kind of file")
    # A list has a name for each of its items, such as "logits.0", and one name for them all is enough.
    lists = (re.sub(r"(\.\d+)+$", "", name) for name in others)
    entries = {
        whole if whole not in tensors else name: plain for name, whole in zip(others, lists, strict=True)
    }
    return _File(label, tensors=entries | {name: _OutputEntry(tensor) for name, tensor in tensors.items()})


def _picked(entries: dict[str, _OutputEntry], key: str, label: str, flag: str = "--key") -> list[str]:
    """The names that `key` stands for: itself, or those under it, or the one that ends with it."""
    if key in entries:
        return [key]
    if names := [name for name in entries if name.startswith(f"{key}.")]:
        return names
    names = [name for name in entries if name.endswith(f".{key}")]
    meant = names or [name for name in entries if f".{key}." in name]
    if len(names) != 1 and meant:
        raise FormatError(f"{label}: {quoted(key)} may mean {listed(meant)}. Give {flag} the whole name.")
    if not names:
        raise FormatError(f"{label}: it has no {quoted(key)}, only {listed(entries)}. Check {flag}.")
    return names


def _only_mask(entries: dict[str, _OutputEntry], label: str) -> object:
    if len(entries) != 1:
        raise FormatError(
            f"{label}: it holds {listed(entries) or 'nothing'}, and not one mask. Give --mask a file with "
            "the mask alone, or the mask's whole name in the files that are compared."
        )
    ((name, entry),) = entries.items()
    if entry.fault:
        raise FormatError(f"{label}: {quoted(name)} {entry.fault}. Save the mask anew.")
    return entry.value


def _read_mask_file(path: str, resources: contextlib.ExitStack) -> object:
    return _only_mask(_read_file(path, resources).entries, label_of(path))


def _take_masks(files: list[dict[str, _OutputEntry]], labels: list[str], name: str) -> tuple[object, ...]:
    """Remove the mask of this name from each file that has it, so that it is not taken for an output."""
    masks = tuple(
        _only_mask({each: entries.pop(each) for each in _picked(entries, name, label, "--mask")}, label)
        for entries, label in zip(files, labels, strict=True)
        if any(each == name or each.endswith(f".{name}") for each in entries)
    )
    if not masks:
        raise FormatError(
            f"The mask {quoted(name)} is neither a file nor a name in {' or '.join(labels)}. Check --mask."
        )
    for entries, label in zip(files, labels, strict=True):
        if not entries:
            raise FormatError(
                f"{label}: it holds only the mask {quoted(name)}. Give a file with the outputs to compare."
            )
    return masks


def _chosen(
    entries: dict[str, _OutputEntry], label: str, key: str | None
) -> tuple[dict[str, object], list[str]]:
    """The values to compare by name, and the names of the rest."""
    names = list(entries) if key is None or list(entries) == [""] else _picked(entries, key, label)
    names = [name for name in names if not entries[name].is_remark] or names
    for name in names:
        if fault := entries[name].fault:
            raise FormatError(
                f"{label}: {quoted(name)} {fault}. Pick what to compare with --key, or save it anew."
            )
    values = {name: entries[name].value for name in names}
    return values, [name for name in entries if name not in values]


def _is_empty(value: object) -> bool:
    if isinstance(value, list):
        return all(map(_is_empty, value))
    if isinstance(value, OutputBatch):
        return not sum(value.rows)
    return 0 in getattr(value, "shape", ())


def _without_empty(
    pairs: dict[str, tuple[object, object]], unchecked: list[str], label: str
) -> PairedOutputs:
    """Name what is empty in both files. A step number beside empty outputs must not earn a pass."""
    empty = {name for name, pair in pairs.items() if all(map(_is_empty, pair))}
    outputs = {name for name in pairs if not _OUTPUT_KEYS.isdisjoint(name.split("."))} or set(pairs)
    if outputs <= empty:
        raise FormatError(
            f"{label}: {listed(sorted(outputs))} is empty in both files, and a check of nothing never "
            "passes. Save the outputs again, or pick other values with --key."
        )
    kept = {name: pair for name, pair in pairs.items() if name not in empty}
    return PairedOutputs(kept, sorted({*unchecked, *empty}))


def _against_replies(
    files: Sequence[_File], replies: Sequence[Replies | None], key: str | None, mask_name: str | None
) -> PairedOutputs:
    """Pair the logprobs of replies with those of other replies, or with the other file's one set of numbers."""
    labels = [file.label for file in files]
    parts = paired_rows(replies, labels, part_named(key or ""), KEY_REMEDY)
    unchecked = {name for each in replies if each for name in each.unread}
    unchecked.update(name for each in replies if each and key for name in each.parts if name not in parts)
    masks: tuple[object, ...] = ()
    other: object = None
    for file in (file for file, each in zip(files, replies, strict=True) if not each):
        entries = file.entries
        masks = () if mask_name is None else _take_masks([entries], [file.label], mask_name)
        is_alone = sum(not entry.is_remark for entry in entries.values()) == 1
        values, rest = _chosen(entries, file.label, None if is_alone and part_named(key or "") else key)
        if len(values) != 1:
            raise FormatError(
                f"{file.label}: it holds {listed(sorted(values)) or 'nothing'}, and the other file a reply "
                "from an inference server. Pick one with --key."
            )
        ((name, other),) = values.items()
        # A name such as "logprobs" may stand for either part, but the others say which they are.
        if not key and name != OUTPUT and part_named(name) not in (None, *parts):
            raise FormatError(
                f"{file.label}: it holds {quoted(name)}, and the server's reply in the other file only "
                f"{listed(parts)}. If those are meant, give --key {next(iter(parts))}."
            )
        unchecked.update(rest)
    if mask_name is not None and not masks:
        raise FormatError(
            f"The mask {quoted(mask_name)} is no file, and a server's reply holds no mask. Give --mask the "
            "path of a file with the mask."
        )
    pairs = {
        name: (logprobs_of(ours) if ours else other, logprobs_of(theirs) if theirs else other)
        for name, (ours, theirs) in parts.items()
    }
    rows = tuple((ours, theirs) for ours, theirs in parts.values() if ours and theirs)
    return PairedOutputs(pairs, sorted(unchecked), masks, rows)


def _replies_around(file: _File, key: str) -> Replies | None:
    """The replies in which `key` lies. A log may keep each under a name of its own, such as "response"."""
    value = file.json
    name = next((each for each in file.entries if f".{key}." in f".{each}."), key)
    for step in name.split("."):
        if replies := read_replies(value, file.label):
            return replies
        if isinstance(value, dict):
            value = value.get(step)
        elif isinstance(value, list) and all(isinstance(each, dict) for each in value):
            value = [each.get(step) for each in value]
        else:
            break
    return None


def _common_rows(files: Sequence[_File], key: str) -> tuple[tuple[list[Row], list[Row]], ...]:
    """The rows of two replies of which `--key` picks something else, such as their `top_logprobs`."""
    try:
        ours, theirs = (_replies_around(file, key) for file in files)
    except FormatError:
        return ()  # What is wrong with their logprobs is no matter, since those are not asked for.
    if not (ours and theirs):
        return ()
    return tuple((rows, theirs.parts[name]) for name, rows in ours.parts.items() if name in theirs.parts)


def _has_key(file: _File, key: str) -> bool:
    return any(f".{key}." in f".{name}." for name in file.entries)


def read_pair(
    paths: tuple[str, str], key: str | None, resources: contextlib.ExitStack, mask_name: str | None = None
) -> PairedOutputs:
    """Pair the values of two files by name. They can be read until `resources` is closed."""
    files = [_read_file(path, resources) for path in paths]
    if key is not None and not part_named(key) and all(_has_key(file, key) for file in files):
        return _by_name(files, key, mask_name)._replace(rows=_common_rows(files, key))
    replies = [read_replies(file.json, file.label) for file in files]
    # Beside one reply, any other key picks from the file that is none.
    if any(replies) and (key is None or part_named(key) or not all(replies)):
        return _against_replies(files, replies, key, mask_name)
    paired = _by_name(files, key, mask_name)
    return paired if key is None else paired._replace(rows=_common_rows(files, key))


def _by_name(given: Sequence[_File], key: str | None, mask_name: str | None) -> PairedOutputs:
    files, labels = [file.entries for file in given], [file.label for file in given]
    masks = () if mask_name is None else _take_masks(files, labels, mask_name)
    (ours, our_rest), (theirs, their_rest) = map(_chosen, files, labels, (key, key))
    unchecked = sorted({*our_rest, *their_rest})
    if len(ours) == len(theirs) == 1:
        ((name, value),), ((other_name, other),) = ours.items(), theirs.items()
        # A file with one set of numbers may have no name for them but its own.
        stems = [PurePath(label).stem for label in labels]
        shared_name = name or other_name
        are_ids = any(map(is_name_of_ids, (name, other_name, *stems)))
        named_as_ids = frozenset([shared_name] if are_ids else [])
        return PairedOutputs({shared_name: (value, other)}, unchecked, masks, named_as_ids=named_as_ids)
    if ours.keys() != theirs.keys() or not ours:
        label, own = (labels[0], ours) if len(ours) != 1 else (labels[1], theirs)
        raise FormatError(
            f"{label}: it holds {listed(sorted(own)) or 'nothing'}"
            f"{', unlike the other file' if ours or theirs else ''}. Pick one with --key."
        )
    pairs = {name: (ours[name], theirs[name]) for name in sorted(ours)}
    named_as_ids = frozenset(filter(is_name_of_ids, pairs))
    return _without_empty(pairs, unchecked, labels[0])._replace(masks=masks, named_as_ids=named_as_ids)


# Compares the outputs in two files, which is the work of `rxhash parity`.


class FileParity(NamedTuple):
    """How the outputs in two files compare."""

    #: What `parity_errors` gives for all the compared values together.
    errors: JsonObject
    #: A message for each name whose values are outside the tolerances.
    failures: list[str]
    #: Differences of shape or dtype, which don't fail the check.
    notes: list[str]
    #: The names in the files that were not compared.
    unchecked: list[str]
    #: What to know of errors that are within the tolerances, such as a bias.
    drift: list[str]

    @property
    def is_identical(self) -> bool:
        return bool(self.errors["bitwise_equal"]) and not self.notes

    def to_dict(self) -> JsonObject:
        return self.errors | {
            "bitwise_equal": self.is_identical,
            "passed": not self.failures,
            "notes": self.notes,
            "unchecked": len(self.unchecked),
            "unchecked_names": self.unchecked,
        }


def _read_named(values: Mapping[str, tuple[object, object]], mask: Mask | None) -> dict[str, AlignedBatches]:
    """The pair of each name that has values."""
    if len(values) == 1:
        return {name: read_sides(*sides, mask) for name, sides in values.items()}
    pairs = {}
    for name, (reference, actual) in values.items():
        try:
            ours, theirs = read_batch(reference, "reference"), read_batch(actual, "actual")
            if len(ours.column) or len(theirs.column):
                pairs[name] = read_sides(ours, theirs, mask)
        except FormatError as error:
            raise FormatError(f"In {quoted(name)}: {error} Or pick what to compare with --key.") from None
    return pairs


def _together(pairs: list[AlignedBatches], mask: Mask | None) -> AlignedBatches:
    if len(pairs) == 1:
        return pairs[0]
    ours, theirs = (
        read_batch(side, "") for side in ([p.reference for p in pairs], [p.actual for p in pairs])
    )
    # The pairs line up one by one, so the reference's rows can number the positions of both sides.
    theirs = theirs._replace(rows=ours.rows, nesting=ours.nesting)
    return (
        read_sides(ours, theirs)
        if mask is None
        else AlignedBatches(ours, theirs, np.tile(mask.kept, len(pairs)))
    )


def _mask_failures(masks: list[Mask]) -> list[str]:
    """Two files that each hold the mask must agree on it, or one would hide what the other counts."""
    if len(masks) < 2:
        return []
    ours, theirs = masks
    if not same_shape(ours.batch, theirs.batch):
        raise FormatError("The two masks differ in shape. Save the one to use alone, and give it to --mask.")
    if not (differs := ours.kept != theirs.kept).any():
        return []
    return [
        f"The masks differ at {np.count_nonzero(differs):,} of {len(differs):,} positions, first at "
        f"{ours.batch.position(int(differs.argmax()))}. The reference's mask was used."
    ]


def compare_files(
    reference: str,
    actual: str,
    key: str | None,
    atol: float,
    rtol: float,
    mask: str | None = None,
    averages: AverageBounds = NO_AVERAGES,
) -> FileParity:
    """Compare the values that `key` picks, or all if it is None. `mask` is a file, or a name in these two."""
    check_tolerances(atol, rtol)
    averages.check()
    is_file = mask is not None and (is_url(mask) or (os.path.exists(mask) and not os.path.isdir(mask)))
    with contextlib.ExitStack() as resources:
        outputs = read_pair((reference, actual), key, resources, None if is_file else mask)
        given = [_read_mask_file(mask, resources)] if mask and is_file else outputs.masks
        mismatches: list[str] = []
        try:
            masks = [read_mask(each) for each in given]
            failures, notes, used = _mask_failures(masks), list[str](), masks[0] if masks else None
            checks = [check_tokens(*rows, used.kept if used else None) for rows in outputs.rows]
            failures += (mismatches := [each.mismatch for each in checks if each.mismatch][:1])
            pairs = _read_named(outputs.pairs, used)
            for name in outputs.named_as_ids & pairs.keys():
                pairs[name].take_for_ids()
            whole = _together([*pairs.values()], used)
            errors, is_alone = error_report(whole, atol, rtol), len(pairs) == 1
            for name, pair in pairs.items():
                where = "" if is_alone else f"In {quoted(name)}: "
                notes += (where + note for note in differences_of_form(pair.reference, pair.actual))
                failure = describe_failure(pair, atol, rtol, errors if is_alone else None, averages)
                if failure:
                    failures.append(where + "\n".join(failure))
            drift = describe_drift(whole, errors) if is_alone and not failures else []
        except FormatError as error:
            under = f", with the mask {label_of(mask)}" if mask else ""
            cause = " ".join([*mismatches, str(error)])
            raise FormatError(f"{label_of(reference)} against {label_of(actual)}{under}: {cause}") from None
    unchecked = outputs.unchecked + ["tokens"] * any(each.is_partial for each in checks)
    errors["bitwise_equal"] &= not mismatches
    return FileParity(errors, failures, notes, unchecked, drift)
