"""torchao's subclasses, by their inner tensors: `weight.qdata` when live, `_weight_qdata` in safetensors."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from ...._base.dtypes import LIBRARY_NAME
from ...._base.extras import extra_of, extra_of_text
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
from .fp4 import VARIANTS, unpacked_shape

# The plain values that a live torchao tensor keeps beside its inner tensors.

CONTEXT = ".__context__."
#: These choose a kernel, or say how the codes were chosen. None changes what a code stands for.
_INERT = ("kernel_preference", "mm_config", "use_triton_kernel", "reduce_range")
#: These matter unless they are None, because they quantise activations.
_ACTIVATIONS = ("act_quant_kwargs", "activation_quantization")
#: The floats that a weight or a code can be. E8M0 holds only scales.
_TORCH_NAMES = {name: own for name, own in LIBRARY_NAME.items() if "float" in own and name != "F8_E8M0"}


def _dtype_digest(name: str) -> str | None:
    return extra_of_text(f"<torch.{name}>").digest


def _implied(layout: Layout) -> dict[str, str | None]:
    """The digest that each setting has if torchao decodes the weight as the layout does."""
    codes = _dtype_digest(_TORCH_NAMES.get(layout.code_type, f"int{layout.bits}"))
    return {
        "block_size": extra_of(layout.block[-1]).digest,
        **{f"block_size.{axis}": extra_of(length).digest for axis, length in enumerate(layout.block)},
        "is_swizzled_scales": extra_of(layout.is_swizzled).digest,
        "elem_dtype": codes,
        "target_dtype": codes,
    }


def _contradiction(side: Stored, layout: Layout) -> str | None:
    """A setting by which torchao would decode other values than the tensors' shapes and dtypes suggest."""
    for key, digest in _implied(layout).items():
        if side.extras.get(layout.name + CONTEXT + key, digest) != digest:
            return key.partition(".")[0]
    return None


def settled(side: Stored, layout: Layout, plain_dtype: str | None) -> Iterator[str]:
    """The names of the settings that add nothing to a verdict on the weight."""
    wanted = _implied(layout) | dict.fromkeys(_ACTIVATIONS, extra_of(None).digest)
    if plain_dtype in _TORCH_NAMES:
        wanted |= dict.fromkeys(("dtype", "orig_dtype"), _dtype_digest(_TORCH_NAMES[plain_dtype]))
    prefix, extras = layout.name + CONTEXT, side.extras
    yield from (prefix + key for key in _INERT)
    yield from (prefix + key for key, digest in wanted.items() if extras.get(prefix + key) == digest)


SUFFIXES = (".qdata", "_qdata")
#: Inner tensors that change what the codes mean, in ways that rxhash doesn't follow.
_FOREIGN = ("act_pre_scale", "sparse_metadata", "scale_and_zero", "group_scale", "group_zero", "row_scale")
#: The bits of the narrow integers that torchao keeps in int8, by the digest of their dtype.
_NARROW = {extra_of_text(f"<torch.int{bits}>").digest: bits for bits in range(2, 8)}


def recognize(side: Stored, stem: str, suffix: str) -> Quantized | None:
    prefix, name = stem + suffix[0], stem
    if suffix == "_qdata":
        module, dot, leaf = stem.rpartition(".")
        name = module + dot + leaf.removeprefix("_")
    layout = None if present(side, *(prefix + each for each in _FOREIGN)) else _layout(side, name, prefix)
    if layout is not None:
        weight = checked(side, layout)
        if isinstance(weight, Layout) and (key := _contradiction(side, weight)):
            return Unknown(name, weight.parts, f"{weight.label} whose {key} doesn't fit its codes and scales")
        return weight
    inner = ("qdata", "scale", "zero_point", "per_tensor_scale", *_FOREIGN)
    parts = present(side, *(prefix + each for each in inner))
    return Unknown(name, parts, "quantised by torchao in a layout that rxhash doesn't know")


def _layout(side: Stored, name: str, prefix: str) -> Layout | None:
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
        if bits := _NARROW.get(side.extras.get(f"{prefix}__context__.target_dtype")):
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
