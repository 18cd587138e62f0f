"""Lays out the bytes of cast and strided tensors in a bounded buffer on their device."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import cast

import numpy as np
import torch

from ... import _native
from ..._base.dtypes import BITS, LIBRARY_NAME
from ..._frameworks.torch.tensors import TorchTensor
from ..._tensor.views import Cast, before_cast, cast_bytes
from ..pieces import Piece, padded
from .cuda import Kernels

#: The buffer's size. A launch takes the time of one leaf at least, so a smaller one would be slower.
BUFFER = 128 << 20
#: How much of a strided tensor is gathered at once, before it is cast.
GATHERED = 32 << 20
#: casts.cu explains this.
_DROPPED_BITS = 11
_VALUES_PER_THREAD = 16


@functools.lru_cache(8)
def _cast_table(old: str, new: str) -> torch.Tensor:
    """What the core makes of each value of dtype `old`, as `cast_values` looks it up."""
    if BITS[old] <= 16:
        values = np.arange(1 << BITS[old], dtype=f"u{BITS[old] // 8}")
    elif BITS[new] <= 16:
        old, values = "F32", np.arange(1 << 32 - _DROPPED_BITS, dtype=np.uint32) << _DROPPED_BITS
    else:
        return torch.empty(0, dtype=torch.uint8, device="cpu")
    return torch.frombuffer(bytearray(cast_bytes(values.tobytes(), old, new)), dtype=torch.uint8)


def stored_of(piece: Piece) -> TorchTensor:
    return cast(TorchTensor, before_cast(piece.tensor))


def address_of(piece: Piece) -> int:
    """Where a piece of a contiguous tensor, or of a cast of one, starts in the device's memory."""
    tensor, stored = piece.tensor, stored_of(piece)
    start = tensor.in_base(piece.start) if isinstance(tensor, Cast) else piece.start
    return stored.check_storage() + stored.storage.data_ptr() + start


class Staging:
    def __init__(self, kernels: Kernels, pieces: Sequence[Piece]) -> None:
        self._kernels, self._tables = kernels, dict[tuple[str, str], torch.Tensor]()
        self.size = min(BUFFER, sum(padded(piece.stop - piece.start) for piece in pieces))
        self._buffer = torch.empty(self.size, dtype=torch.uint8, device=kernels.device)

    def fill(self, batch: Sequence[Piece]) -> list[tuple[int, int]]:
        """Queue the work that writes the pieces, and return the address and the length of each."""
        spans, end = [], 0
        for piece in batch:
            out = self._buffer[end : end + piece.stop - piece.start]
            if isinstance(piece.tensor, Cast):
                self._write_cast(piece, piece.tensor, out)
            else:
                stored_of(piece).copy_to(out, piece.start, piece.stop)
            spans.append((out.data_ptr(), len(out)))
            end += padded(len(out))
        return spans

    def _write_cast(self, piece: Piece, tensor: Cast, out: torch.Tensor) -> None:
        stored = stored_of(piece)
        if stored.is_as_stored() and tensor.dtype in _native.FLOATS:
            self._cast_floats(address_of(piece), stored.dtype, out, tensor.dtype)
            return
        step = tensor.position(GATHERED)
        for at in range(0, len(out), step):
            part, first = out[at : at + step], tensor.in_base(piece.start + at)
            gathered = torch.empty(tensor.in_base(len(part)), dtype=torch.uint8, device=out.device)
            stored.copy_to(gathered, first, first + len(gathered))
            if tensor.dtype in _native.FLOATS:
                self._cast_floats(gathered.data_ptr(), stored.dtype, part, tensor.dtype)
            else:
                part.view(getattr(torch, LIBRARY_NAME[tensor.dtype])).copy_(
                    gathered.view(stored.tensor.dtype)
                )
            del gathered  # The next step then takes the same memory.

    def _cast_floats(self, address: int, old: str, out: torch.Tensor, new: str) -> None:
        if (old, new) not in self._tables:
            self._tables[old, new] = _cast_table(old, new).to(out.device)
        old_width, new_width = BITS[old] // 8, BITS[new] // 8
        count, table = len(out) // new_width, self._tables[old, new].data_ptr()
        threads = -(-count // _VALUES_PER_THREAD)
        self._kernels.launch(
            "cast_values", threads, address, old_width, out.data_ptr(), new_width, count, table
        )
