"""Real gloo ranks on this CPU, and what each training stack needs in order to run on them."""

import multiprocessing
import os
import pickle
import tempfile
import time
import traceback
import warnings
from multiprocessing.connection import wait
from pathlib import Path

import pytest

# The ranks are forked from one clean process that has these loaded, which saves ten seconds for each rank.
_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(
    [
        "transformers.trainer",
        "transformers.models.llama.modeling_llama",
        "torch.distributed.checkpoint.state_dict",
        "deepspeed",
        "peft",
        "pytest",
    ]
)


def _raise_if_ours(warning, *place):
    """What rxhash says unasked is a failure, but the stacks warn of much in their own code.

    A filter can't tell them apart, since rxhash's warnings point at its caller, which may be a stack.
    """
    for frame, _ in traceback.walk_stack(None):
        if frame.f_globals.get("__name__") == "rxhash._errors":
            raise warning


def _rank(rank, size, folder, job, arguments):
    import torch.distributed as dist

    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
    # Libraries insist on an address, but the ranks meet through a file, so nothing listens there.
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="9")
    warnings.simplefilter("always", UserWarning)
    warnings.showwarning = _raise_if_ours
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=size)
    try:
        result = job(rank, *arguments)
    except BaseException:
        (folder / f"{rank}.error").write_text(traceback.format_exc())
        os._exit(1)
    (folder / f"{rank}.result").write_bytes(pickle.dumps(result))
    dist.barrier()


def on_ranks(size, job, *arguments, seconds=300):
    """Each rank's `job(rank, *arguments)`, which must be a function of a module. A hang fails the test."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        ranks = [
            _FORKS.Process(target=_rank, args=(rank, size, folder, job, arguments)) for rank in range(size)
        ]
        for each in ranks:
            each.start()
        deadline = time.monotonic() + seconds
        while running := [each.sentinel for each in ranks if each.is_alive()]:
            if any(each.exitcode for each in ranks) or not wait(running, deadline - time.monotonic()):
                break
        codes = [each.exitcode for each in ranks]
        for each in ranks:
            each.kill()
            each.join()
        if codes != [0] * size:
            errors = [f"Rank {path.stem}: {path.read_text()}" for path in sorted(folder.glob("*.error"))]
            pytest.fail("\n".join([f"The ranks ended with {codes}.", *errors]), pytrace=False)
        return [pickle.loads((folder / f"{rank}.result").read_bytes()) for rank in range(size)]


def tiny_llama(**settings):
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"vocab_size": 128, "hidden_size": 64, "intermediate_size": 96}
    return LlamaForCausalLM(
        LlamaConfig(**sizes | {"num_hidden_layers": 2, "num_attention_heads": 4} | settings)
    )


def deepspeed_on_cpu():
    import deepspeed

    # Otherwise it spends minutes compiling an all-reduce over shared memory.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    return deepspeed


def zero_config(stage):
    """DeepSpeed's default buckets take gigabytes, and under ZeRO-3 it would leave tiny parameters whole."""
    options = {"stage": stage, "reduce_bucket_size": 50_000, "allgather_bucket_size": 50_000}
    if stage == 3:
        options["stage3_param_persistence_threshold"] = 0
    return {"zero_optimization": options, "zero_allow_untested_optimizer": True}


def trainer_arguments(stack):
    """The `TrainingArguments` for ddp, fsdp1, fsdp2, or zero0 to zero3. Call it in a rank, before the Trainer."""
    arguments = {"ddp_backend": "gloo", "optim": "adamw_torch"}
    if stack == "ddp":
        return arguments
    _let_accelerate_shard_on_a_cpu(uses_deepspeed=stack.startswith("zero"))
    number = int(stack[-1])
    if stack.startswith("zero"):
        from transformers import TrainingArguments

        # On a CPU, every rank of DeepSpeed's takes itself for the first, and would overwrite the gathered weights.
        TrainingArguments.should_save = os.environ["RANK"] == "0"
        deepspeed_on_cpu().init_distributed("gloo", auto_mpi_discovery=False)
        automatic = ["train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"]
        return arguments | {"deepspeed": dict.fromkeys(automatic, "auto") | zero_config(number)}
    config = {"version": number, "cpu_ram_efficient_loading": False}
    if number == 1:  # With a full state dict, FSDP1's ranks die on a CPU.
        config |= {"sync_module_states": False, "state_dict_type": "SHARDED_STATE_DICT"}
    return arguments | {"fsdp": True, "fsdp_config": config}


def _let_accelerate_shard_on_a_cpu(uses_deepspeed):
    """accelerate picks FSDP and DeepSpeed only for accelerators, so it is told that the ranks are such."""
    import torch
    from accelerate.state import AcceleratorState, PartialState
    from accelerate.utils import DistributedType

    original = AcceleratorState.__init__

    def initialise(self, *arguments, **options):
        if options.get("_from_accelerator") and not AcceleratorState._shared_state.get("_mixed_precision"):
            PartialState(cpu=True)
            PartialState._shared_state.update(
                distributed_type=DistributedType.MULTI_GPU, device=torch.device("cpu")
            )
            if uses_deepspeed:
                options["cpu"] = False
        original(self, *arguments, **options)

    AcceleratorState.__init__ = initialise
