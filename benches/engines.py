"""Checks of a real vLLM on this CPU: the cost of a check, of a seal, of a first plan, and of the plugin at start-up."""

import contextlib
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from common import MODELS, ROUNDS, model_folder, report_cost, title
from safetensors.torch import load_file, save_file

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


def checking(launcher: real_engines.Launcher, scratch: Path) -> None:
    folder = model_folder(MODELS[0])
    manifest = rxhash.digest(folder)
    weights = load_file(folder / "model.safetensors")
    steps = itertools.count(1)
    latest = [manifest]

    def update() -> None:
        """Every slice is new after a sync, so the ranks must join them all again."""
        step = next(steps)
        for tensor in weights.values():
            tensor.view(torch.int16).bitwise_xor_(step ^ (step - 1))
        save_file(weights, scratch / "model.safetensors", {"format": "pt"})
        server.call("update_from", "all", scratch)
        latest[0] = rxhash.digest(weights)

    def passes(result: rxhash.Diff) -> bool:
        return result.identical

    digests = Contender(lambda: [rxhash.digest(folder) for _ in range(2)], timing.equals([manifest] * 2))
    for ranks in (1, 3):
        with launcher.serving(folder, {"VLLM_SERVER_DEV_MODE": "1"}, tensor_parallel_size=ranks) as server:
            start = time.perf_counter()
            rxhash.verify(server.address, against=folder)
            print(f"First check at TP={ranks}, with its plan   {time.perf_counter() - start:6.2f} s")
            rxhash.verify(server.address, against=manifest)
            contenders = {
                "a folder": Contender(lambda: rxhash.diff(folder, server.address), passes),
                "a manifest": Contender(lambda: rxhash.diff(manifest, server.address), passes),
            }
            synced = {
                "a new manifest": Contender(lambda: rxhash.diff(latest[0], server.address), passes, update)
            }
            for checks in contenders, synced:
                times = race(checks | {"digests": digests}, ROUNDS)
                for name in checks:
                    report_cost(
                        f"Against {name} at TP={ranks}", times[name], times["digests"], "two digests", 3
                    )


def sealing() -> None:
    script = Path(__file__).with_name("engine_loads.py")
    run = real_engines.python_of(
        "vllm", script, model_folder(MODELS[0]), stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    )
    results = [json.loads(line) for line in run.communicate()[0].splitlines()]
    assert run.returncode == 0, "a sealed engine failed its check"

    def median(name: str, *kinds: bool) -> float:
        return statistics.median(
            each for is_sealed, found in results if is_sealed in kinds for each in found[name]
        )

    digest = median("digest", False, True)
    for name in "reload", "start":
        plain, sealed = median(name, False), median(name, True)
        more = (sealed - plain) / digest
        print(
            f"A sealed {name:<25} {sealed * 1000:6.0f} ms, and plain {plain * 1000:.0f} ms: {more:.2f} digests of "
            f"{digest * 1000:.0f} ms more, goal 2.5: {'met' if more <= 2.5 else 'MISSED'}"
        )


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
        checking(vllm, Path(folder))
        planning(vllm, Path(folder))
    sealing()
    start_up()
