"""Says where in their sequences the errors lie, if they keep to one place."""

from __future__ import annotations

import math

import numpy as np

from .._base.text import counted
from .alignment import AlignedBatches

#: Errors in fewer sequences than this could share a place by chance.
_LEAST_SEQUENCES = 3
#: An end of a sequence is at most this many tokens.
_END = 4
#: Errors start late only after this many tokens.
_LATE = 8


def describe_places(pair: AlignedBatches, atol: float, rtol: float) -> list[str]:
    """A sequence runs from the first token that the mask keeps to the last."""
    if sum(size > 1 for size in pair.layout.shape or ()) > 2:
        return []  # The last axis of logits is the vocabulary.
    count = int(pair.rows_of(np.array([len(pair.reference.column) - 1]))[0]) + 1
    firsts, lasts = np.full(count, np.iinfo(np.int64).max), np.full(count, -1)
    first_errors, last_errors = firsts.copy(), lasts.copy()
    failures = 0
    for chunk in pair.chunks():
        failed = chunk.indices[~pair.allows(chunk, atol, rtol)]
        failures += len(failed)
        for indices, least, most in (chunk.indices, firsts, lasts), (failed, first_errors, last_errors):
            rows = pair.rows_of(indices)
            starts = np.flatnonzero(np.diff(rows, prepend=-1))
            ends = np.flatnonzero(np.diff(rows, append=count))
            least[rows[starts]] = np.minimum(least[rows[starts]], indices[starts])
            most[rows[ends]] = indices[ends]
    hit = np.flatnonzero(last_errors >= 0)
    if len(hit) < _LEAST_SEQUENCES or failures > 0.9 * pair.count:
        return []
    firsts, lasts, first_errors, last_errors = (
        each[hit] for each in (firsts, lasts, first_errors, last_errors)
    )
    which = f"in {len(hit):,} of {counted(count, 'sequence')}"
    for end, reach in ("last", lasts - first_errors), ("first", last_errors - firsts):
        size = int(reach.max()) + 1
        if size <= min(_END, math.floor(np.median(lasts - firsts) / 2)):
            return [f"The errors lie only at the {end} {f'{size} tokens' if size > 1 else 'token'}, {which}."]
    start = int((first_errors - firsts).min())
    if start >= _LATE and 2 * failures > (lasts - firsts + 1 - start).sum():
        return [f"The errors start at token {start:,} of a sequence, and none comes earlier, {which}."]
    return []
