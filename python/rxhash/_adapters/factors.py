"""Knows a LoRA factor by the name that each tool gives it, and says which of its axes is the rank."""

from __future__ import annotations

import enum
import math
import re
from typing import NamedTuple


class Naming(enum.Enum):
    """A way to name factors. Its value is how messages call it."""

    PEFT = "lora_A and lora_B"
    MLX = "MLX's lora_a and lora_b"
    KOHYA = "kohya's lora_down and lora_up"
    DIFFUSERS = "diffusers' lora.down and lora.up"
    TORCHTUNE = "torchtune's lora_a.weight and lora_b.weight"


# PEFT may put the adapter's name after the factor's, and gives embedding factors no ".weight".
_ADAPTER = r"(?:\.(?!(?:bias|weight)$)(?P<adapter>[^.]+))?(?:\.weight)?$"
_PATTERNS = {
    Naming.PEFT: re.compile(rf"(?:^|\.)lora_(?P<embedding>embedding_)?(?P<side>[AB]){_ADAPTER}"),
    # llama.cpp writes "weight.lora_a", and does not transpose it as MLX does.
    Naming.MLX: re.compile(r"(?:^|(?<!\.weight)\.)lora_(?P<side>[ab])$"),
    Naming.KOHYA: re.compile(r"(?:^|\.)lora_(?P<side>down|up)(?:\.weight)?$"),
    Naming.DIFFUSERS: re.compile(r"(?:^|[._])lora(?:_linear_layer)?\.(?P<side>down|up)\.weight$"),
    Naming.TORCHTUNE: re.compile(r"(?:^|\.)lora_(?P<side>[ab])\.weight$"),
}


class Factor(NamedTuple):
    """What a factor's name says."""

    module: str
    #: "A" for the factor that takes the module's input, and "B" for the one that gives its output.
    side: str
    naming: Naming
    adapter: str | None
    is_embedding: bool

    def is_transposed(self, shape: tuple[int, ...]) -> bool:
        """Whether it is the transpose of what PEFT would store. MLX stacks experts as PEFT does."""
        return self.naming is Naming.MLX and len(shape) == 2

    def axes(self, shape: tuple[int, ...]) -> tuple[int, int, int, int]:
        """Its shape as four axes: its experts, what comes before its rank, its rank, and the rest."""
        # Experts stack along a leading axis. A convolution's kernel takes the trailing ones.
        experts, (rows, columns, *kernel) = (shape[0], shape[1:]) if len(shape) == 3 else (1, shape)
        if (self.side == "A") != self.is_transposed(shape):
            return experts, 1, rows, columns * math.prod(kernel)
        return experts, rows, columns, math.prod(kernel)


def factor_named(name: str) -> Factor | None:
    for naming, pattern in _PATTERNS.items():
        if match := pattern.search(name):
            parts, side = match.groupdict(), "A" if match["side"] in ("A", "a", "down") else "B"
            module = name[: match.start()]
            return Factor(module, side, naming, parts.get("adapter"), bool(parts.get("embedding")))
    return None
