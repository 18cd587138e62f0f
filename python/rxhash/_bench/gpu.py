"""A model on a GPU, and the ways to digest it."""

from __future__ import annotations

import hashlib

import torch

from . import peers
from .timing import Contender

USUAL, PULLED, ON_DEVICE = "usual checker", "tree, pulled", "tree, on the device"


def contenders(nbytes: int, device: torch.device) -> tuple[dict[str, Contender], int]:
    """The contenders on about `nbytes` of bf16 tensors, sized as an 8B model's, and the exact size."""
    tensors: dict[str, torch.Tensor] = {}
    tree, flat, total = dict[str, str](), dict[str, str](), 0
    while total < nbytes:
        name, rows = f"w{len(tensors)}", (4096, 1024, 1024, 4096, 14336, 14336, 14336, 1)[len(tensors) % 8]
        tensors[name] = torch.randn(rows, 4096, dtype=torch.bfloat16, device=device)
        host = {name: tensors[name].cpu().view(torch.uint8).numpy()}
        tree |= peers.expected(host, "tree")
        flat |= peers.expected(host, "flat")
        total += tensors[name].nbytes

    def usual() -> dict[str, str]:
        return {
            name: hashlib.sha256(each.cpu().view(torch.uint8).numpy().tobytes()).hexdigest()
            for name, each in tensors.items()
        }

    found = {USUAL: Contender(usual, peers.equals(flat)), PULLED: peers.ours(tensors, tree)}
    if device.type == "cuda":
        found[ON_DEVICE] = peers.ours(tensors, tree, on_device=True)
        found[ON_DEVICE].run()  # The first run compiles the kernel, which must not be timed.
    return found, total
