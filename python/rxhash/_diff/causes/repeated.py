"""The actual tensor is made of copies of the expected one, or of some of its blocks, along one axis."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator

import numpy as np

from ..._base.dtypes import BITS
from ..._tensor.base import Tensor
from ..._tensor.numbers import Array
from ..._tensor.rearranged import Rearranged, around
from ..._tensor.views import part_of
from .. import contents
from . import axes
from .examination import ExaminedPair, Explanation

#: The most blocks that an axis is cut into, and the most of them that a detail lists.
_MAX_BLOCKS, _LISTED = 512, 8
#: A block is recognised by this many of its first bytes.
_PROBE = 32


def explain(pair: ExaminedPair) -> Explanation | None:
    if pair.ours.entry.shape != pair.theirs.entry.shape:
        return _grown(pair)
    theirs = pair.theirs.data
    if theirs is None:
        return None
    if theirs.nbytes <= contents.SMALL:
        # The first block comes again, and so does its first element. Only stacked experts may differ in that.
        data, first = contents.head(theirs, contents.SMALL), BITS.get(theirs.dtype, 8) // 8
        if data.find(data[:first], first) < 0 and len(theirs.shape) < 3:
            return None
    if (source := axes.source_of(pair)) is None:
        return None
    for axis, size, blocks in _guesses(source, theirs):
        if pair.confirms(Rearranged(source, axis, _index(blocks, size)), pair.theirs):
            copied = int(np.bincount(blocks).argmax())
            if axes.is_distinctive(part_of(source, source.name, axis, copied * size, size)):
                return axes.explained(pair, "repeated", _describe(blocks, size, axis))
    return None


def _index(blocks: Array, size: int) -> Array:
    return np.ravel(blocks[:, None] * size + np.arange(size))


def _describe(blocks: Array, size: int, axis: int) -> str:
    listed = ", ".join(map(str, blocks[:_LISTED].tolist())) + ", ..." * (len(blocks) > _LISTED)
    return f"axis {axis} holds {'slices' if size == 1 else f'blocks of {size}:'} {listed}"


def _grown(pair: ExaminedPair) -> Explanation | None:
    """Every block comes several times in a row, as replicated KV heads do. One block may be the whole."""
    grown = axes.resized_axes(pair)
    if len(grown) != 1:
        return None
    axis, source, theirs = grown[0], axes.source_of(pair), pair.theirs.data
    length = pair.ours.entry.shape[axis]
    times, odd = divmod(pair.theirs.entry.shape[axis], length)
    if odd or times * length > axes.MAX_SLICES:
        return None
    for size in reversed(axes.divisors(length)):
        if theirs is not None and not _recurs(theirs, axis, size):
            continue
        blocks, original = np.arange(length // size), source
        if original is None and theirs is not None:
            original = Rearranged(theirs, axis, _index(blocks * times, size))
        if original is None:
            return None
        guess = Rearranged(original, axis, _index(blocks.repeat(times), size))
        if pair.confirms(guess, pair.theirs, is_likely=False):
            if not (source or pair.confirms(original, pair.ours)) or not axes.is_distinctive(original):
                return None
            each = "" if size == length else " of each slice" if size == 1 else f" of each block of {size}"
            return axes.explained(pair, "repeated", f"{times} copies{each} on axis {axis}")
    return None


def _probe(tensor: Tensor, axis: int, size: int, block: int) -> bytes:
    """Some bytes from the start of a block. A first row is often zeros, so they come from a middle one."""
    outer, length, inner = around(tensor, axis)
    first = (outer // 2 * length + block * size) * inner
    return bytes(tensor.read(first, first + min(size * inner, _PROBE)))


def _recurs(tensor: Tensor, axis: int, size: int) -> bool:
    """Whether the first two blocks of this size start alike."""
    return _probe(tensor, axis, size, 0) == _probe(tensor, axis, size, 1)


@functools.lru_cache(1024)
def _counts(length: int) -> tuple[list[int], list[int]]:
    """The numbers of equal blocks that an axis can be cut into, and the primes among them."""
    counts = [count for count in axes.divisors(length)[1:] if count <= _MAX_BLOCKS]
    return counts, [count for count in counts if len(axes.divisors(count)) == 2]


def _guesses(source: Tensor, theirs: Tensor) -> Iterator[tuple[int, int, Array]]:
    """For tensors of one shape: an axis, a size of block, and the expected block that each one may hold."""
    width = max(BITS[source.dtype] // 8, 8)
    starts_alike = contents.head(source, width) == contents.head(theirs, width)
    if starts_alike and len(source.shape) > 2 and (slices := _stacked(source, theirs)) is not None:
        yield 0, 1, slices
    for axis, length in enumerate(source.shape):
        if not 1 < length <= axes.MAX_SLICES:
            continue
        counts, primes = _counts(length)
        # Any number of copies of one block is also a prime number of copies of a larger block.
        if not starts_alike and not any(_recurs(theirs, axis, length // count) for count in primes):
            continue
        # A tensor that is filled with ones or NaN repeats at every distance, and would cost many guesses.
        start, element = _probe(theirs, axis, length, 0), BITS[source.dtype] // 8
        if start[element:] == start[:-element]:
            continue
        for count in counts:
            size = length // count
            if not _recurs(theirs, axis, size) or _recurs(source, axis, size):
                continue
            start = _probe(theirs, axis, size, 0)
            owners = [block for block in range(count) if _probe(source, axis, size, block) == start]
            yield from ((axis, size, np.full(count, block)) for block in owners[:_LISTED])
            for times in axes.divisors(count)[1:-1] if 0 in owners else ():
                yield axis, size, np.arange(count) // times
                yield axis, size, np.arange(count) // times * times


def _stacked(source: Tensor, theirs: Tensor) -> Array | None:
    """Which expected slice each one starts like, if some come twice, as stacked experts may."""
    _, length, inner = around(source, 0)
    if length > _MAX_BLOCKS or math.prod(source.shape[1:]) < 4 * axes.LEAST_ELEMENTS:
        return None
    probe = min(inner, contents.HEAD)
    starts = [bytes(source.read(at, at + probe)) for at in range(0, source.nbytes, inner)]
    owners, slices = {start: number for number, start in enumerate(starts)}, []
    for number, own in enumerate(starts):
        start = bytes(theirs.read(number * inner, number * inner + probe))
        if start not in owners:
            return None
        slices.append(number if start == own else owners[start])
    return np.array(slices) if len(set(slices)) < length else None
