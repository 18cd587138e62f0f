"""Finds every checksum that a source carries, and checks it."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator

from ..._base.text import is_url
from ..._errors import ChoiceError
from ..._hashing.options import DigestOptions
from ..._hashing.workers import Workers
from ..._tensor.source import Source
from ..inventory import Inventory
from . import claims, embedded, hub, manifests, megatron, zips
from .claims import Claim
from .files import Files, files_at
from .outcome import Checksum

#: Each finds one sort of recorded hash. What it can judge without hashing, it gives as a `Checksum`.
FINDERS: tuple[Callable[[Files], Iterable[Claim | Checksum]], ...] = (hub.find, megatron.find, embedded.find)
_NOT_ON_DISK = "only plain files on disk have theirs checked, so save or unpack it first"


def _published(found: list[Checksum]) -> set[str]:
    """The files that are just as the hub has them."""
    return {each.file for each in found if each.status == "ok" and each.kind == hub.KIND}


def _cross_checked(found: list[Checksum]) -> Iterator[Checksum]:
    """Judge each failure again, by what the other checksums say of the same bytes."""
    vouched = {
        each.file for each in found if each.status == "ok" and each.kind in (hub.KIND, *embedded.KINDS)
    }
    published = _published(found)
    for each in found:
        if each.status == "failed" and each.kind in embedded.KINDS and each.file in vouched:
            detail = f"the {each.kind} in its header is out of date, since another of its hashes is right"
            yield each._replace(status="stale", detail=detail)
        elif each.status == "failed" and each.kind in (zips.KIND, megatron.KIND) and each.file in published:
            detail = f"it fails its {each.kind} check, and the hub's copy is the same. Tell its publisher"
            yield each._replace(detail=detail)
        else:
            yield each


def _out_of_reach(source: Source) -> Iterator[Checksum]:
    """What a download, a pipe or an archive is known to carry, or may."""
    for kind in embedded.KINDS:
        if any(header.metadata().get(kind) for header in source.headers):
            yield Checksum(source.label, kind, "unchecked", _NOT_ON_DISK)
    if megatron.KIND in source.side_files:
        yield Checksum(megatron.KIND, megatron.KIND, "unchecked", _NOT_ON_DISK)
    if not source.headers and source.gguf_metadata is None:
        yield Checksum(source.label, zips.KIND, "unchecked", f"it may have some, but {_NOT_ON_DISK}")


class Audit:
    """The checksums of what a user gave to `scan`. A live object has none."""

    def __init__(self, given: object, options: DigestOptions, workers: Workers) -> None:
        self._given, self._options, self._workers = given, options, workers
        is_path = isinstance(given, str | os.PathLike) and given != "-" and not is_url(given)
        self._look_at(os.fsdecode(given) if is_path else None)  # type: ignore[arg-type]

    def _look_at(self, path: str | None) -> None:
        self._files = files_at(path) if path else None
        self._manifests = manifests.load(self._files) if self._files else {}

    @property
    def needs_digests(self) -> bool:
        """Whether taking the tensors' digests during the scan would save a second read."""
        return any(map(manifests.is_plain, self._manifests.values()))

    def path_of(self, name: str) -> str:
        """A source names a cached repository's files from its snapshot, and checksums do from the top."""
        return (self._files.snapshot if self._files else "") + name

    def _check(self, files: Files, inventory: Inventory | None) -> list[Checksum]:
        recorded = [each for find in FINDERS for each in find(files)]
        found = [
            *(each for each in recorded if isinstance(each, Checksum)),
            *claims.check([each for each in recorded if isinstance(each, Claim)], files, self._workers),
            *zips.check(files, self._workers),
        ]
        is_as_published = all(each.status == "ok" for each in found if each.kind == hub.KIND)
        published = _published(found) if is_as_published else set()
        found += manifests.check(self._manifests, files, inventory, self._options, self._workers, published)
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
        if isinstance(error, ChoiceError) and is_whole and megatron.KIND not in files.names:
            return []  # Someone who has yet to choose among a folder's models should not wait for them all.
        self._workers.abandoned = False
        found = self._check(files, None)
        return found if any(each.status == "failed" for each in found) else []
