"""What is particular to the adapter folders that mlx-lm writes."""

from __future__ import annotations

import re
from collections.abc import Collection

MLX_WEIGHTS = "adapters.safetensors"
_SNAPSHOT = re.compile(r"\d{7,}_adapters\.safetensors")


def is_mlx_file(name: str) -> bool:
    return name == MLX_WEIGHTS or bool(_SNAPSHOT.fullmatch(name))


def is_snapshot(name: str, folder: Collection[str]) -> bool:
    """Whether a file holds an earlier step of training, beside the file that MLX loads."""
    return MLX_WEIGHTS in folder and bool(_SNAPSHOT.fullmatch(name))
