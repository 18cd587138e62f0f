"""The JSON in which a manifest is stored: how its parts are written, and checked when they are read."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from typing import NamedTuple, TypeGuard

from .. import _native
from .._base.dtypes import BITS, size_of
from .._base.extras import UNREAD, Extra, SideFile
from .._base.parsing import JsonMapping, JsonObject, check_version, hex_digest, is_count
from .._base.text import quoted, shown
from .._base.writing import BUNDLE_TYPE
from .._errors import FormatError
from . import replies

FORMAT = "rxhash-manifest"
VERSION = 1
#: The digest of a whole manifest also covers its extras, so an older rxhash must not take it for damaged.
WHOLE_VERSION = 2
SCHEMES = ("tree", "flat", "strict")


class StoredParts(NamedTuple):
    """What a stored manifest lists. Its overall digest has yet to be checked against the tensors."""

    scheme: str
    tensors: list[_native.Row]
    aliases: Mapping[str, str]
    buffers: list[_native.Row]
    extras: dict[str, Extra]
    options: JsonMapping
    files: dict[str, SideFile]


def as_text(data: JsonMapping) -> str:
    """The text of a manifest's file. Each tensor has its own line, so that two files can be diffed."""
    lines = []
    for key, value in data.items():
        text = json.dumps(value)
        if isinstance(value, dict) and value:
            entries = (f"    {json.dumps(name)}: {json.dumps(entry)}" for name, entry in value.items())
            text = "{\n" + ",\n".join(entries) + "\n  }"
        lines.append(f'  "{key}": {text}')
    return "{\n" + ",\n".join(lines) + "\n}\n"


def entries_to_json(tensors: Iterable[_native.Row]) -> JsonObject:
    entries: JsonObject = {}
    for name, dtype, shape, nbytes, digest in tensors:
        entries[name] = {"dtype": dtype, "shape": list(shape), "digest": digest}
        if dtype not in BITS:
            entries[name]["nbytes"] = nbytes
    return entries


def file_to_json(file: SideFile) -> JsonObject:
    if file.keys is not None:
        return {"keys": {key: extra.digest for key, extra in sorted(file.keys.items())}}
    return {"note": file.note} if file.note else {}


def is_bundle(data: object) -> TypeGuard[JsonMapping]:
    """Whether this is a Sigstore bundle, as a model's signature is."""
    kind = data.get("mediaType") if isinstance(data, Mapping) else None
    return isinstance(kind, str) and kind.startswith(BUNDLE_TYPE)


def is_manifest(data: object) -> TypeGuard[JsonMapping]:
    """A signature counts as one, so that whoever reads it as a manifest is told that it needs its key."""
    if not isinstance(data, Mapping):
        return False
    kind = data.get("format")
    return (
        (isinstance(kind, str) and kind == FORMAT)
        or is_bundle(data)
        or replies.is_checker_reply(data)
        or replies.is_engine_reply(data)
    )


def damaged(label: str, cause: str) -> FormatError:
    return FormatError(f"{label}: the manifest is damaged: {cause}. Restore it, or write it again.")


def _section(data: JsonMapping, key: str, label: str) -> JsonMapping:
    section = data.get(key)
    if section is not None and not isinstance(section, Mapping):
        raise damaged(label, f"{key} is not an object")
    return section or {}


def entries_from_json(data: JsonMapping, key: str, label: str) -> list[_native.Row]:
    rows = []
    for name, entry in _section(data, key, label).items():
        dtype, shape = (
            (entry.get("dtype"), entry.get("shape")) if isinstance(entry, Mapping) else (None, None)
        )
        if not isinstance(dtype, str) or not isinstance(shape, list | tuple) or not all(map(is_count, shape)):
            raise damaged(label, f"tensor {quoted(name)} has no valid dtype and shape")
        nbytes = size_of(dtype, tuple(shape)) if dtype in BITS else entry.get("nbytes", 0)
        if not is_count(nbytes):
            raise damaged(label, f"tensor {quoted(name)} has an impossible size")
        digest = hex_digest(entry.get("digest"), f"{label}: the digest of tensor {quoted(name)}")
        rows.append((name, dtype, tuple(shape), nbytes, digest))
    return rows


def _extras_from_json(data: JsonMapping, key: str, label: str) -> dict[str, Extra]:
    return {
        name: UNREAD
        if digest is None
        else Extra(hex_digest(digest, f"{label}: the digest of {quoted(name)}"))
        for name, digest in _section(data, key, label).items()
    }


def _files_from_json(data: JsonMapping, label: str) -> dict[str, SideFile]:
    section, files = _section(data, "files", label), {}
    for name in section:
        entry = _section(section, name, label)
        keys = _extras_from_json(entry, "keys", label) if "keys" in entry else None
        files[name] = SideFile(keys, str(entry.get("note", "")))
    return files


def read_parts(data: JsonMapping, label: str) -> StoredParts:
    is_whole = isinstance(given := data.get("options"), Mapping) and given.get("whole") is True
    check_version(dict(data), WHOLE_VERSION if is_whole else VERSION, label)
    options = _section(data, "options", label)
    scheme = data.get("scheme")
    if scheme not in SCHEMES:
        raise damaged(label, f"its scheme is {shown(scheme)}")
    rows = entries_from_json(data, "tensors", label)
    if is_whole and data["version"] != WHOLE_VERSION:
        raise damaged(label, "its version does not fit its options")
    if not rows and not (is_whole and data.get("extras")):
        raise damaged(label, "it lists no tensors")
    names = {row[0] for row in rows}
    aliases = _section(data, "aliases", label)
    for alias, name in aliases.items():
        if alias in names or not isinstance(name, str) or name not in names:
            raise damaged(label, f"the alias {quoted(alias)} is not another name for one of its tensors")
    extras, files = _extras_from_json(data, "extras", label), _files_from_json(data, label)
    buffers = entries_from_json(data, "buffers", label)
    if is_whole and (aliases or buffers or UNREAD in extras.values() or not names.isdisjoint(extras)):
        raise damaged(label, "it is whole, but it lists something that its digest does not cover")
    return StoredParts(scheme, rows, aliases, buffers, extras, options, files)
