"""Lines two batches up value for value, under a mask if there is one, or says why they do not line up."""

from __future__ import annotations

import bisect
import itertools
import math
import operator
import re
import sys
from collections.abc import Iterator, Mapping
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from .._base.offsets import LEAST_EVIDENCE
from .._base.text import counted, printable
from .._errors import FormatError
from .._tensor.numbers import Array
from .batches import CHUNK, Column, Nesting, OutputBatch, Spread, is_integer_dtype, read_batch

# Says where two rows of unequal length part.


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


def _length_error(sides: dict[str, OutputBatch], row: int | None = None) -> FormatError:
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


# Checks that batches line up value for value, and says how their shapes and dtypes differ.


def _unwrapped(nesting: Nesting) -> Nesting:
    """The nesting without the batches of one around it."""
    if isinstance(nesting, list):
        return _unwrapped(nesting[0]) if len(nesting) == 1 else nesting
    return tuple(itertools.dropwhile(lambda size: size == 1, nesting))


def _levels(nesting: Nesting) -> int:
    return len(nesting) if isinstance(nesting, tuple) else 1 + max(map(_levels, nesting))


def _described(batch: OutputBatch) -> str:
    return f"{len(batch.rows):,} ragged rows" if batch.shape is None else str(list(batch.shape))


def same_shape(first: OutputBatch, other: OutputBatch) -> bool:
    return _unwrapped(first.nesting) == _unwrapped(other.nesting)


def _group_rows_differently(first: OutputBatch, other: OutputBatch) -> bool:
    """Whether the same rows form other groups. Axes that one side has merely merged are no conflict."""
    if first.shape is not None and other.shape is not None:
        ours, theirs = ({1, *itertools.accumulate(each, operator.mul)} for each in (first.shape, other.shape))
        return not (ours <= theirs or theirs <= ours)
    nestings = _unwrapped(first.nesting), _unwrapped(other.nesting)
    return min(map(_levels, nestings)) > 2 and nestings[0] != nestings[1]


def _dtypes_differ(first: OutputBatch, other: OutputBatch) -> bool:
    both = bool(first.dtypes and other.dtypes)
    return both and first.dtypes != other.dtypes and len({*first.dtypes, *other.dtypes}) > 1


def stored_alike(first: OutputBatch, other: OutputBatch) -> bool:
    """Whether the dtypes and the shapes are the same, as far as both sides have them."""
    is_ragged = first.shape is None or other.shape is None
    return (is_ragged or same_shape(first, other)) and not _dtypes_differ(first, other)


def differences_of_form(first: OutputBatch, other: OutputBatch) -> list[str]:
    """What sets two batches apart even if their values are equal."""
    notes = []
    if not same_shape(first, other):
        shapes = f"{_described(first)} against {_described(other)}"
        notes.append(f"The shapes differ: {shapes}. The values were compared in order.")
    if _dtypes_differ(first, other):
        ours, theirs = (printable(", ".join(dict.fromkeys(each.dtypes))) for each in (first, other))
        notes.append(f"The dtypes differ: {ours} against {theirs}.")
    return notes


def _check_aligned(batches: Mapping[str, OutputBatch]) -> None:
    for (name, first), (other_name, other) in itertools.combinations(batches.items(), 2):
        if len(first.rows) > 1 and len(other.rows) > 1 and first.rows != other.rows:
            if len(first.rows) != len(other.rows):
                raise FormatError(
                    f"The lengths differ: {name} has {len(first.rows):,} rows and {other_name} has "
                    f"{len(other.rows):,}. Compare outputs for the same batch."
                )
            row = next(n for n, length in enumerate(first.rows) if length != other.rows[n])
            raise _length_error({name: first, other_name: other}, row)
        if len(first.column) != len(other.column):
            raise _length_error({name: first, other_name: other})
        if len(first.column) and _group_rows_differently(first, other):
            raise FormatError(
                f"The shapes differ: {name} has {_described(first)} and {other_name} has "
                f"{_described(other)}, grouped in another way. Give both in one layout."
            )


