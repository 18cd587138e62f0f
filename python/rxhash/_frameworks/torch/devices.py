"""What must hold before a GPU's memory is read: the right device is current, and its work is done."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import importlib
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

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


_IN_BACKGROUND = contextvars.ContextVar("in_background", default=False)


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
        if not _IN_BACKGROUND.get():
            torch.get_device_module(device).synchronize(device)
        yield


@functools.cache
def _background_stream(device: torch.device) -> torch.Stream:
    """There is only one, because torch keeps freed memory apart for each stream."""
    stream: torch.Stream = torch.get_device_module(device).Stream(device)
    return stream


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
            stack.callback(_IN_BACKGROUND.reset, _IN_BACKGROUND.set(True))
            for device, mark in marks.items():
                api = torch.get_device_module(device)
                stack.enter_context(api.device(device))
                stack.enter_context(beside_captures(device))
                stream = _background_stream(device)
                stream.wait_event(mark)
                stack.enter_context(api.stream(stream))
            yield

    return in_background
