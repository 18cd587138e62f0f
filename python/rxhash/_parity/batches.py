"""Reads lists, arrays, tensors and ragged batches as float64, and keeps what float64 can't hold."""

from __future__ import annotations

import array
import bisect
import itertools
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from numbers import Integral, Real
from typing import Any, NamedTuple, TypeAlias, cast

import numpy as np

from .._base.dtypes import BITS
from .._base.libraries import is_instance
from .._base.text import shown
from .._errors import FormatError, WrongTypeError
from .._frameworks.walk import as_tensor
from .._tensor.base import BytesTensor, Tensor, require_readable
from .._tensor.numbers import Array, elements, has_numbers, numbers

# A flat run of numbers that stay as they are stored, and become float64 a chunk at a time.

#: How many numbers are worked on at once.
CHUNK = 1 << 17
#: Parts with fewer numbers than this are joined, since each further read would cost more than they do.
_SMALL = 1 << 12
#: How many small arrays are held at once while they are joined.
_GROUP = 1 << 10
#: A view takes about this many bytes, so a copy of fewer is the smaller of the two.
_VIEW_BYTES = 256

_Part: TypeAlias = "Array | Tensor | _Rows | Spread"


def _count(part: _Part) -> int:
    return 8 * part.nbytes // BITS[part.dtype] if isinstance(part, Tensor) else len(part)


def _rereadable(tensor: Tensor) -> Tensor:
    """The tensor, or a copy of its bytes if each read would fetch them anew."""
    if tensor.nbytes and tensor.span(0, tensor.nbytes) is not None:
        return tensor
    return BytesTensor(tensor.name, tensor.dtype, tensor.shape, tensor.read(0, tensor.nbytes), False)


def _read(part: _Part, start: int, stop: int) -> Array:
    if isinstance(part, Tensor):
        return elements(part, start, stop).astype(np.float64, copy=False)
    return part.read(start, stop) if isinstance(part, _Rows | Spread) else part[start:stop]


def _joining_key(part: _Part) -> str | None:
    """Neighbours with the same key are joined. A part with none stays where it is."""
    if _count(part) >= _SMALL:
        return None
    return part.dtype if isinstance(part, Tensor) else ""


def _joined_neighbours(run: Iterator[_Part], key: str | None) -> Iterator[_Part]:
    """Neighbours with one key. They are taken one by one, since a batch may have millions of rows."""
    head = list(itertools.islice(run, 2))
    parts = itertools.chain(head, run)
    if key is None or len(head) == 1:
        yield from parts
    elif key:
        yield _Rows(cast("Iterator[Tensor]", parts), key)
    else:
        while group := [_read(part, 0, _SMALL) for part in itertools.islice(parts, _GROUP)]:
            yield np.concatenate(group)


class _Rows:
    """Short tensors of one dtype. Each read converts many of them at once."""

    def __init__(self, tensors: Iterable[Tensor], dtype: str) -> None:
        self._dtype, self._starts = dtype, array.array("q", [0])
        self._views: list[bytes | memoryview] = []
        for tensor in tensors:
            view = tensor.read(0, tensor.nbytes)
            self._views.append(bytes(view) if tensor.nbytes < _VIEW_BYTES else view)
            self._starts.append(self._starts[-1] + _count(tensor))

    def __len__(self) -> int:
        return self._starts[-1]

    def read(self, start: int, stop: int) -> Array:
        first, last = bisect.bisect_right(self._starts, start) - 1, bisect.bisect_left(self._starts, stop)
        values = numbers(self._dtype, memoryview(b"".join(self._views[first:last])))
        return values[start - self._starts[first] : stop - self._starts[first]].astype(np.float64, copy=False)


class Spread:
    """A column's numbers, laid on the positions that a mask keeps, with zeros between them."""

    def __init__(self, column: Column, kept: Array) -> None:
        self._column, self._kept = column, kept
        counts = (int(np.count_nonzero(kept[at : at + CHUNK])) for at in range(0, len(kept), CHUNK))
        self._kept_before_chunk = list(itertools.accumulate(counts, initial=0))

    def __len__(self) -> int:
        return len(self._kept)

    def read(self, start: int, stop: int) -> Array:
        chunk, within = divmod(start, CHUNK)
        first = self._kept_before_chunk[chunk] + int(np.count_nonzero(self._kept[start - within : start]))
        values = np.zeros(len(kept := self._kept[start:stop]))
        if count := int(np.count_nonzero(kept)):
            values[kept] = self._column.read(first, first + count)
        return values


