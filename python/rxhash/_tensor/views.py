"""Tensors that are computed from another as they are read, so that no second model is built.

NumPy is imported only by the reads that need it, since a plain digest should not wait for it.
"""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from .. import _native
from .._base.dtypes import BITS, LIBRARY_NAME
from .._base.text import quoted
from .._errors import FormatError
from .base import PIECE, Access, FileTensor, Tensor

# Turns a range of row-major positions into rectangles.


def boxes(shape: Sequence[int], start: int, stop: int) -> Iterator[tuple[slice, ...]]:
    """Cover a range of row-major positions, in order, with a few rectangular selections."""
    if start >= stop:
        return
    if not shape:
        yield ()
        return
    row = 1
    for size in shape[1:]:
        row *= size
    while start < stop:
        index, inside = divmod(start, row)
        whole_rows = 0 if inside else (stop - start) // row
        if whole_rows:
            yield (slice(index, index + whole_rows),)
            start += whole_rows * row
        else:
            end = min(row, inside + stop - start)
            for box in boxes(shape[1:], inside, end):
                yield (slice(index, index + 1), *box)
            start += end - inside


# Gathers the bytes of a strided view from a tensor that must be read, and can't be mapped.

#: Reading through a gap of this size costs about as much as starting another read after it.
_GAP = 8 << 10
#: About what Python spends in memory on each read, besides its bytes.
_READ_OVERHEAD = 128

#: Each axis's length and step in bytes, as in a `Placement`.
Axes: TypeAlias = Sequence[tuple[int, int]]


def _block(base: Tensor, corner: int, axes: Axes) -> list[bytes]:
    """The bytes of a rectangular block that starts at the byte `corner`, in pieces."""
    # One read of `length` bytes covers the axes with small steps, as long as the gaps in them are small.
    far, length = (
        sorted((axis for axis, (size, _) in enumerate(axes) if size > 1), key=lambda axis: axes[axis][1]),
        1,
    )
    while far and axes[far[0]][1] - length <= _GAP:
        size, step = axes[far.pop(0)]
        length += (size - 1) * step
    nbytes = math.prod(size for size, _ in axes)
    # A block with wide gaps is halved until what is read is little, or not much more than what is wanted.
    if math.prod(axes[axis][0] for axis in far) * (length + _READ_OVERHEAD) > max(PIECE, 2 * nbytes):
        axis = next(axis for axis, (size, _) in enumerate(axes) if size > 1)
        (size, step), half = axes[axis], axes[axis][0] // 2
        return [
            *_block(base, corner, [*axes[:axis], (half, step), *axes[axis + 1 :]]),
            *_block(base, corner + half * step, [*axes[:axis], (size - half, step), *axes[axis + 1 :]]),
        ]
    offsets, packed = [corner], list(axes)
    for axis in far:
        size, step = axes[axis]
        packed[axis] = size, length * len(offsets)
        offsets = [offset + index * step for index in range(size) for offset in offsets]
    parts = [base.read(offset, offset + length) for offset in offsets]
    data = b"".join(parts) if len(parts) > 1 else parts[0]
    return [_native.read((_native.Recipe.gather(data, 0, packed), 0, nbytes))]


