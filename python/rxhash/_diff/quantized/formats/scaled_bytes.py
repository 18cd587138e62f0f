"""fp8 or int8 under the weight's own name, with a `_scale` or `_scale_inv` for the tensor, a row or a block."""

from __future__ import annotations

from ..layout import (
    BYTE_CODES,
    Layout,
    Quantized,
    Stored,
    Unknown,
    checked,
    optional,
    present,
    scales_per_axis,
)

#: Despite its name, `weight_scale_inv` multiplies the codes, just as `weight_scale` does.
SUFFIXES = ("_scale", "_scale_inv")


def recognize(side: Stored, stem: str, suffix: str) -> Quantized | None:
    if stem not in side.names or (codes := side.entry(stem)).dtype not in BYTE_CODES:
        return None
    scales = present(side, *(stem + each for each in SUFFIXES))
    if len(scales) > 1:
        return Unknown(stem, (stem, *scales), "there are two scales, and rxhash can't tell which applies")
    layout = Layout(
        name=stem,
        label=BYTE_CODES[codes.dtype],
        shape=codes.shape,
        codes=stem,
        code_type=codes.dtype,
        scale=stem + suffix,
        scale_shape=scales_per_axis(codes.shape, side.entry(stem + suffix).shape),
        zero_point=optional(side, f"{stem}_zero_point"),
    )
    return checked(side, layout)
