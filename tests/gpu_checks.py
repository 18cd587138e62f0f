"""The checks that need a GPU. They need no pytest, so that `benches/gpu.py` can run them anywhere."""

import warnings

import torch
from support import SCHEMES
from torch_support import torch_reference

from rxhash import digest


def mixture():
    torch.manual_seed(0)
    small = {f"small.{n}": torch.randint(255, (n,), dtype=torch.uint8) for n in range(70)}
    return small | {
        "large": torch.randn(1_000_003),
        "transposed": torch.randn(701, 903).bfloat16().T,
        "conj": torch.randn(300, 300, dtype=torch.complex64).conj(),
        "scalar": torch.tensor(3),
    }


def unaligned(data):
    lengths = (1, 55, 56, 63, 64, 65, 119, 120, 65535, 65536, 65537, 3 * 65536 + 56)
    return {f"{start}+{length}": data[start : start + length] for start in range(18) for length in lengths}


def a_gpu_mixed_with_the_cpu():
    device, tensors = torch.accelerator.current_accelerator(), mixture() | {"huge": torch.randn(60_000_001)}
    placed = {name: tensor if name.endswith("7") else tensor.to(device) for name, tensor in tensors.items()}
    for scheme in SCHEMES:
        assert digest(placed, scheme=scheme).digest == torch_reference(scheme, tensors)
    assert digest(placed, cast="bf16") == digest(tensors, cast="bf16")


def cuda_waits_for_queued_work_and_uses_little_memory():
    expected = digest(torch.ones(16384, 16384))
    for on_device in (False, True):
        with torch.cuda.stream(torch.cuda.Stream()):
            tensor = torch.zeros(16384, 16384, device="cuda")
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            torch.cuda._sleep(10**9)
            assert (
                digest(tensor.fill_(1) if on_device else tensor.fill_(1).T, on_device=on_device) == expected
            )
        assert torch.cuda.max_memory_allocated() - before < 256e6


def cuda_hashes_leaves_on_the_device():
    data = torch.randint(256, (1 << 18,), dtype=torch.uint8)
    placed = unaligned(data.cuda()) | {name: tensor.cuda() for name, tensor in mixture().items()}
    with warnings.catch_warnings(action="error"):  # A fallback to pulling must not pass for the kernel.
        assert digest(placed, on_device=True).digest == torch_reference("tree", unaligned(data) | mixture())


CHECKS = [
    a_gpu_mixed_with_the_cpu,
    cuda_waits_for_queued_work_and_uses_little_memory,
    cuda_hashes_leaves_on_the_device,
]
