"""NaN and infinity among the scales of a GGUF file's quantised blocks. The rest of a block is integers."""

from __future__ import annotations

from collections.abc import Iterator

from ... import _native
from ..._hashing.statistics import ValueCounts
from ..._hashing.workers import Workers
from ..._tensor.base import Tensor
from ..inventory import Inventory
from ..problem import Problem

#: For each ggml type, the length of a block, and the offsets of its float16 scale and minimum.
LAYOUTS: dict[str, tuple[int, tuple[int, ...]]] = {
    "Q4_0": (18, (0,)),
    "Q4_1": (20, (0, 2)),
    "Q5_0": (22, (0,)),
    "Q5_1": (24, (0, 2)),
    "Q8_0": (34, (0,)),
    "Q2_K": (84, (80, 82)),
    "Q3_K": (110, (108,)),
    "Q4_K": (144, (0, 2)),
    "Q5_K": (176, (0, 2)),
    "Q6_K": (210, (208,)),
    "IQ1_S": (50, (0,)),
    "IQ2_XXS": (66, (0,)),
    "IQ2_XS": (74, (0,)),
    "IQ2_S": (82, (0,)),
    "IQ3_XXS": (98, (0,)),
    "IQ3_S": (110, (0,)),
    "IQ4_NL": (18, (0,)),
    "IQ4_XS": (136, (0,)),
    "TQ1_0": (54, (52,)),
    "TQ2_0": (66, (64,)),
}
_BLOCKS_AT_ONCE = 1 << 15


def _survey_scales(tensor: Tensor, workers: Workers) -> ValueCounts:
    length, offsets = LAYOUTS[tensor.dtype]
    whole, step = ValueCounts(), length * _BLOCKS_AT_ONCE
    for start in range(0, tensor.nbytes, step):
        blocks = bytes(tensor.read(start, min(start + step, tensor.nbytes)))
        scales = bytearray(2 * (len(blocks) // length))
        for offset in offsets:
            scales[0::2], scales[1::2] = blocks[offset::length], blocks[offset + 1 :: length]
            whole = whole.plus(ValueCounts._make(_native.survey([(bytes(scales), "F16")], (1, None))[0]))
        workers.advance(len(blocks))
    return whole


def check(inventory: Inventory) -> Iterator[Problem]:
    inventory.workers.expect(sum(tensor.nbytes for tensor in inventory.quantized))
    for tensor in inventory.quantized:
        found = _survey_scales(tensor, inventory.workers)
        for kind, count in (("nan", found.nan), ("inf", found.infinite)):
            if count:
                yield Problem(kind, tensor.name, detail="in the scales of its blocks")
