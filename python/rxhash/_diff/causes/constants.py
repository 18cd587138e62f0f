"""Lists the constants that a program may have used within an interval, with the simplest first."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from ..._tensor.numbers import Array, rounded

#: The decimals of one length that are tried. An interval with more also holds a shorter one.
_PER_LENGTH = 10


class Step(NamedTuple):
    """An operation with a constant, and how a finding puts it."""

    operation: np.ufunc
    constant: float
    words: str


def _decimals(low: float, high: float, lengths: range) -> Iterator[float]:
    exponent = math.floor(math.log10(max(abs(low), abs(high))))
    for length in lengths:
        power = exponent + 1 - length
        first, last = math.ceil(low / 10.0**power), math.floor(high / 10.0**power)
        first = max(first, (first + last - _PER_LENGTH) // 2 + 1)
        yield from (float(f"{n}e{power}") for n in range(first, last + 1)[:_PER_LENGTH] if n % 10)


def _plain(constants: Iterable[float]) -> Iterator[tuple[float, str]]:
    return ((each, repr(abs(each)).removesuffix(".0")) for each in constants)


def _short(low: float, high: float) -> Iterator[tuple[float, str]]:
    return _plain(_decimals(low, high, range(1, 3)))


def _long(low: float, high: float, dtype: str) -> Iterator[tuple[float, str]]:
    """The other constants, each with the text of its magnitude, for a tensor of this dtype."""
    middle = np.array([(low + high) / 2])
    # A program may round the constant to the tensor's dtype first.
    if dtype in ("BF16", "F16") and low <= (held := float(rounded(middle, dtype)[0])) <= high:
        written = np.array([float(f"{held:.{length}g}") for length in range(1, 18)])
        shortest = float(written[rounded(written, dtype) == held][0])
        yield held, f"{abs(shortest):g}" + f" (in {dtype.lower()})" * (shortest != held)
    yield from _plain(_decimals(low, high, range(3, 9)))
    near: Array = middle.astype("<f8" if dtype == "F64" else "<f4")
    yield from _plain(
        float(str(each)) for each in near + np.spacing(near) * np.arange(-8, 9, dtype=near.dtype)
    )


def _roots(low: float, high: float) -> Iterator[Step]:
    """Square roots of the sizes that heads and hidden states have."""
    middle = min(max((low + high) / 2, 1e-3), 1e3)
    size = round(max(middle, 1 / middle) ** 2)
    root = math.sqrt(size)
    if root % 1 and (size <= 8 or (size % 16 == 0 and size <= 1 << 15)):
        if low <= root <= high:
            yield Step(np.multiply, root, f"times sqrt({size})")
        if low <= 1 / root <= high:
            for inverse in dict.fromkeys((1 / root, size**-0.5)):  # These may differ in the last bit.
                yield Step(np.multiply, inverse, f"times 1/sqrt({size})")
            yield Step(np.divide, root, f"divided by sqrt({size})")


def scales(low: float, high: float, dtype: str) -> Iterator[Step]:
    sign = "-" * (low < 0)

    def times(constants: Iterator[tuple[float, str]]) -> Iterator[Step]:
        return (Step(np.multiply, each, f"times {sign}{text}") for each, text in constants)

    def divided(constants: Iterator[tuple[float, str]]) -> Iterator[Step]:
        return (Step(np.divide, each, f"divided by {sign}{text}") for each, text in constants)

    # A quotient is rounded otherwise than a product with the reciprocal.
    yield from times(_short(low, high))
    yield from divided(_short(1 / high, 1 / low))
    yield from _roots(low, high)
    yield from times(_long(low, high, dtype))
    yield from divided(_long(1 / high, 1 / low, dtype))


def offsets(low: float, high: float, dtype: str) -> Iterator[Step]:
    for each, text in itertools.chain(_short(low, high), _long(low, high, dtype)):
        yield Step(np.add, each, f"{'plus' if each > 0 else 'minus'} {text}")
