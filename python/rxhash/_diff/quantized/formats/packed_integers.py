"""compressed-tensors' `pack-quantized`: integers of up to 8 bits, side by side in 32-bit words."""

from __future__ import annotations

import struct

from ..layout import (
    NEEDS_BYTES,
    Layout,
    Quantized,
    Stored,
    Unknown,
    checked,
    optional,
    present,
    scales_per_axis,
)

SUFFIXES = ("_packed",)
_INTEGERS = {"I64": "q", "I32": "i"}


def recognize(side: Stored, stem: str, suffix: str) -> Quantized | None:
    names = present(side, stem + suffix, f"{stem}_scale", f"{stem}_shape")
    if len(names) < 3:
        return None
    codes, scale, sizes = map(side.entry, names)
    data = side.data(names[2])
    if codes.dtype != "I32" or sizes.dtype not in _INTEGERS or sizes.shape != (len(codes.shape),):
        return None
    zero_point = optional(side, f"{stem}_zero_point")
    if data is None:
        return Unknown(stem, (*names, zero_point) if zero_point else names, NEEDS_BYTES)
    shape = struct.unpack(f"<{len(codes.shape)}{_INTEGERS[sizes.dtype]}", data.read(0, data.nbytes))
    if not shape:
        return None
    widths = [bits for bits in range(2, 9) if codes.shape == (*shape[:-1], -(-shape[-1] * bits // 32))]
    if len(widths) != 1:
        return None
    layout = Layout(
        name=stem,
        label=f"int{widths[0]}",
        shape=shape,
        codes=names[0],
        code_type="I8",
        bits=widths[0],
        is_packed=True,
        scale=names[1],
        scale_shape=scales_per_axis(shape, scale.shape),
        zero_point=zero_point,
        shape_tensor=names[2],
    )
    return checked(side, layout)