def _gather(base: Tensor, first: int, axes: Axes, start: int, stop: int) -> memoryview:
    """A range of the bytes of a view. `first` and `axes` are as in a `Placement`."""
    pieces, width = [], axes[-1][0]
    for box in boxes([size for size, _ in axes[:-1]], start // width, stop // width):
        own = [(each.stop - each.start, step) for each, (_, step) in zip(box, axes, strict=False)]
        corner = first + sum(each.start * step for each, (_, step) in zip(box, axes, strict=False))
        pieces += _block(base, corner, [*own, *axes[len(box) :]])
    return memoryview(b"".join(pieces))


def cast_bytes(data: bytes | memoryview, dtype: str, to: str) -> bytes:
    """Values of one floating dtype in another."""
    return _native.read((_native.Recipe.cast(data, dtype, to), 0, len(data) * BITS[to] // BITS[dtype]))


class View(Tensor):
    __slots__ = ("base",)

    def __init__(self, base: Tensor, name: str, dtype: str, shape: tuple[int, ...], nbytes: int) -> None:
        super().__init__(name, dtype, shape, nbytes, base.from_numpy)
        self.base = base

    def access(self) -> Access:
        # A view reads through its base, which brings the bytes to the host by itself.
        return self.base.access()._replace(device=None)

    def position(self, offset: int) -> int:
        """How many of its bytes come from the first `offset` bytes of its base."""
        return offset


class Cast(View):
    """Its base in another floating dtype, or in another integer dtype."""

    __slots__ = ()

    def __init__(self, base: Tensor, dtype: str) -> None:
        super().__init__(base, base.name, dtype, base.shape, base.nbytes * BITS[dtype] // BITS[base.dtype])

    def access(self) -> Access:
        return self.base.access() if not isinstance(self.base, View) else super().access()

    def position(self, offset: int) -> int:
        return offset * BITS[self.dtype] // BITS[self.base.dtype]

    def in_base(self, offset: int) -> int:
        """The offset in its base that one of its own offsets comes from."""
        return offset * BITS[self.base.dtype] // BITS[self.dtype]

    def convert(self, data: memoryview) -> memoryview:
        """Its bytes for some bytes of its base."""
        old, new = self.base.dtype, self.dtype
        if new in _native.FLOATS:
            return memoryview(cast_bytes(data, old, new))
        import numpy as np

        return np.frombuffer(data, LIBRARY_NAME[old]).astype(LIBRARY_NAME[new]).view(np.uint8).data

    def span(self, start: int, stop: int) -> _native.Span | None:
        source = (
            self.base.span(self.in_base(start), self.in_base(stop)) if self.dtype in _native.FLOATS else None
        )
        return (
            None
            if source is None
            else (_native.Recipe.cast(source, self.base.dtype, self.dtype), 0, stop - start)
        )

    def read(self, start: int, stop: int) -> memoryview:
        if (span := self.span(start, stop)) is not None:
            return memoryview(_native.read(span))
        return self.convert(self.base.read(self.in_base(start), self.in_base(stop)))


class ByteSwapped(View):
    """Its base, whose numbers are stored big-endian."""

    __slots__ = ()

    def __init__(self, base: Tensor) -> None:
        super().__init__(base, base.name, base.dtype, base.shape, base.nbytes)

    def read(self, start: int, stop: int) -> memoryview:
        import numpy as np

        width = BITS[self.dtype] // (
            16 if self.dtype.startswith("C") else 8
        )  # Each half of a complex number.
        return np.frombuffer(self.base.read(start, stop), f"u{width}").byteswap().view(np.uint8).data


class Strided(View):
    """Elements that lie at regular steps in its base. `first` and `axes` are as in a `Placement`."""

    __slots__ = ("_identity", "axes", "first", "is_one_range")
    #: A batch of a transposed view takes a read from every row of its base, so few batches are best.
    BATCH = 32 << 20

    def __init__(
        self,
        base: Tensor,
        like: Tensor,
        first: int,
        axes: Sequence[tuple[int, int]],
        identity: Hashable | None = None,
    ) -> None:
        """`like` gives its name, dtype and shape."""
        super().__init__(base, like.name, like.dtype, like.shape, like.nbytes)
        self.first, self.axes, self._identity = first, axes, identity
        sizes = [size for size, _ in axes]
        self.is_one_range = not like.nbytes or all(
            size == 1 or step == math.prod(sizes[axis + 1 :]) for axis, (size, step) in enumerate(axes)
        )

    def access(self) -> Access:
        steps = [step for size, step in self.axes if size > 1]
        is_in_order = steps == sorted(steps, reverse=True)
        return super().access() if is_in_order else Access(batch=self.BATCH)

    def identity(self) -> Hashable | None:
        return self._identity

    def span(self, start: int, stop: int) -> _native.Span | None:
        if self.is_one_range:
            return self.base.span(self.first + start, self.first + stop)
        storage = self.base.span(0, self.base.nbytes)
        # The core gathers only from memory: a buffer, or an address with a length.
        if isinstance(storage, memoryview) or (storage is not None and len(storage) == 2):
            return _native.Recipe.gather(storage, self.first, self.axes), start, stop - start
        return None

    def read(self, start: int, stop: int) -> memoryview:
        if start == stop:
            return memoryview(b"")
        if self.is_one_range:
            return self.base.read(self.first + start, self.first + stop)
        if (span := self.span(start, stop)) is not None:
            return memoryview(_native.read(span))
        return _gather(self.base, self.first, self.axes, start, stop)


class Outline(Tensor):
    """A tensor's name, dtype and shape, with no bytes behind them."""

    __slots__ = ()

    def read(self, start: int, stop: int) -> memoryview:
        raise AssertionError("an outline has no bytes")


class Permuted(Strided):
    """Its base with the axes in another order."""

    __slots__ = ("order",)

    def __init__(self, base: Tensor, order: tuple[int, ...]) -> None:
        width, shape = BITS[base.dtype] // 8, tuple(base.shape[axis] for axis in order)
        axes = [(base.shape[axis], width * math.prod(base.shape[axis + 1 :])) for axis in order]
        super().__init__(base, Outline(base.name, base.dtype, shape, base.nbytes), 0, [*axes, (width, 1)])
        self.order = order


class _Part(Strided):
    """A range of one axis: `run` bytes out of every `stride` bytes of its base."""

    __slots__ = ("run", "stride")

    def __init__(self, base: Tensor, name: str, axis: int, start: int, size: int | None) -> None:
        self.stride = base.nbytes // math.prod(base.shape[:axis]) if base.nbytes else 0
        length, count = base.shape[axis] or 1, 1 if size is None else size
        (first, odd_start), (self.run, odd_size) = (divmod(self.stride * n, length) for n in (start, count))
        if odd_start or odd_size:
            raise FormatError(
                f"The part {quoted(name)} does not start and end on whole bytes. Split it elsewhere."
            )
        shape = (*base.shape[:axis], *(() if size is None else (size,)), *base.shape[axis + 1 :])
        tie, width = base.identity(), max(BITS.get(base.dtype, 8) // 8, 1)
        super().__init__(
            base,
            Outline(name, base.dtype, shape, base.nbytes * count // length),
            first,
            [(math.prod(base.shape[:axis]), self.stride), (self.run // width, width), (width, 1)],
            tie if tie is None or shape == base.shape else (tie, axis, start, size),
        )
        if not self.nbytes:
            self._identity = None

    def position(self, offset: int) -> int:
        rows, inside = divmod(offset, self.stride or 1)
        return rows * self.run + min(max(inside - self.first, 0), self.run)


@functools.singledispatch
def part_of(tensor: Tensor, name: str, axis: int, start: int, size: int | None) -> Tensor:
    """A range of one axis. With no size, it is the one index `start`, and the axis is dropped.

    A kind of tensor that has views of its own, as one on a GPU does, registers a better way.
    """
    return _Part(tensor, name, axis, start, size)


@functools.singledispatch
def cast_to(tensor: Tensor, dtype: str) -> Tensor:
    return Cast(tensor, dtype)


def renamed(tensor: Tensor, name: str) -> Tensor:
    """The same tensor under another name. A source's own tensors keep theirs, so that it can be read again."""
    if name == tensor.name:
        return tensor
    twin = copy.copy(tensor)
    twin.name = name
    return twin


def before_cast(tensor: Tensor) -> Tensor:
    return tensor.base if isinstance(tensor, Cast) else tensor


def origin_of(tensor: Tensor) -> Hashable:
    """A key for the stored tensor that it is a part, a cast or a renaming of."""
    if isinstance(tensor, View):
        return origin_of(tensor.base)
    return tensor.key if isinstance(tensor, FileTensor) else tensor


def position_in(tensor: Tensor, offset: int) -> int:
    """How many of its bytes come from the first `offset` bytes of its origin."""
    return tensor.position(position_in(tensor.base, offset)) if isinstance(tensor, View) else offset


# Describes a strided view of a row-major tensor as a box of it, with the axes in some order.


class Cut(NamedTuple):
    """A box of a tensor. `starts` and `sizes` have an entry for each of that tensor's axes."""

    starts: tuple[int, ...]
    sizes: tuple[int, ...]
    #: The tensor's axis for each axis of the view. The others have size 1, and the view drops them.
    axes: tuple[int, ...]


def cut_of(whole: Sequence[int], shape: Sequence[int], strides: Sequence[int], offset: int) -> Cut | None:
    """None if the view is no box, as when it merges two axes or takes every other row."""
    if not math.prod(whole):
        return None
    steps = [math.prod(whole[axis + 1 :]) for axis in range(len(whole))]
    starts = tuple(offset // step % length for step, length in zip(steps, whole, strict=True))
    sizes, axes = [1] * len(whole), list[int]()
    for size, stride in zip(shape, strides, strict=True):
        fitting = (
            axis
            for axis, step in enumerate(steps)
            if step == stride and axis not in axes and starts[axis] + size <= whole[axis]
        )
        if (axis := next(fitting, None)) is None:
            return None
        axes.append(axis)
        sizes[axis] = size
    return Cut(starts, tuple(sizes), tuple(axes))


def cut_out(tensor: Tensor, name: str, cut: Cut) -> Tensor:
    """The box, with its axes in the tensor's own order."""
    for axis in reversed(range(len(tensor.shape))):
        if axis not in cut.axes:
            tensor = part_of(tensor, name, axis, cut.starts[axis], None)
        elif cut.sizes[axis] != tensor.shape[axis]:
            tensor = part_of(tensor, name, axis, cut.starts[axis], cut.sizes[axis])
    return renamed(tensor, name)
