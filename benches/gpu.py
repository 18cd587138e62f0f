"""Runs the GPU checks, then times the usual checker, the pull path and the leaf kernel on a 16 GB model.

It needs this folder, tests/ and docs/, an installed rxhash wheel, and torch. It needs no network and no Rust.

    python benches/gpu.py [GIGABYTES]
"""

import sys
import time
from pathlib import Path

import torch
from common import report, title

from rxhash._bench import gpu
from rxhash._bench.timing import race
from rxhash._hashing.gpu import cuda

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

if __name__ == "__main__":
    started = time.perf_counter()
    cuda.compile_for(torch.cuda.get_device_capability() if torch.cuda.is_available() else (9, 0))
    print(f"The kernel compiles in {time.perf_counter() - started:.2f} s.")
    if not torch.cuda.is_available():
        sys.exit("There is no CUDA device, so nothing else can run.")
    title(torch.cuda.get_device_name())
    from gpu_checks import CHECKS

    for check in CHECKS:
        check()
        print(f"passed: {check.__name__}", flush=True)
    contenders, nbytes = gpu.contenders(
        int(float(sys.argv[1] if len(sys.argv) > 1 else 16) * 1e9), torch.device("cuda")
    )
    times = race(contenders, 3)
    report("Pulled to the host", times[gpu.PULLED], times[gpu.USUAL], "the usual checker", 15, nbytes)
    report(
        "On the device (goal: 300 GB/s)",
        times[gpu.ON_DEVICE],
        times[gpu.USUAL],
        "the usual checker",
        None,
        nbytes,
    )
