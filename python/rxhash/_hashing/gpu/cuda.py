"""NVRTC and the CUDA driver through ctypes. torch's CUDA wheels bring NVRTC, so no compiler is needed."""

from __future__ import annotations

import contextlib
import ctypes
import glob
import importlib.resources
import os
from collections.abc import Iterator
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint64, c_void_p

import torch

THREADS = 64


def source() -> bytes:
    return importlib.resources.files(__package__).joinpath("leaves.cu").read_bytes()


def _call(library: ctypes.CDLL, name: str, *arguments: object) -> None:
    if status := getattr(library, name)(*arguments):
        raise RuntimeError(f"{name} failed with status {status}")


def _nvrtc() -> ctypes.CDLL:
    major, package = (torch.version.cuda or "").partition(".")[0], os.path.dirname(torch.__file__)
    bundled = glob.glob(
        os.path.join(glob.escape(package), "..", "nvidia", "*", "lib", f"libnvrtc.so.{major}*")
    )
    bundled += glob.glob(os.path.join(glob.escape(package), "lib", "nvrtc64_*_0.dll"))
    # NVRTC looks for its built-ins by name alone, so they must be loaded already.
    for path in (
        glob.glob(os.path.join(glob.escape(os.path.dirname(bundled[0])), "libnvrtc-builtins.so.*"))
        if bundled
        else ()
    ):
        ctypes.CDLL(path)
    return ctypes.CDLL(bundled[0] if bundled else f"libnvrtc.so.{major}")


def compile_for(capability: tuple[int, int]) -> bytes:
    """The kernel's machine code for one architecture."""
    nvrtc, program, size = _nvrtc(), c_void_p(), c_size_t()
    _call(nvrtc, "nvrtcCreateProgram", byref(program), source(), b"leaves.cu", 0, None, None)
    try:
        _call(
            nvrtc,
            "nvrtcCompileProgram",
            program,
            1,
            (c_char_p * 1)(b"--gpu-architecture=sm_%d%d" % capability),
        )
        _call(nvrtc, "nvrtcGetCUBINSize", program, byref(size))
        image = ctypes.create_string_buffer(size.value)
        _call(nvrtc, "nvrtcGetCUBIN", program, image)
        return image.raw
    finally:
        nvrtc.nvrtcDestroyProgram(byref(program))


def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")


class Kernel:
    """The leaf kernel, loaded into the context that torch uses on one device."""

    def __init__(self, device: torch.device) -> None:
        image = compile_for(torch.cuda.get_device_capability(device))
        self._device, self._driver, self._context, self._function = device, _driver(), c_void_p(), c_void_p()
        handle, module = c_int(), c_void_p()
        _call(self._driver, "cuInit", 0)
        _call(self._driver, "cuDeviceGet", byref(handle), device.index or 0)
        _call(self._driver, "cuDevicePrimaryCtxRetain", byref(self._context), handle)
        with self._current():
            _call(self._driver, "cuModuleLoadData", byref(module), image)
            _call(self._driver, "cuModuleGetFunction", byref(self._function), module, b"hash_leaves")

    @contextlib.contextmanager
    def _current(self) -> Iterator[None]:
        _call(self._driver, "cuCtxPushCurrent_v2", self._context)
        try:
            yield
        finally:
            self._driver.cuCtxPopCurrent_v2(byref(c_void_p()))

    def launch(self, ranges: torch.Tensor, digests: torch.Tensor) -> None:
        """Queue the kernel on the current stream, after the caller's own work."""
        values = [
            c_uint64(value) for value in (ranges.data_ptr(), len(ranges), len(digests), digests.data_ptr())
        ]
        pointers = (c_void_p * len(values))(*map(ctypes.addressof, values))
        stream, blocks = (
            c_void_p(torch.cuda.current_stream(self._device).cuda_stream),
            -(-len(digests) // THREADS),
        )
        with self._current():
            _call(
                self._driver,
                "cuLaunchKernel",
                self._function,
                blocks,
                1,
                1,
                THREADS,
                1,
                1,
                0,
                stream,
                pointers,
                None,
            )
