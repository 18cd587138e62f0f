"""Ready values for `split=`, built from a transformers config. Join two with `|`.

A config is the object, its dict, or the path of its config.json or of its folder.
"""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import TypeAlias

from ._base.text import is_url
from ._errors import FormatError
from ._hashing.options import LayoutPattern
from ._io.opening import read_json

__all__ = ["fused_projections", "stacked_experts"]

_Splits: TypeAlias = dict[str, tuple[int, Sequence[tuple[str, int | None]]]]


def _settings(config: object) -> Mapping[str, object]:
    if isinstance(config, str | os.PathLike):
        path = os.fspath(config)
        is_folder = os.path.isdir(path) or (is_url(path) and not path.endswith(".json"))
        config = read_json(f"{path.rstrip('/')}/config.json" if is_folder else path)
    if isinstance(config, Mapping):
        settings = config
    else:
        settings = config.to_dict() if hasattr(config, "to_dict") else getattr(config, "__dict__", {})
    # A multimodal model keeps its language model's sizes one level down.
    inner = settings.get("text_config")
    return {**settings, **inner} if isinstance(inner, Mapping) else settings


def _size(settings: Mapping[str, object], *keys: str) -> int:
    size = next((settings[key] for key in keys if settings.get(key)), None)
    if type(size) is not int or not 0 < size < 1 << 20:
        raise FormatError(
            f"The config has no valid {' or '.join(keys)}. Check the config, or write the split by hand."
        )
    return size


def _layout(name: str, rules: _Splits) -> _Splits:
    """Mark each pattern with the name of the ready layout that it belongs to."""
    marked: _Splits = {}
    for pattern, rule in rules.items():
        key = LayoutPattern(pattern)
        key.layout = name
        marked[key] = rule
    return marked


def fused_projections(config: object) -> _Splits:
    """Splits the `qkv_proj` and `gate_up_proj` of vLLM and SGLang into a checkpoint's projections."""
    settings = _settings(config)
    heads = _size(settings, "num_attention_heads")
    head = (
        _size(settings, "head_dim") if settings.get("head_dim") else _size(settings, "hidden_size") // heads
    )
    shared = head * _size(settings, "num_key_value_heads", "num_attention_heads")
    parts = {"q": head * heads, "k": shared, "v": shared}
    rules: _Splits = {
        r"\bqkv_proj\.(weight|bias)$": (0, [(rf"{name}_proj.\1", size) for name, size in parts.items()])
    }

    def halves(before: str, size: int) -> _Splits:
        return {
            rf"({before})gate_up_proj\.(weight|bias)$": (
                0,
                [(rf"\1{name}_proj.\2", size) for name in ("gate", "up")],
            )
        }

    if settings.get("shared_expert_intermediate_size"):
        rules |= halves(r"shared_experts?\.", _size(settings, "shared_expert_intermediate_size"))
    elif settings.get("n_shared_experts"):
        rules |= halves(
            r"shared_experts?\.",
            _size(settings, "n_shared_experts") * _size(settings, "moe_intermediate_size"),
        )
    return _layout("fused_projections", rules | halves(r"\b", _size(settings, "intermediate_size")))


def stacked_experts(config: object) -> _Splits:
    """Splits experts that are stacked in memory into the tensors that a checkpoint has for each.

    It takes transformers' `experts.gate_up_proj` and `experts.down_proj`, and the engines' `w13_weight`
    and `w2_weight`, also under vLLM's `routed_experts`. The names that it gives are Mixtral's for that
    family, and otherwise Qwen's.
    """
    settings = _settings(config)
    count = _size(settings, "num_local_experts", "num_experts", "n_routed_experts")
    size = _size(settings, "moe_intermediate_size", "intermediate_size")
    is_mixtral = settings.get("model_type") in ("mixtral", "minimax", "minimax_m2")
    block, gate, up, down = (
        ("block_sparse_moe", "w1", "w3", "w2") if is_mixtral else ("mlp", "gate_proj", "up_proj", "down_proj")
    )
    stack = r"\b(?:mlp|block_sparse_moe)\.experts\.(?:routed_experts\.)?"

    def each(name: str) -> list[tuple[str, int | None]]:
        return [(f"{block}.experts.{expert}.{name}", None) for expert in range(count)]

    rules: _Splits = {
        stack + "(?:gate_up_proj|w13_weight)$": (0, each("gate_and_up")),
        r"\bgate_and_up$": (0, [(f"{gate}.weight", size), (f"{up}.weight", size)]),
        stack + "(?:down_proj|w2_weight)$": (0, each(f"{down}.weight")),
    }
    if is_mixtral:  # The router moves with its block, as a split into one part.
        rules[r"\bmlp\.gate\.weight$"] = 0, [(f"{block}.gate.weight", count)]
    return _layout("stacked_experts", rules)
