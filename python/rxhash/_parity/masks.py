"""Reads a mask, which says which positions of a batch count, and fits batches to it."""

from __future__ import annotations

import itertools
from typing import NamedTuple

import numpy as np

from .._errors import FormatError
from .._tensor.numbers import Array
from .alignment import described, read_aligned, same_shape
from .batches import OutputBatch, read_batch
from .column import Column, Spread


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


def read_masked(mask: Mask, **sides: object) -> list[OutputBatch]:
    """Read batches that line up with a mask. One has its shape, and another may lack the padding."""
    batches = {name: read_batch(value, name) for name, value in sides.items()}
    unfit = [name for name, batch in batches.items() if not same_shape(batch, mask.batch)]
    if len(unfit) == len(batches):
        shapes = " and ".join(f"{name} has {described(batch)}" for name, batch in batches.items())
        hint = (
            " If these are logprobs of each next token, drop the first entry of each row of the mask."
            if any(_is_one_longer(mask, batch) for batch in batches.values())
            else ""
        )
        raise FormatError(
            f"The shapes differ: mask has {described(mask.batch)}, while {shapes}. Give a mask with one "
            f"entry for each value, in the same rows.{hint}"
        )
    for name in unfit:
        if len(batches[name].column) != len(mask.kept):
            if not _has_only_kept(batches[name], mask):
                raise FormatError(
                    f"The shapes differ: {name} has {described(batches[name])}, and mask has "
                    f"{described(mask.batch)} and keeps {np.count_nonzero(mask.kept):,}."
                    f"{_first_unfit_row(batches[name], mask)} In each row, give "
                    "a value for every position, or for just those that the mask keeps."
                )
            batches[name] = _padded(batches[name], mask)
    counted = {
        name: batch._replace(nones=[index for index in batch.nones if mask.kept[index]])
        for name, batch in batches.items()
    }
    return read_aligned(**counted)
