"""Runs vLLM's ordinary wheel on a CPU. It loads, shards, updates and serves, but has no kernels to generate with.

python vllm_without_kernels.py serve MODEL ...
"""

import os
import sys
import tempfile

SETTINGS = {
    # Without an address, vLLM would look for its own by way of a public one.
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_PLUGINS": "stand_ins,rxhash",
}
#: The arguments of a small engine that compiles nothing.
SMALL = {
    "enforce_eager": True,
    "max_model_len": 64,
    "kv_cache_memory_bytes": 30_000_000,
    "skip_tokenizer_init": True,
}


def platform_name():
    return "vllm_platform.PlatformWithoutKernels"


def prepare():
    """Call it before vLLM is imported."""
    for name, value in SETTINGS.items():
        os.environ.setdefault(name, value)
    from vllm.model_executor.models import registry
    from vllm.v1.executor import multiproc_executor, uniproc_executor

    # vLLM looks at a model's class in a new process, which would import everything again.
    registry._run_in_subprocess = lambda function: function()
    # Some versions would have their ranks meet at a TCP store, which listens on every interface.
    for executor in (multiproc_executor, uniproc_executor):
        executor.get_distributed_init_method = lambda *_: f"file://{tempfile.mkdtemp()}/store"


def main(arguments):
    prepare()
    if prefix := os.environ.get("REPACKED_LAYER"):
        import faults

        faults.repack(prefix)
    from vllm.entrypoints.cli import main as cli

    sys.argv = ["vllm", *arguments]
    cli.main()


if __name__ == "__main__":
    main(sys.argv[1:])
