"""Tries the causes of the table on each pair that differs. Importing this module loads NumPy."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterator

from ..pairing.pairs import Pair
from ..sides import Side
from .examination import Examination, ExaminedPair, Explanation
from .not_finite import find_not_finite
from .table import CAUSES, Cause

_EXPLAINERS: list[tuple[Cause, Callable[[ExaminedPair], Explanation | None]]] = [
    (cause, importlib.import_module(f".{cause.module}", __package__).explain) for cause in CAUSES
]


def _first_causes(shared: Examination, differing: list[Pair]) -> Iterator[tuple[Pair, Cause, Explanation]]:
    for names in differing:
        pair = ExaminedPair(names, shared)
        for cause, explain in _EXPLAINERS:
            if (explanation := explain(pair)) is not None:
                yield names, cause, explanation
                break
        else:
            # To go on would leave a difference out of the findings, and that could pass as a match.
            raise AssertionError("The last cause of the table must fit every pair.")


def find_causes(
    expected: Side, actual: Side, differing: list[Pair], missing: list[str]
) -> Iterator[tuple[Pair, Cause, Explanation]]:
    """Each differing pair, with the first cause that fits it."""
    found = list(_first_causes(Examination(expected, actual, differing, missing), differing))
    # Every other kind or cause is proved to come from the expected side's own values, so it has no new NaN.
    # The exception is bytes that are read as another dtype.
    suspects = [
        names
        for names, cause, explanation in found
        if cause.kind == "changed" and explanation.cause in (None, "reinterpreted")
    ]
    flaws = find_not_finite(expected, actual, suspects)
    for names, cause, explanation in found:
        if flaw := flaws.get(names.name):
            explanation = explanation._replace(detail=f"{explanation.detail}, {flaw}".removeprefix(", "))
        yield names, cause, explanation
