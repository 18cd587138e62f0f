"""torch's ShardedTensor, of which FSDP1's sharded state dicts are made."""

from __future__ import annotations

import torch
from torch.distributed._shard.sharded_tensor.api import ShardedTensor

from .stack import Piece, Stack, shard_of


class _ShardedTensors(Stack):
    def tensor(self, tensor: torch.Tensor) -> torch.Tensor | None:
        if not isinstance(tensor, ShardedTensor):
            return None
        pieces = []
        for shard in tensor.local_shards():
            pieces.append(Piece(tuple(shard.metadata.shard_offsets), shard.tensor.detach()))
        whole = tensor.metadata()
        return shard_of(whole.size, whole.tensor_properties.dtype, pieces, id(tensor))


STACK = _ShardedTensors()
