"""The manifest, which holds the digests of a set of tensors, and the ways to make one and query it.

Pickles name `from_json` and `TensorDigest` by this module, so both must stay defined here.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

from .. import _native
from .._base.extras import UNREAD, Extra, extra_of
from .._base.parsing import JsonMapping, JsonObject, hex_digest
from .._base.side_file import SideFile
from .._base.text import StrPath, counted, label_of, listed, quoted
from .._base.writing import write_text
from .._errors import FormatError
from .._io.opening import read_bytes
from .._tensor.source import Source
from . import stored
from .stored import FORMAT as FORMAT
from .stored import SCHEMES as SCHEMES
from .stored import is_manifest as is_manifest


class TensorDigest(NamedTuple):
    """One tensor of a manifest. `dtype` and `shape` are as a safetensors header gives them."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    nbytes: int
    digest: str


def by_name(rows: Iterable[_native.Row]) -> Mapping[str, TensorDigest]:
    # Python sorts names by code point, which gives the order of their UTF-8 bytes, as in the core.
    return {row[0]: TensorDigest._make(row) for row in sorted(rows)}


class Manifest:
    """What `digest` returns: a digest for each tensor, and one for them all.

    `str()` gives `scheme:digest`, and two manifests are equal when that text is. `aliases`,
    `buffers`, `extras` and `options` are outside the digest; `diff` looks at the first three. With
    `whole=True` there are no aliases or buffers, and the digest covers `extras`.
    """

    __module__ = "rxhash"

    scheme: str
    digest: str
    aliases: dict[str, str]
    buffers: Mapping[str, TensorDigest]
    extras: dict[str, str | None]
    options: dict[str, Any]
    _table: _native.Table
    #: The extras, with what is known of them only where their values were at hand.
    _values: dict[str, Extra]
    #: The other files of the folder that the tensors came from.
    _files: dict[str, SideFile]
    _is_model_folder: bool

    def __init__(self) -> None:
        raise TypeError(
            "A Manifest can't be built directly. It comes from rxhash.digest() or Manifest.load()."
        )

    @cached_property
    def tensors(self) -> Mapping[str, TensorDigest]:
        """The tensors, in name order."""
        return by_name(self._table.rows())

    def save(self, path: StrPath) -> None:
        """Write the manifest atomically, with one tensor on each line."""
        write_text(path, stored.as_text(to_json(self, with_tensors=False), self._table))

    @staticmethod
    def load(path: StrPath) -> Manifest:
        """Read a manifest, or a weight checker's saved result. A damaged file is refused."""
        return from_json(stored.parse(read_bytes(path, is_json=True), label_of(path)), label_of(path))

    def __str__(self) -> str:
        return f"{self.scheme}:{self.digest}"

    def __repr__(self) -> str:
        return f"<Manifest {self}, {counted(tensor_count(self), 'tensor')}>"

    def __eq__(self, other: object) -> bool:
        return str(self) == str(other) if isinstance(other, Manifest) else NotImplemented

    def __hash__(self) -> int:
        return hash(str(self))

    def __reduce__(self) -> tuple[object, ...]:
        return from_json, (to_json(self), "The pickled manifest")


def is_whole(manifest: Manifest) -> bool:
    return manifest.options.get("whole") is True


def tensor_count(manifest: Manifest) -> int:
    """How many entries its digest covers. In a whole manifest, each plain value is one."""
    return len(manifest._table) + (len(manifest.extras) if is_whole(manifest) else 0)


def shared_values(ours: Manifest, theirs: Manifest) -> int:
    """How many plain values both digests cover."""
    return len(ours.extras.keys() & theirs.extras.keys()) if is_whole(ours) else 0


def has_values(manifest: Manifest) -> bool:
    """Whether any of its tensors has an element, or its digest covers a value other than an empty container."""
    if is_whole(manifest) and not {extra_of({}).digest, extra_of([]).digest}.issuperset(
        manifest.extras.values()
    ):
        return True
    return len(manifest._table.empty_tensors()) < len(manifest._table)


def extras_of(manifest: Manifest) -> dict[str, Extra]:
    return dict(manifest._values)


def refuse_credentials(manifest: Manifest) -> None:
    """Call it before the digests of values leave the process. A whole digest can't do without any of them."""
    if not is_whole(manifest):
        return
    names = [name for name, extra in manifest._values.items() if extra.secret_digest]
    if names:
        raise FormatError(
            f"With whole=True (--whole) the manifest would hold the digest of a credential, from which it could "
            f"be guessed: {listed(names)}. Remove it from the checkpoint, or go without it: "
            f"exclude={quoted(names[0])} (--exclude)."
        )


def stateless_optimizers(manifest: Manifest) -> list[str]:
    """The prefix of each optimizer in it that has neither taken a step nor been restored."""
    empty = extra_of({}).digest
    found = [name for name, digest in manifest.extras.items() if digest == empty and name.endswith("state")]
    prefixes = (name.removesuffix("state") for name in found)
    first = "param_groups.0.params" if is_whole(manifest) else "param_groups.0.params.0"
    return [prefix for prefix in prefixes if prefix + first in manifest.extras]


