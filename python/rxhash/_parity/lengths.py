"""Says where two rows of unequal length part."""

from __future__ import annotations

import numpy as np

from .._base.offsets import LEAST_EVIDENCE
from .._base.text import counted
from .._errors import FormatError
from .batches import OutputBatch
from .column import CHUNK


def _agreeing(sides: list[OutputBatch], starts: list[int], count: int) -> tuple[int, int, bool]:
    """Of `count` values from each start: how many agree at the front and at the back, and if all are whole."""
    first, last, are_whole = count, -1, True
    for at in range(0, count, CHUNK):
        ours, theirs = (
            side.column.read(start + at, start + min(at + CHUNK, count))
            for side, start in zip(sides, starts, strict=True)
        )
        are_whole = are_whole and all((each == np.floor(each)).all() for each in (ours, theirs))
        if len(differing := at + np.flatnonzero((ours != theirs) & ~(np.isnan(ours) & np.isnan(theirs)))):
            first, last = min(first, int(differing[0])), int(differing[-1])
    # Where float64 has rounded, only the true values can tell.
    rounded = {index - start for side, start in zip(sides, starts, strict=True) for index in side.exact}
    for at in rounded:
        if 0 <= at < count and sides[0].value(starts[0] + at) != sides[1].value(starts[1] + at):
            first, last = min(first, at), max(last, at)
    return first, count - 1 - last, are_whole


def _hint_for_one_more(batches: list[OutputBatch], row: int | None, are_ids: bool) -> str | None:
    """The usual reason for one extra value at an end, if the rest of the batch fits that reason."""
    if (
        row is not None
        and len({ours - theirs for ours, theirs in zip(*(b.rows for b in batches), strict=True)}) > 1
    ):
        return None  # Each of these reasons would add a value to every row.
    if any(batch.nones for batch in batches):
        return "prompt logprobs start with None, since the first token has none. Drop the extra value"
    if are_ids:
        return (
            "one side may have a BOS or an EOS more, or inputs and targets are shifted by one token. "
            "Check which side is right"
        )
    return "inputs and targets are shifted by one token. Drop the extra value"


def length_error(sides: dict[str, OutputBatch], row: int | None = None) -> FormatError:
    """The error for two batches whose lengths differ in all, or first differ in this row."""
    names, batches = list(sides), list(sides.values())
    lengths = [len(batch.column) if row is None else batch.rows[row] for batch in batches]
    start, shared = sum(batches[0].rows[: row or 0]), min(lengths)
    front, unmoved, are_whole = _agreeing(batches, [start, start], shared)
    _, back, _ = _agreeing(batches, [start + length - shared for length in lengths], shared)
    shorter, extra = names[lengths.index(shared)], max(lengths) - shared
    facts = []
    if shared and front == shared:
        facts.append(f"The first index that differs is {front}, where {shorter} ends.")
    elif shared and (front or are_whole or back):  # Logprobs from two engines differ everywhere.
        values = " against ".join(batch.shown(start + front) for batch in batches)
        facts.append(f"The first index that differs is {front}: {values}.")
        # Constant data matches at any offset, so the offset must mend more than the extra values break.
        if back == shared and shared - front - unmoved >= max(extra + 1, LEAST_EVIDENCE):
            whole = shorter if row is None else f"that row of {shorter}"
            facts.append(f"All of {whole} matches at an offset of {lengths[1] - lengths[0]}.")
        elif back:
            facts.append(f"The two end with the same {counted(min(back, shared - front), 'value')}.")
    remedy = "Compare outputs for the same tokens."
    # If the rows part in the middle, as when two tokens have merged, dropping an end would not help.
    is_at_an_end = extra == 1 and (shared in (front, back) or (front <= 1 and not are_whole))
    if row is not None and len(batches[0].column) == len(batches[1].column):
        remedy = "Both have as many values in all. Check the order of the rows, and where they are split."
    elif is_at_an_end:
        are_ids = are_whole and shared > 0 and batches[0].value(start) >= 0
        if hint := _hint_for_one_more(batches, row, are_ids):
            remedy = f"That is an offset of one: {hint}."
    return FormatError(
        f"The lengths differ{'' if row is None else f' in row {row}'}: {names[0]} has {lengths[0]:,} values "
        f"and {names[1]} has {lengths[1]:,}. {' '.join([*facts, remedy])}"
    )
