"""MXFP4 and NVFP4, as compressed-tensors and NVIDIA's Model Optimizer write them: two codes in each byte."""

from __future__ import annotations

from ..layout import EXPONENTS, Layout, Quantized, Shape, Stored, checked, optional

SUFFIXES = ("_scale",)
#: For each dtype of the scales, the format's name and how many elements share a scale.
VARIANTS = {"F8_E4M3": ("NVFP4", 16)} | dict.fromkeys(EXPONENTS, ("MXFP4", 32))


def unpacked_shape(side: Stored, codes: str) -> Shape | None:
    """The shape of a tensor's 4-bit codes, if its dtype can hold any."""
    entry = side.entry(codes)
    if not entry.shape or entry.dtype not in ("U8", "F4"):
        return None
    return entry.shape if entry.dtype == "F4" else (*entry.shape[:-1], 2 * entry.shape[-1])


def recognize(side: Stored, stem: str, suffix: str) -> Quantized | None:
    codes, scale = optional(side, f"{stem}_packed", stem), side.entry(stem + suffix)
    if codes is None or scale.dtype not in VARIANTS or (shape := unpacked_shape(side, codes)) is None:
        return None
    label, group = VARIANTS[scale.dtype]
    if shape[-1] % group or scale.shape != (*shape[:-1], shape[-1] // group):
        return None
    # compressed-tensors stores the reciprocal of what the Model Optimizer stores.
    divisor = optional(side, f"{stem}_global_scale")
    layout = Layout(
        name=stem,
        label=label,
        shape=shape,
        codes=codes,
        code_type="F4",
        bits=4,
        is_packed=True,
        scale=stem + suffix,
        scale_shape=scale.shape,
        global_scale=divisor or optional(side, f"{stem}_scale_2"),
        divides_by_global_scale=divisor is not None,
    )
    return checked(side, layout)
