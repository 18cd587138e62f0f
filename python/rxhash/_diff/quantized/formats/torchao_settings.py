"""The plain values that a live torchao tensor keeps beside its inner tensors."""

from __future__ import annotations

from collections.abc import Iterator

from ...._base.dtypes import LIBRARY_NAME
from ...._base.extras import extra_of, extra_of_text
from ...sides import Side
from ..layout import Layout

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


def contradiction(side: Side, layout: Layout) -> str | None:
    """A setting by which torchao would decode other values than the tensors' shapes and dtypes suggest."""
    for key, digest in _implied(layout).items():
        if side.manifest.extras.get(layout.name + CONTEXT + key, digest) != digest:
            return key.partition(".")[0]
    return None


def settled(side: Side, layout: Layout, plain_dtype: str | None) -> Iterator[str]:
    """The names of the settings that add nothing to a verdict on the weight."""
    wanted = _implied(layout) | dict.fromkeys(_ACTIVATIONS, extra_of(None).digest)
    if plain_dtype in _TORCH_NAMES:
        wanted |= dict.fromkeys(("dtype", "orig_dtype"), _dtype_digest(_TORCH_NAMES[plain_dtype]))
    prefix, extras = layout.name + CONTEXT, side.manifest.extras
    yield from (prefix + key for key in _INERT)
    yield from (prefix + key for key, digest in wanted.items() if extras.get(prefix + key) == digest)
