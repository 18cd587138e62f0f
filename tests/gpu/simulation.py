"""Gives this process a torch device called "far", on which NVRTC's PTX runs behind a stand-in for CUDA's driver.

A process can't be rid of either, so `test_gpu.py` runs the checks in one of their own, with this as a plugin.
"""

import ctypes
import functools
import subprocess
import tempfile
import types
from pathlib import Path

import ptx
import pytest
import torch
from torch.utils import backend_registration, cpp_extension

from rxhash._frameworks.torch import devices
from rxhash._hashing import gpu as arrivals
from rxhash._hashing.gpu import leaves, rows

HERE = Path(__file__).parent
# NVRTC calls into a driver that it finds loaded, which the stand-in is not complete enough for.
IMAGE, PTX = leaves.compile_for((9, 0)), leaves.compile_for((9, 0), "PTX").decode()


def _built(folder):
    (folder / "kernels.c").write_text(ptx.translated(PTX))
    includes = [f"-I{each}" for each in cpp_extension.include_paths()]
    commands = [
        ["cc", "-c", "-fPIC", "-w", folder / "kernels.c"],
        [
            "c++",
            "-c",
            "-fPIC",
            "-w",
            "-std=c++20",
            *includes,
            HERE / "far_device.cpp",
            HERE / "stand_in_driver.cpp",
        ],
    ]
    running = [subprocess.Popen(command, cwd=folder) for command in commands]
    assert [each.wait() for each in running] == [0, 0]
    libraries = [f"-L{cpp_extension.TORCH_LIB_PATH}", "-ltorch_cpu", "-lc10"]
    link = ["c++", "-shared", "-Wl,-soname,libcuda.so.1", "-o", folder / "libcuda.so.1", *folder.glob("*.o")]
    subprocess.run([*link, *libraries], check=True)
    return ctypes.CDLL(str(folder / "libcuda.so.1"), ctypes.RTLD_GLOBAL)


class _Backend(backend_registration._DummyBackendModule):
    def get_rng_state(self, device=None):
        return torch.zeros(1, dtype=torch.uint8)

    def set_rng_state(self, state, device=None):
        pass

    def get_amp_supported_dtype(self):
        return [torch.bfloat16]


backend_registration._setup_privateuseone_for_python_backend("far", _Backend())
FAR = torch.device("far", 0)
with tempfile.TemporaryDirectory() as _folder:
    LIBRARY = _built(Path(_folder))
# Without these, torch would resolve such a view by a copy, and that copy by another.
_operators = torch.library.Library("aten", "IMPL")
for _key in "Conjugate", "Negative":
    _operators.impl("_copy_from", torch.library.fallthrough_kernel, _key)


def far(tensors):
    """Copies with the same strides, offsets and flags."""

    @functools.cache
    def storage(address, of):
        return torch.empty(0, dtype=torch.uint8).set_(of).to(FAR).untyped_storage()

    def moved(tensor):
        own = storage(tensor.untyped_storage().data_ptr(), tensor.untyped_storage())
        copy = torch.empty(0, dtype=tensor.dtype, device=FAR)
        copy.set_(own, tensor.storage_offset(), tensor.shape, tensor.stride())
        return copy.conj() if tensor.is_conj() else copy

    return {name: moved(tensor) for name, tensor in tensors.items()}


@pytest.fixture
def gpu(monkeypatch):
    """Makes the device pass for NVIDIA's. It holds the driver's variables, and the pieces that were pulled."""
    kinds = dict.fromkeys(("launches", "load_status", "capture_mode", "bad_accesses"), ctypes.c_int)
    kinds |= dict.fromkeys(("spoils_digests", "unmapped_from", "unmapped_to"), ctypes.c_uint64)
    variables = {name: kind.in_dll(LIBRARY, name) for name, kind in kinds.items()}
    for variable in variables.values():
        variable.value = 0
    gpu = types.SimpleNamespace(pulled=[], **variables)
    pull = arrivals.pulled
    monkeypatch.setattr(arrivals, "pulled", lambda own, *rest: gpu.pulled.extend(own) or pull(own, *rest))
    monkeypatch.setattr(leaves, "compile_for", lambda capability: IMAGE)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    stream = types.SimpleNamespace(cuda_stream=0x123456789A)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: stream)
    for module in leaves, rows, devices:
        monkeypatch.setattr(module, "is_nvidia", lambda device: device.type == "far")
    yield gpu
    assert not gpu.bad_accesses.value
