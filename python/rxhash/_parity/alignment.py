"""Checks that batches line up value for value, and says how their shapes and dtypes differ."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Mapping

from .._base.text import printable, quoted
from .._errors import FormatError
from .batches import Nesting, OutputBatch, read_batch


def _unwrapped(nesting: Nesting) -> Nesting:
    """The nesting without the batches of one around it."""
    if isinstance(nesting, list):
        return _unwrapped(nesting[0]) if len(nesting) == 1 else nesting
    return tuple(itertools.dropwhile(lambda size: size == 1, nesting))


def _levels(nesting: Nesting) -> int:
    return len(nesting) if isinstance(nesting, tuple) else 1 + max(map(_levels, nesting))


def _described(batch: OutputBatch) -> str:
    return f"{len(batch.rows):,} ragged rows" if batch.shape is None else str(list(batch.shape))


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
    same_shape = is_ragged or _unwrapped(first.nesting) == _unwrapped(other.nesting)
    return same_shape and not _dtypes_differ(first, other)


def differences_of_form(first: OutputBatch, other: OutputBatch) -> list[str]:
    """What sets two batches apart even if their values are equal."""
    notes = []
    if _unwrapped(first.nesting) != _unwrapped(other.nesting):
        shapes = f"{_described(first)} against {_described(other)}"
        notes.append(f"The shapes differ: {shapes}. The values were compared in order.")
    if _dtypes_differ(first, other):
        ours, theirs = (printable(", ".join(dict.fromkeys(each.dtypes))) for each in (first, other))
        notes.append(f"The dtypes differ: {ours} against {theirs}.")
    return notes


def _length_error(
    where: str, names: tuple[str, str], lengths: tuple[int, int], has_none: bool
) -> FormatError:
    remedy = "Compare outputs for the same tokens."
    if abs(lengths[0] - lengths[1]) == 1:
        hint = (
            "prompt logprobs start with None, since the first token has none"
            if has_none
            else "inputs and targets are shifted by one token"
        )
        remedy = f"That is an offset of one: {hint}. Drop the extra value."
    return FormatError(
        f"The lengths differ{where}: {names[0]} has {lengths[0]:,} values and {names[1]} has "
        f"{lengths[1]:,}. {remedy}"
    )


def _check_aligned(batches: Mapping[str, OutputBatch]) -> None:
    for (name, first), (other_name, other) in itertools.combinations(batches.items(), 2):
        names, has_none = (name, other_name), first.first_none is not None or other.first_none is not None
        if len(first.rows) > 1 and len(other.rows) > 1 and first.rows != other.rows:
            if len(first.rows) != len(other.rows):
                raise FormatError(
                    f"The lengths differ: {name} has {len(first.rows):,} rows and {other_name} has "
                    f"{len(other.rows):,}. Compare outputs for the same batch."
                )
            row, lengths = next(
                (n, two) for n, two in enumerate(zip(first.rows, other.rows, strict=True)) if two[0] != two[1]
            )
            raise _length_error(f" in row {row}", names, lengths, has_none)
        if len(first.column) != len(other.column):
            raise _length_error("", names, (len(first.column), len(other.column)), has_none)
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
        if batch.first_none is not None:
            raise FormatError(
                f"{name} has None at index {batch.first_none}. Drop that position on every side."
            )
    return list(batches.values())


def read_named(
    pairs: Mapping[str, tuple[object, object]],
) -> tuple[dict[str, list[OutputBatch]], list[OutputBatch]]:
    """The reference and the actual batch of each name that has values, and of all names together."""
    if len(pairs) == 1:
        ((name, (reference, actual)),) = pairs.items()
        only = read_aligned(reference=reference, actual=actual)
        return {name: only}, only
    named = {}
    for name, (reference, actual) in pairs.items():
        try:
            sides = {"reference": read_batch(reference, "reference"), "actual": read_batch(actual, "actual")}
            if any(len(batch.column) for batch in sides.values()):
                named[name] = read_aligned(**sides)
        except FormatError as error:
            raise FormatError(f"In {quoted(name)}: {error} Or pick what to compare with --key.") from None
    ours, theirs = (read_batch([pair[side] for pair in named.values()], "") for side in (0, 1))
    # The pairs line up one by one, so the reference's rows can number the positions of both sides.
    return named, [ours, theirs._replace(rows=ours.rows, nesting=ours.nesting)]
