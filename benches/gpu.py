"""Runs the GPU checks, then times the usual checker, the pull path and the leaf kernel on a 16 GB model.

It needs this folder, tests/ and docs/, an installed rxhash wheel, and torch. It needs no network and no Rust.
It exits with 1 if a check fails. The goals are for an H100.

    python benches/gpu.py [GIGABYTES]
"""

import subprocess
import sys
import time
import traceback
from pathlib import Path

import sass
import torch
from common import report, title

from rxhash._bench import gpu
from rxhash._bench.timing import Contender, race

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

PULLED_GOAL, ON_DEVICE_GOAL = 15, 700


def passes_the_checks() -> bool:
    from gpu_checks import CHECKS, NotHere

    failures = 0
    for check in CHECKS:
        try:
            check()
            print(f"passed: {check.__name__}", flush=True)
        except NotHere as reason:
            print(f"NOT RUN: {check.__name__}, as {reason}", flush=True)
        except Exception:  # Time on a GPU is scarce, so one run shows every failure.
            failures += 1
            print(f"FAILED: {check.__name__}\n{traceback.format_exc()}", flush=True)
    return not failures


def time_all(contenders, nbytes):
    """The usual checker takes most of the time, so it runs once."""
    times = race({gpu.USUAL: contenders.pop(gpu.USUAL)}, 1)
    race(contenders, 1)  # This pins the buffers.
    for name, timing in race(contenders, 5).items():
        goal = PULLED_GOAL if name == gpu.PULLED else None
        report(name, timing, times[gpu.USUAL], "the usual checker", goal, nbytes)
        if name == gpu.ON_DEVICE:
            is_met = nbytes / timing.median >= ON_DEVICE_GOAL * 1e9
            print(f"{name}, goal {ON_DEVICE_GOAL} GB/s: {'met' if is_met else 'MISSED'}")


def time_a_seal(nbytes, device):
    from gpu_checks import sealed_layers

    count = max(nbytes // (4 * 4096 * 4096), 1)
    load, are_sealed = sealed_layers(count, 4096, device)
    load()
    seconds = race({"load": Contender(load, lambda _: are_sealed())}, 3)["load"].median
    print(f"A sealed load of {count} reworked layers of 64 MiB: {1000 * seconds / count:.1f} ms for each")


if __name__ == "__main__":
    started = time.perf_counter()
    if not sass.disassembler():
        print("NOT RUN: the count of instructions, as there is no cuobjdump")
    is_lean = not sass.disassembler() or sass.main()
    if not torch.cuda.is_available():
        sys.exit("There is no CUDA device, so nothing else can run.")
    title(torch.cuda.get_device_name())
    has_passed = passes_the_checks()
    size, device = int(float(sys.argv[1] if len(sys.argv) > 1 else 16) * 1e9), torch.device("cuda")
    contenders, nbytes = gpu.contenders(size, device)
    has_passed &= gpu.ON_DEVICE in contenders
    time_all(contenders, nbytes)
    del contenders
    title("What a training loop does")
    time_all(*gpu.training_contenders(size // 4, device))
    time_a_seal(size // 8, device)
    torch.cuda.empty_cache()
    has_passed &= subprocess.run([sys.executable, Path(__file__).with_name("gpu_ranks.py")]).returncode == 0
    print(f"\nAll of it took {time.perf_counter() - started:.0f} s.")
    sys.exit(0 if is_lean and has_passed else 1)
