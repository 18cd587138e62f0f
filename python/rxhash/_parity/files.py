"""Reads the outputs that `rxhash parity` compares, and accounts for every key of their files."""

from __future__ import annotations

import contextlib
import math
import os
import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from .._base.dtypes import FROM_LIBRARY
from .._base.json_types import JsonObject
from .._base.parsing import is_count, parse_json
from .._base.places import is_url
from .._base.text import label_of, listed, quoted
from .._errors import FormatError
from .._formats.table import is_json
from .._io.opening import open_file, read_json
from .._sources import values_in
from .batches import MAX_DEPTH, OutputBatch, read_batch

#: An object with one of these keys is a saved output, which also says things about its run.
_OUTPUT_KEYS = {"loss_fn_outputs", "logprobs", "data"}
_TENSOR_DATA_KEYS = {"data", "dtype", "shape"}


class _Entry(NamedTuple):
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


def _of_object(value: JsonObject, label: str, depth: int) -> dict[str, _Entry]:
    if _is_tensor_data(value):
        data, shape = value["data"], value.get("shape")
        batch = read_batch(np.array(data, object).reshape(shape) if data and shape else data, label)
        dtypes = [FROM_LIBRARY.get(dtype, dtype)] if (dtype := str(value.get("dtype") or "")) else []
        return {"": _Entry(batch._replace(dtypes=dtypes))}
    entries: dict[str, _Entry] = {}
    for key, inner in value.items():
        is_remark = _is_remark(value, key)
        for rest, entry in _of_json(inner, label, depth + 1).items():
            name = f"{key}.{rest}" if rest else key
            if name in entries:
                raise FormatError(f"{label}: two values have the name {quoted(name)}. Rename one.")
            entries[name] = entry._replace(is_remark=True) if is_remark else entry
    return entries


def _of_rows(rows: Iterable[dict[str, _Entry]], count: int) -> dict[str, _Entry]:
    """A list of objects, such as one for each datum, as a batch for each key."""
    columns: dict[str, list[_Entry]] = {}
    for row in rows:
        for name, entry in row.items():
            columns.setdefault(name, []).append(entry)
    return {
        name: _Entry(
            [entry.value for entry in column],
            all(entry.is_remark for entry in column),
            "is in only some items of its list"
            if len(column) < count
            else next((entry.fault for entry in column if entry.fault), None),
        )
        for name, column in columns.items()
    }


def _of_json(value: object, label: str, depth: int = 0) -> dict[str, _Entry]:
    if depth < MAX_DEPTH and isinstance(value, dict) and value:
        return _of_object(value, label, depth)
    if depth < MAX_DEPTH and isinstance(value, list) and not set(map(type, value)).isdisjoint((dict, list)):
        return _of_rows((_of_json(each, label, depth + 1) for each in value), len(value))
    return {"": _Entry(value)}


def _of_file(path: str, resources: contextlib.ExitStack) -> dict[str, _Entry]:
    """All that a file holds, by name. The entries can be read until `resources` is closed."""
    if not os.path.isfile(path) and not (is_url(path) and not label_of(path).endswith(".json")):
        return _of_json(read_json(path), label_of(path))  # The path may be a pipe, which can't be read twice.
    opened, _ = resources.enter_context(open_file(path))
    start = opened.start()
    if is_json(opened) or (b"[" in start[:8] and bytes(3) not in start[:8]):
        return _of_json(parse_json(opened.read_whole(is_json=True), opened.label), label_of(path))
    tensors, others = values_in(opened)
    plain = _Entry(None, fault="is not a tensor, and only tensors are read from this kind of file")
    # A list has a name for each of its items, such as "logits.0", and one name for them all is enough.
    lists = (re.sub(r"(\.\d+)+$", "", name) for name in others)
    entries = {
        whole if whole not in tensors else name: plain for name, whole in zip(others, lists, strict=True)
    }
    return entries | {name: _Entry(tensor) for name, tensor in tensors.items()}


def _picked(entries: dict[str, _Entry], key: str, label: str, flag: str = "--key") -> list[str]:
    """The names that `key` stands for: itself, or those under it, or the one that ends with it."""
    if key in entries:
        return [key]
    if names := [name for name in entries if name.startswith(f"{key}.")]:
        return names
    names = [name for name in entries if name.endswith(f".{key}")]
    if len(names) > 1:
        raise FormatError(f"{label}: {quoted(key)} may mean {listed(names)}. Give {flag} the whole name.")
    if not names:
        raise FormatError(f"{label}: it has no {quoted(key)}, only {listed(entries)}. Check {flag}.")
    return names


def _only_mask(entries: dict[str, _Entry], label: str) -> object:
    if len(entries) != 1:
        raise FormatError(
            f"{label}: it holds {listed(entries) or 'nothing'}, and not one mask. Give --mask a file with "
            "the mask alone, or the mask's whole name in the files that are compared."
        )
    ((name, entry),) = entries.items()
    if entry.fault:
        raise FormatError(f"{label}: {quoted(name)} {entry.fault}. Save the mask anew.")
    return entry.value


def read_mask_file(path: str, resources: contextlib.ExitStack) -> object:
    return _only_mask(_of_file(path, resources), label_of(path))


def _take_masks(files: list[dict[str, _Entry]], labels: list[str], name: str) -> tuple[object, ...]:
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


def _chosen(entries: dict[str, _Entry], label: str, key: str | None) -> tuple[dict[str, object], list[str]]:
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


def read_pair(
    paths: tuple[str, str], key: str | None, resources: contextlib.ExitStack, mask_name: str | None = None
) -> PairedOutputs:
    """Pair the values of two files by name. They can be read until `resources` is closed."""
    files, labels = [_of_file(path, resources) for path in paths], [label_of(path) for path in paths]
    masks = () if mask_name is None else _take_masks(files, labels, mask_name)
    (ours, our_rest), (theirs, their_rest) = map(_chosen, files, labels, (key, key))
    unchecked = sorted({*our_rest, *their_rest})
    if len(ours) == len(theirs) == 1:
        ((name, value),), ((other_name, other),) = ours.items(), theirs.items()
        return PairedOutputs({name or other_name: (value, other)}, unchecked, masks)
    if ours.keys() != theirs.keys() or not ours:
        path, own = (paths[0], ours) if len(ours) != 1 else (paths[1], theirs)
        raise FormatError(
            f"{label_of(path)}: it holds {listed(sorted(own)) or 'nothing'}"
            f"{', unlike the other file' if ours or theirs else ''}. Pick one with --key."
        )
    pairs = {name: (ours[name], theirs[name]) for name in sorted(ours)}
    return _without_empty(pairs, unchecked, labels[0])._replace(masks=masks)
