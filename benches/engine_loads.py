"""Runs in vLLM's environment, for engines.py: `engine_loads.py FOLDER`. It prints its timings as JSON.

Every linear layer is reworked, which is the most that a seal can cost. The engines with and without seals are forked
in turns, so that a busy spell of the machine hits both alike.
"""

import json
import os
import sys
import time
from typing import Any

os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"

import vllm_without_kernels as stand_ins

stand_ins.prepare()

import vllm  # noqa: E402
import vllm.v1.worker.cpu_worker  # noqa: E402
from vllm.model_executor.layers.linear import UnquantizedLinearMethod  # noqa: E402
from vllm.model_executor.model_loader.base_loader import BaseModelLoader  # noqa: E402

import rxhash  # noqa: E402

RELOADS = 5
STARTS = 3


def repack(_: object, layer: Any) -> None:
    layer.weight.data.copy_(layer.weight.data.roll(1, 0))


def measure(folder: str, is_sealed: bool) -> dict[str, list[float]]:
    os.environ["VLLM_PLUGINS"] = "stand_ins,rxhash" if is_sealed else "stand_ins"
    seconds: dict[str, list[float]] = {"start": [], "reload": [], "digest": []}

    def timed(name: str, function: Any) -> Any:
        def run(*arguments: Any, **options: Any) -> object:
            start = time.perf_counter()
            result = function(*arguments, **options)
            seconds[name].append(time.perf_counter() - start)
            return result

        return run

    UnquantizedLinearMethod.process_weights_after_loading = repack
    BaseModelLoader.load_model = timed("start", BaseModelLoader.load_model)
    llm = vllm.LLM(folder, distributed_executor_backend="uni", **stand_ins.SMALL)
    for _ in range(RELOADS):
        timed("reload", llm.collective_rpc)("reload_weights", kwargs={"weights_path": folder})
        manifest = timed("digest", rxhash.digest)(folder)
        if is_sealed:
            rxhash.verify(llm, against=manifest)
    return seconds


if __name__ == "__main__":
    results = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # vLLM logs to standard output.
    for is_sealed in [False, True] * STARTS:
        child = os.fork()
        if not child:
            print(json.dumps([is_sealed, measure(sys.argv[1], is_sealed)]), file=results, flush=True)
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
