"""Brings the answers of SGLang's later pipeline stages to the first, by way of their process group's store.

A request reaches a later stage only after the first has replied, so the two can't take part in one collective.
"""

from __future__ import annotations

import json
import zlib
from typing import Any

import torch.distributed as dist

#: The store takes values of up to 8 MiB.
_CHUNK = 4 << 20


def _key(rank: int, nonce: str) -> str:
    """There are 16 for each rank, so that two checks seldom meet, and what nobody collects can't pile up."""
    return f"rxhash/{rank}/{nonce[:1]}"


def _store() -> Any:
    return dist.distributed_c10d._get_default_store()


def leave(answer: str) -> None:
    nonce, data = json.loads(answer)["nonce"], zlib.compress(answer.encode(), 1)
    key, starts = _key(dist.get_rank(), nonce), range(0, len(data), _CHUNK)
    for number, start in enumerate(starts):
        _store().set(f"{key}/{number}", data[start : start + _CHUNK])
    _store().set(key, f"{nonce} {len(starts)}")


def collect(nonce: str, ranks_of_a_stage: int) -> list[str]:
    """All their answers to one request, or none if one has yet to come. It never waits."""
    store, keys = _store(), [_key(rank, nonce) for rank in range(ranks_of_a_stage, dist.get_world_size())]
    if dist.get_rank() or not (keys and store.check(keys)):
        return []
    notes = [store.get(key).decode().partition(" ") for key in keys]
    if any(own != nonce for own, _, _ in notes):
        return []
    return [
        zlib.decompress(b"".join(store.get(f"{key}/{number}") for number in range(int(count)))).decode()
        for key, (_, _, count) in zip(keys, notes, strict=True)
    ]
