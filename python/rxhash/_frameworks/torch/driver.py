"""The CUDA driver, through NVIDIA's `cuda-bindings`. Recent CUDA wheels of torch bring that package."""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch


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
