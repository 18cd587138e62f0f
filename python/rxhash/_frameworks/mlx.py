"""MLX's bfloat16 arrays, which NumPy can't see. Its other arrays are read as NumPy's are."""

from __future__ import annotations

import sys
from typing import Any

from .._tensor.base import Refused, Tensor
from .framework import Framework


class _Mlx(Framework):
    def tensor(self, name: str, value: Any) -> Tensor | None:
        mlx = sys.modules["mlx.core"]
        if not isinstance(value, mlx.array) or value.dtype != mlx.bfloat16:
            return None
        from .numpy import from_array

        tensor = from_array(name, value.view(mlx.uint16))
        if not isinstance(tensor, Refused):
            tensor.dtype = "BF16"
        return tensor


FRAMEWORK = _Mlx()