def read_aligned(**sides: object) -> list[OutputBatch]:
    """Read batches that must have the same rows. One flat row also lines up with any rows."""
    batches = {name: read_batch(value, name) for name, value in sides.items()}
    _check_aligned(batches)
    for name, batch in batches.items():
        if not len(batch.column):
            raise FormatError(
                f"{name} is empty, and a check of nothing never passes. Give at least one value."
            )
        if batch.nones:
            raise FormatError(
                f"{name} has None at index {batch.nones[0]}. Drop that position from each of the inputs."
            )
    return list(batches.values())


# Reads a mask, which says which positions of a batch count, and fits batches to it.


class Mask(NamedTuple):
    """A checked mask."""

    batch: OutputBatch
    #: A flat run of booleans, true where the position counts.
    kept: Array


def read_mask(value: object) -> Mask:
    batch = read_batch(value, "mask", with_booleans=True)
    kept = np.empty(len(batch.column), bool)
    for start, chunk in batch.column.chunks():
        if (wrong := (chunk != 0) & (chunk != 1)).any():
            index = start + int(wrong.argmax())
            labels = " For labels, that is `labels != -100`." if batch.value(index) == -100 else ""
            raise FormatError(
                f"mask has {batch.shown(index)} at index {index}. Give 1 or True where a position counts, "
                f"and 0 or False where it does not.{labels}"
            )
        kept[start : start + len(chunk)] = chunk
    if not kept.any():
        raise FormatError(
            "mask keeps no position, and a check of nothing never passes. Give 1 or True where a "
            "position counts."
        )
    return Mask(batch, kept)


def _has_only_kept(batch: OutputBatch, mask: Mask) -> bool:
    """Whether the batch has a value for each kept position and no padding, in rows or in one flat run."""
    if len(batch.column) != np.count_nonzero(mask.kept):
        return False
    bounds = itertools.pairwise(itertools.accumulate(mask.batch.rows, initial=0))
    return len(batch.rows) == 1 or batch.rows == [np.count_nonzero(mask.kept[a:b]) for a, b in bounds]


def _first_unfit_row(batch: OutputBatch, mask: Mask) -> str:
    """Names the first row that is neither padded nor just what the mask keeps, if there is one."""
    if not 1 < len(batch.rows) == len(mask.batch.rows):
        return ""
    start = 0
    for row, (length, width) in enumerate(zip(batch.rows, mask.batch.rows, strict=True)):
        kept = np.count_nonzero(mask.kept[start : start + width])
        if length not in (kept, width):
            return f" Row {row} has {length:,} where the mask keeps {kept:,} of {width:,}."
        start += width
    return ""


def _is_one_longer(mask: Mask, batch: OutputBatch) -> bool:
    rows = mask.batch.rows
    return len(rows) == len(batch.rows) and all(a == b + 1 for a, b in zip(rows, batch.rows, strict=True))


def _padded(batch: OutputBatch, mask: Mask) -> OutputBatch:
    places = np.empty(0, int)
    if batch.nones or batch.exact or batch.integer_runs:
        places = np.flatnonzero(np.append(mask.kept, True))  # A run may stop after the last value.
    return mask.batch._replace(
        column=Column([Spread(batch.column, mask.kept)]),
        nones=[int(places[index]) for index in batch.nones],
        dtypes=batch.dtypes,
        exact={int(places[index]): value for index, value in batch.exact.items()},
        integer_runs=places[batch.integer_runs].tolist(),
    )


