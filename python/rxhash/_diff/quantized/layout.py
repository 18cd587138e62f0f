"""What a format says about one quantised weight: a `Layout`, or `Unknown` if its values can't be had."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple, Protocol, TypeAlias

from ..._base.side_file import SideFile
from ..._tensor.base import Tensor
from ..sides import Side

Shape: TypeAlias = tuple[int, ...]
#: The dtypes that hold one code in each byte, with what a report calls them.
BYTE_CODES = {
    "I8": "int8",
    "F8_E4M3": "fp8 e4m3",
    "F8_E5M2": "fp8 e5m2",
    "F8_E4M3FNUZ": "fp8 e4m3fnuz",
    "F8_E5M2FNUZ": "fp8 e5m2fnuz",
}
#: The dtypes of weights that are not quantised.
PLAIN = ("F64", "F32", "F16", "BF16")
#: Scales that are powers of two. Files that are older than the dtype hold the same bytes as U8.
EXPONENTS = ("F8_E8M0", "U8")
NEEDS_BYTES = "quantised, which digests alone can't prove: compare with the weights themselves"


class Entry(Protocol):
    @property
    def dtype(self) -> str: ...
    @property
    def shape(self) -> Shape: ...


class Stored(NamedTuple):
    """What a format may look at. A side of a comparison has it, and so has a scan, which makes no digests."""

    names: Collection[str]
    entry: Callable[[str], Entry]
    #: A tensor's bytes, if they can be read again.
    data: Callable[[str], Tensor | None]
    #: The digests of the plain values.
    extras: Mapping[str, str | None]
    model_type: object = None

    @classmethod
    def of(cls, side: Side) -> Stored:
        config = side.manifest._files.get("config.json", SideFile()).content
        model_type = getattr(getattr(side.module, "config", None), "model_type", None)
        if isinstance(config, dict):
            model_type = config.get("model_type")
        return cls(
            side.names, side.entry, lambda name: side.tensor(name).data, side.manifest.extras, model_type
        )


class Unknown(NamedTuple):
    """A quantised weight that rxhash can't decode."""

    #: The name that the weight has when it is not quantised.
    name: str
    parts: tuple[str, ...]
    reason: str


@dataclasses.dataclass(frozen=True, kw_only=True)
class Layout:
    """A weight whose elements are `(code - zero point) * scale * global scale`."""

    #: The name that the weight has when it is not quantised.
    name: str
    label: str
    #: The shape of the codes, once they are unpacked.
    shape: Shape
    codes: str
    #: A dtype of `BYTE_CODES`, or F4. Narrower integers are I8 with fewer `bits`.
    code_type: str
    scale: str
    #: How many scales there are along each axis.
    scale_shape: Shape
    bits: int = 8
    #: Whether the codes, and the zero points, lie side by side in a stream of bits.
    is_packed: bool = False
    zero_point: str | None = None
    global_scale: str | None = None
    divides_by_global_scale: bool = False
    #: Whether the scales lie in the tiles of 128 by 4 that NVIDIA's kernels read.
    is_swizzled: bool = False
    #: Whether the weight has its last two axes the other way round when it is not quantised.
    is_transposed: bool = False
    #: A tensor that holds nothing but `shape`.
    shape_tensor: str | None = None
    #: The weight's own shape, if its blocks run on from row to row. `shape` then has a row for each block.
    unblocked_shape: Shape | None = None

    @property
    def parts(self) -> tuple[str, ...]:
        names = (self.codes, self.scale, self.zero_point, self.global_scale, self.shape_tensor)
        return tuple(name for name in names if name is not None)

    @property
    def block(self) -> Shape:
        """How many elements share a scale along each axis."""
        return tuple(map(block_length, self.shape, self.scale_shape))


class NestedScales(NamedTuple):
    """Scales that are quantised themselves. Each is `book[code] * scale + offset`."""

    book: str
    scale: str
    block: int
    offset: float


@dataclasses.dataclass(frozen=True, kw_only=True)
class AbsmaxLayout(Layout):
    """A weight of bitsandbytes, in which a block's scale is by definition the size of its largest element."""

    nested: NestedScales | None = None
    #: The tensors that describe the format.
    state: tuple[str, ...] = ()

    @property
    def parts(self) -> tuple[str, ...]:
        return (self.codes, self.scale, *self.state)


Quantized: TypeAlias = Layout | Unknown


def block_length(length: int, count: int) -> int:
    """How long each of `count` blocks is on an axis, of which the last may be cut short. 0 if none fits."""
    if count <= 1:
        return length * count
    power = 1 << (-(-length // count) - 1).bit_length()
    if -(-length // power) == count:
        return power
    return 0 if length % count else length // count


def present(side: Stored, *names: str) -> tuple[str, ...]:
    return tuple(name for name in names if name in side.names)


def optional(side: Stored, *names: str) -> str | None:
    return next(iter(present(side, *names)), None)


def scales_per_axis(shape: Shape, stored: Shape) -> Shape:
    """A scale's shape with as many axes as the weight has. Writers leave out the last ones of length 1."""
    if math.prod(stored) == 1:
        return (1,) * len(shape)
    if stored == shape[: len(stored)]:
        return stored + (1,) * (len(shape) - len(stored))
    return stored


def checked(side: Stored, layout: Layout) -> Quantized:
    """The layout, if all of its tensors have dtypes and shapes that fit it."""
    scale, problem = side.entry(layout.scale), ""
    if not layout.shape or 0 in layout.shape:
        problem = "a weight that has no axes or no elements"
    elif scale.dtype not in (*PLAIN, *EXPONENTS, "F8_E4M3"):
        problem = "scales that are not floats"
    elif len(layout.scale_shape) != len(layout.shape) or 0 in layout.block:
        problem = f"scales of shape {list(scale.shape)}, which don't fit a weight of {list(layout.shape)}"
    elif layout.zero_point and not _zero_points_fit(side, layout, layout.zero_point):
        problem = "zero points in a layout that rxhash doesn't know"
    elif layout.global_scale:
        entry = side.entry(layout.global_scale)
        counts = scales_per_axis(layout.shape, entry.shape)
        if entry.dtype not in PLAIN or counts not in (
            (1,) * len(layout.shape),
            (*layout.shape[:-2], 1, 1),
        ):
            problem = "a global scale in a layout that rxhash doesn't know"
    return Unknown(layout.name, layout.parts, f"{layout.label} with {problem}") if problem else layout


def _zero_points_fit(side: Stored, layout: Layout, name: str) -> bool:
    entry, counts = side.entry(name), layout.scale_shape
    if entry.dtype == "I32" and layout.is_packed:
        return len(counts) == 2 and entry.shape == (-(-counts[0] * layout.bits // 32), counts[1])
    is_code = entry.dtype in (layout.code_type, "I32", "I64") and entry.dtype != "F4"
    return is_code and scales_per_axis(layout.shape, entry.shape) == counts
