"""Finds the one constant that was multiplied or added, and proves it by doing the arithmetic again.

The arithmetic is that of torch and NumPy: in F32, or in F64 for that dtype, and then rounded to the
tensor's dtype. The result must have the actual tensor's bits.

A constant that is fitted freely could absorb a changed element, since many constants round alike in BF16.
So constants are tried in a fixed order, and the first that fits all elements, or all but one, decides.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from ..._base.dtypes import BITS
from ..._tensor.base import Tensor
from ..._tensor.numbers import Array, magnitudes, numbers, rounded, words
from ..._tensor.views import cast_bytes
from .. import contents
from ..sides import describe_change
from .casts import MANTISSA_BITS
from .examination import ExaminedPair, Explanation

# Lists the constants that a program may have used within an interval, with the simplest first.

#: The decimals of one length that are tried. An interval with more also holds a shorter one.
_PER_LENGTH = 10


class _Step(NamedTuple):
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


def _roots(low: float, high: float) -> Iterator[_Step]:
    """Square roots of the sizes that heads and hidden states have."""
    middle = min(max((low + high) / 2, 1e-3), 1e3)
    size = round(max(middle, 1 / middle) ** 2)
    root = math.sqrt(size)
    if root % 1 and (size <= 8 or (size % 16 == 0 and size <= 1 << 15)):
        if low <= root <= high:
            yield _Step(np.multiply, root, f"times sqrt({size})")
        if low <= 1 / root <= high:
            for inverse in dict.fromkeys((1 / root, size**-0.5)):  # These may differ in the last bit.
                yield _Step(np.multiply, inverse, f"times 1/sqrt({size})")
            yield _Step(np.divide, root, f"divided by sqrt({size})")


def _scales(low: float, high: float, dtype: str) -> Iterator[_Step]:
    sign = "-" * (low < 0)

    def times(constants: Iterator[tuple[float, str]]) -> Iterator[_Step]:
        return (_Step(np.multiply, each, f"times {sign}{text}") for each, text in constants)

    def divided(constants: Iterator[tuple[float, str]]) -> Iterator[_Step]:
        return (_Step(np.divide, each, f"divided by {sign}{text}") for each, text in constants)

    # A quotient is rounded otherwise than a product with the reciprocal.
    yield from times(_short(low, high))
    yield from divided(_short(1 / high, 1 / low))
    yield from _roots(low, high)
    yield from times(_long(low, high, dtype))
    yield from divided(_long(1 / high, 1 / low, dtype))


def _offsets(low: float, high: float, dtype: str) -> Iterator[_Step]:
    for each, text in itertools.chain(_short(low, high), _long(low, high, dtype)):
        yield _Step(np.add, each, f"{'plus' if each > 0 else 'minus'} {text}")


#: The constant is estimated from this many windows of this many elements.
_WINDOWS, _WINDOW = 8, 512
#: The proof takes this many elements at a time.
_BATCH = 1 << 18
#: How many constants may fit the sample and then fail the proof.
_ATTEMPTS = 6
#: With fewer different results than this, a constant could fit by chance.
_LEAST_VALUES = 4
#: A scale that turns more than this share of the values into zeros has lost them.
_MOST_VANISHED = 0.1
#: The step between the smallest numbers of each dtype.
_TINY = {"F64": 2.0**-1074, "F32": 2.0**-149, "F16": 2.0**-24, "BF16": 2.0**-133}


class _DtypeRoute(NamedTuple):
    """The dtypes that a value goes through. A cast may come before the arithmetic, or after it."""

    old: str
    operand: str
    result: str
    new: str

    @property
    def work(self) -> str:
        return "F64" if "F64" in (self.operand, self.result) else "F32"

    @property
    def work_type(self) -> str:
        return f"<f{BITS[self.work] // 8}"

    def operands(self, data: bytes) -> Array:
        return np.frombuffer(_through(data, self.old, self.operand, self.work), self.work_type)

    def misfits(self, step: _Step, before: bytes, after: bytes) -> Array:
        """The positions at which the step does not give the actual element."""
        values = self.operands(before)
        results = step.operation(values, values.dtype.type(step.constant))
        guess = _through(results.tobytes(), self.work, self.result, self.new)
        actual = np.frombuffer(_through(after, self.new, "F64"), "<f8")
        is_wrong = words(self.new, memoryview(guess)) != words(self.new, memoryview(after))
        # Libraries give a NaN different bits. An overflow loses a value, so it is not explained.
        is_wrong &= ~(np.isnan(values) & np.isnan(actual))
        suspects = np.flatnonzero(np.isinf(actual))
        if len(suspects):
            is_wrong[suspects] |= np.isfinite(numbers(self.old, memoryview(before))[suspects])
        return np.flatnonzero(is_wrong)


def _through(data: bytes, dtype: str, *others: str) -> bytes:
    for other in others:
        data, dtype = data if other == dtype else cast_bytes(data, dtype, other), other
    return data


def _may_share_a_constant(pair: ExaminedPair, is_scale: bool) -> bool:
    """Whether the first elements roughly agree on a constant, and on one that does something."""
    ours, theirs = pair.first_values
    if not (ours and theirs):
        return False
    old, new = pair.ours.entry.dtype, pair.theirs.entry.dtype
    error, tiny = 0.5 ** min(MANTISSA_BITS[old], MANTISSA_BITS[new]), max(_TINY[old], _TINY[new])
    low, high = -math.inf, math.inf
    for before, after in zip(ours, theirs, strict=True):
        if not math.isfinite(before) or (is_scale and abs(before) < tiny):
            continue
        if is_scale:
            middle = after / before
            slack = 2 * error * abs(middle) + tiny * (1 + abs(middle)) / abs(before)
        else:
            middle, slack = after - before, error * (abs(before) + abs(after)) + tiny
        if middle - slack > low:
            low = middle - slack
        if middle + slack < high:
            high = middle + slack
        if low > high or not math.isfinite(after):
            return False
    return low == -math.inf or not low <= is_scale <= high


def _explain_by_constant(pair: ExaminedPair, is_scale: bool) -> Explanation | None:
    ours, theirs = pair.ours.data, pair.theirs.data
    if ours is None or theirs is None or not _may_share_a_constant(pair, is_scale):
        return None
    old, new = ours.dtype, theirs.dtype
    sample = _sample(ours), _sample(theirs)
    routes = dict.fromkeys(_DtypeRoute(old, *each, new) for each in ((old, new), (new, new), (old, old)))
    with np.errstate(all="ignore"):
        before, after = numbers(old, memoryview(sample[0])), numbers(new, memoryview(sample[1]))
        if not _is_telling(before, after) or (is_scale and _has_underflowed(before, after)):
            return None
        for route in routes:
            step, misfits = _first_fit(route, ours, theirs, sample, is_scale)
            if step is not None:
                detail = f"{describe_change(pair.ours.entry, pair.theirs.entry)}, {step.words}"
                cause = "scaled" if is_scale else "offset"
                if misfits:
                    return None
                return Explanation(detail.removeprefix(", "), cause=cause, is_through_a_cast=True)
    return None


def explain_scaled(pair: ExaminedPair) -> Explanation | None:
    """The actual tensor is the expected one times one constant, or divided by one."""
    return _explain_by_constant(pair, is_scale=True)


def explain_offset(pair: ExaminedPair) -> Explanation | None:
    """The actual tensor is the expected one plus one constant."""
    return _explain_by_constant(pair, is_scale=False)


def _read(tensor: Tensor, start: int, stop: int) -> bytes:
    width = BITS[tensor.dtype] // 8
    return bytes(tensor.read(start * width, stop * width))


def _sample(tensor: Tensor) -> bytes:
    count = math.prod(tensor.shape)
    if count <= _WINDOWS * _WINDOW:
        return _read(tensor, 0, count)
    starts = (count * window // _WINDOWS for window in range(_WINDOWS))
    return b"".join(_read(tensor, start, start + _WINDOW) for start in starts)


def _is_telling(before: Array, after: Array) -> bool:
    return len(np.unique(after[np.isfinite(after) & (before != after)])) >= _LEAST_VALUES


def _has_underflowed(before: Array, after: Array) -> bool:
    return bool(np.mean(after[before != 0] == 0) > _MOST_VANISHED) if before.any() else False


def _first_fit(
    route: _DtypeRoute, ours: Tensor, theirs: Tensor, sample: tuple[bytes, bytes], is_scale: bool
) -> tuple[_Step | None, int]:
    """The first step that fits all elements but at most one, and how many it does not fit."""
    before, after = sample
    for _ in range(_ATTEMPTS):
        steps = _steps(route, before, after, is_scale)
        step = next((each for each in steps if len(route.misfits(each, before, after)) < 2), None)
        if step is None:
            break
        wrong: list[int] = []
        for start, stop in contents.pieces(0, math.prod(ours.shape), most=_BATCH):
            found = route.misfits(step, _read(ours, start, stop), _read(theirs, start, stop))
            wrong += (start + found[:16]).tolist()
            if len(wrong) > 1:
                break
        else:
            return step, len(wrong)
        # The elements that refute this constant narrow down the next.
        before += b"".join(_read(ours, at, at + 1) for at in wrong)
        after += b"".join(_read(theirs, at, at + 1) for at in wrong)
    return None, 0


def _steps(route: _DtypeRoute, before: bytes, after: bytes, is_scale: bool) -> Iterator[_Step]:
    """The steps whose constants lie where all elements of the sample but one allow."""
    coarse = min(route.result, route.new, key=MANTISSA_BITS.__getitem__)
    data = memoryview(_through(after, route.new, coarse))
    old, new, bits = route.operands(before).astype("<f8"), numbers(coarse, data), words(coarse, data)
    size = magnitudes(coarse, bits)
    # A result stands for every number up to halfway to its neighbours.
    inner, outer = (numbers(coarse, memoryview(each.tobytes())) for each in (size - (size > 0), size + 1))
    inner = np.where(size > 0, inner, -outer)
    error = 0.5 ** MANTISSA_BITS[route.work]
    margin = np.abs(new) * error * (coarse != "F32") + _TINY[route.new] * (coarse != route.new)
    ends = np.array([(np.abs(new) + inner) / 2 - margin, (np.abs(new) + outer) / 2 + margin])
    ends *= np.copysign(1, new)
    ends = ends / old if is_scale else ends - old
    ends = ends[:, np.isfinite(ends).all(axis=0)]
    if ends.shape[1] < _LEAST_VALUES:
        return
    low, high = float(np.sort(ends.min(axis=0))[-2]), float(np.sort(ends.max(axis=0))[1])
    low, high = low - 2 * error * abs(low), high + 2 * error * abs(high)
    is_trivial = low <= 0 <= high or low <= is_scale <= high
    if low <= high and not is_trivial and 1e-30 < abs(low) < 1e30 and 1e-30 < abs(high) < 1e30:
        yield from (_scales if is_scale else _offsets)(
            low, high, "F64" if route.work == "F64" else route.operand
        )
