"""The digests of a set of tensors, and the file that stores them."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

from . import _native
from ._dtypes import BITS, FROM_LIBRARY, size_of
from ._errors import FormatError
from ._files import StrPath, check_version, hex_digest, is_count, read_json, write_text
from ._text import counted, label_of, quoted, shown

FORMAT = "rxhash-manifest"
VERSION = 1
SCHEMES = ("tree", "flat", "strict")


class TensorDigest(NamedTuple):
    """One tensor of a manifest. `dtype` and `shape` are as a safetensors header gives them."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    nbytes: int
    digest: str


def by_name(rows: Iterable[_native.Row]) -> Mapping[str, TensorDigest]:
    # Code point order is the order of UTF-8 bytes.
    return {row[0]: TensorDigest._make(row) for row in sorted(rows)}


class Manifest:
    """What `digest` returns: a digest for each tensor, and one for them all.

    `str()` gives `scheme:digest`, and two manifests are equal when that text is. `aliases`,
    `buffers`, `extras` and `options` are outside the digest; `diff` looks at the first three.
    """

    __module__ = "rxhash"

    scheme: str
    digest: str
    aliases: dict[str, str]
    buffers: Mapping[str, TensorDigest]
    extras: dict[str, str | None]
    options: dict[str, Any]
    _table: _native.Table

    def __init__(self) -> None:
        raise TypeError("A Manifest comes from rxhash.digest() or Manifest.load().")

    @cached_property
    def tensors(self) -> Mapping[str, TensorDigest]:
        """The tensors, in name order."""
        return by_name(self._table.rows())

    def save(self, path: StrPath) -> None:
        """Write the manifest atomically, with one tensor on each line."""
        lines = []
        for key, value in to_json(self).items():
            text = json.dumps(value)
            if isinstance(value, dict):
                entries = (f"    {json.dumps(name)}: {json.dumps(entry)}" for name, entry in value.items())
                text = "{\n" + ",\n".join(entries) + "\n  }"
            lines.append(f'  "{key}": {text}')
        write_text(path, "{\n" + ",\n".join(lines) + "\n}\n")

    @staticmethod
    def load(path: StrPath) -> Manifest:
        """Read a manifest, or a weight checker's saved result. A damaged file is refused."""
        return from_json(read_json(path), label_of(path))

    def __str__(self) -> str:
        return f"{self.scheme}:{self.digest}"

    def __repr__(self) -> str:
        return f"<Manifest {self}, {counted(tensor_count(self), 'tensor')}>"

    def __eq__(self, other: object) -> bool:
        return str(self) == str(other) if isinstance(other, Manifest) else NotImplemented

    def __hash__(self) -> int:
        return hash(str(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return from_json, (to_json(self), "The pickled manifest")


def tensor_count(manifest: Manifest) -> int:
    return len(manifest._table)


def build(
    scheme: str,
    tensors: _native.Table | Iterable[_native.Row],
    aliases: Mapping[str, str] | None = None,
    buffers: Iterable[_native.Row] = (),
    extras: Mapping[str, str | None] | None = None,
    options: Mapping[str, Any] | None = None,
) -> Manifest:
    manifest = Manifest.__new__(Manifest)
    manifest.scheme = scheme
    manifest._table = tensors if isinstance(tensors, _native.Table) else _native.Table(scheme, list(tensors))
    manifest.digest = manifest._table.aggregate()
    manifest.aliases = dict(aliases or {})
    manifest.buffers = by_name(buffers)
    manifest.extras = dict(sorted((extras or {}).items()))
    manifest.options = dict(options or {})
    return manifest


def entries_to_json(tensors: Iterable[TensorDigest]) -> dict[str, Any]:
    entries: dict[str, Any] = {}
    for name, dtype, shape, nbytes, digest in tensors:
        entries[name] = {"dtype": dtype, "shape": list(shape), "digest": digest}
        if dtype not in BITS:
            entries[name]["nbytes"] = nbytes
    return entries


def to_json(manifest: Manifest) -> dict[str, Any]:
    optional = {
        "aliases": manifest.aliases,
        "buffers": entries_to_json(manifest.buffers.values()),
        "extras": manifest.extras,
        "options": manifest.options,
    }
    return {
        "format": FORMAT,
        "version": VERSION,
        "scheme": manifest.scheme,
        "digest": manifest.digest,
        "tensors": entries_to_json(manifest.tensors.values()),
        **{key: value for key, value in optional.items() if value},
    }


def is_manifest(data: object) -> bool:
    if not isinstance(data, Mapping):
        return False
    kind = data.get("format")
    return (isinstance(kind, str) and kind == FORMAT) or isinstance(data.get("per_gpu_checksum"), str)


def _damaged(label: str, cause: str) -> FormatError:
    return FormatError(f"{label}: the manifest is damaged: {cause}. Restore it, or write it again.")


def _section(data: Mapping[str, Any], key: str, label: str) -> Mapping[str, Any]:
    section = data.get(key)
    if section is not None and not isinstance(section, Mapping):
        raise _damaged(label, f"{key} is not an object")
    return section or {}


def entries_from_json(data: Mapping[str, Any], key: str, label: str) -> list[_native.Row]:
    rows = []
    for name, entry in _section(data, key, label).items():
        dtype, shape = (
            (entry.get("dtype"), entry.get("shape")) if isinstance(entry, Mapping) else (None, None)
        )
        if not isinstance(dtype, str) or not isinstance(shape, list | tuple) or not all(map(is_count, shape)):
            raise _damaged(label, f"tensor {quoted(name)} has no valid dtype and shape")
        nbytes = size_of(dtype, tuple(shape)) if dtype in BITS else entry.get("nbytes", 0)
        if not is_count(nbytes):
            raise _damaged(label, f"tensor {quoted(name)} has an impossible size")
        digest = hex_digest(entry.get("digest"), f"{label}: the digest of tensor {quoted(name)}")
        rows.append((name, dtype, tuple(shape), nbytes, digest))
    return rows


def _from_checker(result: Mapping[str, Any], label: str) -> dict[str, Any]:
    """A weight checker's result, in the layout of a manifest."""
    metadata, tensors = _section(result, "tensor_metadata", label), {}
    for name, digest in _section(result, "checksums", label).items():
        entry = metadata.get(name)
        if not isinstance(entry, Mapping) or str(entry.get("sha256", digest)).lower() != str(digest).lower():
            raise _damaged(label, f"checksums and tensor_metadata disagree about {quoted(name)}")
        text, shape = str(entry.get("dtype")).removeprefix("torch."), entry.get("shape")
        dtype = FROM_LIBRARY.get(text, text.upper())
        if dtype == "F4" and isinstance(shape, list) and shape and is_count(shape[-1]):
            shape = [*shape[:-1], 2 * shape[-1]]
        tensors[name] = {"dtype": dtype, "shape": shape, "digest": digest}
    return {"version": VERSION, "scheme": "strict", "digest": result["per_gpu_checksum"], "tensors": tensors}


def from_json(data: Any, label: str) -> Manifest:
    if not is_manifest(data):
        raise FormatError(
            f"{label}: this is neither an rxhash manifest nor a weight checker's result. "
            "Write one with `rxhash hash SOURCE -o FILE`."
        )
    if data.get("format") != FORMAT:
        data = _from_checker(data, label)
    check_version(data, VERSION, label)
    scheme = data.get("scheme")
    if scheme not in SCHEMES:
        raise _damaged(label, f"its scheme is {shown(scheme)}")
    rows = entries_from_json(data, "tensors", label)
    if not rows:
        raise _damaged(label, "it lists no tensors")
    names = {row[0] for row in rows}
    aliases = _section(data, "aliases", label)
    for alias, name in aliases.items():
        if alias in names or not isinstance(name, str) or name not in names:
            raise _damaged(label, f"the alias {quoted(alias)} is not another name for one of its tensors")
    extras = {
        name: None if digest is None else hex_digest(digest, f"{label}: the digest of {quoted(name)}")
        for name, digest in _section(data, "extras", label).items()
    }
    buffers = entries_from_json(data, "buffers", label)
    try:
        manifest = build(scheme, rows, aliases, buffers, extras, _section(data, "options", label))
    except UnicodeEncodeError:
        raise _damaged(label, "a name is not valid Unicode") from None
    if manifest.digest != hex_digest(data.get("digest"), f"{label}: the digest"):
        raise _damaged(label, "its digest is not the digest of the tensors that it lists")
    return manifest
