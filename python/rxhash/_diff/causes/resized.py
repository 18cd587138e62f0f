"""The causes in which one axis has another length: the tensor was sliced, repeated or padded."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Iterator

import numpy as np

from ..._base.dtypes import BITS
from ..._tensor.base import Tensor
from ..._tensor.numbers import Array, magnitudes, summarize, words
from ..._tensor.numpy_views import ZEROS, Rearranged, around
from ..._tensor.views import part_of
from .. import contents
from . import layouts
from .casts import MANTISSA_BITS
from .examination import ExaminedPair, Explanation

# The actual tensor is one block of the expected one, such as one rank's shard.

#: The most shards that are tried, and the most other places.
_MAX_SHARDS, _MAX_PLACES = 1024, 8


def explain_sliced(pair: ExaminedPair) -> Explanation | None:
    old, new = pair.ours.entry.shape, pair.theirs.entry.shape
    cut = layouts.resized_axes(pair)
    if not cut or any(new[axis] > old[axis] for axis in cut) or (source := layouts.source_of(pair)) is None:
        return None
    for starts in _places(pair, source, cut):
        guess = source
        for axis, start in zip(cut, starts, strict=True):
            guess = part_of(guess, source.name, axis, start, new[axis])
        if pair.confirms(guess, pair.theirs, is_likely=False):
            places = (
                f"{_describe_slice(start, new[axis], old[axis])} on axis {axis}"
                for axis, start in zip(cut, starts, strict=True)
            )
            return (
                layouts.explained(pair, "sliced", " and ".join(places))
                if layouts.is_distinctive(guess)
                else None
            )
    return None


def _places(pair: ExaminedPair, source: Tensor, cut: list[int]) -> Iterator[tuple[int, ...]]:
    """Where the block may start on each axis that was cut."""
    old, new = source.shape, pair.theirs.entry.shape
    shards = (
        dict.fromkeys([*range(0, old[axis] - new[axis], new[axis])[:_MAX_SHARDS], old[axis] - new[axis]])
        for axis in cut
    )
    yield from itertools.islice(itertools.product(*shards), _MAX_SHARDS)
    axis, theirs = cut[0], pair.theirs.data
    if len(cut) > 1 or theirs is None or old[axis] > layouts.MAX_SLICES:
        return
    whole, part, at = layouts.line(source, axis, 0), layouts.line(theirs, axis, 0), -1
    for _ in range(_MAX_PLACES):
        if (at := whole.find(part, at + 1)) < 0:
            return
        yield (at * 8 // BITS[source.dtype],)


def _describe_slice(start: int, size: int, length: int) -> str:
    if length % size == start % size == 0:
        return f"shard {start // size} of {length // size}"
    return f"slice {start}:{start + size}"


# The actual tensor is made of copies of the expected one, or of some of its blocks, along one axis.

#: The most blocks that an axis is cut into, and the most of them that a detail lists.
_MAX_BLOCKS, _LISTED = 512, 8
#: A block is recognised by this many of its first bytes.
_PROBE = 32


def explain_repeated(pair: ExaminedPair) -> Explanation | None:
    if pair.ours.entry.shape != pair.theirs.entry.shape:
        return _grown(pair)
    theirs = pair.theirs.data
    if theirs is None or pair.has_drifted:
        return None
    if theirs.nbytes <= contents.SMALL:
        # The first block comes again, and so does its first element. Only stacked experts may differ in that.
        data, first = contents.head(theirs, contents.SMALL), BITS.get(theirs.dtype, 8) // 8
        if data.find(data[:first], first) < 0 and len(theirs.shape) < 3:
            return None
    if (source := layouts.source_of(pair)) is None:
        return None
    for axis, size, blocks in _guesses(source, theirs):
        if pair.confirms(Rearranged(source, axis, _index(blocks, size)), pair.theirs):
            copied = int(np.bincount(blocks).argmax())
            if layouts.is_distinctive(part_of(source, source.name, axis, copied * size, size)):
                return layouts.explained(pair, "repeated", _describe_blocks(blocks, size, axis))
    return None


def _index(blocks: Array, size: int) -> Array:
    return np.ravel(blocks[:, None] * size + np.arange(size))


def _describe_blocks(blocks: Array, size: int, axis: int) -> str:
    listed = ", ".join(map(str, blocks[:_LISTED].tolist())) + ", ..." * (len(blocks) > _LISTED)
    return f"axis {axis} holds {'slices' if size == 1 else f'blocks of {size}:'} {listed}"


def _grown(pair: ExaminedPair) -> Explanation | None:
    """Every block comes several times in a row, as replicated KV heads do. One block may be the whole."""
    grown = layouts.resized_axes(pair)
    if len(grown) != 1:
        return None
    axis, source, theirs = grown[0], layouts.source_of(pair), pair.theirs.data
    length = pair.ours.entry.shape[axis]
    times, odd = divmod(pair.theirs.entry.shape[axis], length)
    if odd or times * length > layouts.MAX_SLICES:
        return None
    for size in reversed(layouts.divisors(length)):
        if theirs is not None and not _recurs(theirs, axis, size):
            continue
        blocks, original = np.arange(length // size), source
        if original is None and theirs is not None:
            original = Rearranged(theirs, axis, _index(blocks * times, size))
        if original is None:
            return None
        guess = Rearranged(original, axis, _index(blocks.repeat(times), size))
        if pair.confirms(guess, pair.theirs, is_likely=False):
            if not (source or pair.confirms(original, pair.ours)) or not layouts.is_distinctive(original):
                return None
            each = "" if size == length else " of each slice" if size == 1 else f" of each block of {size}"
            return layouts.explained(pair, "repeated", f"{times} copies{each} on axis {axis}")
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
    counts = [count for count in layouts.divisors(length)[1:] if count <= _MAX_BLOCKS]
    return counts, [count for count in counts if len(layouts.divisors(count)) == 2]


def _guesses(source: Tensor, theirs: Tensor) -> Iterator[tuple[int, int, Array]]:
    """For tensors of one shape: an axis, a size of block, and the expected block that each one may hold."""
    width = max(BITS[source.dtype] // 8, 8)
    starts_alike = contents.head(source, width) == contents.head(theirs, width)
    if starts_alike and len(source.shape) > 2 and (slices := _stacked(source, theirs)) is not None:
        yield 0, 1, slices
    for axis, length in enumerate(source.shape):
        if not 1 < length <= layouts.MAX_SLICES:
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
            for times in layouts.divisors(count)[1:-1] if 0 in owners else ():
                yield axis, size, np.arange(count) // times
                yield axis, size, np.arange(count) // times * times


def _stacked(source: Tensor, theirs: Tensor) -> Array | None:
    """Which expected slice each one starts like, if some come twice, as stacked experts may."""
    _, length, inner = around(source, 0)
    if length > _MAX_BLOCKS or math.prod(source.shape[1:]) < 4 * layouts.LEAST_ELEMENTS:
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


# The actual tensor is the expected one, with a padding before or after it on one axis.
#
# A padding is zeros, one finite constant, copies of the last slice, or finite values that were drawn anew.
# One that is nearly one of the first three, or nearly a repetition, may be damaged, so its finding says which
# part is equal, and has no cause.


def explain_padded(pair: ExaminedPair) -> Explanation | None:
    old, new = pair.ours.entry.shape, pair.theirs.entry.shape
    grown = layouts.resized_axes(pair)
    if len(grown) != 1 or not old[grown[0]] < new[grown[0]] <= layouts.MAX_SLICES:
        return None
    axis, source, theirs = grown[0], layouts.source_of(pair), pair.theirs.data
    length, added = old[axis], new[axis] - old[axis]
    for start, where in ((0, "end"), (added, "start")):
        place = f"{added:,} added at the {where} of axis {axis}"
        if theirs is not None:
            kept = part_of(theirs, theirs.name, axis, start, length)
            is_kept = contents.same_bytes(source, kept) if source else pair.confirms(kept, pair.ours)
            if is_kept and layouts.is_distinctive(kept):
                padding = part_of(theirs, theirs.name, axis, 0 if start else length, added)
                if filling := _filling(padding, kept, axis):
                    return layouts.explained(pair, "padded", f"{place}, {filling}")
                return layouts.explained(pair, None, f"equal but for {place}, which is an uneven padding")
        elif source is not None:
            index = np.pad(np.arange(length), (start, added - start), constant_values=ZEROS)
            guess = Rearranged(source, axis, index)
            if pair.confirms(guess, pair.theirs, is_likely=not start) and layouts.is_distinctive(source):
                return layouts.explained(pair, "padded", f"{place}, all zeros")
    return None


def _filling(padding: Tensor, kept: Tensor, axis: int) -> str | None:
    if contents.is_zero(padding) or _is_signed_zeros(padding):
        return "all zeros"
    if math.prod(padding.shape) < layouts.LEAST_ELEMENTS:
        return None
    if contents.is_constant(padding):
        is_finite = summarize(padding.dtype, padding.read(0, BITS[padding.dtype] // 8)).flaw is None
        return "all one value" if is_finite else None
    copies = Rearranged(kept, axis, np.full(padding.shape[axis], kept.shape[axis] - 1))
    if contents.same_bytes(copies, padding):
        return "copies of the last"
    repeats = Rearranged(kept, axis, np.arange(padding.shape[axis]) % kept.shape[axis])
    return "all new values" if _is_drawn(padding, (copies, repeats)) else None


def _is_signed_zeros(padding: Tensor) -> bool:
    """Values that were multiplied by zero, as a mask does it, keep their signs."""
    dtype = padding.dtype
    return dtype in MANTISSA_BITS and not any(
        magnitudes(dtype, words(dtype, padding.read(*piece))).any()
        for piece in contents.pieces(0, padding.nbytes, unit=8)
    )


def _is_drawn(padding: Tensor, patterns: Iterable[Tensor]) -> bool:
    """Whether its values are finite, varied and unlike each pattern, as are the rows that a resized embedding gets."""
    width = max(BITS.get(padding.dtype, 8) // 8, 1)
    own, *others = (np.frombuffer(contents.head(each, 4096), f"V{width}") for each in (padding, *patterns))
    if len(np.unique(own)) < layouts.LEAST_ELEMENTS or any(np.mean(own == each) > 0.5 for each in others):
        return False
    pieces = contents.pieces(0, padding.nbytes, unit=width)
    return not any(summarize(padding.dtype, padding.read(*piece)).flaw for piece in pieces)
