"""Decides whether a GGUF tensor is what a recipe makes of another tensor, and words the outcome."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

import gguf
import numpy as np

from ..._tensor.base import Tensor
from ..._tensor.numbers import ROUNDINGS, Array, Matrix, encoded, numbers, rounded, row_ranges, words
from ..findings import Statistics
from ..quantized.proof import BoundCheck
from ..sides import describe_cast, describe_dtype

# Tests the blocks of ggml's quantised types against the values that they were made from.
#
# llama-quantize searches for each block's scale, so the scale can't be predicted. But it then gives every
# element the nearest code under that scale, and this can be tested whatever the search found.


class BlockType(NamedTuple):
    #: Which bytes of a block hold codes. The others hold scales.
    codes: slice
    #: How many values a code can have.
    levels: int
    #: The largest error, as a share of the block's largest element, without and with an importance matrix.
    share: float
    weighted_share: float
    #: In a block of 256, the largest second scale that a part of it can have.
    second_scale: int = 1
    #: Whether an importance matrix makes the writer fit the scale once more, after it has chosen the codes.
    is_refitted: bool = False
    has_minimum: bool = False


#: An importance matrix may let the writer clip an element away, or even to a small value of the other sign.
_CLIPPED = 1.25
_BLOCK_TYPES = {
    "Q8_0": BlockType(slice(2, 34), 255, 0.005, 0.005),
    "Q5_0": BlockType(slice(2, 22), 32, 0.07, 0.7, is_refitted=True),
    "Q5_1": BlockType(slice(4, 24), 32, 0.04, _CLIPPED, is_refitted=True, has_minimum=True),
    "Q4_0": BlockType(slice(2, 18), 16, 0.13, 0.7, is_refitted=True),
    "Q4_1": BlockType(slice(4, 20), 16, 0.07, _CLIPPED, is_refitted=True, has_minimum=True),
    "Q6_K": BlockType(slice(0, 192), 64, 0.08, _CLIPPED, 128),
    "Q5_K": BlockType(slice(16, 176), 32, 0.12, _CLIPPED, 64),
    "Q4_K": BlockType(slice(16, 144), 16, 0.2, _CLIPPED, 64),
    "Q3_K": BlockType(slice(0, 96), 8, 0.45, _CLIPPED, 32),
    "Q2_K": BlockType(slice(16, 80), 4, 0.7, _CLIPPED, 16),
    "IQ4_NL": BlockType(slice(2, 18), 16, 0.3, _CLIPPED),
    "IQ4_XS": BlockType(slice(8, 136), 16, 0.3, _CLIPPED, 32),
}
#: Some writers choose the codes before they round the scale to f16. That moves a value by this share of it.
_F16_ROUNDING = ROUNDINGS["F16"].relative
#: Half of f16's smallest step, which is the error of a scale that is too small for a normal f16.
_F16_FLOOR = ROUNDINGS["F16"].floor


def _dequantized(blocks: Array, dtype: str) -> Array:
    """The float32 values of rows of bytes."""
    # The package loops in Python over groups of rows, so it is given one long row.
    values = gguf.quants.dequantize(blocks.reshape(1, -1), gguf.GGMLQuantizationType[dtype])
    return np.asarray(values).reshape(len(blocks), -1)


def _ends(blocks: Array, dtype: str) -> tuple[Array, Array]:
    """For each element, the values that its first and its last code stand for."""
    ends, filled = [], blocks.copy()
    for byte in (0x81, 0x7F) if dtype == "Q8_0" else (0x00, 0xFF):  # Only Q8_0's codes are signed.
        filled[:, _BLOCK_TYPES[dtype].codes] = byte
        ends.append(_dequantized(filled, dtype))
    return ends[0], ends[1]


def _nearest(source: Array, first: Array, last: Array, dtype: str) -> Array:
    """For each element, the nearest value that a code can give it."""
    span, steps = last - first, _BLOCK_TYPES[dtype].levels - 1
    place = np.divide(source - first, span, out=np.zeros_like(span), where=span != 0).clip(0, 1)
    if not dtype.startswith("IQ4"):
        return np.asarray(first + np.rint(place * steps) / steps * span)
    table = np.array(gguf.quants.IQ4_NL.kvalues, np.float32)
    table = (table - table[0]) / (table[-1] - table[0])
    return np.asarray(first + table[np.searchsorted((table[1:] + table[:-1]) / 2, place)] * span)


def _is_one_sided(errors: Array, counts: Array | bool, slack: Array) -> Array:
    above, below = (np.all(each > slack, 1, keepdims=True, where=counts) for each in (errors, -errors))
    return np.asarray(above | below)


def _unlike_a_fit(source: Array, values: Array, slack: Array, has_minimum: bool) -> Array:
    """Codes that were chosen under another scale still keep the elements' order.

    And the stored scale is then a least-squares fit, which can't leave all errors on one side.
    """
    order = np.argsort(source, axis=1)
    ascending, found = (np.take_along_axis(each, order, 1) for each in (source, values))
    falls, steps = np.zeros(source.shape, bool), np.diff(found)
    np.put_along_axis(falls, order[:, 1:], (steps < 0) | ((steps > 0) & (np.diff(ascending) == 0)), 1)
    errors, is_set = source - values, values != 0
    falls |= _is_one_sided(errors * np.sign(values), is_set, slack) & is_set
    return np.asarray(falls | _is_one_sided(errors, True, slack) if has_minimum else falls)


def _outside_the_bound(source: Array, blocks: Array, values: Array, dtype: str, is_weighted: bool) -> Array:
    """For each element, whether llama-quantize can't have made its value. Each row is one block."""
    kind, (first, last) = _BLOCK_TYPES[dtype], _ends(blocks, dtype)
    error, largest = np.abs(source - values), np.abs(source).max(1, keepdims=True)
    most = 127 if dtype.startswith("IQ4") else kind.levels
    floor = np.float32(_F16_FLOOR * most * kind.second_scale)
    is_small = error <= kind.share * largest + floor
    if is_weighted:
        # A block whose scale was lost has one value in each group of 16, which no clipping explains.
        groups = values.reshape(len(values), -1, 16)
        has_scale = (groups != groups[..., :1]).any((1, 2))[:, None]
        has_scale |= largest <= 4 * floor  # A scale that small may round to zero.
        is_small |= has_scale & (error <= kind.weighted_share * largest + floor)
    nearest = _nearest(source, first, last, dtype)
    if dtype.endswith("_K"):  # These choose their codes under the scales as they are stored.
        slack = 2.0**-18 * (np.abs(first) + np.abs(last))
    else:
        size = np.maximum(np.abs(values), np.abs(nearest)) + 2 * kind.has_minimum * np.abs(first)
        slack = 2 * (_F16_ROUNDING * size + floor)
        slack += 2.0**-18 * largest
    if is_weighted and kind.is_refitted:
        return np.asarray(~is_small | _unlike_a_fit(source, values, slack, kind.has_minimum))
    is_nearest = error <= np.abs(source - nearest) + slack
    return np.asarray(~(is_small & is_nearest))


