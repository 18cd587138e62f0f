"""Takes a source through the options and the core to a manifest."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from .. import _manifest, _native
from .._errors import FormatError
from .._manifest import Manifest, Recorded
from .._sources import open_source, walk, walk_whole
from .._tensor.base import ZERO_3, Tensor
from .._tensor.source import ITERABLE, Bulk, Group, Reading, Source
from .._tensor.views import origin_of
from .digests import Promise, begin_group, hash_tensors, joined
from .options import DigestOptions
from .transforms import Transforms
from .twins import Twins
from .workers import Workers


class Digested(NamedTuple):
    manifest: Manifest
    #: Gives the manifest's tensors and buffers, if they can be read again while their source is open.
    tensors: Callable[[], Iterable[Tensor]] = tuple


class Digester:
    """Digests a source under one set of options. Several may share `workers`, and so one count of progress."""

    def __init__(self, options: DigestOptions, workers: Workers | None = None, shards: int = 1) -> None:
        self.options = options
        self.scheme = options.scheme
        self.transforms = Transforms(options.rules, options.whole, shards)
        self.workers = workers or Workers(options.threads, options.progress, options.on_device)
        #: In a comparison, the tensors in memory that those of this source may equal.
        self.twins: Twins | None = None

    @property
    def bulk(self) -> Bulk:
        """The most that its options allow."""
        rules = self.options.rules
        if rules.split or (self.options.whole and rules.record()):
            return Bulk.NONE
        return Bulk.FILES if rules.calls_back or self.workers.progress else Bulk.LIVE

    def digest(self, given: object) -> Manifest:
        with self.open(given) as source:
            return self.checked(self.read(source).manifest, source)

    def checked(self, manifest: Manifest, source: Source) -> Manifest:
        """Refuse a pattern that has matched nothing, and a digest of nothing."""
        self.transforms.check_matched()
        self.require_tensors(manifest, source.label)
        return manifest

    def open(self, given: object, is_expected: bool = False) -> Source:
        options = self.options
        whole = options.whole
        if whole and self.scheme == "strict":
            raise FormatError(
                "whole=True (--whole) also covers values that are not tensors, and the strict scheme has no "
                "digest for those. Use scheme='tree' or 'flat' (--scheme)."
            )
        if whole and options.as_saved:
            raise FormatError(
                "as_saved=True does not go with whole=True: as_saved gives the digest of the weights that "
                "the model would save, while whole also covers files and values that a model and its folder "
                "don't share. Give only one of the two."
            )
        reading = Reading(
            walk_whole if whole else walk,
            options.variant,
            options.lenient,
            self.scheme == "strict",
            is_expected,
            options.on_device,
            whole,
            options.as_saved,
        )
        source = open_source(given, reading)
        source.is_whole = _manifest.is_whole(source.manifest) if isinstance(source, Recorded) else whole
        return source

    def require_tensors(self, manifest: Manifest, label: str) -> None:
        if _manifest.tensor_count(manifest):
            return
        remedy = (
            "Change include= (--include) or exclude= (--exclude) so that some tensors remain."
            if self.options.rules.filters
            else "Check that it is the file, folder or object that holds the weights."
        )
        if label == ITERABLE and not self.options.rules.filters:
            remedy = (
                "An iterator can be read only once. Give a new one or, if it came from rxhash.tap and has "
                "ended, give its .manifest."
            )
        if _manifest.stateless_optimizers(manifest):
            remedy = "It has no optimizer state, as before the first step or when a restore is missed."
        raise FormatError(f"There are no tensors in {label}, and a check of nothing never passes. {remedy}")

    def require_values(self, manifest: Manifest, label: str) -> None:
        """A verdict needs more than a digest does: at least one tensor that has an element."""
        self.require_tensors(manifest, label)
        if not _manifest.has_values(manifest):
            raise FormatError(
                f"Every tensor in {label} is empty, and a check of nothing never passes. {ZERO_3}"
            )

    def hash(self, tensors: Sequence[Tensor]) -> _native.Table:
        return hash_tensors(self.scheme, tensors, self.workers)

    def whole(self, source: Source) -> Group:
        """All that a source holds, after the options and before any hashing."""
        whole = Group()
        for group in source.groups():
            whole.extend(self.transforms.apply(group))
        return whole

    def manifest(
        self, tables: Sequence[_native.Table], whole: Group, buffers: _native.Table, source: Source
    ) -> Manifest:
        self.transforms.note_files(source.side_files)
        table, options = joined(self.scheme, tables), self.options.rules.record()
        options |= {"whole": True} if self.options.whole else {}
        return _manifest.build(
            self.scheme,
            table,
            whole.aliases,
            buffers.rows(),
            whole.extras,
            options,
            source.side_files,
            source.is_model_folder,
        )

    def read(self, source: Source, groups: Iterable[Group] | None = None) -> Digested:
        """`groups` are the source's, if the caller has listed them already."""
        if isinstance(source, Recorded):
            return Digested(self._from_record(source.manifest))
        if self.options.whole and not source.is_whole:
            raise FormatError(
                "The manifest was made with whole=True, so it covers more than the tensors, but only the "
                f"tensors of {source.label} were read. Pass whole=True (--whole)."
            )
        tally = Tally(self, source)
        for group, promise in self._hash_groups(
            source, source.groups(self.bulk) if groups is None else groups
        ):
            tally.add(group, promise)
            del group  # A stream's sender may need this memory for its next tensor.
        return tally.finish()

    def _from_record(self, manifest: Manifest) -> Manifest:
        if manifest.scheme != self.scheme:
            raise FormatError(
                f"The manifest has {manifest.scheme} digests, which can't be turned into {self.scheme} ones. "
                "Use one scheme throughout: make the manifest again with that scheme= (--scheme), or give "
                "the weights themselves."
            )
        if self.options.whole and not _manifest.is_whole(manifest):
            raise FormatError(
                "The manifest was made without whole=True, so it can't vouch for anything but the tensors. "
                "Make it again with whole=True (--whole), or compare only the tensors, without that option "
                "here or in the other manifest."
            )
        return self.transforms.apply_to_manifest(manifest)

    def announce(self, group: Group) -> Group:
        """Apply the options to a group, and count its bytes among those to be hashed."""
        group = self.transforms.apply(group)
        self.workers.expect(group.nbytes)
        return group

    def hashed(self, group: Group) -> tuple[Group, Promise]:
        if self.twins and not group.stream:
            return group, self.twins.begin(group, self.workers)
        return group, begin_group(self.scheme, group, self.workers)

    def _hash_groups(self, source: Source, listed: Iterable[Group]) -> Iterator[tuple[Group, Promise]]:
        groups = map(self.announce, listed)
        if source.parallel is None:
            yield from map(self.hashed, groups)
            return
        background, count = source.parallel
        try:
            yield from background.map(self.hashed, list(groups), count)
        except BaseException:
            self.workers.abandoned = True
            raise


class Tally:
    """The digests of a source's groups so far."""

    def __init__(self, digester: Digester, source: Source) -> None:
        self._digester, self._source = digester, source
        self._promises: list[Promise] = []
        self._whole = Group()
        self._had_columns = False

    def add(self, group: Group, promise: Promise) -> None:
        self._promises.append(promise)
        self._had_columns |= group.columns is not None
        tensors = group.tensors if self._source.keeps_tensors else ()
        self._whole.extend(Group(tensors, group.buffers, group.extras, group.aliases))

    def finish(self) -> Digested:
        digester, source, whole = self._digester, self._source, self._whole
        tables = [promise() for promise in self._promises]
        if source.dropped:
            rows = zip(whole.tensors, (row for table in tables for row in table.rows()), strict=True)
            kept = [row for tensor, row in rows if origin_of(tensor) not in source.dropped]
            tables = [_native.Table(digester.scheme, kept)]
        manifest = digester.manifest(tables, whole, digester.hash(whole.buffers), source)
        source.check_unchanged()

        def tensors() -> list[Tensor]:
            listed = digester.whole(source) if self._had_columns else whole
            return listed.tensors + listed.buffers

        return Digested(manifest, tensors) if source.rereadable else Digested(manifest)
