"""What is particular to the adapter folders that mlx-lm writes."""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import Any

MLX_WEIGHTS = "adapters.safetensors"
_SNAPSHOT = re.compile(r"\d{7,}_adapters\.safetensors")


def is_mlx_file(name: str) -> bool:
    return name == MLX_WEIGHTS or bool(_SNAPSHOT.fullmatch(name))


def is_snapshot(name: str, folder: Collection[str]) -> bool:
    """Whether a file holds an earlier step of training, beside the file that MLX loads."""
    return MLX_WEIGHTS in folder and bool(_SNAPSHOT.fullmatch(name))


def mlx_parameters(config: object) -> dict[str, Any] | None:
    """The rank and the scale in a config, if MLX wrote it."""
    parameters = config.get("lora_parameters") if isinstance(config, dict) and "r" not in config else None
    return parameters if isinstance(parameters, dict) else None


def as_peft_config(parameters: dict[str, Any]) -> dict[str, Any]:
    """MLX multiplies by its scale, where PEFT multiplies by `lora_alpha / r`."""
    rank, scale = parameters.get("rank"), parameters.get("scale")
    if type(rank) is int and 0 < rank < 1 << 32 and isinstance(scale, int | float):
        scale *= rank
    return {"r": rank, "lora_alpha": scale}
