"""Compiles and launches the kernels. torch's CUDA wheels bring NVRTC, so no compiler is needed."""

from __future__ import annotations

import contextlib
import importlib
import importlib.resources
from collections.abc import Iterator

import numpy as np
import torch

from ..._frameworks.torch.driver import call, driver

#: Small blocks spread a modest number of leaves over all multiprocessors.
THREADS = 64
_FILES = ("leaves.cu", "casts.cu")
_FUNCTIONS = ("hash_leaves", "hash_leaves_as_bf16", "cast_values")


def source() -> bytes:
    return b"".join(importlib.resources.files(__package__).joinpath(name).read_bytes() for name in _FILES)


def compile_for(capability: tuple[int, int]) -> bytes:
    """The kernels' machine code for one architecture."""
    nvrtc = importlib.import_module("cuda.bindings.nvrtc")
    program = call(nvrtc, "nvrtcCreateProgram", source(), b"rxhash.cu", 0, [], [])
    try:
        call(nvrtc, "nvrtcCompileProgram", program, 1, [b"--gpu-architecture=sm_%d%d" % capability])
        image = bytearray(call(nvrtc, "nvrtcGetCUBINSize", program))
        call(nvrtc, "nvrtcGetCUBIN", program, image)
        return bytes(image)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


class Kernels:
    """The kernels, loaded into the context that torch uses on one device."""

    def __init__(self, device: torch.device) -> None:
        if (api := driver()) is None:
            raise RuntimeError("it needs NVIDIA's cuda-bindings package, in the version of torch's CUDA")
        image = compile_for(torch.cuda.get_device_capability(device))
        self.device, self._api = device, api
        call(api, "cuInit", 0)
        self._context = call(api, "cuDevicePrimaryCtxRetain", call(api, "cuDeviceGet", device.index or 0))
        with self._current():
            module = call(api, "cuModuleLoadData", image)
            self._functions = {
                name: call(api, "cuModuleGetFunction", module, name.encode()) for name in _FUNCTIONS
            }

    @contextlib.contextmanager
    def _current(self) -> Iterator[None]:
        call(self._api, "cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            self._api.cuCtxPopCurrent()

    def launch(self, name: str, threads: int, *arguments: int) -> None:
        """Queue a kernel on the current stream. Each of its arguments is 64 bits wide."""
        values = np.array(arguments, np.uint64)
        pointers = np.array([values.ctypes.data + 8 * at for at in range(len(values))], np.uint64)
        stream = self._api.CUstream(torch.cuda.current_stream(self.device).cuda_stream)
        shape = (-(-threads // THREADS), 1, 1, THREADS, 1, 1)
        with self._current():
            call(
                self._api, "cuLaunchKernel", self._functions[name], *shape, 0, stream, pointers.ctypes.data, 0
            )