class Column:
    """Tensors and flat float64 arrays, end to end."""

    def __init__(self, parts: Iterable[_Part]) -> None:
        self.parts: list[_Part] = []
        for key, run in itertools.groupby(filter(_count, parts), _joining_key):
            self.parts += _joined_neighbours(run, key)
        self._starts = list(itertools.accumulate(map(_count, self.parts), initial=0))

    def __len__(self) -> int:
        return self._starts[-1]

    def read(self, start: int, stop: int) -> Array:
        first, last = bisect.bisect_right(self._starts, start) - 1, bisect.bisect_left(self._starts, stop)
        pieces = [
            _read(part, max(start - at, 0), stop - at)
            for part, at in zip(self.parts[first:last], self._starts[first:last], strict=False)
        ]
        return pieces[0] if len(pieces) == 1 else np.concatenate([np.empty(0), *pieces])

    def chunks(self) -> Iterator[tuple[int, Array]]:
        """Each chunk, after the index of its first number."""
        return ((start, self.read(start, start + CHUNK)) for start in range(0, len(self), CHUNK))


MAX_DEPTH = 32
#: float64 holds every integer below this, and only some of those above.
_EXACT_BELOW = 2.0**53

#: A shape, or for a ragged batch the nesting of each of its parts.
Nesting: TypeAlias = "tuple[int, ...] | list[Nesting]"


class OutputBatch(NamedTuple):
    """One side of a comparison: its numbers in one flat run, and how they were arranged."""

    column: Column
    #: The length of each innermost row.
    rows: list[int]
    nesting: Nesting
    #: The index of each None, which stands in `values` as NaN.
    nones: list[int]
    #: The dtype of each array in it. A list has none.
    dtypes: list[str]
    #: The true value at each index where `values` has had to round it.
    exact: dict[int, int | Fraction]
    #: The start and then the stop of each run of values that were given as integers or booleans.
    integer_runs: list[int]

    @property
    def values(self) -> Array:
        """All its numbers at once, which takes 8 bytes for each."""
        return self.column.read(0, len(self.column))

    @property
    def shape(self) -> tuple[int, ...] | None:
        """Its shape, if it was given as one array or as a list that is not ragged."""
        return self.nesting if isinstance(self.nesting, tuple) else None

    def value(self, index: int) -> int | Fraction | float:
        return self.exact.get(index, float(self.column.read(index, index + 1)[0]))

    def shown(self, index: int) -> str:
        """The value at an index, with no decimal point if it is whole."""
        return "None" if index in self.nones else str(self.value(index)).removesuffix(".0")

    def position(self, index: int) -> list[int]:
        """A flat index as one index for each of three or more axes, or else as a row and a column."""
        if self.shape is not None and len(self.shape) >= 2:
            return [int(each) for each in np.unravel_index(index, self.shape)]
        ends = np.cumsum(self.rows)
        row = int(np.searchsorted(ends, index, "right"))
        return [row, index - (int(ends[row]) - self.rows[row])]

    def like_input(self, values: Array) -> Array | list[Array]:
        if self.shape is not None:
            return values.reshape(self.shape)
        return np.split(values, list(itertools.accumulate(self.rows))[:-1])


def is_integer_dtype(dtype: str) -> bool:
    return dtype.startswith(("I", "U", "BOOL"))


