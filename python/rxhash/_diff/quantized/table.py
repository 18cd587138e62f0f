"""The table of quantised formats, and the search for their weights among a side's names."""

from __future__ import annotations

from typing import Protocol

from ..sides import Side
from .formats import bitsandbytes, foreign, fp4, gpt_oss, packed_integers, scaled_bytes, torchao
from .layout import Quantized, Stored


class QuantizedFormat(Protocol):
    @property
    def SUFFIXES(self) -> tuple[str, ...]:
        """The endings of names that may belong to this format."""

    def recognize(self, side: Stored, stem: str, suffix: str) -> Quantized | None:
        """The weight that the tensor `stem + suffix` is a part of, if it is in this format."""


#: If two formats claim one weight, the earlier one has it.
FORMATS: tuple[QuantizedFormat, ...] = (
    bitsandbytes,
    scaled_bytes,
    fp4,
    gpt_oss,
    packed_integers,
    torchao,
    foreign,
)
_SUFFIXES = tuple(suffix for each in FORMATS for suffix in each.SUFFIXES)


def quantized_weights(side: Side) -> dict[str, Quantized]:
    """The side's quantised weights, by the names that they have when they are not quantised."""
    return weights_among(Stored.of(side))


def weights_among(side: Stored) -> dict[str, Quantized]:
    found: dict[str, Quantized] = {}
    names = [name for name in side.names if name.endswith(_SUFFIXES)]
    # Reordered groups change which scale a code has, so no format may read such a weight in its usual way.
    reordered = {name.removesuffix("_g_idx") for name in names if name.endswith("_g_idx")}
    for each in FORMATS:
        for suffix in each.SUFFIXES:
            for stem in (name.removesuffix(suffix) for name in names if name.endswith(suffix)):
                if (each is foreign or stem not in reordered) and (
                    weight := each.recognize(side, stem, suffix)
                ):
                    found.setdefault(weight.name, weight)
    return found
