"""The actual tensor is the expected bytes, read as another dtype or with other strides."""

from __future__ import annotations

from ..._base.dtypes import BITS
from ..._tensor.views import Outline, Permuted, Strided
from .. import contents
from ..sides import describe_change
from . import axes
from .examination import ExaminedPair, Explanation
from .reshaped import has_same_bytes
from .zeroed import is_zero


def explain(pair: ExaminedPair) -> Explanation | None:
    old, new = pair.ours.entry, pair.theirs.entry
    # Zeros are the same bytes in every dtype, so they show nothing.
    if old.dtype != new.dtype and old.nbytes == new.nbytes > 0 and has_same_bytes(pair):
        if is_zero(pair.readable_first[0], pair.shared):
            return None
        return Explanation(f"{describe_change(old, new)}, the same bytes", cause="reinterpreted")
    return _with_other_strides(pair) if len(old.shape) > 1 and old.shape == new.shape else None


def _with_other_strides(pair: ExaminedPair) -> Explanation | None:
    theirs = pair.theirs.data
    if theirs is None or (source := axes.source_of(pair)) is None:
        return None
    width = BITS[source.dtype] // 8
    if source.read(0, width) != theirs.read(0, width):  # No strides move the first element.
        return None
    # The second element of one comes from the start of the second slice of the other.
    step = source.nbytes // source.shape[0]
    if min(source.shape) > 1 and not any(
        source.read(old, old + width) == theirs.read(new, new + width)
        for old, new in ((step, width), (width, step))
    ):
        return None
    backward = tuple(reversed(range(len(source.shape))))
    outline = Outline(source.name, source.dtype, source.shape[::-1], source.nbytes)
    flat = Strided(source, outline, 0, [(source.nbytes // width, width), (width, 1)])
    for guess, detail in (
        (Permuted(flat, backward), "row-major bytes read as column-major"),
        (Permuted(source, backward), "column-major bytes read as row-major"),
    ):
        if contents.may_be_equal(guess, theirs) and contents.same_bytes(guess, theirs):
            return axes.explained(pair, "reinterpreted", detail) if axes.is_distinctive(theirs) else None
    return None
