"""Finds the rows of a batch that are furthest apart."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from .._base.parsing import JsonObject
from .._tensor.numbers import Array
from .pair import AlignedBatches

HOW_MANY = 5
_TOTALS = np.dtype([("row", "i8"), ("count", "i8"), ("absolute", "f8"), ("signed", "f8"), ("most", "f8")])


def _row_totals(pair: AlignedBatches, unit: float) -> Iterator[Array]:
    """The totals of whole rows, in order. A chunk's last row is held back, since it may go on."""
    held = np.zeros(0, _TOTALS)
    for chunk in pair.finite_chunks():
        rows, signed = pair.rows_of(chunk.indices), chunk.difference / unit
        starts = np.flatnonzero(np.diff(rows, prepend=-1))
        totals = np.empty(len(starts), _TOTALS)
        totals["row"], totals["count"] = rows[starts], np.diff(starts, append=len(rows))
        totals["absolute"] = np.add.reduceat(np.abs(signed), starts)
        totals["signed"] = np.add.reduceat(signed, starts)
        totals["most"] = np.maximum.reduceat(np.abs(chunk.difference), starts)
        if len(held) and held["row"][0] == rows[0]:
            for name in ("count", "absolute", "signed"):
                totals[name][0] += held[name][0]
            totals["most"][0] = max(totals["most"][0], held["most"][0])
        else:
            yield held
        yield totals[:-1]
        held = totals[-1:].copy()
    yield held


def worst_sequences(pair: AlignedBatches, largest: float) -> list[JsonObject]:
    """The rows with the largest mean absolute error. Sums are in units of `largest`, so none overflows."""
    worst = np.zeros(0, _TOTALS)
    for totals in _row_totals(pair, largest) if largest else ():
        worst = np.concatenate([worst, totals[totals["most"] > 0]])
        worst = worst[np.argsort(-worst["absolute"] / worst["count"], kind="stable")[:HOW_MANY]]
    return [
        {
            "row": row,
            "count": count,
            "mean_abs": largest * (absolute / count),
            "mean_signed": largest * (signed / count),
            "max_abs": most,
        }
        for row, count, absolute, signed, most in worst.tolist()
    ]