def _read_masked(mask: Mask, **sides: object) -> list[OutputBatch]:
    """Read batches that line up with a mask. One has its shape, and another may lack the padding."""
    batches = {name: read_batch(value, name) for name, value in sides.items()}
    unfit = [name for name, batch in batches.items() if not same_shape(batch, mask.batch)]
    if len(unfit) == len(batches):
        shapes = " and ".join(f"{name} has {_described(batch)}" for name, batch in batches.items())
        hint = (
            " If these are logprobs of each next token, drop the first entry of each row of the mask."
            if any(_is_one_longer(mask, batch) for batch in batches.values())
            else ""
        )
        raise FormatError(
            f"The shapes differ: mask has {_described(mask.batch)}, while {shapes}. Give a mask with one "
            f"entry for each value, in the same rows.{hint}"
        )
    for name in unfit:
        if len(batches[name].column) != len(mask.kept):
            if not _has_only_kept(batches[name], mask):
                raise FormatError(
                    f"The shapes differ: {name} has {_described(batches[name])}, and mask has "
                    f"{_described(mask.batch)} and keeps {np.count_nonzero(mask.kept):,}."
                    f"{_first_unfit_row(batches[name], mask)} In each row, give "
                    "a value for every position, or for just those that the mask keeps."
                )
            batches[name] = _padded(batches[name], mask)
    counted = {
        name: batch._replace(nones=[index for index in batch.nones if mask.kept[index]])
        for name, batch in batches.items()
    }
    return read_aligned(**counted)


# Two batches that line up, walked a chunk at a time over the positions that count.

#: Strict JSON has no infinity, so an overflow reads as this.
LARGEST = sys.float_info.max
#: The singular words count only at the end, since `token_logprobs` and `target_logits` are no ids.
_NAME_OF_IDS = re.compile(r"\b(ids?|tokens|masks?|labels|targets|indices)\b|\b(token|label|target|index)$")


class PairChunk(NamedTuple):
    """Some positions of a pair, and the values there."""

    indices: Array
    ours: Array
    theirs: Array
    #: `theirs - ours`, which is 0 only where the two are truly equal.
    difference: Array

    def where(self, chosen: Array) -> PairChunk:
        return self if chosen.all() else PairChunk(*(each[chosen] for each in self))

    def finite(self) -> PairChunk:
        """The positions where both sides are finite, with a difference that is finite too."""
        if np.isfinite(self.difference).all() and np.isfinite(self.ours).all():
            return self
        kept = self.where(np.isfinite(self.ours) & np.isfinite(self.theirs))
        return kept._replace(difference=np.clip(kept.difference, -LARGEST, LARGEST))


def subtract(ours: Array, theirs: Array) -> Array:
    with np.errstate(all="ignore"):
        difference: Array = theirs - ours
    difference[ours == theirs] = 0  # Two equal infinities have no difference.
    return difference


def is_within(chunk: PairChunk, atol: float, rtol: float) -> Array:
    with np.errstate(all="ignore"):
        is_small: Array = np.abs(chunk.difference) <= atol + rtol * np.abs(chunk.ours)
    is_small &= np.isfinite(chunk.difference)
    return is_small


def _is_integer_array(batch: OutputBatch) -> bool:
    has_integer_dtypes = bool(batch.dtypes) and all(map(is_integer_dtype, batch.dtypes))
    return has_integer_dtypes and batch.integer_runs == [0, len(batch.column)]


def _is_whole(values: Array) -> Array:
    is_whole: Array = values == np.floor(values)
    return is_whole


def is_name_of_ids(name: str) -> bool:
    """Whether the last part of a dotted name, such as `batch.input_ids.0`, speaks of ids or of a mask."""
    last_part = re.sub(r"(\.(\d+|data))+$", "", name).rpartition(".")[2]
    words = re.findall("IDs?|[A-Z]?[a-z]+|[A-Z]+", last_part)
    return bool(_NAME_OF_IDS.search(" ".join(words).lower()))


