"""The actual tensor is the expected one, with a padding before or after it on one axis.

A padding is zeros, one finite constant, copies of the last slice, or finite values that were drawn anew. One
that is nearly one of the first three, or nearly a repetition, may be damaged, so its finding says
which part is equal, and has no cause.
"""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np

from ..._base.dtypes import BITS
from ..._tensor.base import Tensor
from ..._tensor.float_bits import magnitudes, summarize, words
from ..._tensor.rearranged import ZEROS, Rearranged
from ..._tensor.views import part_of
from .. import contents
from . import axes
from .casts import MANTISSA_BITS
from .examination import ExaminedPair, Explanation


def explain(pair: ExaminedPair) -> Explanation | None:
    old, new = pair.ours.entry.shape, pair.theirs.entry.shape
    grown = axes.resized_axes(pair)
    if len(grown) != 1 or not old[grown[0]] < new[grown[0]] <= axes.MAX_SLICES:
        return None
    axis, source, theirs = grown[0], axes.source_of(pair), pair.theirs.data
    length, added = old[axis], new[axis] - old[axis]
    for start, where in ((0, "end"), (added, "start")):
        place = f"{added:,} added at the {where} of axis {axis}"
        if theirs is not None:
            kept = part_of(theirs, theirs.name, axis, start, length)
            is_kept = contents.same_bytes(source, kept) if source else pair.confirms(kept, pair.ours)
            if is_kept and axes.is_distinctive(kept):
                padding = part_of(theirs, theirs.name, axis, 0 if start else length, added)
                if filling := _filling(padding, kept, axis):
                    return axes.explained(pair, "padded", f"{place}, {filling}")
                return axes.explained(pair, None, f"equal but for {place}, which is an uneven padding")
        elif source is not None:
            index = np.pad(np.arange(length), (start, added - start), constant_values=ZEROS)
            guess = Rearranged(source, axis, index)
            if pair.confirms(guess, pair.theirs, is_likely=not start) and axes.is_distinctive(source):
                return axes.explained(pair, "padded", f"{place}, all zeros")
    return None


def _filling(padding: Tensor, kept: Tensor, axis: int) -> str | None:
    if contents.is_zero(padding) or _is_signed_zeros(padding):
        return "all zeros"
    if math.prod(padding.shape) < axes.LEAST_ELEMENTS:
        return None
    if contents.is_constant(padding):
        is_finite = summarize(padding.dtype, padding.read(0, BITS[padding.dtype] // 8)).flaw is None
        return "all one value" if is_finite else None
    copies = Rearranged(kept, axis, np.full(padding.shape[axis], kept.shape[axis] - 1))
    if contents.same_bytes(copies, padding):
        return "copies of the last"
    repeats = Rearranged(kept, axis, np.arange(padding.shape[axis]) % kept.shape[axis])
    return "all new values" if _is_drawn(padding, (copies, repeats)) else None


def _is_signed_zeros(padding: Tensor) -> bool:
    """Values that were multiplied by zero, as a mask does it, keep their signs."""
    dtype = padding.dtype
    return dtype in MANTISSA_BITS and not any(
        magnitudes(dtype, words(dtype, padding.read(*piece))).any()
        for piece in contents.pieces(0, padding.nbytes, unit=8)
    )


def _is_drawn(padding: Tensor, patterns: Iterable[Tensor]) -> bool:
    """Whether its values are finite, varied and unlike each pattern, as are the rows that a resized embedding gets."""
    width = max(BITS.get(padding.dtype, 8) // 8, 1)
    own, *others = (np.frombuffer(contents.head(each, 4096), f"V{width}") for each in (padding, *patterns))
    if len(np.unique(own)) < axes.LEAST_ELEMENTS or any(np.mean(own == each) > 0.5 for each in others):
        return False
    pieces = contents.pieces(0, padding.nbytes, unit=width)
    return not any(summarize(padding.dtype, padding.read(*piece)).flaw for piece in pieces)
