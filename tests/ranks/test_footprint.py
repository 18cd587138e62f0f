"""What a collective digest costs a rank: its memory, and what it leaves behind when the process exits."""

import os
import re
import sys
import threading
import time
import weakref
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from megatron_support import gpt
from stacks import deepspeed_on_cpu, on_ranks, zero_config

from rxhash import distributed
from rxhash._ranks.collectives import Ranks

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def growth(source, **options):
    """How much more memory the rank has at the digest's peak than it had before, and the model's size."""
    Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
    before = resident("VmRSS")
    manifest = distributed.digest(source, **options)
    return resident("VmHWM") - before, sum(tensor.nbytes for tensor in manifest.tensors.values())


def columns(rank):
    return growth({"w": torch.ones(1 << 14, 1 << 13)}, shards={"w": 1})


def serial(rank):
    return growth({"w": torch.ones(1 << 14, 1 << 13)}, shards={"w": 0}, scheme="flat")


def small_shards(rank):
    """Each is shorter than a leaf, so all of its bytes move."""
    return growth({f"w{number}": torch.ones(16_000) for number in range(8400)}, shards={"*": 0})


def layers():
    return torch.nn.Sequential(*[torch.nn.Linear(4099, 4099) for _ in range(16)])


def fsdp2(rank):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    return growth(fully_shard(layers(), mesh=init_device_mesh("cpu", (2,))), cast="f64")


def fsdp1(rank):
    from torch.distributed.fsdp import FullyShardedDataParallel

    return growth(FullyShardedDataParallel(layers(), device_id=torch.device("cpu")))


def zero3(rank):
    deepspeed = deepspeed_on_cpu()
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    config = {"train_batch_size": 2} | zero_config(3)
    with deepspeed.zero.Init(config_dict_or_path=config, dtype=torch.float32):
        model = layers()
    return growth(model)


def megatron(rank):
    """Megatron's own way to describe grouped experts would copy them."""
    from megatron.core.transformer.moe import grouped_gemm_util

    grouped_gemm_util.assert_grouped_gemm_is_available = lambda: None
    sizes = {"hidden_size": 2048, "ffn_hidden_size": 2560, "perform_initialization": False}
    (model,) = gpt(tp=2, experts=8, moe_grouped_gemm=True, bf16=True, **sizes)
    for parameter in model.parameters():
        parameter.data.fill_(1)
    return growth(model)


WIDER = [
    pytest.param(job, marks=pytest.mark.matrix)
    for job in (serial, small_shards, fsdp2, fsdp1, zero3, megatron)
]


@pytest.mark.parametrize("job", [columns, *WIDER])
def test_reading_a_gigabyte_takes_a_rank_at_most_256_mb(job):
    for grown, size in on_ranks(2, job):
        print(f"{job.__name__}: {grown / 1e6:.0f} MB more for {size / 1e6:.0f} MB")
        assert size > 1e9
        assert grown < 256e6


def threads_that_free_tensors(rank):
    ranks = Ranks(None)
    ranks.gather(int)
    # On one core, gloo's threads now lag behind this one, as they may on a busy machine.
    core = {min(os.sched_getaffinity(0))}
    for task in Path("/proc/self/task").iterdir():
        os.sched_setaffinity(int(task.name), core)
        if "runloop" in (task / "comm").read_text():
            os.setpriority(os.PRIO_PROCESS, int(task.name), os.getpriority(os.PRIO_PROCESS, 0) + 3)
    threads = []
    send = dist.all_to_all_single

    def noting(received, sent, *arguments, **options):
        weakref.finalize(sent, lambda: threads.append(threading.current_thread().name))
        return send(received, sent, *arguments, **options)

    dist.all_to_all_single = noting
    for _ in range(40):
        ranks.exchange(lambda: [0])
        time.sleep(0.005)
    return set(threads)


def test_no_thread_of_gloo_frees_a_tensor():
    """It would wait for the interpreter, and if that is exiting by then, the process aborts."""
    assert on_ranks(1, threads_that_free_tensors) == [{"MainThread"}]
