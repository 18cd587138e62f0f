"""Hashes leaves on the GPU that holds them, so that only their digests cross to the host."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch

from ... import _native
from ..._base.text import first_line
from ..._errors import warn
from ..._frameworks.torch.driver import is_nvidia
from ..._frameworks.torch.tensors import DTYPE_NAMES, TorchTensor
from ..._tensor.base import Tensor
from ..._tensor.views import Cast
from ..pieces import Piece, batches, by_piece, size_of_pieces
from .cuda import Kernels
from .staging import Staging, address_of, stored_of

#: Bytes for each launch. Their digests take 32 MiB of the device's memory.
LAUNCH = 64 << 30
#: Each device's kernels, or None where they can never work.
_LOADED: dict[torch.device, Kernels | None] = {}


def _leaves(kernels: Kernels, function: str, spans: Sequence[tuple[int, int]]) -> bytes:
    ranges, count = [], 0
    for address, length in spans:
        ranges.append((address, length, count))
        count += -(-length // _native.LEAF)
    table = torch.tensor(ranges, dtype=torch.int64, device=kernels.device)
    digests = torch.zeros((count, 32), dtype=torch.uint8, device=kernels.device)
    kernels.launch(function, count, table.data_ptr(), len(ranges), count, digests.data_ptr(), 1)
    return digests.cpu().numpy().tobytes()


def _function_for(piece: Piece) -> str | None:
    """The kernel that reads the piece where it lies, if there is one."""
    tensor, stored = piece.tensor, stored_of(piece)
    if not stored.is_as_stored():
        return None
    if tensor is stored:
        return "hash_leaves"
    return "hash_leaves_as_bf16" if (stored.dtype, tensor.dtype) == ("F32", "BF16") else None


def _hashed(kernels: Kernels, pieces: Sequence[Piece]) -> Iterator[tuple[list[Piece], bytes]]:
    """Batches of the pieces, each with the digests of its leaves."""
    by_function: dict[str | None, list[Piece]] = {}
    for piece in pieces:
        by_function.setdefault(_function_for(piece), []).append(piece)
    for function, own in by_function.items():
        if function:
            for batch in batches(own, LAUNCH, 1):
                spans = [(address_of(piece), piece.stop - piece.start) for piece in batch]
                yield batch, _leaves(kernels, function, spans)
        else:
            staging = Staging(kernels, own)
            for batch in batches(own, max(staging.size, _native.LEAF), 1):
                yield batch, _leaves(kernels, "hash_leaves", staging.fill(batch))


def _samples(data: torch.Tensor) -> list[Tensor]:
    """Views of some bytes that take every path through the kernels."""
    leaf = _native.LEAF
    samples: list[Tensor] = [
        TorchTensor("", data[start : start + length], "U8")
        for start in (0, 1, 2, 3, 4, 16)
        for length in (1, 55, 56, 64, 119, leaf, 2 * leaf + 77)
    ]
    casts = [(torch.float32, "BF16"), (torch.float32, "F64"), (torch.float64, "F32"), (torch.float16, "BF16")]
    return samples + [
        Cast(TorchTensor("", data.view(old)[start:-3], DTYPE_NAMES[old]), new)
        for old, new in casts
        for start in (0, 1)
    ]


def _agree_with_the_core(kernels: Kernels) -> bool:
    # Random bytes hold NaNs and subnormal numbers of every dtype.
    host = torch.from_numpy(np.random.default_rng(0).integers(256, size=3 * _native.LEAF, dtype=np.uint8))
    expected = [_native.leaves([each.read(0, each.nbytes)], (1, None)) for each in _samples(host)]
    pieces = [
        Piece(slot, each, 0, each.nbytes) for slot, each in enumerate(_samples(host.to(kernels.device)))
    ]
    found = [b""] * len(pieces)
    for batch, leaves in _hashed(kernels, pieces):
        for piece, digests in by_piece(batch, leaves):
            found[piece.slot] += digests
    return found == expected


def _is_out_of_memory(error: Exception) -> bool:
    """torch raises `OutOfMemoryError` only from its own allocator, and passes on CUDA's text otherwise."""
    return isinstance(error, torch.OutOfMemoryError) or "out of memory" in str(error)


def _warn_of_pulling(device: torch.device, error: Exception) -> None:
    warn(
        f"Hashing on the GPU (on_device=True) is not used on {device}: {first_line(error)}. Tensors are "
        "copied to the CPU and hashed there instead, which gives the same digests."
    )


def _kernels(device: torch.device) -> Kernels | None:
    if device not in _LOADED:
        try:
            if not is_nvidia(device):
                raise RuntimeError("it needs an NVIDIA GPU")
            if not _agree_with_the_core(kernels := Kernels(device)):
                raise RuntimeError("its digests differ from the CPU's")
            _LOADED[device] = kernels
        except (RuntimeError, OSError, ImportError) as error:
            if not _is_out_of_memory(error):  # Memory may be free again by the next call.
                _LOADED[device] = None
            _warn_of_pulling(device, error)
    return _LOADED.get(device)


def hash_on_device(
    pieces: Sequence[Piece], device: str, take: Callable[[Piece, bytes], None], advance: Callable[[int], None]
) -> list[Piece]:
    """Pass the digests of each piece's leaves to `take`. Return the pieces that must be pulled instead."""
    if (kernels := _kernels(torch.device(device))) is None:
        return list(pieces)
    left, arriving = {piece.slot: piece for piece in pieces}, _hashed(kernels, pieces)
    while left:
        try:
            batch, leaves = next(arriving)
        except torch.OutOfMemoryError as error:
            _warn_of_pulling(kernels.device, error)
            break
        for piece, digests in by_piece(batch, leaves):
            take(piece, digests)
            if piece.stop < (whole := left.pop(piece.slot)).stop:
                left[piece.slot] = whole._replace(start=piece.stop)
        advance(size_of_pieces(batch))
    return list(left.values())
