"""A model on a GPU, and the ways to digest it."""

from __future__ import annotations

import hashlib

import torch

from . import timing
from .timing import Contender

USUAL, PULLED, ON_DEVICE = "usual checker", "tree, pulled", "tree, on the device"
FLAT = "flat, pulled"


def _usual(tensors: dict[str, torch.Tensor]) -> dict[str, str]:
    return {
        name: hashlib.sha256(each.cpu().view(torch.uint8).numpy().tobytes()).hexdigest()
        for name, each in tensors.items()
    }


def contenders(nbytes: int, device: torch.device) -> tuple[dict[str, Contender], int]:
    """The contenders on about `nbytes` of bf16 tensors, sized as an 8B model's, and the exact size."""
    tensors: dict[str, torch.Tensor] = {}
    tree, flat, total = dict[str, str](), dict[str, str](), 0
    while total < nbytes:
        name, rows = f"w{len(tensors)}", (4096, 1024, 1024, 4096, 14336, 14336, 14336, 1)[len(tensors) % 8]
        tensors[name] = torch.randn(rows, 4096, dtype=torch.bfloat16, device=device)
        host = {name: tensors[name].cpu().view(torch.uint8).numpy()}
        tree |= timing.expected(host, "tree")
        flat |= timing.expected(host, "flat")
        total += tensors[name].nbytes

    found = {
        USUAL: Contender(lambda: _usual(tensors), timing.equals(flat)),
        PULLED: timing.ours(tensors, tree),
    }
    if device.type == "cuda":
        found[ON_DEVICE] = timing.ours(tensors, tree, on_device=True)
        found[ON_DEVICE].run()  # The first run compiles the kernel, which must not be timed.
    return found, total


def training_contenders(nbytes: int, device: torch.device) -> tuple[dict[str, Contender], int]:
    """The other paths, on float32 master weights that come to about `nbytes` as bf16, and that exact size."""
    count = max(nbytes // (2 * 4096 * 4096), 1)
    masters = {f"w{number}": torch.randn(4096, 4096, device=device) for number in range(count)}
    halves = {name: tensor.bfloat16() for name, tensor in masters.items()}
    turned = {name: tensor.T.contiguous().T for name, tensor in halves.items()}
    host = {name: tensor.cpu().view(torch.uint8).numpy() for name, tensor in halves.items()}
    tree, flat = timing.expected(host, "tree"), timing.expected(host, "flat")
    return {
        USUAL: Contender(lambda: _usual(halves), timing.equals(flat)),
        FLAT: timing.ours(halves, flat, scheme="flat"),
        "float32 as bf16, pulled": timing.ours(masters, tree, cast="bf16"),
        "float32 as bf16, on the device": timing.ours(masters, tree, cast="bf16", on_device=True),
        "transposed, pulled": timing.ours(turned, tree),
        "transposed, on the device": timing.ours(turned, tree, on_device=True),
    }, sum(tensor.nbytes for tensor in halves.values())
