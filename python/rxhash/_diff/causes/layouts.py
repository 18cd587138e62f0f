"""The causes in which all of the expected elements are there, and are laid out or read in another way."""

from __future__ import annotations

import functools
import itertools
import math
import re
from collections.abc import Iterator

import numpy as np

from ..._base.dtypes import BITS, INTEGERS, size_of
from ..._tensor.base import Tensor
from ..._tensor.numbers import Array
from ..._tensor.numpy_views import Rearranged, around
from ..._tensor.views import Outline, Permuted, Strided, cast_to
from .. import contents
from ..contents import byte_sum
from ..sides import describe_change
from ..where import locate
from .by_digest import is_zero
from .casts import are_castable, only_rounds
from .examination import ExaminedPair, Explanation

# Helps the causes that move slices along an axis, and that may do so on the way through a cast.

#: An axis may be this long. Each slice takes some tens of bytes while its place is looked for.
MAX_SLICES = 1 << 21
#: Fewer elements than this could be equal by chance.
LEAST_ELEMENTS = 4
#: A manifest may claim any size, so a guess is hashed only if it is at most this many times its source.
_MAX_GROWTH = 256


@functools.lru_cache(1024)
def divisors(length: int) -> tuple[int, ...]:
    small = [each for each in range(1, math.isqrt(length) + 1) if length % each == 0]
    return tuple(sorted({*small, *(length // each for each in small)}))


def resized_axes(pair: ExaminedPair) -> list[int]:
    """The axes whose lengths differ. It is empty also if slices of the two can't be compared."""
    old, new = pair.ours.entry, pair.theirs.entry
    if old.shape == new.shape or len(old.shape) != len(new.shape) or not (old.nbytes and new.nbytes):
        return []
    if old.dtype != new.dtype and (pair.ours.data is None or not are_castable(old.dtype, new.dtype)):
        return []
    for entry in (old, new):
        if BITS.get(entry.dtype, 1) % 8 or size_of(entry.dtype, entry.shape) != entry.nbytes:
            return []
    if pair.theirs.data is None and new.nbytes > _MAX_GROWTH * old.nbytes:
        return []
    return [axis for axis, size in enumerate(old.shape) if size != new.shape[axis]]


def source_of(pair: ExaminedPair) -> Tensor | None:
    """The expected tensor in the actual one's dtype, if it is at hand and can be cast to that."""
    data, dtype = pair.ours.data, pair.theirs.entry.dtype
    if data is None or not data.nbytes or BITS.get(dtype, 1) % 8:
        return None
    if data.dtype == dtype:
        return data
    return cast_to(data, dtype) if are_castable(data.dtype, dtype) else None


def line(tensor: Tensor, axis: int, row: int) -> bytes:
    """The first element of each slice of the axis, at one index of the axes before it."""
    _, length, inner = around(tensor, axis)
    width = BITS[tensor.dtype] // 8
    outline = Outline(tensor.name, tensor.dtype, (length,), length * width)
    view = Strided(tensor, outline, row * length * inner, [(length, inner), (width, 1)])
    return bytes(view.read(0, view.nbytes))


def is_distinctive(tensor: Tensor) -> bool:
    """Whether finding these elements somewhere else means anything. A constant fits in any place."""
    return math.prod(tensor.shape) >= LEAST_ELEMENTS and not contents.is_constant(tensor)


def explained(pair: ExaminedPair, cause: str | None, detail: str) -> Explanation | None:
    """The explanation of a proved guess, unless its cast has done more to a value than round it."""
    old, new = pair.ours.entry, pair.theirs.entry
    if old.dtype != new.dtype and not (pair.ours.data and only_rounds(pair.ours.data, new.dtype)):
        return None
    detail = f"{describe_change(old, new)}, {detail}".removeprefix(", ")
    is_rearranged = cause in ("permuted", "reinterpreted")
    return Explanation(detail, cause=cause, is_through_a_cast=cause is not None, is_rearranged=is_rearranged)


# The actual tensor holds the expected elements in another shape, or with its axes in another order.

#: With more axes than this, there are too many orders to try.
_MAX_AXES = 4


def explain_reshaped(pair: ExaminedPair) -> Explanation | None:
    old, new = pair.ours.entry, pair.theirs.entry
    if old.dtype != new.dtype or old.nbytes != new.nbytes or not pair.may_have_moved:
        return None
    if old.shape != new.shape and _has_same_bytes(pair):
        return Explanation(f"{list(old.shape)} to {list(new.shape)}")
    return Explanation("transposed", is_rearranged=True) if old.nbytes and _is_transposed(pair) else None


def _has_same_bytes(pair: ExaminedPair) -> bool:
    ours, theirs = pair.ours, pair.theirs
    if pair.shared.scheme != "strict":
        return ours.entry.digest == theirs.entry.digest
    # A `strict` digest covers the shape, so only the bytes themselves can tell.
    return bool(ours.data and theirs.data and contents.same_bytes(ours.data, theirs.data))


def _is_transposed(pair: ExaminedPair) -> bool:
    source, target = pair.readable_first
    shape = source.entry.shape
    has_whole_bytes = BITS.get(source.entry.dtype, 1) % 8 == 0
    if source.data is None or not 2 <= len(shape) <= _MAX_AXES or not has_whole_bytes:
        return False
    width = BITS[source.entry.dtype] // 8
    if target.data is not None and source.data.read(0, width) != target.data.read(0, width):
        return False  # No order of the axes moves the first element.
    for order in itertools.permutations(range(len(shape))):
        # Moving an axis of length 1 moves no element.
        long_axes = [axis for axis in order if shape[axis] > 1]
        if long_axes == sorted(long_axes) or tuple(shape[axis] for axis in order) != target.entry.shape:
            continue
        guess = Permuted(source.data, order)
        is_worth_trying = target.data is None or contents.may_be_equal(guess, target.data)
        if is_worth_trying and pair.confirms(guess, target, is_likely=shape != target.entry.shape):
            return True
    return False


# The actual tensor holds the expected rows in another order.


def explain_reordered(pair: ExaminedPair) -> Explanation | None:
    ours, theirs = pair.ours.data, pair.theirs.data
    if ours is None or theirs is None or not pair.has_one_layout or not ours.nbytes:
        return None
    rows = ours.shape[0] if ours.shape else 1
    if rows == 1 or not pair.may_have_moved or not contents.may_be_reordered(ours, theirs):
        return None
    moved = contents.moved_rows(ours, theirs, pair.differing_ranges)
    if not moved:
        return None
    order = _named_order(pair, ours, 0)
    return Explanation(f"{moved:,} of {rows:,} rows moved" + f": {order}" * bool(order), is_rearranged=True)


# The actual tensor holds the expected slices in another order, on an axis other than the first.

#: A row of up to this many bytes is summed, which rules out all axes at once.
_SHORT_ROW = 64 << 10
#: Fingerprints are taken of this many words at a time.
_BATCH = 1 << 16
_ODD = np.uint64(0x9E37_79B9_7F4A_7C15)


def explain_permuted(pair: ExaminedPair) -> Explanation | None:
    shape, theirs = pair.ours.entry.shape, pair.theirs.data
    if not pair.may_have_moved:
        return None
    if len(shape) < 2 or theirs is None or shape != theirs.shape or (source := source_of(pair)) is None:
        return None
    row = theirs.nbytes // shape[0]
    if row <= _SHORT_ROW and byte_sum(source.read(0, row)) != byte_sum(theirs.read(0, row)):
        return None
    for axis in range(1, len(shape)):
        if not 1 < shape[axis] <= MAX_SLICES or not _may_be_permuted(source, theirs, axis):
            continue
        # Fingerprints only suggest the order. The proof compares the bytes.
        old, new = _fingerprints(source, axis), _fingerprints(theirs, axis)
        index, moved = np.arange(shape[axis]), np.flatnonzero(old != new)
        index[moved[np.argsort(new[moved], kind="stable")]] = moved[np.argsort(old[moved], kind="stable")]
        if np.array_equal(old[index], new) and pair.confirms(Rearranged(source, axis, index), pair.theirs):
            order = _named_order(pair, source, axis) or f"{len(moved):,} of {len(index):,} slices moved"
            return explained(pair, "permuted", f"{order} on axis {axis}")
    return None


def _may_be_permuted(source: Tensor, theirs: Tensor, axis: int) -> bool:
    """Whether the first line along the axis that differs, of a few, holds the same elements."""
    outer, element, varied = around(source, axis)[0], f"u{min(BITS[source.dtype] // 8, 4)}", 0
    for row in dict.fromkeys(outer * eighth // 8 for eighth in (4, 0, 7, 2)):
        old, new = line(source, axis, row), line(theirs, axis, row)
        if old != new:
            if byte_sum(old) != byte_sum(new):
                return False
            return np.array_equal(np.sort(np.frombuffer(old, element)), np.sort(np.frombuffer(new, element)))
        # Slices can move and leave a line as it was, if it has equal elements.
        if len(np.unique(np.frombuffer(old, element)[:256])) > 16:
            varied += 1
        if varied == 2:
            break
    return False


def _fingerprints(tensor: Tensor, axis: int) -> Array:
    """A number for each slice of the axis, which is the same for equal slices."""
    _, length, inner = around(tensor, axis)
    width = math.gcd(inner, 8)
    sums, words = np.zeros(length, np.uint64), inner // width
    unit = max(width, BITS[tensor.dtype] // 8)
    for start, stop in contents.pieces(0, tensor.nbytes, unit=unit, most=_BATCH * unit):
        run, inside = np.divmod(np.arange(start // width, stop // width), words)
        row, number = np.divmod(run, length)
        mixed = (row * words + inside).astype(np.uint64) * _ODD
        mixed += np.frombuffer(tensor.read(start, stop), f"<u{width}")
        for _ in range(2):
            mixed ^= mixed >> np.uint64(31)
            mixed *= _ODD
        np.add.at(sums, number, mixed)
    return sums


_QUERY_OR_KEY = re.compile(r"(?i)(^|[._/])(w?[qk]|w?qkv|query|key|kv_a|c_attn)([._/]|$)")


def _simple_orders(length: int, has_rope: bool) -> Iterator[tuple[Array, str]]:
    for size in reversed(divisors(length)):
        if size % 2:
            continue
        groups = np.arange(length).reshape(-1, size)
        within = "" if size == length else f" in groups of {size}"
        yield np.roll(groups, size // 2, 1).ravel(), f"exchanged halves{within}"
        if size < 6:
            continue
        spread = "pairs" if has_rope else "interleaved"
        for inside, change in ((-1, 2), f"{spread} to halves"), ((2, -1), f"halves to {spread}"):
            words = f"rope order, from {change} in heads of {size}" if has_rope else f"from {change}{within}"
            yield groups.reshape(len(groups), *inside).swapaxes(1, 2).ravel(), words


def _named_order(pair: ExaminedPair, source: Tensor, axis: int) -> str | None:
    """For slices that are known to have moved along this axis."""
    theirs, length = pair.theirs.data, source.shape[axis]
    if theirs is None or not 2 < length <= MAX_SLICES or BITS.get(source.dtype, 1) % 8:
        return None
    row = around(source, axis)[0] // 2
    old, new = (
        np.frombuffer(line(each, axis, row), np.uint8).reshape(length, -1) for each in (source, theirs)
    )
    for index, words in _simple_orders(length, bool(_QUERY_OR_KEY.search(pair.names.name))):
        if np.array_equal(old[index], new) and pair.confirms(Rearranged(source, axis, index), pair.theirs):
            return words
    return None


# The actual tensor holds the expected elements, or packed codes, in an order that no other cause explains.

_PACKED = (*INTEGERS, "F4")
#: Fewer bytes than this could hold the same nibbles by chance.
_LEAST_PACKED = 32


def explain_rearranged(pair: ExaminedPair) -> Explanation | None:
    """It gives no cause, so only `allow="changed"` accepts it: an order that nobody knows may be any damage."""
    ours, theirs = pair.ours.data, pair.theirs.data
    if ours is None or theirs is None or not 0 < ours.nbytes == theirs.nbytes or not pair.may_have_moved:
        return None
    are_packed = ours.dtype in _PACKED and theirs.dtype in _PACKED and ours.nbytes >= _LEAST_PACKED
    if ours.dtype != theirs.dtype and not are_packed:
        return None
    found = pair.location if pair.has_one_layout else locate(ours, theirs, pair.shared.expected.workers, True)
    if found is None:
        return None
    if are_packed and found.has_same_nibbles and contents.same_bytes(contents.NibblesExchanged(ours), theirs):
        words = "the two nibbles of each byte are exchanged"
    elif found.has_same_elements:
        words = "the same values in an unknown order"
    elif are_packed and found.has_same_nibbles and (found.differing or 0) * found.width >= _LEAST_PACKED:
        words = "the same 4-bit codes in an unknown order"
    else:
        return None
    change = describe_change(pair.ours.entry, pair.theirs.entry)
    return Explanation(f"{change}, {words}".removeprefix(", "), is_rearranged=True)


# The actual tensor is the expected bytes, read as another dtype or with other strides.


def explain_reinterpreted(pair: ExaminedPair) -> Explanation | None:
    old, new = pair.ours.entry, pair.theirs.entry
    # Zeros are the same bytes in every dtype, so they show nothing.
    if old.dtype != new.dtype and old.nbytes == new.nbytes > 0 and _has_same_bytes(pair):
        if is_zero(pair.readable_first[0], pair.shared):
            return None
        return Explanation(f"{describe_change(old, new)}, the same bytes", cause="reinterpreted")
    return _with_other_strides(pair) if len(old.shape) > 1 and old.shape == new.shape else None


def _with_other_strides(pair: ExaminedPair) -> Explanation | None:
    theirs = pair.theirs.data
    if theirs is None or not pair.may_have_moved or (source := source_of(pair)) is None:
        return None
    width = BITS[source.dtype] // 8
    if source.read(0, width) != theirs.read(0, width):  # No strides move the first element.
        return None
    # The second element of one comes from the start of the second slice of the other.
    step = source.nbytes // source.shape[0]
    if min(source.shape) > 1 and not any(
        source.read(old, old + width) == theirs.read(new, new + width)
        for old, new in ((step, width), (width, step))
    ):
        return None
    backward = tuple(reversed(range(len(source.shape))))
    outline = Outline(source.name, source.dtype, source.shape[::-1], source.nbytes)
    flat = Strided(source, outline, 0, [(source.nbytes // width, width), (width, 1)])
    for guess, detail in (
        (Permuted(flat, backward), "row-major bytes read as column-major"),
        (Permuted(source, backward), "column-major bytes read as row-major"),
    ):
        if contents.may_be_equal(guess, theirs) and contents.same_bytes(guess, theirs):
            return explained(pair, "reinterpreted", detail) if is_distinctive(theirs) else None
    return None
