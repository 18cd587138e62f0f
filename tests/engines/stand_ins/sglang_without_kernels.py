"""Runs SGLang's ordinary wheel on a CPU. It loads, shards, updates and serves, but has no kernels to generate with.

python sglang_without_kernels.py --model-path MODEL ...
"""

import importlib.machinery
import inspect
import itertools
import math
import multiprocessing
import os
import runpy
import socket
import sys
from unittest import mock

SETTINGS = {
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "SGLANG_USE_CPU_ENGINE": "1",
    # torch's CUDA wheel brings an NCCL, which SGLang would try to start.
    "SGLANG_NCCL_SO_PATH": "none",
}
#: The arguments of a small engine that never runs its model.
SMALL = {
    "device": "cpu",
    "attention_backend": "torch_native",
    "grammar_backend": "none",
    "context_length": 64,
    "max_total_tokens": 256,
    "skip_tokenizer_init": True,
    "skip_server_warmup": True,
    "disable_overlap_schedule": True,
}


class MockKernels:
    """An importer for which `sgl_kernel` has every module, and each module every function."""

    def find_spec(self, name, *_):
        is_kernel = name.partition(".")[0] == "sgl_kernel"
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if is_kernel else None

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        def anything(name):
            if name.startswith("__"):
                raise AttributeError(name)
            return mock.MagicMock()

        module.__getattr__ = anything


def _on_loopback(original, host=None, port=0):
    return original(host or "127.0.0.1", port)


def _store_on_loopback(**options):
    """torch's store would listen on every interface."""
    import torch.distributed as dist

    if options["is_master"]:
        options["master_listen_fd"] = socket.create_server(("127.0.0.1", options["port"])).detach()
    return dist.TCPStore(**options)


def _bind_threads(original, runner):
    """Older versions want a core for each tensor-parallel rank, and none for the other ranks."""
    cores = os.environ["SGLANG_CPU_OMP_THREADS_BIND"].split("|")
    os.environ["SGLANG_CPU_OMP_THREADS_BIND"] = "|".join(cores[: runner.tp_size])
    return original(runner)


def add_test_actions():
    """The plugin named `stand_ins`."""
    import sglang_faults
    from sglang.srt.model_executor.model_runner import ModelRunner
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    importlib.import_module("torch.distributed.rendezvous").TCPStore = _store_on_loopback
    hooks = {
        "utils.network._get_addrinfos_for_bind": _on_loopback,
        "model_executor.model_runner.ModelRunner.check_weights": sglang_faults.around_check,
    }
    if "tp_size" in inspect.signature(ModelRunner).parameters:
        hooks["model_executor.model_runner.ModelRunner.init_threads_binding"] = _bind_threads
    if os.environ.get("REPACK"):
        method = "layers.quantization.unquant.UnquantizedLinearMethod"
        hooks[f"{method}.process_weights_after_loading"] = sglang_faults.repack
    for target, hook in hooks.items():
        HookRegistry.register(f"sglang.srt.{target}", hook, HookType.AROUND)


def prepare(ranks=2):
    """Call it before SGLang is imported."""
    os.environ.update(SETTINGS)
    cores = sorted(os.sched_getaffinity(0))
    os.environ["SGLANG_CPU_OMP_THREADS_BIND"] = "|".join(
        str(cores[rank % len(cores)]) for rank in range(ranks)
    )
    if not any(isinstance(each, MockKernels) for each in sys.meta_path):
        sys.meta_path.append(MockKernels())
        sys.modules["vllm"] = None  # SGLang would borrow its kernels.
        # A forked scheduler keeps the mocks, and has its imports already.
        multiprocessing.set_start_method("fork", force=True)
        multiprocessing.set_start_method = lambda *_, **__: None


def _without_pinning():
    """SGLang's LoRA pins memory, which takes a GPU's driver."""
    import torch

    def unpinned(make):
        return lambda *arguments, pin_memory=False, **options: make(*arguments, **options)

    for name in "tensor", "zeros", "empty":
        setattr(torch, name, unpinned(getattr(torch, name)))
    torch.Tensor.pin_memory = lambda tensor: tensor


def main(arguments):
    if "--enable-lora" in arguments:
        _without_pinning()
    sizes = (
        value
        for flag, value in itertools.pairwise(arguments)
        if flag in ("--tp-size", "--pp-size", "--dp-size")
    )
    prepare(math.prod(map(int, sizes)))
    sys.argv = ["sglang", *arguments]
    runpy.run_module("sglang.launch_server", run_name="__main__")


if __name__ == "__main__":
    main(sys.argv[1:])
