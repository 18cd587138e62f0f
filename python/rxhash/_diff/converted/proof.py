"""Decides whether a GGUF tensor is what a recipe makes of another tensor, and words the outcome."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import gguf
import numpy as np

from ..._tensor.base import Tensor
from ..._tensor.float_bits import words
from ..._tensor.numbers import Array, encoded
from ..findings import Statistics
from ..quantized.proof import BoundCheck
from ..sides import describe_cast, describe_dtype
from .bounds import BLOCK_TYPES, outside_the_bound
from .rows import PLAIN, RowRecipe, as_float32, pieces, row_count


class ConversionProof(NamedTuple):
    cause: str | None
    detail: str


def can_be_read(dtype: str) -> bool:
    """Whether the gguf package has the values of a type. It has no list of those, so one block is tried."""
    if dtype in PLAIN:
        return True
    try:
        _, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[dtype]]
        as_float32(np.zeros((1, size), np.uint8), dtype)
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
            return dtype in PLAIN and self._fits(recipe)
        return all(
            np.array_equal(gguf.quants.quantize(due.ravel(), gguf.GGMLQuantizationType.Q8_0), found.ravel())
            and np.isfinite(as_float32(found, dtype)).all()
            and np.isfinite(due).all()
            for _, due, found in pieces(self._source, self._target, recipe)
        )

    def _outside(self, due: Array, found: Array) -> Array:
        dtype = self._target.dtype
        if dtype in PLAIN:
            wanted = words(dtype, encoded(due, dtype)).reshape(due.shape)
            differs = wanted != found.view(wanted.dtype)
            if dtype == "F16":  # The converter lets a value overflow, which ruins the model.
                differs |= np.isinf(found.view("<f2")) & np.isfinite(due)
            return np.asarray(differs)
        width, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[dtype]]
        blocks = found.reshape(-1, size)
        values = as_float32(blocks, dtype)
        return outside_the_bound(due.reshape(-1, width), blocks, values, dtype, self._is_weighted)

    def _fits(self, recipe: RowRecipe) -> bool:
        return not any(
            self._outside(*piece[1:]).any() for piece in pieces(self._source, self._target, recipe)
        )

    def _ways(self, recipe: RowRecipe) -> Iterator[RowRecipe]:
        """llama-quantize reads a GGUF file, which may have had another dtype than the model."""
        yield recipe
        if self._target.dtype in BLOCK_TYPES:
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
        if self._target.dtype in PLAIN:
            for dtype in ("F16", "BF16"):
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
        state = "not what the converter makes" if self._target.dtype in PLAIN else "beyond the type's error"
        verb = "is" if count == 1 else "are"
        return f"{count:,} of {self._size(recipe):,} elements {verb} {state}, first at {self._index(first)}"

    def _count_outside(self, recipe: RowRecipe) -> tuple[int, int]:
        """How many elements fail, and the position of the first."""
        count = first = 0
        for position, due, found in pieces(self._source, self._target, recipe):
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
            for position, due, found in pieces(self._source, self._target, recipe):
                old, new = due.astype(float), as_float32(found, self._target.dtype).astype(float)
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
        if new not in PLAIN and new not in BLOCK_TYPES:
            return ConversionProof(
                None, f"{change}; rxhash has no bound for this type's error, so it is not proved"
            )
        steps = ", rows permuted" * recipe.permutations + ", plus 1" * recipe.ones
        with np.errstate(all="ignore"):  # Damaged scales may be NaN or infinite.
            if may_be_converted and self._is_exact(recipe):
                return ConversionProof("converted", change + steps)
            if new in BLOCK_TYPES and any(map(self._fits, self._ways(recipe))):
                return ConversionProof("quantized", change + steps)
            return ConversionProof(None, f"{change}; {self._fault(recipe)}")
