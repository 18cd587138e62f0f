"""Pulls torch tensors through a ring of host buffers, so that copying overlaps hashing."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Generator, Sequence
from typing import cast

import torch

from ... import _native
from ..._frameworks.torch.tensors import TorchTensor
from ..._io.read_ahead import ahead
from ..._tensor.views import Cast, before_cast
from ..pieces import Batch, Piece, batches, padded

#: The size of a host buffer, and how many take turns.
BATCH, DEPTH = 32 << 20, 3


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
        self.stream = self.api.Stream(device)

    def follow_caller(self) -> None:
        self.stream.wait_stream(self.api.current_stream(self.device))

    def submit(self, copies: Callable[[], None]) -> Callable[[], object]:
        with self.api.stream(self.stream):
            copies()
        event = self.api.Event()
        event.record(self.stream)
        return cast(Callable[[], object], event.synchronize)

    def drain(self) -> None:
        self.stream.synchronize()


def has_streams(device: torch.device) -> bool:
    return device.type in ("cuda", "xpu")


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


def pulled(pieces: Sequence[Piece], device: str, width: int) -> Generator[Batch, None, None]:
    """The pieces' bytes on the host. They are of torch tensors on one device, or of casts of those."""
    if not pieces:
        return
    queue = open_queue(torch.device(device))
    growth = max(-(-before_cast(piece.tensor).nbytes // piece.tensor.nbytes) for piece in pieces)
    size = min(max(BATCH // growth, _native.LEAF), sum(padded(piece.stop - piece.start) for piece in pieces))
    depth = DEPTH if queue.pins_memory else 1
    ring = [
        torch.empty(size * growth, dtype=torch.uint8, device="cpu", pin_memory=queue.pins_memory)
        for _ in range(depth)
    ]
    # One is enough, since the queue sends a batch before it packs the next.
    packed = torch.empty(size * growth, dtype=torch.uint8, device=device) if queue.packs else None

    def start(batch: Sequence[Piece], host: torch.Tensor) -> Callable[[], Batch]:
        stored, places, end = list(map(_stored_piece, batch)), [], 0
        for piece in stored:
            places.append(slice(end, end + piece.stop - piece.start))
            end += padded(piece.stop - piece.start)

        def copies() -> None:
            target = host if packed is None else packed
            for piece, place in zip(stored, places, strict=True):
                cast(TorchTensor, piece.tensor).copy_to(target[place], piece.start, piece.stop)
            if packed is not None:
                host[:end].copy_(packed[:end], non_blocking=queue.pins_memory)

        wait = queue.submit(copies)

        def arrival() -> Batch:
            wait()
            data = host.numpy().data
            return batch, [
                piece.tensor.convert(data[place]) if isinstance(piece.tensor, Cast) else data[place]
                for piece, place in zip(batch, places, strict=True)
            ]

        return arrival

    queue.follow_caller()
    try:
        yield from ahead(map(start, batches(pieces, size, width), itertools.cycle(ring)), depth)
    finally:
        queue.drain()  # The buffers must not be freed under a copy.


def on_callers_streams(devices: set[torch.device]) -> Callable[[], contextlib.ExitStack]:
    """Note this thread's current streams. The result makes them current in another thread."""
    apis = {device: torch.get_device_module(device) for device in devices if has_streams(device)}
    streams = [(api, api.current_stream(device)) for device, api in apis.items()]

    def enter() -> contextlib.ExitStack:
        stack = contextlib.ExitStack()
        for api, stream in streams:
            stack.enter_context(api.stream(stream))
        return stack

    return enter
