"""Reads from an adapter's config how it is merged, and refuses one whose merge is no plain scaled product."""

from __future__ import annotations

import math
from typing import Any

from .._base.text import quoted, shown
from .._errors import FormatError
from .config import first_match, is_finite
from .mlx import as_peft_config, mlx_parameters
from .reading import CONFIG

#: Besides these, any `use_*` or `*_config` that is set and not known to be plain selects a variant of LoRA.
_VARIANTS = ("target_parameters", "trainable_token_indices", "layer_replication", "alora_invocation_tokens")
_PLAIN = ("use_rslora", "eva_config", "loftq_config", "megatron_config", "runtime_config")
#: With these values of init_lora_weights, PEFT rewrites the base weights as it sets the adapter up.
_REWRITES_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga", "astra")


def cannot_compute(label: str, cause: str) -> FormatError:
    return FormatError(
        f"{label}: {cause}, so rxhash can't compute its merge. Merge it with the library that made it, and "
        "compare with that result, without an adapter."
    )


def _is_rank(value: object) -> bool:
    return type(value) is int and 0 < value < 1 << 32


def _is_alpha(value: Any) -> bool:
    return is_finite(value) and abs(value) < 1e30


class MergeSettings:
    def __init__(self, label: str, config: object) -> None:
        self._label = label
        if not isinstance(config, dict):
            raise self._invalid("is no JSON object")
        parameters = mlx_parameters(config)
        self.is_mlx = parameters is not None
        if parameters is not None:
            if (kind := config.get("fine_tune_type", "lora")) != "lora" or config.get("use_dora"):
                raise cannot_compute(label, f"it is MLX's {shown('dora' if kind == 'lora' else kind)} tuning")
            if "alpha" in parameters or "scale" not in parameters:
                raise cannot_compute(label, "its lora_parameters do not give the scale by `scale` alone")
            config = as_peft_config(parameters)
        self._config: dict[str, Any] = config
        self._refuse_variants()
        for default, pattern, is_valid in (
            ("r", "rank_pattern", _is_rank),
            ("lora_alpha", "alpha_pattern", _is_alpha),
        ):
            others = config.get(pattern) or {}
            if not isinstance(others, dict) or not all(map(is_valid, others.values())):
                raise self._invalid(f"gives no valid {pattern}")
            if not is_valid(config.get(default)):
                raise self._invalid(f"gives no valid {default}")
        self.fan_in_fan_out = bool(config.get("fan_in_fan_out"))

    def _invalid(self, cause: str) -> FormatError:
        return FormatError(f"{self._label}: {CONFIG} {cause}. Export the adapter again.")

    def _refuse_variants(self) -> None:
        config = self._config
        if (kind := config.get("peft_type", "LORA")) != "LORA":
            raise cannot_compute(self._label, f"its peft_type is {shown(kind)} and not LORA")
        if config.get("use_dora"):
            raise cannot_compute(self._label, "it is a DoRA adapter (use_dora)")
        for key, value in config.items():
            is_variant = key in _VARIANTS or key.startswith("use_") or key.endswith("_config")
            if value and is_variant and key not in _PLAIN:
                raise cannot_compute(self._label, f"its config sets {quoted(key)}")
        init = config.get("init_lora_weights")
        if isinstance(init, str) and init.lower().startswith(_REWRITES_BASE):
            raise cannot_compute(self._label, f"init_lora_weights={shown(init)} also rewrites the base")

    def _for_module(self, module: str, default: str, pattern: str) -> float:
        values = self._config.get(pattern) or {}
        key = first_match(self._label, pattern, values, module)
        value: float = self._config[default] if key is None else values[key]
        return value

    def scale(self, module: str, rank: int) -> float:
        """What multiplies the product of a module's factors, which have this rank."""
        if (declared := self._for_module(module, "r", "rank_pattern")) != rank:
            raise self._invalid(
                f"gives {quoted(module)} the rank {declared}, but its factors have rank {rank}"
            )
        alpha = self._for_module(module, "lora_alpha", "alpha_pattern")
        return alpha / (math.sqrt(rank) if self._config.get("use_rslora") else rank)
