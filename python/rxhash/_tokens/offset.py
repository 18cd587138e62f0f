"""Finds that the pinned windows are all still in a corpus, a few tokens from where they were."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from .._base.offsets import LEAST_EVIDENCE, OFFSETS
from .._base.text import counted
from .._hashing.workers import Workers
from .ids import Ids
from .manifest import Split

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


def describe_offset(ids: Ids, splits: Sequence[Split], length: int, workers: Workers) -> str | None:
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
