"""Tensors that are computed from another as they are read, so that no second model is built.

NumPy is imported only by the reads that need it, since a plain digest should not wait for it.
"""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Hashable, Sequence

from .. import _native
from .._base.dtypes import BITS, LIBRARY_NAME
from .._base.text import quoted
from .._errors import FormatError
from .base import Access, Tensor
from .gather import gather
from .stored import FileTensor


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
        return gather(self.base, self.first, self.axes, start, stop)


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