def by_rank(manifest: Manifest) -> list[Manifest]:
    """One manifest for each rank of a weight checker's reply. Any other manifest is its own only rank."""
    if manifest.scheme != "strict":
        return [manifest]
    ranks: dict[int, list[TensorDigest]] = {}
    for name, row in manifest.tensors.items():
        match = stored.RANK_PREFIX.match(name)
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
    options: Mapping[str, object] | None = None,
    files: Mapping[str, SideFile] | None = None,
    is_model_folder: bool = False,
) -> Manifest:
    """Make a manifest from digests. `Manifest()` itself refuses, so that users can't make an empty one."""
    manifest = Manifest.__new__(Manifest)
    manifest.scheme = scheme
    manifest._table = tensors if isinstance(tensors, _native.Table) else _native.Table(scheme, list(tensors))
    manifest.aliases = dict(aliases or {})
    manifest.buffers = by_name(buffers)
    manifest._files = dict(sorted((files or {}).items()))
    manifest._is_model_folder = is_model_folder
    manifest.options = dict(options or {})
    manifest._values = dict(sorted((extras or {}).items()))
    if is_whole(manifest):  # Its digest covers credentials too.
        for name, extra in manifest._values.items():
            if extra.secret_digest:
                manifest._values[name] = extra._replace(digest=extra.secret_digest)
    manifest.extras = {name: extra.digest for name, extra in manifest._values.items()}
    covered = manifest._table
    if is_whole(manifest):
        values = [(name, "VALUE", (), 0, str(digest)) for name, digest in manifest.extras.items()]
        covered = _native.Table(scheme, [*covered.rows(), *values])
    manifest.digest = covered.aggregate()
    return manifest


def to_json(manifest: Manifest, with_tensors: bool = True) -> JsonObject:
    refuse_credentials(manifest)
    optional = {
        "aliases": manifest.aliases,
        "buffers": stored.entries_to_json(manifest.buffers.values()),
        "extras": manifest.extras,
        "options": manifest.options,
        "files": {name: stored.file_to_json(name, file) for name, file in manifest._files.items()},
    }
    return {
        "format": FORMAT,
        "version": stored.WHOLE_VERSION if is_whole(manifest) else stored.VERSION,
        "scheme": manifest.scheme,
        "digest": manifest.digest,
        "tensors": stored.entries_to_json(manifest.tensors.values() if with_tensors else ()),
        **{key: value for key, value in optional.items() if value},
        **({"folder": manifest._is_model_folder} if manifest._is_model_folder or manifest._files else {}),
    }


def _from_checker(reply: JsonMapping, label: str) -> Manifest:
    def read(result: JsonMapping) -> Manifest:
        return _from_our_layout(stored.as_manifest(result, label), label)

    ranks = list(map(read, stored.rank_results(reply, label)))
    if "rank_results" in reply and read(reply) != ranks[0]:
        raise stored.damaged(label, "its own checksums are not those of its first rank")
    unread = dict.fromkeys(stored.unread(reply, label), UNREAD)
    return build("strict", stored.joined([each._table.rows() for each in ranks]), extras=unread)


def _from_engine(reply: JsonMapping, label: str) -> Manifest:
    kind, rows = stored.read_engine_reply(reply, label)
    try:
        return build("flat", rows, options={stored.OPTION: kind})
    except UnicodeEncodeError:
        raise stored.damaged(label, "a name is not valid Unicode") from None


def from_json(data: object, label: str) -> Manifest:
    if not is_manifest(data):
        raise FormatError(
            f"{label}: this is neither an rxhash manifest nor a weight checker's result. "
            "Write one with `rxhash hash SOURCE -o FILE`."
        )
    if stored.is_bundle(data):
        raise FormatError(
            f"{label}: this is a signature, and it can't be checked without the signer's public key. Run: "
            "rxhash verify SOURCE --against SIGNATURE --key PUBLIC.pem, or in Python verify(..., key=PUBLIC)."
        )
    if data.get("format") == FORMAT:
        return _from_our_layout(data, label)
    return _from_checker(data, label) if stored.is_checker_reply(data) else _from_engine(data, label)


def _from_our_layout(data: JsonMapping, label: str) -> Manifest:
    parts = stored.read_parts(data, label)
    try:
        manifest = build(*parts)
    except UnicodeEncodeError:
        raise stored.damaged(label, "a name is not valid Unicode") from None
    if manifest.digest != hex_digest(data.get("digest"), f"{label}: the digest"):
        raise stored.damaged(label, "its digest is not the digest of the tensors that it lists")
    return manifest


class Recorded(Source):
    """A manifest that was given in place of a source. It has digests, but no bytes to read."""

    rereadable = False

    def __init__(self, manifest: Manifest) -> None:
        super().__init__("the manifest")
        self.manifest = manifest
