"""gpt-oss's MXFP4: `_blocks` has 16 bytes for each group of 32 codes, and `_scales` an exponent."""

from __future__ import annotations

from ..layout import EXPONENTS, Layout, Quantized, Stored, checked

#: transformers' checkpoints have the first form, and OpenAI's original ones the second.
SUFFIXES = ("_blocks", ".blocks")


def recognize(side: Stored, stem: str, suffix: str) -> Quantized | None:
    if (name := f"{stem}{suffix[0]}scales") not in side.names:
        return None
    codes, scale = side.entry(stem + suffix), side.entry(name)
    if codes.dtype != "U8" or scale.dtype not in EXPONENTS:
        return None
    if len(scale.shape) < 2 or codes.shape != (*scale.shape, 16):
        return None
    layout = Layout(
        name=stem,
        label="MXFP4",
        shape=(*scale.shape[:-1], 32 * scale.shape[-1]),
        codes=stem + suffix,
        code_type="F4",
        bits=4,
        is_packed=True,
        scale=name,
        scale_shape=scale.shape,
        is_transposed=suffix == "_blocks",
    )
    return checked(side, layout)
