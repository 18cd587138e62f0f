"""What must hold before a GPU's memory is read: the right device is current, and its work is done."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import importlib
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, NamedTuple

import torch

from ..._errors import StateError

# The CUDA driver, through NVIDIA's `cuda-bindings`. Recent CUDA wheels of torch bring that package.


def is_nvidia(device: torch.device) -> bool:
    return device.type == "cuda" and not torch.version.hip


@functools.cache
def driver() -> ModuleType | None:
    try:
        return importlib.import_module("cuda.bindings.driver")
    except ImportError:
        return None


def call(library: ModuleType, name: str, *arguments: object) -> Any:
    """The result of a function of the bindings, which return a status first and raise nothing."""
    status, *results = getattr(library, name)(*arguments)
    if status:
        kind = torch.OutOfMemoryError if status.name.endswith("OUT_OF_MEMORY") else RuntimeError
        raise kind(f"{name} failed with {status.name}")
    return results[0] if results else None


def is_unmapped(device: torch.device, address: int) -> bool:
    """Whether the driver says that no memory lies behind the address. Reading it would end the process."""
    if not is_nvidia(device) or (api := driver()) is None:
        return False
    status, is_mapped = api.cuPointerGetAttribute(
        api.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MAPPED, address
    )
    return bool(status == api.CUresult.CUDA_ERROR_INVALID_VALUE) if status else not is_mapped


@contextlib.contextmanager
def beside_captures(device: torch.device) -> Iterator[None]:
    """Tell CUDA that this thread's calls have nothing to do with a graph that another thread captures."""
    if not is_nvidia(device) or (api := driver()) is None:
        yield
        return
    relaxed = api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    status, before = api.cuThreadExchangeStreamCaptureMode(relaxed)
    try:
        yield
    finally:
        if not status:
            api.cuThreadExchangeStreamCaptureMode(before)


#: Whether the current stream is known to come after all work on the tensors that are read.
_IS_ORDERED = contextvars.ContextVar("is_ordered", default=False)


def has_streams(device: torch.device) -> bool:
    return device.type in ("cuda", "xpu")


@contextlib.contextmanager
def _entered(device: torch.device) -> Iterator[None]:
    # A new thread starts on device 0. Leaving a stream's context would go back there, and so create a
    # CUDA context of about 0.5 GiB on it. Leaving a device's context does not, so that one is outermost.
    api = torch.get_device_module(device)
    with api.device(device):
        if hasattr(api, "is_current_stream_capturing") and api.is_current_stream_capturing():
            raise StateError(
                f"A graph is being captured on {device}, so its tensors can't be read, and a replay would "
                "take no digest. Take the digest, or step a watched optimizer, outside the capture."
            )
        yield


@contextlib.contextmanager
def reading(device: torch.device) -> Iterator[None]:
    """Make the device current, and wait for all of its streams, since any of them may hold an update."""
    if not has_streams(device):
        yield
        return
    with _entered(device):
        if not _IS_ORDERED.get():
            torch.get_device_module(device).synchronize(device)
        yield


@functools.cache
def own_stream(device: torch.device, purpose: str) -> torch.Stream:
    """It is kept, because torch keeps freed memory apart for each stream.

    torch hands out 32 streams in turn, also to graph captures, so a new one for each call would meet such a one.
    """
    stream: torch.Stream = torch.get_device_module(device).Stream(device)
    return stream


class CallersQueue(NamedTuple):
    """Within its context, tensors are read as any operation of the caller's would read them: in stream order."""

    device: torch.device
    stream: Any

    @classmethod
    def now(cls, device: torch.device) -> CallersQueue:
        return cls(
            device, torch.get_device_module(device).current_stream(device) if has_streams(device) else None
        )

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.callback(_IS_ORDERED.reset, _IS_ORDERED.set(True))
            if self.stream is not None:
                stack.enter_context(_entered(self.device))
                stack.enter_context(torch.get_device_module(self.device).stream(self.stream))
            yield


def after_queued_work(devices: set[torch.device]) -> Callable[[], contextlib.AbstractContextManager[None]]:
    """Mark the work that this thread has queued so far.

    In the result's context, another thread reads after that work, and does not wait for what is queued later.
    """
    marks = {}
    for device in filter(has_streams, devices):
        with _entered(device):
            marks[device] = torch.get_device_module(device).current_stream(device).record_event()

    @contextlib.contextmanager
    def in_background() -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.callback(_IS_ORDERED.reset, _IS_ORDERED.set(True))
            for device, mark in marks.items():
                api = torch.get_device_module(device)
                stack.enter_context(api.device(device))
                stack.enter_context(beside_captures(device))
                stream = own_stream(device, "background")
                stream.wait_event(mark)
                stack.enter_context(api.stream(stream))
            yield

    return in_background
