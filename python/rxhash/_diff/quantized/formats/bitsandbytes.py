"""bitsandbytes' NF4 and FP4, whose blocks run along the flattened weight, and its int8 with a scale for each row."""

from __future__ import annotations

import json
import math
import struct
from typing import Any

from ..layout import NEEDS_BYTES, AbsmaxLayout, NestedScales, Quantized, Shape, Stored, Unknown, present

SUFFIXES = (".quant_map", ".SCB")
_FP4 = (0.0, 1 / 192, 2 / 3, 1.0, 1 / 3, 1 / 2, 1 / 6, 1 / 4)
#: What the 16 codes stand for. Most kernels have these built in, and some read the file's `quant_map`.
BOOKS = {
    "NF4": (
        *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
        *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
        *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941),
        *(0.7229568362236023, 1.0),
    ),
    "FP4": (*_FP4, *(-each for each in _FP4)),
}
_STATES = {".quant_state.bitsandbytes__nf4": "NF4", ".quant_state.bitsandbytes__fp4": "FP4"}
_NESTED = (".nested_quant_map", ".nested_absmax")
_BLOCKS = (32, 64, 128, 256, 512, 1024, 2048, 4096)
_LONGEST_STATE = 4096
#: The bytes in an element of each dtype that may hold the codes. FSDP needs them to look like floats.
_STORAGE = {"U8": 1, "I8": 1, "F16": 2, "BF16": 2, "F32": 4}
#: These models' `Conv1D` layers hold their weights transposed, which transformers undoes as it quantises.
_CONV1D_MODELS = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer")
_CONV1D_WEIGHTS = (".c_attn.weight", ".q_attn.weight", ".c_proj.weight", ".c_fc.weight")


class _Misfit(Exception):
    """The text names the part that bitsandbytes would not have written so."""


def _require(side: Stored, name: str, dtype: str, shape: Shape) -> None:
    if name not in side.names or (side.entry(name).dtype, side.entry(name).shape) != (dtype, shape):
        raise _Misfit(name.rpartition(".")[2])


def _bytes(side: Stored, name: str) -> bytes:
    data = side.data(name)
    assert data is not None
    return bytes(data.read(0, min(data.nbytes, _LONGEST_STATE)))


def _is_transposed(side: Stored, name: str) -> bool:
    return side.model_type in _CONV1D_MODELS and name.endswith(_CONV1D_WEIGHTS)


def _int8(side: Stored, name: str, parts: tuple[str, ...]) -> AbsmaxLayout:
    shape = side.entry(name).shape
    if side.entry(name).dtype != "I8" or len(shape) != 2 or 0 in shape:
        raise _Misfit("weight")
    _require(side, parts[1], "F32", shape[:1])
    # Any other number stands for the tiles of an old GPU's kernels.
    if parts[2:] and _bytes(side, parts[2]) != b"\0":
        raise _Misfit("weight_format")
    return AbsmaxLayout(
        name=name,
        label="bitsandbytes' int8",
        shape=shape,
        codes=name,
        code_type="I8",
        scale=parts[1],
        scale_shape=(shape[0], 1),
        is_transposed=_is_transposed(side, name),
        state=parts[2:],
    )


def _state(side: Stored, name: str, kind: str) -> dict[str, Any]:
    """The JSON that holds the weight's shape and the length of its blocks."""
    try:
        state: dict[str, Any] = json.loads(_bytes(side, name))
        fits = state["quant_type"] == kind.lower() and state["dtype"] in ("float32", "float16", "bfloat16")
        fits &= state["blocksize"] in _BLOCKS and len(state["shape"]) > 0
        fits &= all(isinstance(size, int) and size > 0 for size in (state["blocksize"], *state["shape"]))
        if "nested_offset" in state:
            fits &= isinstance(state["nested_blocksize"], int) and state["nested_blocksize"] in _BLOCKS
            fits &= state["nested_dtype"] == "float32" and math.isfinite(state["nested_offset"])
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
        fits = False
    if not fits:
        raise _Misfit("quant_state")
    return state


def _nested(side: Stored, name: str, state: dict[str, Any], blocks: int) -> NestedScales | None:
    if "nested_offset" not in state:
        if present(side, *(name + ending for ending in _NESTED)):
            raise _Misfit("quant_state")
        return None
    book, scale = (name + ending for ending in _NESTED)
    _require(side, book, "F32", (256,))
    _require(side, scale, "F32", (-(-blocks // state["nested_blocksize"]),))
    return NestedScales(book, scale, state["nested_blocksize"], state["nested_offset"])


def _four_bits(side: Stored, name: str, parts: tuple[str, ...]) -> AbsmaxLayout:
    endings = [ending for ending in _STATES if name + ending in parts]
    if len(endings) != 1:
        raise _Misfit("quant_state")
    kind = _STATES[endings[0]]
    state = _state(side, name + endings[0], kind)
    shape = tuple(state["shape"])
    block = state["blocksize"]
    count = math.prod(shape)
    blocks = -(-count // block)
    storage = side.entry(name).dtype
    if storage not in _STORAGE:
        raise _Misfit("weight")
    _require(side, name, storage, (-(-count // (2 * _STORAGE[storage])), 1))
    nested = _nested(side, name, state, blocks)
    _require(side, f"{name}.absmax", "U8" if nested else "F32", (blocks,))
    _require(side, f"{name}.quant_map", "F32", (16,))
    book = struct.unpack("<16f", _bytes(side, f"{name}.quant_map"))
    if not all(math.isclose(*pair, rel_tol=1e-6) for pair in zip(book, BOOKS[kind], strict=True)):
        raise _Misfit("quant_map")
    has_whole_rows = len(shape) == 2 and shape[1] % block == 0
    is_transposed = _is_transposed(side, name)
    if is_transposed and not has_whole_rows:
        raise _Misfit("blocksize")
    return AbsmaxLayout(
        name=name,
        label=f"bitsandbytes' {kind}",
        shape=shape if has_whole_rows else (blocks, block),
        unblocked_shape=None if has_whole_rows else shape,
        codes=name,
        code_type=kind,
        bits=4,
        scale=f"{name}.absmax",
        scale_shape=(shape[0], shape[1] // block) if has_whole_rows else (blocks, 1),
        is_transposed=is_transposed,
        nested=nested,
        state=parts[2:],
    )


def recognize(side: Stored, stem: str, suffix: str) -> Quantized | None:
    if suffix == ".SCB":
        name = f"{stem}.weight"
        parts = present(side, name, stem + suffix, f"{stem}.weight_format")
    else:
        name = stem
        parts = present(side, *(stem + ending for ending in ("", ".absmax", suffix, *_NESTED, *_STATES)))
    if name not in parts:
        return None
    if any(side.data(part) is None for part in parts):
        return Unknown(name, parts, NEEDS_BYTES)
    try:
        return _int8(side, name, parts) if suffix == ".SCB" else _four_bits(side, name, parts)
    except _Misfit as misfit:
        return Unknown(name, parts, f"quantised by bitsandbytes, with a {misfit} that rxhash can't follow")