def _of_tensor(tensor: Tensor, side: str) -> OutputBatch:
    require_readable([tensor])
    if not has_numbers(tensor.dtype) or tensor.dtype.startswith("C"):
        raise FormatError(f"{side} has the dtype {shown(tensor.dtype)}. Give real numbers.")
    column, exact = Column([tensor := _rereadable(tensor)]), dict[int, int | Fraction]()
    for start in range(0, len(column), CHUNK) if tensor.dtype in ("I64", "U64") else ():
        stored = elements(tensor, start, start + CHUNK)
        large = np.flatnonzero(np.abs(stored.astype(np.float64)) >= _EXACT_BELOW)
        pairs = zip(large.tolist(), stored[large].tolist(), strict=True)
        exact |= {start + index: value for index, value in pairs if value != float(value)}
    width = tensor.shape[-1] if tensor.shape else 1
    rows = [width] * (len(column) // width if width else 1)
    integer_runs = [0, len(column)] if is_integer_dtype(tensor.dtype) else []
    return OutputBatch(column, rows, tuple(tensor.shape), [], [tensor.dtype], exact, integer_runs)


def _is_number(kind: type) -> bool:
    return kind is type(None) or (kind is not bool and issubclass(kind, Real))


def _exactly(number: object) -> int | Fraction | None:
    """The value of an integer, a fraction or a long double, if float64 would round it."""
    if isinstance(number, Integral):
        value: int | Fraction = int(number)
    elif isinstance(number, Fraction) or (isinstance(number, np.longdouble) and np.isfinite(number)):
        value = Fraction(*number.as_integer_ratio())
    else:
        return None
    return None if value == float(value) else value


def _integer_runs(row: Sequence[object], kinds: set[type]) -> list[int]:
    integer_kinds = {kind for kind in kinds if issubclass(kind, Integral)}
    if not integer_kinds:
        return []
    if integer_kinds == kinds:
        return [0, len(row)]
    are_integers = [type(each) in integer_kinds for each in row]
    return np.flatnonzero(np.diff([False, *are_integers, False])).tolist()


def _of_numbers(row: Sequence[object], kinds: set[type], side: str) -> OutputBatch:
    try:
        values = np.array(row, np.float64)
        suspects: Iterable[int] = range(len(row))
        if kinds <= {int, float}:
            suspects = np.flatnonzero(np.abs(values) >= _EXACT_BELOW).tolist()
        exact = {index: value for index in suspects if (value := _exactly(row[index])) is not None}
    except OverflowError:
        raise FormatError(f"{side} holds an integer too large for float64. Check the values.") from None
    nones = [index for index, each in enumerate(row) if each is None] if type(None) in kinds else []
    return OutputBatch(Column([values]), [len(row)], (len(row),), nones, [], exact, _integer_runs(row, kinds))


def _of_rows(rows: Sequence[list[object]], kinds: set[type], side: str) -> OutputBatch:
    """Plain numbers, with no work for each row."""
    lengths = list(map(len, rows))
    shapes = {length: (length,) for length in set(lengths)}
    nesting: Nesting = (len(rows), lengths[0]) if len(shapes) == 1 else list(map(shapes.__getitem__, lengths))
    flat = _of_numbers(list(itertools.chain.from_iterable(rows)), kinds, side)
    return flat._replace(rows=lengths, nesting=nesting)


def _joined(parts: Iterable[OutputBatch]) -> OutputBatch:
    """The parts as one batch. Each is let go once it is read, since it is far larger than a short row."""
    nestings: list[Nesting] = []
    shapes: dict[tuple[int, ...], tuple[int, ...]] = {}
    rows: list[int] = []
    nones: list[int] = []
    dtypes: list[str] = []
    exact: dict[int, int | Fraction] = {}
    integer_runs: list[int] = []

    def pieces() -> Iterator[_Part]:
        start = 0
        for part in parts:
            shape = part.shape
            nestings.append(part.nesting if shape is None else shapes.setdefault(shape, shape))
            rows.extend(part.rows)
            nones.extend(start + index for index in part.nones)
            dtypes.extend(part.dtypes)
            exact.update((start + index, value) for index, value in part.exact.items())
            for bound in part.integer_runs:
                if integer_runs and integer_runs[-1] == start + bound:  # The last run goes on.
                    integer_runs.pop()
                else:
                    integer_runs.append(start + bound)
            start += len(part.column)
            yield from part.column.parts

    column = Column(pieces())
    inner = nestings[0]
    if isinstance(inner, list) or any(each != inner for each in nestings):
        return OutputBatch(column, rows, nestings, nones, dtypes, exact, integer_runs)
    return OutputBatch(
        column,
        rows if inner else [len(nestings)],
        (len(nestings), *inner),
        nones,
        dtypes,
        exact,
        integer_runs,
    )


def read_batch(value: Any, side: str, depth: int = 0, *, with_booleans: bool = False) -> OutputBatch:
    """Read whatever the user gave, which may be of any array library. Errors call it `side`."""
    if isinstance(value, OutputBatch):
        return value
    if is_instance(value, "pandas", "DataFrame") and value.dtypes.nunique() > 1:
        value = value.astype(object)  # One common dtype would round the large integers.
    if hasattr(value, "to_numpy"):  # Tinker's TensorData and pandas objects have this method.
        value = value.to_numpy()
    if isinstance(value, np.ndarray) and value.dtype == object:
        value = value.tolist()
    if _is_number(type(value)):
        return read_batch([value], side, depth)._replace(nesting=())
    if isinstance(value, Tensor):
        return _of_tensor(value, side)
    if not isinstance(value, list | tuple):
        tensor = None if isinstance(value, bytes) else as_tensor(side, value)
        if tensor is None:
            # Only its key could tell whether a text is a credential, and that is not known here.
            what = "text" if isinstance(value, str | bytes) else shown(value)
            raise WrongTypeError(f"{side} holds {what}. Give numbers: lists, arrays or tensors.")
        return _of_tensor(tensor, side)
    kinds = set(map(type, value))
    if all(map(_is_number, kinds - {bool, np.bool_} if with_booleans else kinds)):
        return _of_numbers(value, kinds, side)
    if (
        depth < MAX_DEPTH
        and kinds == {list}
        and (inner := set(map(type, itertools.chain.from_iterable(value)))) <= {int, float}
    ):
        return _of_rows(value, inner, side)
    if depth == MAX_DEPTH:
        raise FormatError(f"{side} is nested more than {MAX_DEPTH} levels deep. Give rows of numbers.")
    return _joined(read_batch(part, side, depth + 1, with_booleans=with_booleans) for part in value)