class AlignedBatches:
    """Each pass over a pair holds one chunk in memory. `kept` is the mask, as flat booleans."""

    def __init__(self, reference: OutputBatch, actual: OutputBatch, kept: Array | None = None) -> None:
        self.reference, self.actual, self.kept = reference, actual, kept
        self.count = len(reference.column) if kept is None else int(np.count_nonzero(kept))
        #: The side whose rows and axes name the positions.
        self.layout = max(reference, actual, key=lambda batch: (len(batch.rows), len(batch.shape or ())))
        #: The positions that count and whose value float64 has had to round on either side.
        self.rounded = sorted(at for at in {*reference.exact, *actual.exact} if kept is None or kept[at])
        self._row_ends = np.cumsum(self.layout.rows) if self.layout.shape is None else None
        # A gather leaves an axis of size 1 after the tokens, and a sequence runs along the axis before it.
        inner = [size for size in (self.layout.shape or ())[1:] if size != 1]
        self._row_length = inner[-1] if inner else self.layout.rows[0]
        self._true_differences: dict[int, float] = {}
        self._integer_runs = [
            np.array(side.integer_runs) for side in (reference, actual) if side.integer_runs
        ]
        #: Whether no tolerance applies to any of the values.
        self._is_exact = _is_integer_array(reference) or _is_integer_array(actual)

    def take_for_ids(self) -> None:
        """Allow no tolerance, unless both sides have fractions, as the labels of a regression do."""
        self._is_exact |= all(_is_whole(chunk.ours).all() for chunk in self.chunks())
        self._is_exact |= all(_is_whole(chunk.theirs).all() for chunk in self.chunks())

    def allows(self, chunk: PairChunk, atol: float, rtol: float) -> Array:
        """Which differences pass. Two ids are no more alike for being close, so integers must be equal."""
        is_equal: Array = chunk.difference == 0
        if self._is_exact:
            return is_equal
        is_close = is_within(chunk, atol, rtol)
        for bounds in self._integer_runs:
            is_integer = np.searchsorted(bounds, chunk.indices, "right") % 2 == 1
            # Some JSON writers spell 0.0 as 0, so an integer against a fraction is taken for a float.
            is_close &= ~(is_integer & _is_whole(chunk.ours) & _is_whole(chunk.theirs))
        return is_equal | is_close

    def rows_of(self, indices: Array) -> Array:
        if self._row_ends is None:
            return indices // self._row_length
        return np.searchsorted(self._row_ends, indices, "right")

    def _true_difference(self, index: int, ours: float, theirs: float) -> float:
        if index not in self._true_differences:
            left, right = self.reference.exact.get(index, ours), self.actual.exact.get(index, theirs)
            exact = Fraction(right) - Fraction(left)
            size = max(float(min(abs(exact), Fraction(LARGEST))), math.ulp(0)) if exact else 0.0
            self._true_differences[index] = -size if exact < 0 else size
        return self._true_differences[index]

    def chunks(self) -> Iterator[PairChunk]:
        for start, ours in self.reference.column.chunks():
            theirs = self.actual.column.read(start, stop := start + len(ours))
            difference = subtract(ours, theirs)
            first, last = (bisect.bisect_left(self.rounded, end) for end in (start, stop))
            for index in self.rounded[first:last]:
                if math.isfinite(difference[at := index - start]):
                    difference[at] = self._true_difference(index, float(ours[at]), float(theirs[at]))
            chunk = PairChunk(np.arange(start, stop), ours, theirs, difference)
            yield chunk if self.kept is None else chunk.where(self.kept[start:stop])

    def finite_chunks(self) -> Iterator[PairChunk]:
        return (kept for chunk in self.chunks() if len((kept := chunk.finite()).indices))


def read_sides(reference: object, actual: object, mask: Mask | None = None) -> AlignedBatches:
    if mask is None:
        ours, theirs = read_aligned(reference=reference, actual=actual)
        return AlignedBatches(ours, theirs)
    ours, theirs = _read_masked(mask, reference=reference, actual=actual)
    return AlignedBatches(ours, theirs, mask.kept)
