"""Reads lists, arrays, tensors and ragged batches as float64, and keeps what float64 can't hold."""

from __future__ import annotations

import bisect
import itertools
import operator
from collections.abc import Mapping, Sequence
from fractions import Fraction
from numbers import Integral, Real
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from .._base.libraries import is_instance
from .._base.text import printable, quoted, shown
from .._errors import FormatError, WrongTypeError
from .._frameworks.walk import as_tensor
from .._tensor.base import Tensor, require_readable
from .._tensor.numbers import Array, has_numbers, numbers

MAX_DEPTH = 32
#: From here on, float64 has no room for every integer.
_EXACT_BELOW = 2.0**53

#: A shape, or for a ragged batch the outline of each of its parts.
Outline: TypeAlias = "tuple[int, ...] | list[Outline]"


class Batch(NamedTuple):
    """Numbers in order, and the length of each innermost row."""

    values: Array
    rows: list[int]
    outline: Outline
    #: The index of its first None, which stands in `values` as NaN.
    first_none: int | None
    #: The dtype of each array in it. A list has none.
    dtypes: list[str]
    #: The true value at each index where `values` has had to round it.
    exact: dict[int, int | Fraction]

    @property
    def shape(self) -> tuple[int, ...] | None:
        """Its shape, if it was given as one array or as a list that is not ragged."""
        return self.outline if isinstance(self.outline, tuple) else None

    def position(self, index: int) -> list[int]:
        """A flat index as one index for each of three or more axes, or else as a row and a column."""
        if self.shape is not None and len(self.shape) > 2:
            return [int(each) for each in np.unravel_index(index, self.shape)]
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
    stored = numbers(tensor.dtype, tensor.read(0, tensor.nbytes))
    values, exact = stored.astype(np.float64, copy=False), {}
    if tensor.dtype in ("I64", "U64"):
        large = np.flatnonzero(np.abs(values) >= _EXACT_BELOW)
        pairs = zip(large.tolist(), stored[large].tolist(), strict=True)
        exact = {index: value for index, value in pairs if value != float(value)}
    width = tensor.shape[-1] if tensor.shape else 1
    rows = [width] * (len(values) // width if width else 1)
    return Batch(values, rows, tuple(tensor.shape), None, [tensor.dtype], exact)


def _is_number(kind: type) -> bool:
    return kind is type(None) or (kind is not bool and issubclass(kind, Real))


def _exactly(number: Any) -> int | Fraction | None:
    """The value of an integer, a fraction or a long double, if float64 would round it."""
    if isinstance(number, Integral):
        value: int | Fraction = int(number)
    elif isinstance(number, Fraction) or (isinstance(number, np.longdouble) and np.isfinite(number)):
        value = Fraction(*number.as_integer_ratio())
    else:
        return None
    return None if value == float(value) else value


def _of_numbers(row: Sequence[Any], kinds: set[type], side: str) -> Batch:
    try:
        candidates = enumerate(map(_exactly, () if kinds <= {float} else row))
        exact = {index: value for index, value in candidates if value is not None}
        values = np.array(row, np.float64)
    except OverflowError:
        raise FormatError(f"{side} holds an integer too large for float64. Check the values.") from None
    return Batch(values, [len(row)], (len(row),), row.index(None) if type(None) in kinds else None, [], exact)


def _joined(parts: list[Batch]) -> Batch:
    starts = itertools.accumulate((len(part.values) for part in parts), initial=0)
    placed = list(zip(starts, parts, strict=False))
    inner = parts[0].shape if all(part.shape == parts[0].shape for part in parts) else None
    return Batch(
        np.concatenate([part.values for part in parts]),
        [len(parts)] if inner == () else [row for part in parts for row in part.rows],
        [part.outline for part in parts] if inner is None else (len(parts), *inner),
        next((start + part.first_none for start, part in placed if part.first_none is not None), None),
        [dtype for part in parts for dtype in part.dtypes],
        {start + index: value for start, part in placed for index, value in part.exact.items()},
    )


def read_batch(value: Any, side: str, depth: int = 0) -> Batch:
    if isinstance(value, Batch):
        return value
    if is_instance(value, "pandas", "DataFrame") and value.dtypes.nunique() > 1:
        value = value.astype(object)  # One common dtype would round the large integers.
    if hasattr(value, "to_numpy"):  # Tinker's TensorData, and pandas.
        value = value.to_numpy()
    if isinstance(value, np.ndarray) and value.dtype == object:
        value = value.tolist()
    if _is_number(type(value)):
        return read_batch([value], side, depth)._replace(outline=())
    if isinstance(value, Tensor):
        return _of_tensor(value, side)
    if not isinstance(value, list | tuple):
        tensor = None if isinstance(value, bytes) else as_tensor(side, value)
        if tensor is None:
            raise WrongTypeError(f"{side} holds {shown(value)}. Give numbers: lists, arrays or tensors.")
        return _of_tensor(tensor, side)
    kinds = set(map(type, value))
    if all(map(_is_number, kinds)):
        return _of_numbers(value, kinds, side)
    if depth == MAX_DEPTH:
        raise FormatError(f"{side} is nested more than {MAX_DEPTH} levels deep. Give rows of numbers.")
    return _joined([read_batch(part, side, depth + 1) for part in value])


def _unwrapped(outline: Outline) -> Outline:
    """The outline without the batches of one around it."""
    if isinstance(outline, list):
        return _unwrapped(outline[0]) if len(outline) == 1 else outline
    return tuple(itertools.dropwhile(lambda size: size == 1, outline))


def _levels(outline: Outline) -> int:
    return len(outline) if isinstance(outline, tuple) else 1 + max(map(_levels, outline))


def _described(batch: Batch) -> str:
    return f"{len(batch.rows):,} ragged rows" if batch.shape is None else str(list(batch.shape))


def _group_rows_differently(first: Batch, other: Batch) -> bool:
    """Whether the same rows form other groups. Axes that one side has merely merged are no conflict."""
    if first.shape is not None and other.shape is not None:
        ours, theirs = ({1, *itertools.accumulate(each, operator.mul)} for each in (first.shape, other.shape))
        return not (ours <= theirs or theirs <= ours)
    outlines = _unwrapped(first.outline), _unwrapped(other.outline)
    return min(map(_levels, outlines)) > 2 and outlines[0] != outlines[1]


def _dtypes_differ(first: Batch, other: Batch) -> bool:
    both = bool(first.dtypes and other.dtypes)
    return both and first.dtypes != other.dtypes and len({*first.dtypes, *other.dtypes}) > 1


def stored_alike(first: Batch, other: Batch) -> bool:
    """Whether the dtypes and the shapes are the same, as far as both sides have them."""
    is_ragged = first.shape is None or other.shape is None
    same_shape = is_ragged or _unwrapped(first.outline) == _unwrapped(other.outline)
    return same_shape and not _dtypes_differ(first, other)


def differences_of_form(first: Batch, other: Batch) -> list[str]:
    """What sets two batches apart even if their values are equal."""
    notes = []
    if _unwrapped(first.outline) != _unwrapped(other.outline):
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


def _check_aligned(batches: Mapping[str, Batch]) -> None:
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
        if len(first.values) and _group_rows_differently(first, other):
            raise FormatError(
                f"The shapes differ: {name} has {_described(first)} and {other_name} has "
                f"{_described(other)}, grouped in another way. Give both in one layout."
            )


def read_aligned(**sides: Any) -> list[Batch]:
    """Read batches that must have the same rows. One flat row also lines up with any rows."""
    batches = {name: read_batch(value, name) for name, value in sides.items()}
    _check_aligned(batches)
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


def read_named(pairs: Mapping[str, tuple[Any, Any]]) -> tuple[dict[str, list[Batch]], list[Batch]]:
    """The reference and the actual batch of each name that has values, and of all names together."""
    if len(pairs) == 1:
        ((name, (reference, actual)),) = pairs.items()
        only = read_aligned(reference=reference, actual=actual)
        return {name: only}, only
    named = {}
    for name, (reference, actual) in pairs.items():
        try:
            sides = {"reference": read_batch(reference, "reference"), "actual": read_batch(actual, "actual")}
            if any(len(batch.values) for batch in sides.values()):
                named[name] = read_aligned(**sides)
        except FormatError as error:
            raise FormatError(f"In {quoted(name)}: {error} Or pick what to compare with --key.") from None
    ours, theirs = (read_batch([pair[side] for pair in named.values()], "") for side in (0, 1))
    # The pairs line up one by one, so the reference's rows can number the positions of both sides.
    return named, [ours, theirs._replace(rows=ours.rows, outline=ours.outline)]
