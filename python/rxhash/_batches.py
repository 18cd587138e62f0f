"""Reads lists, arrays, tensors and ragged batches as float64."""

from __future__ import annotations

import bisect
import itertools
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from ._errors import FormatError, WrongTypeError
from ._sources.base import Tensor, require_readable
from ._sources.memory import as_tensor
from ._text import shown
from ._values import Array, has_numbers, numbers

MAX_DEPTH = 32


class Batch(NamedTuple):
    """Numbers in order, and the length of each innermost row."""

    values: Array
    rows: list[int]
    #: Its shape, if it was given as one array or as a list that is not ragged.
    shape: tuple[int, ...] | None
    #: The index of its first None, which stands in `values` as NaN.
    first_none: int | None

    def position(self, index: int) -> list[int]:
        """The row and the column of a flat index."""
        ends = list(itertools.accumulate(self.rows))
        row = bisect.bisect_right(ends, index)
        return [row, index - (ends[row] - self.rows[row])]

    def like_input(self, values: Array) -> Array | list[Array]:
        if self.shape is not None:
            return values.reshape(self.shape)
        return np.split(values, list(itertools.accumulate(self.rows))[:-1])


def _of_tensor(tensor: Tensor, side: str) -> Batch:
    require_readable([tensor])
    if not has_numbers(tensor.dtype) or tensor.dtype.startswith("C"):
        raise FormatError(f"{side} has the dtype {shown(tensor.dtype)}. Give real numbers.")
    values = numbers(tensor.dtype, tensor.read(0, tensor.nbytes)).astype(np.float64, copy=False)
    width = tensor.shape[-1] if tensor.shape else 1
    return Batch(values, [width] * (len(values) // width if width else 1), tensor.shape, None)


def _is_number(kind: type) -> bool:
    return kind is type(None) or (kind is not bool and issubclass(kind, Real))


def read_batch(value: Any, side: str, depth: int = 0) -> Batch:
    if hasattr(value, "to_numpy"):  # Tinker's TensorData, and pandas.
        value = value.to_numpy()
    if isinstance(value, np.ndarray) and value.dtype == object:
        value = value.tolist()
    if _is_number(type(value)):
        return read_batch([value], side, depth)._replace(shape=())
    if not isinstance(value, list | tuple):
        tensor = (
            value
            if isinstance(value, Tensor)
            else None
            if isinstance(value, bytes)
            else as_tensor(side, value)
        )
        if tensor is None:
            raise WrongTypeError(f"{side} holds {shown(value)}. Give numbers: lists, arrays or tensors.")
        return _of_tensor(tensor, side)
    kinds = set(map(type, value))
    if all(map(_is_number, kinds)):
        try:
            values = np.array(value, np.float64)
        except OverflowError:
            raise FormatError(f"{side} holds an integer too large for float64. Check the values.") from None
        return Batch(values, [len(value)], (len(value),), value.index(None) if type(None) in kinds else None)
    if depth == MAX_DEPTH:
        raise FormatError(f"{side} is nested more than {MAX_DEPTH} levels deep. Give rows of numbers.")
    parts = [read_batch(part, side, depth + 1) for part in value]
    starts = itertools.accumulate((len(part.values) for part in parts), initial=0)
    nones = [
        start + part.first_none
        for start, part in zip(starts, parts, strict=False)
        if part.first_none is not None
    ]
    inner = parts[0].shape if all(part.shape == parts[0].shape for part in parts) else None
    rows = [len(parts)] if inner == () else [row for part in parts for row in part.rows]
    shape = None if inner is None else (len(parts), *inner)
    return Batch(np.concatenate([part.values for part in parts]), rows, shape, nones[0] if nones else None)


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


def read_aligned(**sides: Any) -> list[Batch]:
    """Read batches that must have the same rows. One flat row also lines up with any rows."""
    batches = {name: read_batch(value, name) for name, value in sides.items()}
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
        if len(first.values) != len(other.values):
            raise _length_error("", names, (len(first.values), len(other.values)), has_none)
    for name, batch in batches.items():
        if not len(batch.values):
            raise FormatError(
                f"{name} is empty, and a check of nothing never passes. Give at least one value."
            )
        if batch.first_none is not None:
            raise FormatError(
                f"{name} has None at index {batch.first_none}. Drop that position on every side."
            )
    return list(batches.values())
