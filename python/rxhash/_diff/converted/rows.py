"""Reads a tensor a few rows at a time, as the numbers that the converter would have before it."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

import numpy as np

from ..._tensor.base import Tensor
from ..._tensor.numbers import Array
from ..._tensor.views import cast_bytes
from .bounds import dequantized

#: About this many elements are looked at together, which keeps their arrays in the cache.
ELEMENTS = 1 << 16
PLAIN = ("F64", "F32", "F16", "BF16")
Shape: TypeAlias = tuple[int, ...]


class Run(NamedTuple):
    """Rows that follow each other in both tensors."""

    source_start: int
    target_start: int
    length: int


class Recipe(NamedTuple):
    """How the rows of a GGUF tensor, or some of them, come from one tensor of the model."""

    runs: tuple[Run, ...]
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


def row_bytes(tensor: Tensor, start: int, count: int) -> Array:
    size = tensor.nbytes // row_count(tensor.shape)
    return np.frombuffer(tensor.read(start * size, (start + count) * size), np.uint8).reshape(count, size)


def as_float32(rows: Array, dtype: str) -> Array:
    if dtype not in PLAIN:
        return dequantized(rows, dtype)
    data = rows if dtype == "F32" else cast_bytes(rows.reshape(-1).data, dtype, "F32")
    return np.frombuffer(data, "<f4").reshape(len(rows), -1)


def as_bytes(values: Array, dtype: str) -> Array:
    """The rows of bytes that float32 values become in a plain dtype."""
    flat = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
    data = flat if dtype == "F32" else cast_bytes(flat.data, "F32", dtype)
    return np.frombuffer(data, np.uint8).reshape(len(values), -1)


def _rounded(values: Array, dtype: str) -> Array:
    return as_float32(as_bytes(values, dtype), dtype)


def pieces(source: Tensor, target: Tensor, recipe: Recipe) -> Iterator[tuple[int, Array, Array]]:
    """Each is the position of an element of the target, the values due from there on, and the bytes found."""
    columns = math.prod(target.shape) // row_count(target.shape)
    step = max(ELEMENTS // (columns * recipe.head), 1) * recipe.head
    for run in recipe.runs:
        for done in range(0, run.length, step):
            count = min(step, run.length - done)
            values = as_float32(row_bytes(source, run.source_start + done, count), source.dtype)
            for _ in range(recipe.permutations):
                halves = values.reshape(-1, 2, recipe.head // 2, columns if len(source.shape) > 1 else 1)
                values = halves.swapaxes(1, 2).reshape(count, columns)
            for _ in range(recipe.ones):
                # The converter widens bf16 before it adds, but computes f16 as f16.
                values = _rounded(values + 1, "F16") if source.dtype == "F16" else values + 1
            if recipe.by_way_of:
                values = _rounded(values, recipe.by_way_of)
            start = run.target_start + done
            yield start * columns, values, row_bytes(target, start, count)
