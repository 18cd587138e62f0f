"""Finds that one side is the other, moved along its rows by a few positions."""

from __future__ import annotations

from collections import Counter

import numpy as np

from .._base.offsets import LEAST_EVIDENCE, OFFSETS, REACH
from . import column
from .pair import AlignedBatches, PairChunk, subtract


def find_shift(pair: AlignedBatches, atol: float = 0.0, rtol: float = 0.0) -> int | None:
    """The one `k` for which `actual[i + k]` matches `reference[i]` wherever both count and share a row.

    Constant data matches at any offset, so the evidence is the values that the shift brings together
    and that both fail where they stand. Repeating data matches at several offsets, and gets no answer.
    """
    if pair.rounded:
        return None  # Equality in float64 would prove nothing.
    offsets, overlap, evidence = list(OFFSETS), Counter[int](), Counter[int]()
    for start in range(0, len(pair.reference.column), column.CHUNK):
        stop = start + column.CHUNK + REACH
        ours, theirs = (side.column.read(start, stop) for side in (pair.reference, pair.actual))
        indices = np.arange(start, start + len(ours))
        rows = pair.rows_of(indices)
        kept = np.ones(len(ours), bool) if pair.kept is None else pair.kept[start:stop]
        fails = ~pair.allows(PairChunk(indices, ours, theirs, subtract(ours, theirs)), atol, rtol)
        for offset in offsets.copy():
            size = max(min(column.CHUNK, len(ours) - abs(offset)), 0)
            early, late = slice(size), slice(abs(offset), abs(offset) + size)
            here, there = (early, late) if offset > 0 else (late, early)
            counts = kept[here] & kept[there] & (rows[here] == rows[there])
            shifted = PairChunk(indices[here], ours[here], theirs[there], subtract(ours[here], theirs[there]))
            if (counts & ~pair.allows(shifted, atol, rtol)).any():
                offsets.remove(offset)
            overlap[offset] += int(np.count_nonzero(counts))
            evidence[offset] += int(np.count_nonzero(counts & fails[here] & fails[there]))
        if not offsets:
            return None
    found = [offset for offset in offsets if 2 * overlap[offset] >= pair.count]
    return found[0] if len(found) == 1 and evidence[found[0]] >= LEAST_EVIDENCE else None