# Reads a tensor a few rows at a time, as the numbers that the converter would have before it.

#: About this many elements are looked at together, which keeps their arrays in the cache.
ELEMENTS = 1 << 16
_PLAIN = ("F64", "F32", "F16", "BF16")
Shape: TypeAlias = tuple[int, ...]


class RowRun(NamedTuple):
    """Rows that follow each other in both tensors."""

    source_start: int
    target_start: int
    length: int


class RowRecipe(NamedTuple):
    """How the rows of a GGUF tensor, or some of them, come from one tensor of the model."""

    runs: tuple[RowRun, ...]
    #: The rows of one attention head, or a bias's elements, and how many times its two halves are interleaved.
    head: int = 1
    permutations: int = 0
    #: How many times 1 is added.
    ones: int = 0
    #: The dtype of a GGUF file that lay between the model and llama-quantize, if that rounded anything.
    by_way_of: str = ""


def squeezed(shape: Shape) -> Shape:
    """llama-quantize drops leading axes of length 1."""
    return squeezed(shape[1:]) if len(shape) > 1 and shape[0] == 1 else shape


def row_count(shape: Shape) -> int:
    return math.prod(shape[:-1])


def _as_float32(rows: Array, dtype: str) -> Array:
    """The values of rows of bytes, in a plain dtype or one of ggml's block types."""
    if dtype not in _PLAIN:
        return _dequantized(rows, dtype)
    return numbers(dtype, rows.reshape(-1).data, "F32").reshape(len(rows), -1)


