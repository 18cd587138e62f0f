"""The CUDA leaf kernel with no GPU: its own source on the CPU behind a stand-in driver, and NVRTC."""

import ctypes
import subprocess
import types

import pytest
import torch
from gpu_checks import mixture, unaligned
from support import ROOT

from rxhash import FormatError, digest
from rxhash._frameworks.torch.tensors import TorchTensor
from rxhash._hashing.gpu import cuda
from rxhash._hashing.gpu import leaves as _gpu
from rxhash._tensor.base import Access


@pytest.fixture
def host_gpu(tmp_path, monkeypatch):
    def install(source):
        (tmp_path / "leaves.cu").write_bytes(source)
        flags = [
            "-O1",
            "-shared",
            "-fPIC",
            "-fsanitize=alignment,shift,bounds",
            "-fsanitize-undefined-trap-on-error",
        ]
        subprocess.run(
            ["c++", *flags, f"-I{tmp_path}", ROOT / "tests/host_driver.cpp", "-o", tmp_path / "driver.so"],
            check=True,
        )
        driver = ctypes.CDLL(str(tmp_path / "driver.so"))
        monkeypatch.setattr(cuda, "_driver", lambda: driver)
        monkeypatch.setattr(cuda, "compile_for", lambda capability: b"image")
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
        monkeypatch.setattr(
            torch.cuda, "current_stream", lambda device: types.SimpleNamespace(cuda_stream=0x123456789A)
        )
        monkeypatch.setattr(_gpu, "_is_supported", lambda device: True)
        monkeypatch.setattr(TorchTensor, "access", lambda _: Access(device="cpu"))
        monkeypatch.setattr(TorchTensor, "span", lambda *_: None)
        return driver

    yield install
    _gpu._kernel.cache_clear()


TENSORS = mixture() | unaligned(torch.randint(256, (1 << 18,), dtype=torch.uint8))
EXPECTED, EXPECTED_CAST = digest(TENSORS), digest(TENSORS, cast="bf16")


@pytest.mark.filterwarnings("error")
def test_the_kernel_agrees_with_the_core(host_gpu, monkeypatch):
    driver = host_gpu(cuda.source())
    assert digest(TENSORS, on_device=True).tensors == EXPECTED.tensors
    assert driver.launch_count() == 2  # Its check of itself, and then every tensor at once.
    assert digest(TENSORS, on_device=True, cast="bf16") == EXPECTED_CAST
    monkeypatch.setattr(_gpu, "LAUNCH", 1 << 20)
    assert digest(TENSORS, on_device=True) == EXPECTED
    assert driver.launch_count() > 10


def test_a_wrong_kernel_falls_back_to_pulling(host_gpu):
    driver = host_gpu(cuda.source().replace(b"length + 9) w[15]", b"length + 8) w[15]"))
    with pytest.warns(UserWarning, match="differ from the CPU's"):
        assert digest(TENSORS, on_device=True) == EXPECTED
    assert driver.launch_count() == 1


def test_on_device_needs_leaves_and_ignores_the_cpu():
    assert digest(TENSORS, on_device=True) == EXPECTED
    with pytest.raises(FormatError, match="flat scheme has none"):
        digest(TENSORS, on_device=True, scheme="flat")


@pytest.mark.skipif(not torch.version.cuda, reason="needs the NVRTC of a CUDA build of torch")
def test_it_compiles_for_sm_90():
    image = cuda.compile_for((9, 0))
    assert image.startswith(b"\x7fELF")
    assert b"hash_leaves" in image
