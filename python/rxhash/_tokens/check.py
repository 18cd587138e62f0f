"""Checks a corpus against a manifest, and says which link of the chain broke."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from .._base.offsets import LEAST_EVIDENCE, OFFSETS
from .._base.text import counted, quoted
from .._errors import FormatError, MismatchError, warn
from .._hashing.workers import Workers
from .ids import Ids
from .manifest import Split, WindowManifest, pick_split

# Finds that the pinned windows are all still in a corpus, a few tokens from where they were.

#: Windows are read in pieces of this many tokens, since one may be as long as the corpus.
_PIECE = 1 << 16


def _fitting(ids: Ids, split: Split, length: int, offset: int) -> list[int]:
    return [n for n, start in enumerate(split.starts) if 0 <= start + offset <= ids.count - length]


def _matches(ids: Ids, split: Split, length: int, offset: int, workers: Workers) -> bool:
    """Whether each window that lies inside the corpus at this offset has its pinned digest there."""
    fitting = _fitting(ids, split, length, offset)
    if not split.windows:
        moved = [start + offset for start in split.starts]
        return len(fitting) == len(moved) and ids.digest(workers, moved, length) == split.sha256
    # One window rules out nearly every offset, so it is tried before the rest.
    return all(
        ids.window_digests(workers, [split.starts[n] + offset for n in some], length)
        == [split.windows[n] for n in some]
        for some in (fitting[:1], fitting[1:])
        if some
    )


def _is_beyond_chance(ids: Ids, starts: Sequence[int], length: int, offset: int) -> bool:
    """Whether the windows vary, and the offset mends more than a change at their edge would break."""
    mended, varies = 0, False
    for start in starts:
        for at in range(start, end := min(start + length, ids.count), _PIECE):
            now, pinned = ids.windows([at, at + offset], min(_PIECE, end - at))
            mended += int(np.count_nonzero(now != pinned))
            varies = varies or bool((pinned != pinned[0]).any())
            if varies and mended >= max(LEAST_EVIDENCE, abs(offset) + 1):
                return True
    return False


def _describe_offset(ids: Ids, splits: Sequence[Split], length: int, workers: Workers) -> str | None:
    """Name the one offset at which the windows match. Repeating data matches at several, and gets none."""
    total, found = sum(len(split.starts) for split in splits), {}
    for offset in OFFSETS:
        starts = [split.starts[n] for split in splits for n in _fitting(ids, split, length, offset)]
        if 2 * len(starts) >= total and all(_matches(ids, each, length, offset, workers) for each in splits):
            found[offset] = starts
            if len(found) > 1:
                return None
    for offset, starts in found.items():
        if _is_beyond_chance(ids, starts, length, offset):
            outside = total - len(starts)
            rest = f", except {outside:,} of {total:,} that would reach outside the corpus" if outside else ""
            return (
                f"Every window matches at an offset of {offset}{rest}. The corpus has "
                f"{'gained' if offset > 0 else 'lost'} {counted(abs(offset), 'token')} before them, such as a BOS."
            )
    return None


def _input_faults(ids: Ids, manifest: WindowManifest) -> list[str]:
    faults = []
    for what in ("text", "tokenizer"):
        expected, actual = (each.provenance.get(f"{what}_sha256") for each in (manifest, ids))
        if expected and actual and expected != actual:
            faults.append(f"The {what} differs: its SHA-256 is {actual}, not {expected}.")
    return faults


def _corpus_fault(ids: Ids, manifest: WindowManifest, workers: Workers) -> str | None:
    if manifest.corpus_tokens not in (None, ids.count):
        return f"The corpus differs: it has {ids.count:,} tokens, not {manifest.corpus_tokens:,}."
    if manifest.corpus_sha256 and (actual := ids.digest(workers)) != manifest.corpus_sha256:
        return f"The corpus differs: its token digest is {actual}, not {manifest.corpus_sha256}."
    return None


def _window_fault(ids: Ids, name: str, split: Split, length: int, workers: Workers) -> str | None:
    fitting = [number for number, start in enumerate(split.starts) if start + length <= ids.count]
    bad = set(range(len(split.starts))) - set(fitting)
    if split.windows and fitting:
        digests = ids.window_digests(workers, [split.starts[number] for number in fitting], length)
        bad.update(
            number for number, digest in zip(fitting, digests, strict=True) if digest != split.windows[number]
        )
    if bad:
        first = min(bad)
        how = "differs" if split.starts[first] + length <= ids.count else "ends past the corpus"
        return (
            f"Window {first} of {quoted(name)}, at start {split.starts[first]}, is the first bad one: "
            f"it {how}. "
            f"{len(bad):,} of {len(split.starts):,} windows are bad."
        )
    if (actual := ids.digest(workers, split.starts, length)) != split.sha256:
        which = (
            "Each window alone matches, so the manifest is at fault"
            if split.windows
            else "The manifest has no digest for each window, so it can't say which"
        )
        return f"The windows of {quoted(name)} differ: together their digest is {actual}, not {split.sha256}. {which}."
    return None


def check(ids: Ids, manifest: WindowManifest, names: Sequence[str], workers: Workers) -> None:
    splits = {name: pick_split(manifest, name) for name in names}
    if not any(split.starts for split in splits.values()) and not manifest.corpus_sha256:
        raise FormatError("The manifest pins no tokens, and a check of nothing never passes. Pin them again.")
    inputs, corpus = _input_faults(ids, manifest), _corpus_fault(ids, manifest, workers)
    windows = [
        fault
        for name, split in splits.items()
        if (fault := _window_fault(ids, name, split, manifest.length, workers))
    ]
    if corpus or windows:
        lines = [
            *inputs,
            *filter(None, [corpus]),
            *(windows or ["The pinned windows themselves are intact."]),
        ]
        if windows and (offset := _describe_offset(ids, [*splits.values()], manifest.length, workers)):
            lines.append(offset)
        raise MismatchError("\n".join(lines))
    matching = (
        "The tokens still match"
        if manifest.corpus_sha256
        else "The windows match, but the rest is not pinned"
    )
    for fault in inputs:
        warn(f"{fault} {matching}.")
