"""Finds every checksum that a source carries, manifests among them, and checks it."""

from __future__ import annotations

import itertools
import json
import os
import re
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from ... import _manifest, _native
from ..._base.parsing import encoding_of
from ..._base.side_file import MAX_JSON
from ..._base.text import counted, first_line, is_url, listed
from ..._base.writing import has_weights_suffix
from ..._diff.sources import compare_records
from ..._errors import ChoiceError, FormatError, RxhashError
from ..._hashing.digester import Digester
from ..._hashing.options import DigestOptions
from ..._hashing.workers import Workers
from ..._manifest import Manifest
from ..._tensor.source import Source
from ..values import Inventory
from . import claims
from .claims import Claim, Files, files_at
from .outcome import Checksum, unreadable

# The rxhash manifests that lie in a folder. Nothing in one says which weights it was made of.

KIND = "manifest"
_MARK = re.compile(rf'"format"\s*:\s*"{_manifest.FORMAT}"')
_REPEATABLE = {"rename", "split", "include", "exclude", "cast", "whole"}
_BY_HAND = "Check it with `rxhash verify` and the options that it was made with"


def _is_manifest(path: str) -> bool:
    file = _native.File(path)
    start = file.read(0, min(file.size, MAX_JSON if path.lower().endswith(".json") else _native.PROBE))
    text = start.decode(encoding_of(start), "ignore")
    return text.lstrip().startswith("{") and bool(_MARK.search(text))


def _load_manifests(files: Files) -> dict[str, Manifest | Checksum]:
    """Each manifest by its name, or the reason why it can't be used."""
    found: dict[str, Manifest | Checksum] = {}
    for name in files.present() if files.is_folder else ():
        try:
            if has_weights_suffix(name) or not _is_manifest(files.path(name)):
                continue
        except (OSError, FormatError):
            continue  # The scan lists it among the folder's other files.
        if "/" in name:
            found[name] = Checksum(name, KIND, "unchecked", "it lies in a subfolder, so scan that one")
            continue
        try:
            found[name] = Manifest.load(files.path(name))
        except (OSError, FormatError) as error:
            found[name] = unreadable(name, KIND, error)
    return found


def _is_plain_manifest(manifest: Manifest | Checksum) -> bool:
    """Whether the digests that a scan can take while it counts values are enough to confirm it."""
    if not isinstance(manifest, Manifest):
        return False
    return manifest.scheme == "tree" and not (manifest.options or manifest.extras or manifest.aliases)


def _is_confirmed(manifest: Manifest, inventory: Inventory | None) -> bool:
    if inventory is None or inventory.is_partial or inventory.quantized or not _is_plain_manifest(manifest):
        return False
    ours = {each.name: (each.dtype, each.shape, each.digest) for each in inventory.entries}
    return ours == {name: (each.dtype, each.shape, each.digest) for name, each in manifest.tensors.items()}


def _is_quick(pattern: str) -> bool:
    """Whether it is simple enough to run, though it came with a download. Some patterns never finish."""
    return len(re.findall("[*+?{|]", pattern)) <= 5 and not re.search(r"\)[*+{]|\(\?[a-z]*x", pattern)


def _repeatable(options: Mapping[str, Any]) -> bool:
    rename, split = options.get("rename", {}), options.get("split", {})
    if not (options.keys() <= _REPEATABLE and isinstance(rename, dict) and isinstance(split, dict)):
        return False
    if not all(isinstance(options.get(each, []), list) for each in ("include", "exclude")):
        return False
    has_function = any(str(new).startswith("<function ") for new in rename.values())
    return not has_function and all(map(_is_quick, [*rename, *split]))


class _ManifestCheck(NamedTuple):
    checksum: Checksum
    #: Whether the manifest matches the folder and covers all of its tensors.
    is_full_match: bool = False


