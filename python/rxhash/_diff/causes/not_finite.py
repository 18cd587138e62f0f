"""Finds the changed tensors in which NaN or infinity appears, which no digest shows.

To read every tensor again would make a comparison of two checkpoints of one run much slower. So the
search reads the smallest tensors, within an allowance, and reads the others only if that finds something.
A run that diverges spreads NaN to its norms and biases in one step, and those are the smallest.
"""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Sequence

from ..._hashing.statistics import Survey, can_survey, survey
from ..._tensor.base import Tensor
from ..pairing.pairs import Pair
from ..sides import Side

#: The allowance is this many bytes, or one part in `SHARE` of the actual side if that is more.
LEAST, SHARE = 32 << 20, 8


def _floats(side: Side, name: str) -> Tensor | None:
    data = side.data.get(side.names[name])
    return data if data and data.dtype.startswith(("F", "BF", "C")) and can_survey(data.dtype) else None


def _describe(before: Survey | None, after: Survey) -> str:
    old = before or Survey()
    grown = ("NaN", after.nan > old.nan), ("infinity", after.infinite > old.infinite)
    words = " and ".join(word for word, has_grown in grown if has_grown)
    # Without the expected values, it is not known whether they had the same.
    return words and f"{'holds' if before is None else 'new'} {words}"


def find_not_finite(expected: Side, actual: Side, changed: Sequence[Pair]) -> dict[str, str]:
    """What to say of each tensor that has gained such values, by its name on the expected side."""
    readable = [(pair.name, data) for pair in changed if (data := _floats(actual, pair.other))]
    if not readable:
        return {}
    readable.sort(key=lambda each: each[1].nbytes)
    total = sum(each.nbytes for each in actual.data.values())
    ends = list(itertools.accumulate(data.nbytes for _, data in readable))
    # Where at most half has changed, the search for causes has been short, which leaves time for all of it.
    count = len(ends) if 2 * ends[-1] <= total else bisect.bisect(ends, max(LEAST, total // SHARE))
    details: dict[str, str] = {}
    for part in (readable[:count], readable[count:]):
        for (name, _), after in zip(part, survey([data for _, data in part], actual.workers), strict=True):
            if after.nan or after.infinite:
                old = _floats(expected, name)
                if detail := _describe(survey([old], expected.workers)[0] if old else None, after):
                    details[name] = detail
        if not details:
            break
    return details