def _pieces(source: Tensor, target: Tensor, recipe: RowRecipe) -> Iterator[tuple[int, Array, Array]]:
    """Each is the position of an element of the target, the values due from there on, and the bytes found."""
    ours = Matrix(source, row_count(source.shape))
    theirs = Matrix(target, row_count(target.shape))
    columns = math.prod(target.shape) // theirs.height
    for run in recipe.runs:
        for first, last in row_ranges(0, run.length, columns, ELEMENTS, together=recipe.head):
            values = _as_float32(ours.bytes(run.source_start + first, run.source_start + last), source.dtype)
            for _ in range(recipe.permutations):
                halves = values.reshape(-1, 2, recipe.head // 2, columns if len(source.shape) > 1 else 1)
                values = halves.swapaxes(1, 2).reshape(last - first, columns)
            for _ in range(recipe.ones):
                # The converter widens bf16 before it adds, but computes f16 as f16.
                values = rounded(values + 1, "F16") if source.dtype == "F16" else values + 1
            if recipe.by_way_of:
                values = rounded(values, recipe.by_way_of)
            start = run.target_start + first
            yield start * columns, values, theirs.bytes(start, run.target_start + last)


class ConversionProof(NamedTuple):
    cause: str | None
    detail: str


def can_be_read(dtype: str) -> bool:
    """Whether the gguf package has the values of a type. It has no list of those, so one block is tried."""
    if dtype in _PLAIN:
        return True
    try:
        _, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[dtype]]
        _as_float32(np.zeros((1, size), np.uint8), dtype)
    except (KeyError, NotImplementedError):
        return False
    return True


