"""Folds names that differ only in their numbers, such as `layers.{0..29}.mlp.up_proj.weight`."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterable
from typing import NamedTuple

from ..._base.text import shortened

_NUMBER = re.compile(r"(?<![^./_])(0|[1-9][0-9]{0,8})(?![^./])")


class Template(NamedTuple):
    """A name taken apart into its numbers and the text between them."""

    text: tuple[str, ...]
    numbers: list[int]


def template(name: str) -> Template:
    parts = _NUMBER.split(name)
    return Template(tuple(parts[::2]), list(map(int, parts[1::2])))


def _ranges(numbers: set[int]) -> str:
    if len(numbers) == 1:
        return str(*numbers)
    runs = [
        [number for _, number in run]
        for _, run in itertools.groupby(enumerate(sorted(numbers)), lambda each: each[1] - each[0])
    ]
    texts = [f"{run[0]}..{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    return "{" + ",".join(texts if len(texts) <= 6 else [*texts[:4], "...", texts[-1]]) + "}"


def fold(names: Iterable[str]) -> str:
    """One pattern for names of one template. It says so if it also covers names that are not among them."""
    parsed = [template(name) for name in names]
    columns = [set(column) for column in zip(*(numbers for _, numbers in parsed), strict=True)]
    text = "".join(itertools.chain(*zip(parsed[0].text, [*map(_ranges, columns), ""], strict=True)))
    return ("some of " if math.prod(map(len, columns)) > len(parsed) else "") + (
        shortened(text) or "(the tensor)"
    )
