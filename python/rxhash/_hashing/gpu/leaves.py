"""Hashes leaves on the GPU that holds them, so that only their digests cross to the host."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import torch

from ... import _native
from ..._base.text import first_line
from ..._errors import warn
from ..._frameworks.torch.tensors import TorchTensor
from ..pieces import Piece, batches, by_piece, size_of_pieces
from .cuda import Kernel

#: Bytes for each launch. Their digests take 32 MiB of the device's memory.
LAUNCH = 64 << 30


def _leaves(kernel: Kernel, device: torch.device, spans: Sequence[tuple[int, int]]) -> bytes:
    ranges, count = [], 0
    for address, length in spans:
        ranges.append((address, length, count))
        count += -(-length // _native.LEAF)
    table = torch.tensor(ranges, dtype=torch.int64, device=device)
    digests = torch.zeros((count, 32), dtype=torch.uint8, device=device)
    kernel.launch(table, digests)
    return digests.cpu().numpy().tobytes()


def _agrees_with_the_core(kernel: Kernel, device: torch.device) -> bool:
    leaf = _native.LEAF
    host = (torch.arange(3 * leaf, device="cpu") % 251).to(torch.uint8)
    data = host.to(device)
    cases = [
        (start, length)
        for start in (0, 1, 2, 3, 4, 16)
        for length in (1, 55, 56, 64, 119, leaf, 2 * leaf + 77)
    ]
    expected = _native.leaves([host.numpy()[start : start + length] for start, length in cases], (1, None))
    return _leaves(kernel, device, [(data.data_ptr() + start, length) for start, length in cases]) == expected


@functools.cache
def _kernel(device: torch.device) -> Kernel | None:
    try:
        if not _is_supported(device):
            raise RuntimeError("it needs an NVIDIA GPU")
        if not _agrees_with_the_core(kernel := Kernel(device), device):
            raise RuntimeError("its digests differ from the CPU's")
    except (RuntimeError, OSError, AttributeError) as error:
        warn(
            f"The leaf kernel is not used on {device}: {first_line(error)}. Tensors are pulled to the "
            "host instead."
        )
        return None
    return kernel


def _is_supported(device: torch.device) -> bool:
    return device.type == "cuda" and not torch.version.hip


def hash_on_device(
    pieces: Sequence[Piece], device: str, take: Callable[[Piece, bytes], None], advance: Callable[[int], None]
) -> list[Piece]:
    """Pass the digests of each piece's leaves to `take`. Return the pieces that must be pulled instead."""
    if (kernel := _kernel(torch.device(device))) is None:
        return list(pieces)
    left, own, addresses = [], [], {}
    for piece in pieces:
        if isinstance(tensor := piece.tensor, TorchTensor) and tensor.is_as_stored():
            addresses[piece.slot] = tensor.storage.data_ptr() + tensor.check_storage()
            own.append(piece)
        else:
            left.append(piece)
    for batch in batches(own, LAUNCH, 1):
        spans = [(addresses[piece.slot] + piece.start, piece.stop - piece.start) for piece in batch]
        for piece, digests in by_piece(batch, _leaves(kernel, torch.device(device), spans)):
            take(piece, digests)
        advance(size_of_pieces(batch))
    return left
