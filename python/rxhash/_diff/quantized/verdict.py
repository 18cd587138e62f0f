"""Decides whether two forms of one weight agree, and words the outcome. Importing this module loads NumPy."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from ..findings import Statistics
from ..sides import Side, are_equal, describe_dtype
from .faults import scale_fault
from .layout import NEEDS_BYTES, PLAIN, Layout, Quantized, Shape, Unknown
from .proof import BoundCheck, Weight, examine
from .reading import PlainWeight, QuantizedWeight


class QuantizationProof(NamedTuple):
    is_proved: bool
    detail: str
    statistics: Statistics | None = None


def _turned(shape: Shape, is_transposed: bool) -> Shape:
    return (*shape[:-2], shape[-1], shape[-2]) if is_transposed else shape


def _label(side: Side, form: Layout | str) -> str:
    if isinstance(form, str):
        return describe_dtype(side.entry(form).dtype)
    if form.code_type == "F4":
        return form.label
    block, shape = form.block, form.shape
    if block == shape:
        return f"{form.label} per tensor"
    if math.prod(block[:-1]) > 1:
        return f"{form.label} per {'x'.join(map(str, block[-2:]))} block"
    return f"{form.label} per channel" if block[-1] == shape[-1] else f"{form.label} per {block[-1]}"


def _obstacle(sides: list[tuple[Side, Layout | str]]) -> str | None:
    """Why the two forms can't be compared element by element."""
    shapes = []
    for which, (side, form) in zip(("expected", "actual"), sides, strict=True):
        if isinstance(form, str) and side.entry(form).dtype not in PLAIN:
            return f"the {which} side has no scale for its codes"
        if any(side.tensor(name).data is None for name in ([form] if isinstance(form, str) else form.parts)):
            return NEEDS_BYTES
        shapes.append(
            side.entry(form).shape if isinstance(form, str) else _turned(form.shape, form.is_transposed)
        )
    if shapes[0] != shapes[1]:
        return f"the weight's shape went from {list(shapes[0])} to {list(shapes[1])}"
    if len({form.is_transposed for _, form in sides if isinstance(form, Layout)}) > 1:
        return "the two are quantised along different axes, which rxhash can't compare"
    return None


def _fault(ours: Weight, theirs: Weight, outcome: BoundCheck, first: list[int], has_same_codes: bool) -> str:
    if not outcome.outside and not has_same_codes:
        return "a scale is far too large for its elements, so the codes have lost them"
    weight, other = (theirs, ours) if isinstance(theirs, QuantizedWeight) else (ours, theirs)
    # One element that is off says more about that element than about the scale of its block.
    suspects_scale = outcome.outside > max(1, outcome.clipped)
    if suspects_scale and isinstance(weight, QuantizedWeight) and (fault := scale_fault(weight, other)):
        return fault
    if has_same_codes:
        return "the scale changed but the codes did not, so one of them is stale"
    count = f"{outcome.outside:,} of {math.prod(ours.shape):,} elements"
    verb = "is" if outcome.outside == 1 else "are"
    state = "clipped at the last code" if outcome.clipped == outcome.outside else "beyond the format's error"
    return f"{count} {verb} {state}, first at {first}"


def prove(expected: Side, old: Quantized | str, actual: Side, new: Quantized | str) -> QuantizationProof:
    """Each form is a quantised weight, or the name of a plain tensor."""
    if isinstance(old, Unknown):
        return QuantizationProof(False, old.reason)
    if isinstance(new, Unknown):
        return QuantizationProof(False, new.reason)
    sides = [(expected, old), (actual, new)]
    change = f"{_label(expected, old)} to {_label(actual, new)}"
    if obstacle := _obstacle(sides):
        return QuantizationProof(False, f"{change}; {obstacle}")
    is_transposed = any(isinstance(form, Layout) and form.is_transposed for form in (old, new))
    ours, theirs = (
        PlainWeight(side.data[side.names[form]], is_transposed)
        if isinstance(form, str)
        else QuantizedWeight(side, form)
        for side, form in sides
    )

    def index_of(position: int) -> list[int]:
        return list(_turned(tuple(map(int, np.unravel_index(position, ours.shape))), is_transposed))

    # Scales of zero, infinity or NaN are data like any other here, and end as elements that are out of bound.
    with np.errstate(all="ignore"):
        outcome = examine(ours, theirs)
        worst = None if outcome.worst is None else index_of(outcome.worst)
        statistics = outcome.statistics(math.prod(ours.shape), worst)
        has_same_codes = (
            isinstance(old, Layout)
            and isinstance(new, Layout)
            and bool(are_equal(expected, old.codes, actual, new.codes))
        )
        if outcome.is_proved and not (has_same_codes and outcome.differing):
            return QuantizationProof(True, change, statistics)
        fault = _fault(ours, theirs, outcome, index_of(outcome.first_outside), has_same_codes)
    return QuantizationProof(False, f"{change}; {fault}", statistics)
