"""Checks of a real vLLM on this CPU: the cost of one check, of a first plan, and of the plugin at start-up."""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import MODELS, ROUNDS, model_folder, report_cost, title

import rxhash
from rxhash._bench import timing
from rxhash._bench.timing import Contender, race

sys.path.append(str(Path(__file__).parents[1] / "tests" / "engines"))
import real_engines
import small_models

START_UP = """
import time, vllm_without_kernels
vllm_without_kernels.prepare()
import vllm.entrypoints.cli.serve
start = time.perf_counter()
from rxhash._engines import vllm_plugin
vllm_plugin.register()
print(time.perf_counter() - start)
"""


def checking(launcher: real_engines.Launcher) -> None:
    folder = model_folder(MODELS[0])
    digest = rxhash.digest(folder)
    for ranks in (1, 3):
        with launcher.serving(folder, tensor_parallel_size=ranks) as server:
            start = time.perf_counter()
            rxhash.verify(server.address, against=folder)
            print(f"First check at TP={ranks}, with its plan   {time.perf_counter() - start:6.2f} s")
            contenders = {
                "check": Contender(
                    lambda: rxhash.diff(folder, server.address), lambda result: result.identical
                ),
                "digests": Contender(
                    lambda: [rxhash.digest(folder) for _ in range(2)], timing.equals([digest] * 2)
                ),
            }
            times = race(contenders, ROUNDS)
        report_cost(f"A check at TP={ranks}", times["check"], times["digests"], "two digests", 3)


def planning(launcher: real_engines.Launcher, scratch: Path) -> None:
    """A plan's time is that of the first check less that of the second."""
    for layers in (13, 26, 52):
        folder = scratch / str(layers)
        sizes = {
            "num_hidden_layers": layers,
            "num_experts": 128,
            "hidden_size": 64,
            "moe_intermediate_size": 32,
        }
        small_models.saved("qwen3_moe", folder, **sizes)
        with launcher.serving(folder, kv_cache_memory_bytes=300_000_000) as server:
            seconds = []
            for _ in range(2):
                start = time.perf_counter()
                count = rxhash.verify(server.address, against=folder).to_dict()["compared"]
                seconds.append(time.perf_counter() - start)
        plan = seconds[0] - seconds[1]
        print(
            f"{count:6,} tensors: plan {plan:5.1f} s, {1e6 * plan / count:4.0f} us each; a check {seconds[1]:4.1f} s"
        )


def start_up() -> None:
    runs = (
        real_engines.python_of("vllm", "-c", START_UP, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
        for _ in range(3)
    )
    seconds = statistics.median(float(run.communicate()[0].split()[-1]) for run in runs)
    print(f"Loading the plugin into vLLM       {1000 * seconds:6.1f} ms")


if __name__ == "__main__":
    os.environ.update(real_engines.KEYS)
    title(f"{MODELS[0]} in vLLM, and then the listing of a MoE")
    with contextlib.closing(real_engines.Launcher("vllm")) as vllm, tempfile.TemporaryDirectory() as folder:
        checking(vllm)
        planning(vllm, Path(folder))
    start_up()
