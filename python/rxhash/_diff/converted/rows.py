"""Reads a tensor a few rows at a time, as the numbers that the converter would have before it."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

from ..._tensor.base import Tensor
from ..._tensor.numbers import Array, Matrix, numbers, rounded, row_ranges
from .bounds import dequantized

#: About this many elements are looked at together, which keeps their arrays in the cache.
ELEMENTS = 1 << 16
PLAIN = ("F64", "F32", "F16", "BF16")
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


def as_float32(rows: Array, dtype: str) -> Array:
    """The values of rows of bytes, in a plain dtype or one of ggml's block types."""
    if dtype not in PLAIN:
        return dequantized(rows, dtype)
    return numbers(dtype, rows.reshape(-1).data, "F32").reshape(len(rows), -1)


def pieces(source: Tensor, target: Tensor, recipe: RowRecipe) -> Iterator[tuple[int, Array, Array]]:
    """Each is the position of an element of the target, the values due from there on, and the bytes found."""
    ours = Matrix(source, row_count(source.shape))
    theirs = Matrix(target, row_count(target.shape))
    columns = math.prod(target.shape) // theirs.height
    for run in recipe.runs:
        for first, last in row_ranges(0, run.length, columns, ELEMENTS, together=recipe.head):
            values = as_float32(ours.bytes(run.source_start + first, run.source_start + last), source.dtype)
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