class Proof:
    """Tests `target` against `source`. `is_weighted` says that an importance matrix was used."""

    def __init__(self, source: Tensor, target: Tensor, is_weighted: bool) -> None:
        self._source, self._target, self._is_weighted = source, target, is_weighted

    def _is_exact(self, recipe: RowRecipe) -> bool:
        """Whether it has the very bytes that the converter writes."""
        dtype = self._target.dtype
        if dtype != "Q8_0":
            return dtype in _PLAIN and self._fits(recipe)
        return all(
            np.array_equal(gguf.quants.quantize(due.ravel(), gguf.GGMLQuantizationType.Q8_0), found.ravel())
            and np.isfinite(_as_float32(found, dtype)).all()
            and np.isfinite(due).all()
            for _, due, found in _pieces(self._source, self._target, recipe)
        )

    def _outside(self, due: Array, found: Array) -> Array:
        dtype = self._target.dtype
        if dtype in _PLAIN:
            wanted = words(dtype, encoded(due, dtype)).reshape(due.shape)
            differs = wanted != found.view(wanted.dtype)
            if dtype == "F16":  # The converter lets a value overflow, which ruins the model.
                differs |= np.isinf(found.view("<f2")) & np.isfinite(due)
            return np.asarray(differs)
        width, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[dtype]]
        blocks = found.reshape(-1, size)
        values = _as_float32(blocks, dtype)
        return _outside_the_bound(due.reshape(-1, width), blocks, values, dtype, self._is_weighted)

    def _fits(self, recipe: RowRecipe) -> bool:
        return not any(
            self._outside(*piece[1:]).any() for piece in _pieces(self._source, self._target, recipe)
        )

    def _ways(self, recipe: RowRecipe) -> Iterator[RowRecipe]:
        """llama-quantize reads a GGUF file, which may have had another dtype than the model."""
        yield recipe
        if self._target.dtype in _BLOCK_TYPES:
            yield from (recipe._replace(by_way_of=d) for d in ("F16", "BF16") if d != self._source.dtype)

    def _mistakes(self, recipe: RowRecipe) -> Iterator[tuple[RowRecipe, str]]:
        if recipe.permutations:
            yield recipe._replace(permutations=0), "the rotary permutation of its rows is missing"
            yield recipe._replace(permutations=2), "the rotary permutation was applied twice"
        elif recipe.head > 1:
            yield recipe._replace(permutations=1), "it has Llama's rotary permutation, which is wrong here"
        if recipe.ones:
            yield recipe._replace(ones=0), "the 1 that Gemma's norms need was not added"
            yield recipe._replace(ones=2), "the 1 that Gemma's norms need was added twice"
        if self._target.dtype in _PLAIN:
            for dtype in (each for each in ("F16", "BF16") if each != self._target.dtype):
                text = (
                    f"it was rounded to {describe_dtype(dtype)} on the way; compare with the file in between"
                )
                yield recipe._replace(by_way_of=dtype), text

    def _index(self, position: int) -> list[int]:
        return list(map(int, np.unravel_index(position, self._target.shape)))

    def _size(self, recipe: RowRecipe) -> int:
        shape = self._target.shape
        return sum(run.length for run in recipe.runs) * math.prod(shape) // row_count(shape)

    def _fault(self, recipe: RowRecipe) -> str:
        for mistaken, text in self._mistakes(recipe):
            if any(map(self._fits, self._ways(mistaken))):
                return text
        count, first = min(map(self._count_outside, self._ways(recipe)))
        state = "not what the converter makes" if self._target.dtype in _PLAIN else "beyond the type's error"
        verb = "is" if count == 1 else "are"
        return f"{count:,} of {self._size(recipe):,} elements {verb} {state}, first at {self._index(first)}"

    def _count_outside(self, recipe: RowRecipe) -> tuple[int, int]:
        """How many elements fail, and the position of the first."""
        count = first = 0
        for position, due, found in _pieces(self._source, self._target, recipe):
            outside = self._outside(due, found)
            first = first if count else position + int(outside.argmax())
            count += int(np.count_nonzero(outside))
        return count, first

    def statistics(self, recipe: RowRecipe, is_reversed: bool) -> Statistics | None:
        """`is_reversed` says that the target is the expected side."""
        if not (can_be_read(self._source.dtype) and can_be_read(self._target.dtype)):
            return None
        outcome = BoundCheck()
        with np.errstate(all="ignore"):
            for position, due, found in _pieces(self._source, self._target, recipe):
                old, new = due.astype(float), _as_float32(found, self._target.dtype).astype(float)
                outcome.measure(position, *((new, old) if is_reversed else (old, new)), np.abs(new - old))
        worst = None if outcome.worst is None else self._index(outcome.worst)
        return outcome.statistics(self._size(recipe), worst) if outcome.differing else None

    def judge(self, recipe: RowRecipe, may_be_converted: bool = True) -> ConversionProof:
        old, new = self._source.dtype, self._target.dtype
        change = describe_dtype(old) if old == new else describe_cast(old, new)
        if not can_be_read(old):
            return ConversionProof(
                None, f"{change}; rxhash can't check a conversion from {describe_dtype(old)}"
            )
        if new not in _PLAIN and new not in _BLOCK_TYPES:
            return ConversionProof(
                None, f"{change}; rxhash has no bound for this type's error, so it is not proved"
            )
        steps = ", rows permuted" * recipe.permutations + ", plus 1" * recipe.ones
        with np.errstate(all="ignore"):  # Damaged scales may be NaN or infinite.
            if may_be_converted and self._is_exact(recipe):
                return ConversionProof("converted", change + steps)
            if new in _BLOCK_TYPES and any(map(self._fits, self._ways(recipe))):
                return ConversionProof("quantized", change + steps)
            return ConversionProof(None, f"{change}; {self._fault(recipe)}")
