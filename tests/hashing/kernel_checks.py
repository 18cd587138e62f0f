"""The CUDA kernels behind NVIDIA's bindings and a stand-in driver. `test_gpu_kernel.py` runs this file.

A process can load only one libcuda.so.1, so these tests need a process of their own.
"""

import ctypes
import subprocess
import types
from pathlib import Path

import pytest
import torch
from gpu_checks import FLOATS, awkward_values, mixture, unaligned

from rxhash import FormatError, digest
from rxhash._frameworks.torch import devices as torch_driver
from rxhash._frameworks.torch.framework import FRAMEWORK
from rxhash._frameworks.torch.tensors import TorchTensor
from rxhash._hashing import gpu as arrivals
from rxhash._hashing.digests import hash_tensors
from rxhash._hashing.gpu import leaves
from rxhash._hashing.workers import Workers
from rxhash._tensor.base import Access
from rxhash._tensor.views import Cast

pytestmark = pytest.mark.filterwarnings("error")  # A fallback to pulling must not pass for the kernel.

TENSORS = mixture() | unaligned(torch.randint(256, (1 << 18,), dtype=torch.uint8))
TENSORS |= {
    f"floats.{start}+{n}": torch.randn(start + n)[start:] for start in range(5) for n in (1, 28, 32800)
}
EXPECTED, EXPECTED_CAST = digest(TENSORS), digest(TENSORS, cast="bf16")
VALUES = awkward_values()
EXPECTED_VALUES = {dtype: digest(VALUES, cast=dtype) for dtype in FLOATS}
# NVRTC calls into a driver that it finds loaded, which the stand-in is not complete enough for.
IMAGE = leaves.compile_for((9, 0))


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    folder = tmp_path_factory.mktemp("driver")
    (folder / "kernels.cu").write_bytes(leaves.source())
    flags = ["-O1", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", f"-I{folder}"]
    flags += ["-fsanitize=alignment,shift,bounds", "-fsanitize-undefined-trap-on-error"]
    source = Path(__file__).with_name("stand_in_driver.cpp")
    subprocess.run(["c++", *flags, source, "-o", folder / "libcuda.so.1"], check=True)
    return ctypes.CDLL(str(folder / "libcuda.so.1"))


@pytest.fixture
def gpu(library, monkeypatch):
    """Makes CPU tensors pass for CUDA ones. It holds the driver's variables, and the pieces that were pulled."""
    kinds = dict.fromkeys(("launches", "load_status", "capture_mode"), ctypes.c_int)
    kinds |= {
        "spoils_digests": ctypes.c_bool,
        "unmapped_from": ctypes.c_uint64,
        "unmapped_to": ctypes.c_uint64,
    }
    variables = {name: kind.in_dll(library, name) for name, kind in kinds.items()}
    for variable in variables.values():
        variable.value = 0
    gpu, pull = types.SimpleNamespace(pulled=[], **variables), arrivals.pulled
    monkeypatch.setattr(arrivals, "pulled", lambda own, *rest: gpu.pulled.extend(own) or pull(own, *rest))
    monkeypatch.setattr(leaves, "compile_for", lambda capability: IMAGE)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(
        torch.cuda, "current_stream", lambda _: types.SimpleNamespace(cuda_stream=0x123456789A)
    )
    monkeypatch.setattr(leaves, "_LOADED", {})
    for module in (leaves, torch_driver):
        monkeypatch.setattr(module, "is_nvidia", lambda device: True)
    monkeypatch.setattr(TorchTensor, "access", lambda _: Access(device="cpu"))
    monkeypatch.setattr(TorchTensor, "span", lambda *_: None)
    monkeypatch.setattr(type(FRAMEWORK), "contiguous", lambda *_: None)
    return gpu


def test_the_kernel_agrees_with_the_core(gpu, monkeypatch):
    assert digest(TENSORS, on_device=True).tensors == EXPECTED.tensors
    gpu.launches.value = 0
    assert digest(TENSORS, on_device=True) == EXPECTED
    assert gpu.launches.value == 2  # One for the contiguous tensors, and one for the others.
    assert digest(TENSORS, on_device=True, cast="bf16").tensors == EXPECTED_CAST.tensors
    monkeypatch.setattr(leaves, "LAUNCH", 1 << 20)
    monkeypatch.setattr(leaves, "BUFFER", 1 << 18)
    assert digest(TENSORS, on_device=True, cast="bf16") == EXPECTED_CAST
    assert gpu.launches.value > 15
    assert not gpu.pulled


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_casts_have_the_bits_of_the_core(gpu, monkeypatch, dtype):
    monkeypatch.setattr(leaves, "GATHERED", 1 << 17)
    assert digest(VALUES, on_device=True, cast=dtype).tensors == EXPECTED_VALUES[dtype].tensors
    assert not gpu.pulled


def test_integer_casts(gpu):
    ids = torch.arange(-70000, 70000).view(200, -1).T
    (row,) = hash_tensors(
        "tree", [Cast(TorchTensor("ids", ids, "I64"), "I32")], Workers(on_device=True)
    ).rows()
    assert row[-1] == digest(ids.int().numpy()).tensors[""].digest
    assert not gpu.pulled


def test_a_wrong_kernel_is_never_used_again(gpu):
    gpu.spoils_digests.value = True
    with pytest.warns(UserWarning, match="differ from the CPU's"):
        assert digest(TENSORS, on_device=True) == EXPECTED
    gpu.launches.value = 0
    assert digest(TENSORS, on_device=True) == EXPECTED
    assert not gpu.launches.value


def test_running_out_of_memory_is_not_remembered(gpu):
    gpu.load_status.value = 2
    with pytest.warns(UserWarning, match="OUT_OF_MEMORY"):
        assert digest(TENSORS, on_device=True) == EXPECTED
    gpu.load_status.value, gpu.pulled = 0, []
    assert digest(TENSORS, on_device=True) == EXPECTED
    assert not gpu.pulled


def test_running_out_of_memory_within_a_tensor_pulls_the_rest(gpu, monkeypatch):
    digest(torch.ones(1), on_device=True)
    hash_leaves, gpu.launches.value = leaves._leaves, 0

    def twice(*arguments):
        if gpu.launches.value == 2:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return hash_leaves(*arguments)

    monkeypatch.setattr(leaves, "LAUNCH", 1 << 20)
    monkeypatch.setattr(leaves, "_leaves", twice)
    with pytest.warns(UserWarning, match="out of memory"):
        assert digest(TENSORS, on_device=True) == EXPECTED
    assert any(piece.start for piece in gpu.pulled)


@pytest.mark.parametrize("options", [{}, {"on_device": True}, {"scheme": "flat"}, {"cast": "bf16"}], ids=str)
def test_unmapped_memory_is_refused(gpu, monkeypatch, options):
    monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
    digest({"w": (tensor := torch.ones(1000))}, **options)
    gpu.unmapped_from.value, gpu.unmapped_to.value = tensor.data_ptr() + 2000, tensor.data_ptr() + 4000
    with pytest.raises(FormatError, match="'w' lies in GPU memory that is not mapped"):
        digest({"w": tensor}, **options)


def test_the_capture_mode_is_relaxed_and_restored(gpu):
    with torch_driver.beside_captures(torch.device("cpu")):
        assert gpu.capture_mode.value == 2
    assert gpu.capture_mode.value == 0


def test_without_the_bindings(gpu, monkeypatch):
    monkeypatch.setattr(leaves, "driver", lambda: None)
    with pytest.warns(UserWarning, match="cuda-bindings"):
        assert digest(TENSORS, on_device=True) == EXPECTED
