"""Finds the plain values that only describe a quantised format which the other side doesn't use."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from ..sides import Side
from .formats.torchao_settings import CONTEXT, settled
from .layout import Layout, Quantized, Shape
from .table import quantized_weights


def _storage(side: Side, weight: Quantized) -> tuple[tuple[str, Shape], ...]:
    """The dtype and shape of the codes and the scales."""
    return tuple((entry.dtype, entry.shape) for entry in map(side.entry, weight.parts[:2]))


def _settled(
    side: Side, weights: Mapping[str, Quantized], other: Side, others: Mapping[str, Quantized]
) -> Iterator[str]:
    stored = {_storage(other, weight) for weight in others.values()}
    for name, weight in weights.items():
        # Between weights that are stored alike, a setting may be the only difference, so it is compared.
        if isinstance(weight, Layout) and _storage(side, weight) not in stored:
            yield from settled(side, weight, other.entry(name).dtype if name in other.names else None)


def format_settings(expected: Side, actual: Side) -> set[str]:
    """Their weights have findings already, whose verdict covers these values."""
    ours, theirs = ({name for name in side.manifest.extras if CONTEXT in name} for side in (expected, actual))
    if not (ours or theirs):
        return set()
    old, new = quantized_weights(expected), quantized_weights(actual)
    still_open = ours.difference(_settled(expected, old, actual, new))
    still_open |= theirs.difference(_settled(actual, new, expected, old))
    return (ours | theirs) - still_open
