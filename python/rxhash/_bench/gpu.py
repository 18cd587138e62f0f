"""A model on a GPU, and the ways to digest it."""

from __future__ import annotations

import hashlib
import warnings

import torch

from .._hashing.gpu import leaves
from .._ranks.tap import tap
from . import timing
from .timing import Contender

USUAL, PULLED, ON_DEVICE = "usual checker", "tree, pulled", "tree, on the device"
FLAT = "flat, pulled"


def _usual(tensors: dict[str, torch.Tensor]) -> dict[str, str]:
    return {
        name: hashlib.sha256(each.cpu().view(torch.uint8).numpy().tobytes()).hexdigest()
        for name, each in tensors.items()
    }


def by_the_kernel(contender: Contender, device: torch.device) -> Contender:
    """It fails where rxhash would fall back to pulling, so that no other time passes for the kernel's."""

    def run() -> object:
        if not leaves.kernels_for(device):
            raise RuntimeError(f"The kernel does not work on {device}, so the tensors would be pulled.")
        with warnings.catch_warnings(action="error"):  # Each later fallback warns.
            return contender.run()

    return contender._replace(run=run)


def on_device(
    tensors: dict[str, torch.Tensor], expected: dict[str, str], cast: str | None = None
) -> Contender:
    device = next(iter(tensors.values())).device
    return by_the_kernel(timing.ours(tensors, expected, cast=cast, on_device=True), device)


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
    if leaves.kernels_for(device):  # This compiles the kernel, which must not be timed.
        found[ON_DEVICE] = on_device(tensors, tree)
    return found, total


def training_contenders(nbytes: int, device: torch.device) -> tuple[dict[str, Contender], int]:
    """The other paths, on float32 master weights that come to about `nbytes` as bf16, and that exact size."""
    count = max(nbytes // (2 * 4096 * 4096), 1)
    masters = {f"w{number}": torch.randn(4096, 4096, device=device) for number in range(count)}
    halves = {name: tensor.bfloat16() for name, tensor in masters.items()}
    turned = {name: tensor.T.contiguous().T for name, tensor in halves.items()}
    host = {name: tensor.cpu().view(torch.uint8).numpy() for name, tensor in halves.items()}
    tree, flat = timing.expected(host, "tree"), timing.expected(host, "flat")

    def tapped(is_on_device: bool) -> object:
        sent = tap(halves.items(), on_device=is_on_device)
        list(sent)
        return sent.manifest

    return {
        USUAL: Contender(lambda: _usual(halves), timing.equals(flat)),
        FLAT: timing.ours(halves, flat, scheme="flat"),
        "float32 as bf16, pulled": timing.ours(masters, tree, cast="bf16"),
        "float32 as bf16, on the device": on_device(masters, tree, "bf16"),
        "transposed, pulled": timing.ours(turned, tree),
        "transposed, on the device": on_device(turned, tree),
        "tap, pulled": Contender(lambda: tapped(False), timing.lists(tree)),
        "tap, on the device": by_the_kernel(Contender(lambda: tapped(True), timing.lists(tree)), device),
    }, sum(tensor.nbytes for tensor in halves.values())
