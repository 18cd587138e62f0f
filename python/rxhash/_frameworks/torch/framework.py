"""How a walk reads torch's objects."""

from __future__ import annotations

import torch

from ..._tensor.base import Tensor
from ..framework import Contents, Contiguous, Framework, pytree_node
from .bulk import SIMPLE_DTYPES, are_harmless
from .modules import contents_of
from .tensors import PLAIN, from_torch, inner_tensors


class _Torch(Framework):
    tensor_types = PLAIN

    def contiguous(self, value: torch.Tensor) -> Contiguous | None:
        dtype = SIMPLE_DTYPES.get(value.dtype)
        if not (dtype and value.is_cpu and are_harmless(value.__dict__)):
            return None
        try:
            storage, address, nbytes = value.untyped_storage(), value.data_ptr(), value.nbytes
        except RuntimeError:  # It is sparse, or has no storage for some other reason.
            return None
        is_plain = not value.is_nested and value.is_contiguous() and not value.is_neg()
        # A storage that was freed is shorter than its tensor.
        if is_plain and address and 0 <= address - storage.data_ptr() <= storage.nbytes() - nbytes:
            return (address, nbytes), dtype, storage
        return None

    def contents(self, value: object) -> Contents | None:
        if isinstance(value, torch.nn.Module):
            return contents_of(value)
        if isinstance(value, torch.Generator):
            return Contents({"state": value.get_state()})
        inner = inner_tensors(value) if isinstance(value, torch.Tensor) else None
        return None if inner is None else Contents(inner)

    def tensor(self, name: str, value: object) -> Tensor | None:
        return from_torch(name, value) if isinstance(value, torch.Tensor) else None

    def pytree(self, value: object) -> Contents | None:
        if (node := torch.utils._pytree.SUPPORTED_NODES.get(type(value))) is None:
            return None
        if node.flatten_with_keys_fn:
            return pytree_node(*node.flatten_with_keys_fn(value))
        children, context = node.flatten_fn(value)
        return pytree_node(enumerate(children), context)


FRAMEWORK = _Torch()
