"""The two ways for tensors on a GPU: pull their bytes to the host, or hash their leaves where they are.

This file chooses between them for the tensors of one GPU, and holds the device while they are read.
"""

from __future__ import annotations

from collections.abc import Callable, Generator

import torch

from ..._frameworks.torch.devices import reading
from ..workers import Batch, Piece, Workers
from .leaves import hash_on_device
from .pull import pulled
from .rows import begin_rows as begin_rows


def from_device(
    pieces: list[Piece],
    device: str,
    width: int,
    take_leaves: Callable[[Piece, bytes], None],
    workers: Workers,
) -> Generator[Batch, None, None]:
    """The batches that the host must hash. What the device hashes goes to `take_leaves` instead."""
    with reading(torch.device(device)):
        if workers.on_device:
            pieces = hash_on_device(pieces, device, take_leaves, workers.advance)
        yield from pulled(pieces, device, width)
