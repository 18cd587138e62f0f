"""Lets an engine build a second model that has no storage, and so costs it no memory."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
#: Up to this size, a table of constants stays real, since a loader may look things up in it.
_SMALL = 1 << 14
_UNSET = (aten.empty.memory_format, aten.empty_strided.default)
#: These would also move the generator from which the server samples.
_RANDOM = (aten.rand.default, aten.randn.default)
_CONSTANT = (aten.zeros.default, aten.ones.default, aten.full.default)


def storage_of(tensor: torch.Tensor) -> int:
    """A key that all views of one storage share, for as long as the storage lives."""
    return int(tensor.untyped_storage()._cdata)


class WithoutStorage(TorchDispatchMode):
    """While it is active, new tensors are made on the meta device."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        #: The tensors that began as zeros, by their storage. What a loader leaves of them is padding.
        self.zeros: dict[int, torch.Tensor] = {}

    def __torch_dispatch__(
        self, func: Any, types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        if func in _UNSET or func in _RANDOM or (func in _CONSTANT and math.prod(args[0]) > _SMALL):
            kwargs |= {"device": torch.device("meta"), "pin_memory": False}
        elif func._schema.is_mutable and torch.Tag.nondeterministic_seeded in func.tags:
            return args[0]  # A random initialisation, whose values nothing reads.
        elif func is aten._to_copy.default and args[0].is_meta:
            kwargs["device"] = torch.device("meta")
        result = func(*args, **kwargs)
        if (
            func in (aten.zeros.default, aten.zero_.default)
            and result.nbytes == result.untyped_storage().nbytes()
        ):
            self.zeros[storage_of(result)] = result
        return result