def _compare(name: str, manifest: Manifest, actual: Manifest, is_published: bool) -> _ManifestCheck:
    """`is_published` says that the hub has this manifest, and the folder's other files as they are."""
    findings = compare_records(manifest, actual).findings
    added = [each.name for each in findings if each.kind == "unexpected"]
    faults = [each for each in findings if each.kind != "unexpected"]
    if not faults and (manifest.options.get("include") or manifest.options.get("exclude")):
        return _ManifestCheck(Checksum(name, KIND, "ok", "it covers only the tensors that its options pick"))
    if not faults and added:
        return _ManifestCheck(Checksum(name, KIND, "ok", f"it does not cover {listed(added, 3)}"))
    if not faults:
        return _ManifestCheck(Checksum(name, KIND, "ok"), is_full_match=True)
    # A digest that occurs twice is that of a constant, such as a norm's ones, which any two models share.
    counts = Counter(each.digest for each in manifest.tensors.values())
    agree = any(
        counts[each.digest] == 1 and manifest.tensors.get(each.name) == each
        for each in actual.tensors.values()
    )
    is_lone_change = [each.kind for each in faults] == ["changed"]
    is_other_layout = all(each.kind in ("missing", "renamed") for each in faults) and (
        bool(added) or all(each.kind == "renamed" for each in faults)
    )
    if is_other_layout or not (agree or is_lone_change):
        cause = "it describes other weights, another version or another layout, so it proves nothing here"
        remedy = "`rxhash diff` of it and the folder shows how they differ"
        return _ManifestCheck(Checksum(name, KIND, "stale", f"{cause}. {remedy}"))
    names = listed((each.name for each in faults), 3)
    cause = f"the folder differs from it in {counted(len(faults), 'place')}: {names}"
    if is_published:
        remedy = "Download any file that is missing, or else tell its publisher"
    else:
        remedy = "Copy the files again or, if they were changed on purpose, write the manifest again"
    return _ManifestCheck(Checksum(name, KIND, "failed", f"{cause}. {remedy}"))


def _files_in(manifest: Manifest, files: Files) -> list[str]:
    """The files that a whole manifest has entries for, which are named like `config.json/rope_theta`."""
    entries = (name.split("/") for name in (*manifest.tensors, *manifest.extras))
    paths = {path for parts in entries for path in itertools.accumulate(parts, "{}/{}".format)}
    return [name for name in files.names if name in paths]


def _check_manifests(
    manifests: Mapping[str, Manifest | Checksum],
    files: Files,
    inventory: Inventory | None,
    given: DigestOptions,
    workers: Workers,
    published: Container[str],
) -> Iterator[Checksum]:
    digests: dict[str, Manifest] = {}
    failed: list[Checksum] = []
    has_full_match = False
    for name, manifest in manifests.items():
        if isinstance(manifest, Checksum):
            yield manifest
        elif _is_confirmed(manifest, inventory):
            has_full_match = True
            yield Checksum(name, KIND, "ok")
        elif not _repeatable(manifest.options):
            yield Checksum(name, KIND, "unchecked", f"a scan can't repeat its options. {_BY_HAND}")
        else:
            key = json.dumps([manifest.scheme, manifest.options])
            try:
                if key not in digests:
                    variant = None if _manifest.is_whole(manifest) else given.variant
                    reading = {"scheme": manifest.scheme, "variant": variant, "lenient": given.lenient}
                    digester = Digester(DigestOptions.among(reading | manifest.options), workers)
                    digests[key] = digester.digest(files.root or ".")
                outcome, is_full_match = _compare(name, manifest, digests[key], name in published)
                has_full_match |= is_full_match
                if outcome.status == "failed":
                    failed.append(outcome)
                else:
                    yield outcome
                if outcome.status == "ok" and manifest.options == {"whole": True}:
                    yield from (Checksum(each, KIND, "ok") for each in _files_in(manifest, files))
            except (RxhashError, OSError) as error:
                cause = f"the folder can't be digested as it was ({first_line(error)})"
                yield Checksum(name, KIND, "unchecked", cause)
    for outcome in failed:
        if has_full_match:
            yield outcome._replace(
                status="stale", detail="it differs from the folder, which another manifest matches"
            )
        else:
            yield outcome


#: Each finds one sort of recorded hash. What it can judge without hashing, it gives as a `Checksum`.
FINDERS: tuple[Callable[[Files], Iterable[Claim | Checksum]], ...] = (
    claims.find_hub_claims,
    claims.find_name_claims,
    claims.find_megatron_claims,
    claims.find_embedded_claims,
)
_NOT_ON_DISK = "only plain files on disk have theirs checked, so save or unpack it first"


def _published(found: list[Checksum]) -> set[str]:
    """The files that are just as the hub has them."""
    return {each.file for each in found if each.status == "ok" and each.kind == claims.HUB_KIND}


