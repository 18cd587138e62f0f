"""Source, options, engine, manifest."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from . import _manifest, _native
from ._dtypes import LIBRARY_NAME, RAW_TORCH
from ._errors import FormatError
from ._manifest import SCHEMES, Manifest
from ._options import Globs, Options, Plan
from ._sources import open_source
from ._sources.base import ZERO_3, Group, InPlace, Reading, Source, Tensor
from ._text import quoted, shown
from ._work import Progress, Work


def digest(
    source: Any,
    *,
    scheme: str = "tree",
    rename: Mapping[str, str] | Callable[[str], str] | None = None,
    split: Mapping[str, Any] | None = None,
    include: Globs = None,
    exclude: Globs = None,
    cast: Any = None,
    variant: str | None = None,
    lenient: bool = False,
    on_device: bool = False,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Manifest:
    """Digest the tensors of a checkpoint, a model, an array, or a mapping or iterable of them.

    Args:
        scheme: `tree` is the fastest. `flat` gives each tensor's plain SHA-256, and `strict` the
            digests of sglang-omni's weight checker.
        rename: `{regex: replacement}`, applied in order as by `re.sub`, or a function of the name.
        split: `{regex: (axis, [(replacement, size), ...])}`, or a value from `rxhash.layouts`.
        include, exclude: Globs that pick tensors by their whole name.
        cast: A dtype for all floating tensors, or `{glob: dtype}`.
        variant: Which files of a folder to read, such as `fp16`.
        lenient: Read a file whose tensors are intact though the file breaks the format's rules.
        on_device: Hash the leaves of CUDA tensors on their GPU. It has not yet run on hardware.
        threads: The default is `RXHASH_THREADS`, or else every core that this process may use.
        progress: Called now and then with the bytes done and the bytes known of so far.
    """
    job = Job(
        scheme=scheme,
        rename=rename,
        split=split,
        cast=cast,
        include=include,
        exclude=exclude,
        variant=variant,
        lenient=lenient,
        on_device=on_device,
        threads=threads,
        progress=progress,
    )
    return job.digest(source)


def new_hasher(scheme: str, tensors: Sequence[Tensor]) -> _native.Hasher:
    def dtype_text(tensor: Tensor) -> str | None:
        if tensor.from_numpy:
            return LIBRARY_NAME[tensor.dtype]
        return f"torch.{tensor.dtype.lower()}" if tensor.dtype in RAW_TORCH else None

    strict = scheme == "strict"
    rows = ((t.name, t.dtype, t.shape, t.nbytes, dtype_text(t) if strict else None) for t in tensors)
    return _hasher(scheme, rows)


def _hasher(scheme: str, rows: Iterable[tuple[str, str, tuple[int, ...], int, str | None]]) -> _native.Hasher:
    try:
        return _native.Hasher(scheme, rows)
    except UnicodeEncodeError as error:
        raise FormatError(f"The name {quoted(error.object)} is not valid Unicode. Rename it.") from None


def _hash(scheme: str, tensors: Sequence[Tensor], work: Work, group: Group) -> _native.Table:
    if work.on_device and scheme != "tree":
        raise FormatError(
            f"on_device hashes leaves, and the {scheme} scheme has none. Use tree, or leave it out."
        )
    hasher = new_hasher(scheme, tensors)
    group.feed(hasher, tensors, scheme != "tree", work)
    return hasher.finish(work.run)


def hash_tensors(
    scheme: str, tensors: Sequence[Tensor], work: Work, group: Group | None = None
) -> _native.Table:
    work.expect(sum(tensor.nbytes for tensor in tensors))
    return _hash(scheme, tensors, work, group or Group([]))


def hash_in_place(scheme: str, tensors: InPlace, work: Work) -> _native.Table:
    hasher = _hasher(scheme, tensors.rows)
    work.expect(tensors.nbytes)
    work.advance(hasher.update(enumerate(tensors.spans), work.run))
    return hasher.finish(work.run)


class Digested(NamedTuple):
    manifest: Manifest
    #: Gives the manifest's tensors and buffers, if they can be read again.
    tensors: Callable[[], Iterable[Tensor]] = tuple


def _label(source: Source | Manifest) -> str:
    return source.label if isinstance(source, Source) else "the manifest"


class Job:
    """The parsed arguments of `digest`."""

    def __init__(
        self,
        *,
        scheme: str = "tree",
        variant: str | None = None,
        lenient: bool = False,
        on_device: bool = False,
        threads: int | None = None,
        progress: Progress | None = None,
        rename: Any = None,
        split: Any = None,
        include: Globs = None,
        exclude: Globs = None,
        cast: Any = None,
    ) -> None:
        if scheme not in SCHEMES:
            raise FormatError(f"{shown(scheme)} is not a scheme. Use tree, flat or strict.")
        self.scheme, self.variant, self.lenient = scheme, variant, lenient
        self.options, self.work = (
            Options(rename, split, include, exclude, cast),
            Work(threads, progress, on_device),
        )

    def digest(self, source: Any) -> Manifest:
        opened = self.open(source)
        manifest = self.run(opened).manifest
        self.options.check_matched()
        self.require_tensors(manifest, opened)
        return manifest

    def open(self, source: Any, is_expected: bool = False) -> Source | Manifest:
        return open_source(source, Reading(self.variant, self.lenient, self.scheme == "strict", is_expected))

    def require_tensors(self, manifest: Manifest, source: Source | Manifest) -> None:
        if _manifest.tensor_count(manifest):
            return
        remedy = "Widen include or exclude." if self.options.filters else "Check that it is the right one."
        if _manifest.stateless_optimizers(manifest):
            remedy = "It has no optimizer state, as before the first step or when a restore is missed."
        raise FormatError(
            f"There are no tensors in {_label(source)}, and a check of nothing never passes. {remedy}"
        )

    def require_values(self, manifest: Manifest, source: Source | Manifest) -> None:
        """A verdict needs more than a digest does: at least one tensor that has an element."""
        self.require_tensors(manifest, source)
        if not _manifest.has_values(manifest):
            raise FormatError(
                f"Every tensor in {_label(source)} is empty, and a check of nothing never passes. {ZERO_3}"
            )

    def hash(self, tensors: Sequence[Tensor], group: Group | None = None) -> _native.Table:
        return hash_tensors(self.scheme, tensors, self.work, group)

    def manifest(
        self, tables: list[_native.Table], plan: Plan, buffers: _native.Table, source: Source | None = None
    ) -> Manifest:
        table = tables[0] if len(tables) == 1 else _native.Table.join(self.scheme, tables)
        return _manifest.build(
            self.scheme,
            table,
            plan.aliases,
            buffers.rows(),
            plan.extras,
            self.options.record(),
            source.side_files if source else None,
        )

    def run(self, source: Source | Manifest) -> Digested:
        if isinstance(source, Manifest):
            if source.scheme != self.scheme:
                raise FormatError(
                    f"The manifest has {source.scheme} digests, which can't be turned into "
                    f"{self.scheme} ones. "
                    "Use one scheme throughout."
                )
            return Digested(self.options.apply(source))
        if not self.options.record() and (manifest := self._shortcut(source)):

            def tensors() -> list[Tensor]:
                plan = self.options.plan(next(source.groups()))
                return plan.tensors + plan.buffers

            return Digested(manifest, tensors)
        tables, whole = [], Plan([], {}, [], {})
        for plan, table in self._groups(source):
            tables.append(table)
            whole.extend(plan if source.keeps_tensors else plan._replace(tensors=[]))
        if source.dropped:
            rows = zip(whole.tensors, (row for table in tables for row in table.rows()), strict=True)
            tables = [
                _native.Table(self.scheme, [row for tensor, row in rows if tensor.root not in source.dropped])
            ]
        manifest = self.manifest(tables, whole, self.hash(whole.buffers), source)
        source.check_unchanged()
        return Digested(manifest, lambda: whole.tensors + whole.buffers if source.rereadable else [])

    def _groups(self, source: Source) -> Iterator[tuple[Plan, _native.Table]]:
        if source.parallel == 1:
            for group in source.groups():
                plan = self.options.plan(group)
                yield plan, self.hash(plan.tensors, group)
            return
        from ._threads import ahead

        planned = [(self.options.plan(group), group) for group in source.groups()]
        self.work.expect(sum(tensor.nbytes for plan, _ in planned for tensor in plan.tensors))
        jobs = (
            functools.partial(_hash, self.scheme, plan.tensors, self.work, group) for plan, group in planned
        )
        try:
            yield from zip((plan for plan, _ in planned), ahead(jobs, source.parallel), strict=True)
        except BaseException:
            self.work.abandoned = True
            raise

    def _shortcut(self, source: Source) -> Manifest | None:
        """With no options, many small tensors can reach the core with no Python object made for each."""
        if files := source.whole_files():
            nbytes = sum(header.data_len for _, header in files)
            self.work.expect(nbytes)
            table = _native.digest_files(self.scheme, files, self.work.run)
            self.work.advance(nbytes)
            source.check_unchanged()
            return _manifest.build(self.scheme, table, files=source.side_files)
        if not self.work.progress and (parts := source.in_place()):
            rest = self.options.plan(parts[1])
            tables = [hash_in_place(self.scheme, parts[0], self.work)]
            if rest.tensors:
                tables.append(self.hash(rest.tensors))
            return self.manifest(tables, rest, self.hash(rest.buffers))
        return None
