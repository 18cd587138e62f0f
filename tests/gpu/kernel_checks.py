"""The kernels' PTX, behind NVIDIA's bindings and a stand-in driver."""

import ctypes
import hashlib
import os
import signal

import pytest
import torch
from gpu_checks import FLOATS, awkward_values, mixture, unaligned
from simulation import FAR, far

from rxhash import FormatError, digest
from rxhash._bench import gpu as bench
from rxhash._frameworks.torch import devices as torch_driver
from rxhash._frameworks.torch.tensors import TorchTensor
from rxhash._hashing.digests import hash_tensors
from rxhash._hashing.gpu import leaves, rows
from rxhash._hashing.workers import Workers
from rxhash._tensor.views import Cast

pytestmark = pytest.mark.filterwarnings("error")  # A fallback to pulling must not pass for the kernel.

TENSORS = mixture() | unaligned(torch.randint(256, (1 << 18,), dtype=torch.uint8))
TENSORS |= {
    f"floats.{start}+{n}": torch.randn(start + n)[start:] for start in range(5) for n in (1, 28, 32800)
}
EXPECTED, EXPECTED_CAST = digest(TENSORS), digest(TENSORS, cast="bf16")
VALUES = awkward_values()
EXPECTED_VALUES = {dtype: digest(VALUES, cast=dtype) for dtype in FLOATS}
TENSORS, VALUES = far(TENSORS), far(VALUES)


@pytest.fixture(autouse=True)
def untried_kernels(monkeypatch):
    monkeypatch.setattr(leaves, "_LOADED", {})


@pytest.mark.filterwarnings("ignore:.*fork")
def test_the_host_cannot_read_the_device():
    address = TENSORS["large"].data_ptr()
    if not (child := os.fork()):
        signal.signal(signal.SIGSEGV, signal.SIG_DFL)
        ctypes.string_at(address, 4)
        os._exit(0)
    assert os.WTERMSIG(os.waitpid(child, 0)[1]) == signal.SIGSEGV


def test_no_access_leaves_the_words_of_its_range(gpu):
    kernels = leaves.kernels_for(FAR)
    data = torch.randint(256, (220,), dtype=torch.uint8)
    for start in range(18):
        owners = [data[: start + length].to(FAR) for length in range(1, 200)]
        spans = [(each.data_ptr() + start, len(each) - start) for each in owners]
        expected = [hashlib.sha256(data[start : start + length].numpy()).digest() for _, length in spans]
        assert leaves._leaves(kernels, "hash_leaves", spans) == b"".join(expected)
    assert not gpu.bad_accesses.value
    leaves._leaves(kernels, "hash_leaves", [(owners[0].data_ptr(), 64)])
    assert gpu.bad_accesses.value
    gpu.bad_accesses.value = 0


def test_a_benchmark_times_the_kernel_or_nothing(gpu):
    timed = bench.on_device({"w": torch.ones(9, device=FAR)}, {})
    timed.run()
    leaves._LOADED[FAR] = None
    with pytest.raises(RuntimeError, match="pulled"):
        timed.run()
    assert bench.ON_DEVICE not in bench.contenders(1, FAR)[0]


def test_the_kernel_agrees_with_the_core(gpu, monkeypatch):
    assert digest(TENSORS, on_device=True).tensors == EXPECTED.tensors
    gpu.launches.value = 0
    assert digest(TENSORS, on_device=True) == EXPECTED
    assert gpu.launches.value == 3  # For the columns, for the other contiguous tensors, and for the rest.
    assert digest(TENSORS, on_device=True, cast="bf16").tensors == EXPECTED_CAST.tensors
    monkeypatch.setattr(leaves, "LAUNCH", 1 << 20)
    monkeypatch.setattr(leaves, "BUFFER", 1 << 18)
    assert digest(TENSORS, on_device=True, cast="bf16") == EXPECTED_CAST
    assert gpu.launches.value > 5
    assert not gpu.pulled


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_casts_have_the_bits_of_the_core(gpu, monkeypatch, dtype):
    monkeypatch.setattr(leaves, "GATHERED", 1 << 17)
    assert digest(VALUES, on_device=True, cast=dtype).tensors == EXPECTED_VALUES[dtype].tensors
    assert not gpu.pulled


def test_integer_casts(gpu):
    ids = torch.arange(-70000, 70000).to(FAR).view(200, -1).T
    (row,) = hash_tensors(
        "tree", [Cast(TorchTensor("ids", ids, "I64"), "I32")], Workers(on_device=True)
    ).rows()
    assert row[-1] == digest(ids.cpu().int().numpy()).tensors[""].digest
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
    digest(torch.ones(1, device=FAR), on_device=True)
    hash_leaves, gpu.launches.value = leaves._leaves, 0

    def never(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    def twice(*arguments):
        return never() if gpu.launches.value == 2 else hash_leaves(*arguments)

    monkeypatch.setattr(leaves, "LAUNCH", 1 << 20)
    monkeypatch.setattr(leaves, "_leaves", twice)
    monkeypatch.setattr(rows, "launch_leaves", never)
    with pytest.warns(UserWarning, match="out of memory"):
        assert digest(TENSORS, on_device=True) == EXPECTED
    assert any(piece.start for piece in gpu.pulled)


@pytest.mark.parametrize("options", [{}, {"on_device": True}, {"scheme": "flat"}, {"cast": "bf16"}], ids=str)
def test_unmapped_memory_is_refused(gpu, monkeypatch, options):
    monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
    digest({"w": (tensor := torch.ones(1 << 20, device=FAR))}, **options)
    gpu.unmapped_from.value, gpu.unmapped_to.value = tensor.data_ptr() + (2 << 20), 1 << 63
    with pytest.raises(FormatError, match="'w' lies in GPU memory that is not mapped"):
        digest({"w": tensor}, **options)


def test_the_capture_mode_is_relaxed_and_restored(gpu):
    with torch_driver.beside_captures(FAR):
        assert gpu.capture_mode.value == 2
    assert gpu.capture_mode.value == 0


def test_without_the_bindings(gpu, monkeypatch):
    monkeypatch.setattr(leaves, "driver", lambda: None)
    with pytest.warns(UserWarning, match="cuda-bindings"):
        assert digest(TENSORS, on_device=True) == EXPECTED
