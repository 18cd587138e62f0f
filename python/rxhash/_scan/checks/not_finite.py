"""NaN and infinity. Both are faults, except in the few tensors that hold them by design."""

from __future__ import annotations

import re
from collections.abc import Iterator

from ..inventory import CountedTensor, Inventory
from ..problem import Problem
from .roles import COMPUTED_TABLE

_MASK = re.compile(r"(masks?|masked_bias|(attn|attention|logits)_bias|(attn|attention)\.bias)$")
#: Quantization observers, clamps and a trainer's best score all start at infinity.
_BOUND = re.compile(r"(^|[._])((min|max)(_vals?)?|best(_[a-z_]+)?|kth_value)$")
_LEARNT = re.compile(r"(weight|bias|exp_avg|exp_avg_sq|momentum_buffer)$")


def _excuse_for_nan(entry: CountedTensor) -> str:
    if entry.is_unsaved and not COMPUTED_TABLE.search(entry.name):
        return "in a non-persistent buffer, which may be scratch space"
    return ""


def _excuse_for_infinity(entry: CountedTensor) -> str:
    has_only_zeros_besides = 0 < entry.survey.zeros == entry.finite
    if _MASK.search(entry.name) or (has_only_zeros_besides and not _LEARNT.search(entry.name)):
        return "as in a mask"
    if _BOUND.search(entry.name):
        return "as in a bound that is not set"
    return _excuse_for_nan(entry)


def check(inventory: Inventory) -> Iterator[Problem]:
    for entry in inventory.entries:
        if entry.survey.nan:
            excuse = _excuse_for_nan(entry)
            yield Problem("nan", entry.name, detail=excuse, is_note=bool(excuse))
    for entry in inventory.entries:
        if entry.survey.infinite:
            excuse = _excuse_for_infinity(entry)
            yield Problem("inf", entry.name, detail=excuse, is_note=bool(excuse))
