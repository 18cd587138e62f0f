"""Reads the outputs that `rxhash parity` compares."""

from __future__ import annotations

import os
from typing import Any

from . import _native
from ._errors import FormatError
from ._files import is_url, read_json
from ._sources import file_tensors, open_file
from ._sources.formats import kind_of
from ._text import label_of, listed, quoted


def _from_json(value: Any, depth: int = 0) -> Any:
    """Unwrap the objects in which Tinker's outputs are saved."""
    if depth < 4 and isinstance(value, dict):
        key = next((key for key in ("loss_fn_outputs", "logprobs", "data") if key in value), None)
        return value if key is None else _from_json(value[key], depth + 1)
    if depth < 4 and isinstance(value, list) and value and isinstance(value[0], dict):
        return [_from_json(each, depth + 1) for each in value]
    return value


def read_outputs(path: str, key: str | None) -> Any:
    """The numbers in a file, or a dict of them by name if it holds several sets."""
    is_json = True  # Also for a pipe, and for the error about a path that is no file.
    if os.path.isfile(path) or (is_url(path) and not label_of(path).endswith(".json")):
        file, label = open_file(path)
        start = file.read(0, min(file.size, _native.PROBE))
        is_json = kind_of(label, start) == "json" or (b"[" in start[:8] and bytes(3) not in start[:8])
    found = read_json(path) if is_json else {tensor.name: tensor for tensor in file_tensors(path)}
    if key is not None and isinstance(found, dict) and list(found) != [""]:
        if key not in found:
            raise FormatError(
                f"{label_of(path)}: it has no {quoted(key)}, only {listed(found)}. Check --key."
            )
        found = found[key]
    found = _from_json(found) if is_json else found
    return next(iter(found.values())) if isinstance(found, dict) and len(found) == 1 else found


def read_pair(paths: tuple[str, str], key: str | None) -> list[Any]:
    sides = [read_outputs(path, key) for path in paths]
    names = [sorted(side) if isinstance(side, dict) else None for side in sides]
    if names[0] != names[1]:
        path, own = next((path, own) for path, own in zip(paths, names, strict=True) if own is not None)
        raise FormatError(
            f"{label_of(path)}: it holds {listed(own) or 'nothing'}, unlike the other file. Pick one "
            "with --key."
        )
    return sides if names[0] is None else [[side[name] for name in names[0]] for side in sides]
