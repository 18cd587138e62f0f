"""torchao's subclasses, by their inner tensors: `weight.qdata` when live, `_weight_qdata` in safetensors."""

from __future__ import annotations

import dataclasses

from ...._base.extras import extra_of_text
from ...sides import Side
from ..layout import BYTE_CODES, Layout, Quantized, Unknown, checked, optional, present, scales_per_axis
from .fp4 import VARIANTS, unpacked_shape
from .torchao_settings import contradiction

SUFFIXES = (".qdata", "_qdata")
#: Inner tensors that change what the codes mean, in ways that rxhash doesn't follow.
_FOREIGN = ("act_pre_scale", "sparse_metadata", "scale_and_zero", "group_scale", "group_zero", "row_scale")
#: The bits of the narrow integers that torchao keeps in int8, by the digest of their dtype.
_NARROW = {extra_of_text(f"<torch.int{bits}>").digest: bits for bits in range(2, 8)}


def recognize(side: Side, stem: str, suffix: str) -> Quantized | None:
    prefix, name = stem + suffix[0], stem
    if suffix == "_qdata":
        module, dot, leaf = stem.rpartition(".")
        name = module + dot + leaf.removeprefix("_")
    layout = None if present(side, *(prefix + each for each in _FOREIGN)) else _layout(side, name, prefix)
    if layout is not None:
        weight = checked(side, layout)
        if isinstance(weight, Layout) and (key := contradiction(side, weight)):
            return Unknown(name, weight.parts, f"{weight.label} whose {key} doesn't fit its codes and scales")
        return weight
    inner = ("qdata", "scale", "zero_point", "per_tensor_scale", *_FOREIGN)
    parts = present(side, *(prefix + each for each in inner))
    return Unknown(name, parts, "quantised by torchao in a layout that rxhash doesn't know")


def _layout(side: Side, name: str, prefix: str) -> Layout | None:
    if f"{prefix}scale" not in side.names:
        return None
    codes, scale = side.entry(f"{prefix}qdata"), side.entry(f"{prefix}scale")
    layout = Layout(
        name=name,
        label=BYTE_CODES.get(codes.dtype, ""),
        shape=codes.shape,
        codes=f"{prefix}qdata",
        code_type=codes.dtype,
        scale=f"{prefix}scale",
        scale_shape=scales_per_axis(codes.shape, scale.shape),
        zero_point=optional(side, f"{prefix}zero_point"),
        global_scale=optional(side, f"{prefix}per_tensor_scale"),
    )
    if scale.dtype not in VARIANTS:
        if bits := _NARROW.get(side.manifest.extras.get(f"{prefix}__context__.target_dtype")):
            layout = dataclasses.replace(layout, label=f"int{bits}", bits=bits)
        return layout if codes.dtype in BYTE_CODES else None
    label, group = VARIANTS[scale.dtype]
    if shape := unpacked_shape(side, layout.codes):
        layout = dataclasses.replace(layout, label=label, shape=shape, code_type="F4", bits=4, is_packed=True)
    elif codes.dtype not in BYTE_CODES or not codes.shape:
        return None
    counts = (*layout.shape[:-1], layout.shape[-1] // group)
    is_swizzled = len(counts) == 2 and scale.shape == (-(-counts[0] // 128) * 32, -(-counts[1] // 4) * 16)
    if scale.shape != counts and not is_swizzled:
        return None
    return dataclasses.replace(layout, scale_shape=counts, is_swizzled=is_swizzled)
