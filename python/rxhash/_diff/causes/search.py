"""Tries the causes of the table on each pair that differs. Importing this module loads NumPy."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterator

from ..pairing.pairs import Pair
from ..sides import Side
from .examination import Examination, ExaminedPair, Explanation
from .table import CAUSES, Cause

_EXPLAINERS: list[tuple[Cause, Callable[[ExaminedPair], Explanation | None]]] = [
    (cause, importlib.import_module(f".{cause.module}", __package__).explain) for cause in CAUSES
]


def find_causes(
    expected: Side, actual: Side, differing: list[Pair], missing: list[str]
) -> Iterator[tuple[Pair, Cause, Explanation]]:
    """Each differing pair, with the first cause that fits it."""
    shared = Examination(expected, actual, differing, missing)
    for names in differing:
        pair = ExaminedPair(names, shared)
        for cause, explain in _EXPLAINERS:
            if (explanation := explain(pair)) is not None:
                yield names, cause, explanation
                break
        else:
            # To go on would leave a difference out of the findings, and that could pass as a match.
            raise AssertionError("The last cause of the table must fit every pair.")
