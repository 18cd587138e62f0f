"""Where windows start: checking starts, picking them, reading them, and how their windows overlap."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any

import numpy as np

from .._errors import FormatError, WrongTypeError
from .._files import decode, parse_json, read_bytes
from .._text import label_of, quoted, shown
from .._values import Array
from .ids import open_ids

MAX_SPLITS = 256


def checked_length(length: Any) -> int:
    if isinstance(length, bool) or not isinstance(length, Integral) or not 0 < int(length) < 1 << 62:
        raise FormatError(f"The window length is {shown(length)}. Give a number of tokens, 1 or more.")
    return int(length)


def checked_starts(
    starts: Any, length: int, total: int | None, where: str = "", distinct: bool = True
) -> list[int]:
    values = starts.tolist() if hasattr(starts, "tolist") else starts
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        raise WrongTypeError(f"{where}The starts are {shown(starts)}. Give a list of integers.")
    values = list(values)
    if not values:
        raise FormatError(
            f"{where}There are no starts, and a check of nothing never passes. Give at least one."
        )
    if set(map(type, values)) != {int}:
        for start in values:
            if isinstance(start, bool) or not isinstance(start, Integral):
                raise WrongTypeError(
                    f"{where}The start {shown(start)} is not an integer. Give token positions."
                )
        values = list(map(int, values))
    last = (1 << 62 if total is None else total) - length
    if min(values) < 0 or max(values) > last:
        start = next(start for start in values if not 0 <= start <= last)
        corpus = "" if total is None else f" in the corpus of {total:,}"
        raise FormatError(
            f"{where}The window of {length:,} tokens at start {shown(start)} does not fit{corpus}. "
            "Move or drop it."
        )
    if distinct and len(set(values)) < len(values):
        start = next(a for a, b in itertools.pairwise(sorted(values)) if a == b)
        raise FormatError(f"{where}The start {start} is listed twice. Keep one.")
    return values


def evenly(count: int, length: int, total: int) -> list[int]:
    """Starts from the corpus's first token to its last whole window."""
    if count > total - length + 1:
        raise FormatError(
            f"{count:,} windows of {length:,} tokens don't fit in a corpus of {total:,}. Ask for fewer."
        )
    return [number * (total - length) // max(count - 1, 1) for number in range(count)]


def read_starts(path: str) -> Any:
    """A `.npy` file, JSON (a list, or an object of splits), or integers between white space or commas."""
    if path.lower().endswith(".npy"):
        ids = open_ids(path)
        return ids.windows([0], ids.count)[0].tolist()
    label = label_of(path)
    text = decode(read_bytes(path), label)
    if text.lstrip().startswith(("[", "{")):
        return parse_json(text, label)
    starts = []
    for number, line in enumerate(text.splitlines(), 1):
        line = line.partition("#")[0]
        if ambiguous := re.fullmatch(r'\s*"?([1-9]\d{0,2}(,\d{3})+)"?\s*', line):
            raise FormatError(
                f"{label}, line {number}: {quoted(ambiguous[1])} may be one start or several. Use "
                "spaces between starts, and no commas in them."
            )
        for word in re.findall(r'[^\s,;"]+', line):
            if not re.fullmatch(r"[+-]?[0-9]{1,19}", word):
                raise FormatError(
                    f"{label}, line {number}: the start {quoted(word)} is not an integer. Mend or remove it."
                )
            starts.append(int(word))
    if not starts:
        raise FormatError(f"{label}: it lists no starts. Write one integer on each line.")
    return starts


def _covered(starts: Array, length: int) -> int:
    return length + int(np.minimum(np.diff(np.sort(starts)), length).sum())


def overlap(splits: Mapping[str, list[int]], length: int) -> dict[str, Any]:
    """`within`: how many of each split's tokens repeat. `between`: the tokens that two splits share."""
    starts = {name: np.array(each, np.int64) for name, each in splits.items()}
    covered = {name: _covered(each, length) for name, each in starts.items()}
    between = [
        {
            "splits": [a, b],
            "tokens": covered[a] + covered[b] - _covered(np.concatenate([starts[a], starts[b]]), length),
        }
        for a, b in itertools.combinations(starts, 2)
    ]
    return {
        "within": {name: len(each) * length - covered[name] for name, each in starts.items()},
        "between": between,
    }
