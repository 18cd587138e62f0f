"""Python's own containers and buffers, and the conventions that many libraries share."""

from __future__ import annotations

import dataclasses
import types
from collections import deque
from collections.abc import Mapping
from typing import Any

from .._base.libraries import is_instance
from .._base.text import first_line
from .._errors import FormatError
from .._tensor.base import BytesTensor, Tensor
from .framework import Contents, Framework, attributes_of


def state_of(value: Any) -> Mapping[Any, object]:
    try:
        state = value.state_dict()
    except Exception as error:  # It is the user's code, which may raise anything.
        raise FormatError(
            f"The state_dict() of a {type(value).__name__} failed ({first_line(error)}). Pass its state yourself."
        ) from error
    return state if isinstance(state, Mapping) else {"state_dict": state}


class _Python(Framework):
    def contents(self, value: Any) -> Contents | None:
        if isinstance(value, Mapping | list | tuple | deque):
            return Contents(value, may_hide_arrays=True)
        if callable(getattr(type(value), "state_dict", None)):
            return Contents(state_of(value), may_hide_arrays=True)
        if is_instance(value, "random", "Random") and not is_instance(value, "random", "SystemRandom"):
            return Contents({"state": value.getstate()})
        if dataclasses.is_dataclass(value) and not hasattr(type(value), "__array__"):
            fields = (field.name for field in dataclasses.fields(value) if hasattr(value, field.name))
            return Contents({name: getattr(value, name) for name in fields} | attributes_of(value))
        if isinstance(value, types.SimpleNamespace) or is_instance(value, "argparse", "Namespace"):
            return Contents(attributes_of(value))
        return None

    def tensor(self, name: str, value: Any) -> Tensor | None:
        if not hasattr(type(value), "__array__"):
            try:
                value = memoryview(value)
            except TypeError:
                return None
            if value.format in ("B", "c") and value.ndim == 1 and value.contiguous:
                return BytesTensor(name, "U8", (value.nbytes,), value, from_numpy=True)
        from .numpy import from_array

        return from_array(name, value)


FRAMEWORK = _Python()
