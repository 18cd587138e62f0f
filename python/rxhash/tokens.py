"""Pin, verify and rebuild windows of training tokens by their content.

Wherever a function takes `ids`, that is a list, an array, a tensor, or the path of a file of ids.
Its keyword arguments may then be `dtype` for a raw file and `key` for a file of several tensors or columns.
With `tokenizer`, `ids` is the path of a text, JSON Lines or Parquet file, whose rows' `field`
("text") is joined by `separator` (two newlines) and encoded once with no special tokens.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from ._base.text import StrPath, quoted
from ._base.tracebacks import without_our_frames
from ._errors import FormatError, MismatchError
from ._hashing.workers import Workers
from ._tensor.numbers import Array
from ._tokens import manifest as _manifest
from ._tokens.ids import token_digest
from ._tokens.manifest import Split, WindowManifest, check, pick_split
from ._tokens.text import open_corpus
from ._tokens.windows import MAX_SPLITS, checked_length, checked_starts

__all__ = ["WindowManifest", "pin", "rebuild", "verify", "window_digests"]


def window_digests(
    ids: object,
    starts: Iterable[int],
    length: int,
    *,
    dtype: object = None,
    key: str | None = None,
    tokenizer: StrPath | None = None,
    separator: str | None = None,
    field: str | None = None,
) -> list[str]:
    """The `token_digest` of each window `ids[start : start + length]`."""
    with open_corpus(
        ids, dtype=dtype, key=key, tokenizer=tokenizer, separator=separator, field=field
    ) as corpus:
        length = checked_length(length)
        checked = checked_starts(starts, length, corpus.count, distinct=False)
        return corpus.window_digests(Workers(), checked, length)


def pin(
    ids: object,
    starts: Iterable[int] | Mapping[str, Iterable[int]],
    length: int,
    *,
    dtype: object = None,
    key: str | None = None,
    tokenizer: StrPath | None = None,
    separator: str | None = None,
    field: str | None = None,
) -> WindowManifest:
    """Record the digests of a corpus and of its windows.

    Args:
        starts: Distinct positions, as a list for the split "training", or as `{split: list}`.
    """
    with open_corpus(
        ids, dtype=dtype, key=key, tokenizer=tokenizer, separator=separator, field=field
    ) as corpus:
        length, workers = checked_length(length), Workers()
        named = starts if isinstance(starts, Mapping) else {"training": starts}
        if not 0 < len(named) <= MAX_SPLITS or not all(isinstance(name, str) for name in named):
            raise FormatError(f"Give from 1 to {MAX_SPLITS} splits, each named by a string.")
        checked = {
            name: checked_starts(each, length, corpus.count, f"Split {quoted(name)}: ")
            for name, each in named.items()
        }
        splits = {
            name: Split(
                each, corpus.digest(workers, each, length), corpus.window_digests(workers, each, length)
            )
            for name, each in checked.items()
        }
        return WindowManifest(length, splits, corpus.count, corpus.digest(workers), corpus.provenance)


def _loaded(manifest: WindowManifest | Mapping[str, object] | StrPath) -> WindowManifest:
    if isinstance(manifest, Mapping):
        return _manifest.from_json(manifest, "The manifest")
    return manifest if isinstance(manifest, WindowManifest) else WindowManifest.load(manifest)


@without_our_frames
def verify(
    ids: object,
    manifest: WindowManifest | Mapping[str, object] | StrPath,
    *,
    split: str | None = None,
    dtype: object = None,
    key: str | None = None,
    tokenizer: StrPath | None = None,
    separator: str | None = None,
    field: str | None = None,
) -> None:
    """Raise `MismatchError` unless the corpus, and the windows of one split or of all, are as pinned."""
    pinned = _loaded(manifest)
    with open_corpus(
        ids, pinned.provenance, dtype=dtype, key=key, tokenizer=tokenizer, separator=separator, field=field
    ) as corpus:
        check(corpus, pinned, list(pinned.splits) if split is None else [split], Workers())


@without_our_frames
def rebuild(
    ids: object,
    manifest: WindowManifest | Mapping[str, object] | StrPath,
    *,
    split: str = "training",
    dtype: object = None,
    key: str | None = None,
    tokenizer: StrPath | None = None,
    separator: str | None = None,
    field: str | None = None,
) -> Array:
    """The verified windows of a split, as int64 `[windows, length]`. Raises `MismatchError`."""
    pinned = _loaded(manifest)
    chosen = pick_split(pinned, split)
    with open_corpus(
        ids, pinned.provenance, dtype=dtype, key=key, tokenizer=tokenizer, separator=separator, field=field
    ) as corpus:
        check(corpus, pinned, [split], Workers())
        windows = corpus.windows(chosen.starts, pinned.length)
    if token_digest(windows) != chosen.sha256:
        raise MismatchError("The corpus changed between being checked and being copied.")
    return windows
