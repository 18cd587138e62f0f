"""Pulls torch tensors through a ring of host buffers, so that copying overlaps hashing."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Generator, Iterator, Sequence
from itertools import repeat
from operator import add
from typing import NamedTuple, cast

import numpy as np
import torch

from ... import _native
from ..._frameworks.torch.devices import has_streams, own_stream
from ..._frameworks.torch.tensors import TorchTensor
from ..._io.inputs import ahead
from ..._tensor.base import Tensor
from ..._tensor.views import Cast, before_cast
from ..workers import Batch, Piece, batches, padded

# Packs batches for the serial schemes, a column at a time.
#
# `flat` and `strict` fill the lanes only with a piece each of many tensors, which comes to tens of thousands
# of pieces for a model. So no line here runs once for each piece: `map`, NumPy and `torch.cat` do the loops.


class _Load(NamedTuple):
    """One batch on its way to the host."""

    nbytes: int
    #: Queues the copies that write its bytes to the start of a buffer.
    pack: Callable[[torch.Tensor], object]
    #: The batch, given a host buffer in which those bytes have arrived.
    unpack: Callable[[torch.Tensor], Batch]


def _is_one_range(piece: Piece) -> bool:
    return isinstance(piece.tensor, TorchTensor) and piece.tensor.is_as_stored()


def _load(pieces: list[Piece], views: list[torch.Tensor], lengths: list[int], places: list[int]) -> _Load:
    def unpack(host: torch.Tensor) -> Batch:
        return pieces, list(zip(map(add, places, repeat(host.data_ptr())), lengths, strict=True))

    nbytes = sum(lengths)
    return _Load(nbytes, lambda buffer: torch.cat(views, out=buffer[:nbytes]), unpack)


def _loads_in_columns(pieces: Sequence[Piece], size: int, width: int) -> Iterator[_Load]:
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


#: The size of a host buffer, and how many take turns.
BATCH, DEPTH = 32 << 20, 3
#: Under `flat` and `strict`, up to 256 tensors share a buffer, so it is larger.
SERIAL_BATCH = 128 << 20


class Queue:
    """Runs a device's copies in order. This one blocks, as the CPU and MPS do."""

    pins_memory = False

    def __init__(self, device: torch.device) -> None:
        self.device = device
        #: Whether a batch is packed on the device, to cross to the host in one copy.
        self.packs = device.type != "cpu"

    def follow_caller(self) -> None:
        """Start nothing before the work that the caller has queued so far is done."""

    def submit(self, copies: Callable[[], None]) -> Callable[[], object]:
        """Start the copies, and return a function that waits for them."""
        copies()
        return lambda: None

    def drain(self) -> None:
        """Wait for everything that was submitted."""


class StreamQueue(Queue):
    """A side stream, for CUDA, ROCm and XPU."""

    pins_memory = True

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.api = torch.get_device_module(device)
        self.stream = own_stream(device, "copies")

    def follow_caller(self) -> None:
        self.stream.wait_stream(self.api.current_stream(self.device))

    def submit(self, copies: Callable[[], None]) -> Callable[[], object]:
        with self.api.device(self.device), self.api.stream(self.stream):
            copies()
        event = self.api.Event()
        event.record(self.stream)
        return cast(Callable[[], object], event.synchronize)

    def drain(self) -> None:
        self.stream.synchronize()


def open_queue(device: torch.device) -> Queue:
    return StreamQueue(device) if has_streams(device) else Queue(device)


def _stored_piece(piece: Piece) -> Piece:
    """A cast tensor crosses to the host as it is stored, and the core casts it there."""
    slot, tensor, start, stop = piece
    return (
        Piece(slot, tensor.base, tensor.in_base(start), tensor.in_base(stop))
        if isinstance(tensor, Cast)
        else piece
    )


def _arrived(tensor: Tensor, data: memoryview) -> _native.Span:
    if not isinstance(tensor, Cast):
        return data
    if tensor.dtype not in _native.FLOATS:
        return tensor.convert(data)
    return _native.Recipe.cast(data, tensor.base.dtype, tensor.dtype), 0, tensor.position(len(data))


def _load_by_piece(batch: Sequence[Piece]) -> _Load:
    stored, places, end = list(map(_stored_piece, batch)), [], 0
    for piece in stored:
        places.append(slice(end, end + piece.stop - piece.start))
        end += padded(piece.stop - piece.start)

    def pack(buffer: torch.Tensor) -> None:
        for piece, place in zip(stored, places, strict=True):
            cast(TorchTensor, piece.tensor).copy_to(buffer[place], piece.start, piece.stop)

    def unpack(host: torch.Tensor) -> Batch:
        data = host.numpy().data
        return batch, [
            _arrived(piece.tensor, data[place]) for piece, place in zip(batch, places, strict=True)
        ]

    return _Load(end, pack, unpack)


def _packing_buffer(queue: Queue, size: int) -> torch.Tensor | None:
    """One is enough, since the queue sends a batch before it packs the next."""
    try:
        return torch.empty(size, dtype=torch.uint8, device=queue.device) if queue.packs else None
    except torch.OutOfMemoryError:
        return None  # Each piece then crosses by itself.


def pulled(pieces: Sequence[Piece], device: str, width: int) -> Generator[Batch, None, None]:
    """The pieces' bytes on the host. They are of torch tensors on one device, or of casts of those."""
    if not pieces:
        return
    queue, is_serial = open_queue(torch.device(device)), width > 1
    growth = max(-(-before_cast(piece.tensor).nbytes // piece.tensor.nbytes) for piece in pieces)
    size = max((SERIAL_BATCH if is_serial else BATCH) // growth, _native.LEAF)
    size = min(size, sum(padded(piece.stop - piece.start) for piece in pieces))
    depth = DEPTH if queue.pins_memory else 1
    ring = [
        torch.empty(size * growth, dtype=torch.uint8, device="cpu", pin_memory=queue.pins_memory)
        for _ in range(depth)
    ]
    packed = _packing_buffer(queue, size * growth)
    loads: Iterator[_Load] = map(_load_by_piece, batches(pieces, size, width))
    if is_serial and packed is not None and (plain := list(filter(_is_one_range, pieces))):
        others = batches(list(itertools.filterfalse(_is_one_range, pieces)), size, width)
        loads = itertools.chain(_loads_in_columns(plain, size * growth, width), map(_load_by_piece, others))

    def start(load: _Load, host: torch.Tensor) -> Callable[[], Batch]:
        def copies() -> None:
            load.pack(host if packed is None else packed)
            if packed is not None:
                host[: load.nbytes].copy_(packed[: load.nbytes], non_blocking=queue.pins_memory)

        wait = queue.submit(copies)

        def arrival() -> Batch:
            wait()
            return load.unpack(host)

        return arrival

    queue.follow_caller()
    try:
        yield from ahead(map(start, loads, itertools.cycle(ring)), depth)
    finally:
        queue.drain()  # The buffers must not be freed under a copy.
