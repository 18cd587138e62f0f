"""Packs batches for the serial schemes, a column at a time.

`flat` and `strict` fill the lanes only with a piece each of many tensors, which comes to tens of thousands
of pieces for a model. So no line here runs once for each piece: `map`, NumPy and `torch.cat` do the loops.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import repeat
from operator import add
from typing import NamedTuple, cast

import numpy as np
import torch

from ... import _native
from ..._frameworks.torch.tensors import TorchTensor
from ..pieces import Batch, Piece


class Load(NamedTuple):
    """One batch on its way to the host."""

    nbytes: int
    #: Queues the copies that write its bytes to the start of a buffer.
    pack: Callable[[torch.Tensor], object]
    #: The batch, given a host buffer in which those bytes have arrived.
    unpack: Callable[[torch.Tensor], Batch]


def is_one_range(piece: Piece) -> bool:
    return isinstance(piece.tensor, TorchTensor) and piece.tensor.is_as_stored()


def _load(pieces: list[Piece], views: list[torch.Tensor], lengths: list[int], places: list[int]) -> Load:
    def unpack(host: torch.Tensor) -> Batch:
        return pieces, list(zip(map(add, places, repeat(host.data_ptr())), lengths, strict=True))

    nbytes = sum(lengths)
    return Load(nbytes, lambda buffer: torch.cat(views, out=buffer[:nbytes]), unpack)


def loads_in_columns(pieces: Sequence[Piece], size: int, width: int) -> Iterator[Load]:
    """Batches of at most `size`, in which `width` of the tensors advance side by side. Each is one range."""
    tensors = [cast(TorchTensor, piece.tensor) for piece in pieces]
    flats, storages = [each.as_bytes() for each in tensors], [each.storage for each in tensors]
    needed = np.array([each.storage_offset() + len(each) for each in flats])
    slots, starts, stops = np.array([(slot, start, stop) for slot, _, start, stop in pieces]).T
    while len(waiting := np.flatnonzero(starts < stops)):
        share = max(size // min(width, len(waiting)) // _native.LEAF, 1) * _native.LEAF
        counts = np.minimum((stops - starts)[waiting], share)
        counts = counts[: np.searchsorted(counts.cumsum(), size, "right")]
        chosen = waiting[: len(counts)]
        numbers, firsts, lengths = chosen.tolist(), starts[chosen].tolist(), counts.tolist()
        # A progress function may have freed a storage since the last batch.
        available = list(map(torch.UntypedStorage.nbytes, map(storages.__getitem__, numbers)))
        for number in chosen[needed[chosen] > available]:
            tensors[number].check_storage()
        views = list(map(torch.narrow, map(flats.__getitem__, numbers), repeat(0), firsts, lengths))
        starts[chosen] += counts
        own = map(tensors.__getitem__, numbers)
        fields = zip(slots[chosen].tolist(), own, firsts, starts[chosen].tolist(), strict=True)
        batch = cast(list[Piece], list(map(tuple.__new__, repeat(Piece), fields)))
        yield _load(batch, views, lengths, (counts.cumsum() - counts).tolist())
