"""Source, options, engine, manifest."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from . import _manifest, _native
from ._dtypes import LIBRARY_NAME
from ._errors import FormatError
from ._manifest import SCHEMES, Manifest
from ._options import Globs, Options, Plan
from ._sources import open_source
from ._sources.base import Group, Reading, Source, Tensor
from ._text import quoted, shown
from ._work import Progress, Work


def digest(
    source: Any,
    *,
    scheme: str = "tree",
    include: Globs = None,
    exclude: Globs = None,
    variant: str | None = None,
    lenient: bool = False,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Manifest:
    """Digest the tensors of a checkpoint, a model, an array, or a mapping or iterable of them.

    Args:
        scheme: `tree` is the fastest. `flat` gives each tensor's plain SHA-256, and `strict` the
            digests of sglang-omni's weight checker.
        include, exclude: Globs that pick tensors by their whole name.
        variant: Which files of a folder to read, such as `fp16`.
        lenient: Read a file whose tensors are intact though the file breaks the format's rules.
        threads: The default is `RXHASH_THREADS`, or else every core that this process may use.
        progress: Called now and then with the bytes done and the bytes known of so far.
    """
    options, work = Options(include, exclude), Work(threads, progress)
    opened = open_source(source, reading_for(scheme, variant, lenient))
    manifest = run(opened, scheme, options, work)
    options.check_matched()
    require_tensors(manifest, opened.label if isinstance(opened, Source) else "the manifest", options)
    return manifest


def reading_for(scheme: str, variant: str | None, lenient: bool) -> Reading:
    if scheme not in SCHEMES:
        raise FormatError(f"{shown(scheme)} is not a scheme. Use tree, flat or strict.")
    return Reading(variant, lenient, as_checker=scheme == "strict")


def require_tensors(manifest: Manifest, label: str, options: Options) -> None:
    if not _manifest.tensor_count(manifest):
        remedy = (
            "Widen include or exclude."
            if options.include or options.exclude
            else "Check that it is the right one."
        )
        raise FormatError(
            f"There are no tensors to digest in {label}, and a check of nothing never passes. {remedy}"
        )


def new_hasher(scheme: str, tensors: Sequence[Tensor]) -> _native.Hasher:
    def dtype_text(tensor: Tensor) -> str | None:
        return LIBRARY_NAME[tensor.dtype] if tensor.from_numpy else None

    strict = scheme == "strict"
    rows = [(t.name, t.dtype, t.shape, t.nbytes, dtype_text(t) if strict else None) for t in tensors]
    try:
        return _native.Hasher(scheme, rows)
    except UnicodeEncodeError as error:
        raise FormatError(f"The name {quoted(error.object)} is not valid Unicode. Rename it.") from None


def hash_tensors(
    scheme: str, tensors: Sequence[Tensor], work: Work, group: Group | None = None
) -> _native.Table:
    hasher = new_hasher(scheme, tensors)
    work.expect(sum(tensor.nbytes for tensor in tensors))
    (group or Group([])).feed(hasher, tensors, scheme != "tree", work)
    return hasher.finish(work.run)


def run(source: Source | Manifest, scheme: str, options: Options, work: Work) -> Manifest:
    if isinstance(source, Manifest):
        if source.scheme != scheme:
            raise FormatError(
                f"The manifest has {source.scheme} digests, which can't be turned into {scheme} ones. "
                "Digest the weights under one scheme on both sides."
            )
        return options.apply(source)
    files = None if options.record() else source.whole_files()
    if files:
        nbytes = sum(header.data_len for _, header in files)
        work.expect(nbytes)
        table = _native.digest_files(scheme, files, work.run)
        work.advance(nbytes)
        source.check_unchanged()
        return _manifest.build(scheme, table)
    tables, rest = [], Plan([], {}, [], {})
    for group in source.groups():
        plan = options.plan(group)
        tables.append(hash_tensors(scheme, plan.tensors, work, group))
        rest.aliases.update(plan.aliases)
        rest.buffers.extend(plan.buffers)
        rest.extras.update(plan.extras)
    buffers = hash_tensors(scheme, rest.buffers, work).rows() if rest.buffers else []
    source.check_unchanged()
    rows = tables[0] if len(tables) == 1 else [row for table in tables for row in table.rows()]
    return _manifest.build(scheme, rows, rest.aliases, buffers, rest.extras, options.record())
