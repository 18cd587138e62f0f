"""Pulls torch tensors through a ring of host buffers, so that copying overlaps hashing."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import cast

import torch

from .staging import BATCH, Arrival, Copier, Piece, Start, padded
from .torch_tensors import TorchTensor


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


@dataclasses.dataclass(frozen=True, kw_only=True)
class DeviceCopier(Copier):
    device: torch.device
    takes_views = False

    @contextlib.contextmanager
    def session(self, size: int) -> Iterator[Start]:
        queue = open_queue(self.device)
        ring = [
            torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=queue.pins_memory)
            for _ in range(self.depth)
        ]
        # One is enough, since the queue sends a batch before it packs the next.
        packed = torch.empty(size, dtype=torch.uint8, device=self.device) if queue.packs else None

        def start(pieces: Sequence[Piece], position: int) -> Arrival:
            host, places, end = ring[position], [], 0
            for piece in pieces:
                places.append(slice(end, end + piece.stop - piece.start))
                end += padded(piece.stop - piece.start)

            def copies() -> None:
                target = host if packed is None else packed
                for piece, place in zip(pieces, places, strict=True):
                    cast(TorchTensor, piece.tensor).copy_to(target[place], piece.start, piece.stop)
                if packed is not None:
                    host[:end].copy_(packed[:end], non_blocking=queue.pins_memory)

            wait = queue.submit(copies)

            def arrival() -> list[memoryview]:
                wait()
                data = host.numpy().data
                return [data[place] for place in places]

            return arrival

        queue.follow_caller()
        try:
            yield start
        finally:
            queue.drain()  # The buffers must not be freed under a copy.


@functools.cache
def copier_for(device: torch.device) -> Copier:
    return (
        DeviceCopier(depth=3, batch=BATCH, device=device)
        if has_streams(device)
        else DeviceCopier(device=device)
    )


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