def _cross_checked(found: list[Checksum]) -> Iterator[Checksum]:
    """Judge each failure again, by what the other checksums say of the same bytes."""
    vouched = {
        each.file
        for each in found
        if each.status == "ok" and each.kind in (claims.HUB_KIND, *claims.EMBEDDED_KINDS)
    }
    published = _published(found)
    for each in found:
        if each.status == "failed" and each.kind in claims.EMBEDDED_KINDS and each.file in vouched:
            detail = f"the {each.kind} in its header is out of date, since another of its hashes is right"
            yield each._replace(status="stale", detail=detail)
        elif (
            each.status == "failed"
            and each.kind in (claims.ZIP_KIND, claims.MEGATRON_KIND)
            and each.file in published
        ):
            detail = f"it fails its {each.kind} check, and the hub's copy is the same. Tell its publisher"
            yield each._replace(detail=detail)
        else:
            yield each


def _out_of_reach(source: Source) -> Iterator[Checksum]:
    """What a download, a pipe or an archive is known to carry, or may."""
    for kind in claims.EMBEDDED_KINDS:
        if any(header.metadata().get(kind) for header in source.headers):
            yield Checksum(source.label, kind, "unchecked", _NOT_ON_DISK)
    if claims.MEGATRON_KIND in source.side_files:
        yield Checksum(claims.MEGATRON_KIND, claims.MEGATRON_KIND, "unchecked", _NOT_ON_DISK)
    if not source.headers and source.gguf_metadata is None:
        yield Checksum(source.label, claims.ZIP_KIND, "unchecked", f"it may have some, but {_NOT_ON_DISK}")


class Audit:
    """The checksums of what a user gave to `scan`. A live object has none."""

    def __init__(self, given: object, options: DigestOptions, workers: Workers) -> None:
        self._given, self._options, self._workers = given, options, workers
        is_path = isinstance(given, str | os.PathLike) and given != "-" and not is_url(given)
        self._look_at(os.fsdecode(given) if is_path else None)  # type: ignore[arg-type]

    def _look_at(self, path: str | None) -> None:
        self._files = files_at(path) if path else None
        self._manifests = _load_manifests(self._files) if self._files else {}

    @property
    def needs_digests(self) -> bool:
        """Whether taking the tensors' digests during the scan would save a second read."""
        return any(map(_is_plain_manifest, self._manifests.values()))

    def path_of(self, name: str) -> str:
        """A source names a cached repository's files from its snapshot, and checksums do from the top."""
        return (self._files.snapshot if self._files else "") + name

    def _check(self, files: Files, inventory: Inventory | None) -> list[Checksum]:
        recorded = [each for find in FINDERS for each in find(files)]
        found = [
            *(each for each in recorded if isinstance(each, Checksum)),
            *claims.check_claims(
                [each for each in recorded if isinstance(each, Claim)], files, self._workers
            ),
            *claims.check_zips(files, self._workers),
        ]
        is_as_published = all(each.status == "ok" for each in found if each.kind == claims.HUB_KIND)
        published = _published(found) if is_as_published else set()
        found += _check_manifests(self._manifests, files, inventory, self._options, self._workers, published)
        for name in files.skipped:
            found.append(
                Checksum(name, "any", "unchecked", "the scan did not enter this folder; scan it by itself")
            )
        return sorted(_cross_checked(found))

    def after_scan(self, inventory: Inventory) -> list[Checksum]:
        source = inventory.source
        if isinstance(self._given, str) and self._given.startswith("hf://") and os.path.isabs(source.label):
            self._look_at(source.label)  # The cache stood in for the hub.
        if self._files and (self._files.is_folder or source.rereadable):
            return self._check(self._files, inventory)
        is_stored = isinstance(self._given, str | os.PathLike) or hasattr(self._given, "read")
        found = self._check(self._files, inventory) if self._files else []
        return found + list(_out_of_reach(source) if is_stored else ())

    def after_error(self, error: Exception) -> list[Checksum]:
        """The checksums of a source that could not be read, if one that failed may be the reason."""
        if (files := self._files) is None:
            return []
        is_whole = len(list(files.present())) == len(files.names)
        if isinstance(error, ChoiceError) and is_whole and claims.MEGATRON_KIND not in files.names:
            return []  # Someone who has yet to choose among a folder's models should not wait for them all.
        self._workers.abandoned = False
        found = self._check(files, None)
        return found if any(each.status == "failed" for each in found) else []
