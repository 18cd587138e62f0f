"""Checks that batches line up value for value, and says how their shapes and dtypes differ."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Mapping

from .._base.text import printable
from .._errors import FormatError
from .batches import Nesting, OutputBatch, read_batch
from .lengths import length_error


def _unwrapped(nesting: Nesting) -> Nesting:
    """The nesting without the batches of one around it."""
    if isinstance(nesting, list):
        return _unwrapped(nesting[0]) if len(nesting) == 1 else nesting
    return tuple(itertools.dropwhile(lambda size: size == 1, nesting))


def _levels(nesting: Nesting) -> int:
    return len(nesting) if isinstance(nesting, tuple) else 1 + max(map(_levels, nesting))


def described(batch: OutputBatch) -> str:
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
        shapes = f"{described(first)} against {described(other)}"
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
            raise length_error({name: first, other_name: other}, row)
        if len(first.column) != len(other.column):
            raise length_error({name: first, other_name: other})
        if len(first.column) and _group_rows_differently(first, other):
            raise FormatError(
                f"The shapes differ: {name} has {described(first)} and {other_name} has "
                f"{described(other)}, grouped in another way. Give both in one layout."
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
