"""The digests of a set of tensors, and the file that stores them."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

from .. import _native
from .._base.dtypes import BITS, size_of
from .._base.extras import UNREAD, Extra, SideFile, extra_of
from .._base.parsing import check_version, hex_digest, is_count
from .._base.places import StrPath
from .._base.text import counted, label_of, quoted, shown
from .._base.writing import write_text
from .._errors import FormatError
from .._io.opening import read_json
from .._tensor.source import Source
from . import checker_reply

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
    #: How a report shows each of the extras, where their values were at hand.
    _texts: dict[str, str | None]
    #: The other files of the folder that the tensors came from.
    _files: dict[str, SideFile]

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


def has_values(manifest: Manifest) -> bool:
    """Whether any of its tensors has an element."""
    return len(manifest._table.empty_tensors()) < len(manifest._table)


def extras_of(manifest: Manifest) -> dict[str, Extra]:
    return {name: Extra(digest, manifest._texts.get(name)) for name, digest in manifest.extras.items()}


def stateless_optimizers(manifest: Manifest) -> list[str]:
    """The prefix of each optimizer in it that has neither taken a step nor been restored."""
    empty = extra_of({}).digest
    found = [name for name, digest in manifest.extras.items() if digest == empty and name.endswith("state")]
    prefixes = (name.removesuffix("state") for name in found)
    return [prefix for prefix in prefixes if f"{prefix}param_groups.0.params.0" in manifest.extras]


def by_rank(manifest: Manifest) -> list[Manifest]:
    """One manifest for each rank of a weight checker's reply. Any other manifest is its own only rank."""
    if manifest.scheme != "strict":
        return [manifest]
    ranks: dict[int, list[TensorDigest]] = {}
    for name, row in manifest.tensors.items():
        match = checker_reply.RANK_PREFIX.match(name)
        ranks.setdefault(int(match[1]) if match else 0, []).append(
            row._replace(name=name[match.end() :]) if match else row
        )
    if len(ranks) < 2 or max(ranks) >= len(ranks):
        return [manifest]
    return [
        build("strict", ranks[rank], extras=extras_of(manifest), options=manifest.options)
        for rank in range(len(ranks))
    ]


def build(
    scheme: str,
    tensors: _native.Table | Iterable[_native.Row],
    aliases: Mapping[str, str] | None = None,
    buffers: Iterable[_native.Row] = (),
    extras: Mapping[str, Extra] | None = None,
    options: Mapping[str, Any] | None = None,
    files: Mapping[str, SideFile] | None = None,
) -> Manifest:
    manifest = Manifest.__new__(Manifest)
    manifest.scheme = scheme
    manifest._table = tensors if isinstance(tensors, _native.Table) else _native.Table(scheme, list(tensors))
    manifest.digest = manifest._table.aggregate()
    manifest.aliases = dict(aliases or {})
    manifest.buffers = by_name(buffers)
    manifest.extras = {name: extra.digest for name, extra in sorted((extras or {}).items())}
    manifest._texts = {name: extra.text for name, extra in (extras or {}).items()}
    manifest._files = dict(sorted((files or {}).items()))
    manifest.options = dict(options or {})
    return manifest


def entries_to_json(tensors: Iterable[TensorDigest]) -> dict[str, Any]:
    entries: dict[str, Any] = {}
    for name, dtype, shape, nbytes, digest in tensors:
        entries[name] = {"dtype": dtype, "shape": list(shape), "digest": digest}
        if dtype not in BITS:
            entries[name]["nbytes"] = nbytes
    return entries


def _file_to_json(file: SideFile) -> dict[str, Any]:
    if file.keys is not None:
        return {"keys": {key: extra.digest for key, extra in sorted(file.keys.items())}}
    return {"note": file.note} if file.note else {}


def to_json(manifest: Manifest) -> dict[str, Any]:
    optional = {
        "aliases": manifest.aliases,
        "buffers": entries_to_json(manifest.buffers.values()),
        "extras": manifest.extras,
        "options": manifest.options,
        "files": {name: _file_to_json(file) for name, file in manifest._files.items()},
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
    return (isinstance(kind, str) and kind == FORMAT) or checker_reply.is_reply(data)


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


def _extras_from_json(data: Mapping[str, Any], key: str, label: str) -> dict[str, Extra]:
    return {
        name: UNREAD
        if digest is None
        else Extra(hex_digest(digest, f"{label}: the digest of {quoted(name)}"))
        for name, digest in _section(data, key, label).items()
    }


def _files_from_json(data: Mapping[str, Any], label: str) -> dict[str, SideFile]:
    section, files = _section(data, "files", label), {}
    for name in section:
        entry = _section(section, name, label)
        keys = _extras_from_json(entry, "keys", label) if "keys" in entry else None
        files[name] = SideFile(keys, str(entry.get("note", "")))
    return files


def _from_checker(reply: Mapping[str, Any], label: str) -> Manifest:
    def read(result: Mapping[str, Any]) -> Manifest:
        return _from_our_layout(checker_reply.as_manifest(result, label), label)

    ranks = list(map(read, checker_reply.rank_results(reply, label)))
    if "rank_results" in reply and read(reply) != ranks[0]:
        raise _damaged(label, "its own checksums are not those of its first rank")
    unread = dict.fromkeys(checker_reply.unread(reply, label), UNREAD)
    return build("strict", checker_reply.joined([each._table.rows() for each in ranks]), extras=unread)


def from_json(data: Any, label: str) -> Manifest:
    if not is_manifest(data):
        raise FormatError(
            f"{label}: this is neither an rxhash manifest nor a weight checker's result. "
            "Write one with `rxhash hash SOURCE -o FILE`."
        )
    return _from_our_layout(data, label) if data.get("format") == FORMAT else _from_checker(data, label)


def _from_our_layout(data: Mapping[str, Any], label: str) -> Manifest:
    check_version(dict(data), VERSION, label)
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
    extras, files = _extras_from_json(data, "extras", label), _files_from_json(data, label)
    buffers = entries_from_json(data, "buffers", label)
    try:
        manifest = build(scheme, rows, aliases, buffers, extras, _section(data, "options", label), files)
    except UnicodeEncodeError:
        raise _damaged(label, "a name is not valid Unicode") from None
    if manifest.digest != hex_digest(data.get("digest"), f"{label}: the digest"):
        raise _damaged(label, "its digest is not the digest of the tensors that it lists")
    return manifest


class Recorded(Source):
    """A manifest where a source is due. It has digests, and no bytes."""

    rereadable = False

    def __init__(self, manifest: Manifest) -> None:
        super().__init__("the manifest")
        self.manifest = manifest
