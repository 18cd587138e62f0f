"""Sharded CUDA tensors on two ranks, for gpu.py. With one GPU they share it, and gloo stands in for NCCL.

python benches/gpu_ranks.py [cpu]
"""

import os
import sys
import tempfile

import torch
import torch.distributed as dist
from common import reference, report_cost
from torch.distributed.tensor import DTensor, Shard

import rxhash.distributed
from rxhash._bench import gpu, timing
from rxhash._bench.timing import Contender, race


def on_rank(rank: int, kind: str, folder: str) -> None:
    device = torch.device("cpu")
    if kind == "cuda":
        device = torch.device("cuda", rank % torch.cuda.device_count())
        torch.cuda.set_device(device)
    backend = "nccl" if kind == "cuda" and torch.cuda.device_count() > 1 else "gloo"
    dist.init_process_group(backend, f"file://{folder}/group", rank=rank, world_size=2)
    mesh = dist.init_device_mesh(kind, (2,))
    torch.manual_seed(0)
    wholes = {str(number): torch.randn(4096, 4096).bfloat16() for number in range(4 if kind == "cpu" else 64)}
    is_right = timing.lists(reference(wholes))
    for axis, what in enumerate(("rows", "columns")):
        local = {name: each.chunk(2, axis)[rank].contiguous().to(device) for name, each in wholes.items()}
        shards = {name: DTensor.from_local(each, mesh, [Shard(axis)]) for name, each in local.items()}
        contenders = {
            "local": timing.ours(local, reference({name: each.cpu() for name, each in local.items()})),
            "pulled": Contender(lambda shards=shards: rxhash.distributed.digest(shards), is_right),
        }
        if kind == "cuda":
            there = Contender(
                lambda shards=shards: rxhash.distributed.digest(shards, on_device=True), is_right
            )
            contenders["on the device"] = gpu.by_the_kernel(there, device)
        race(contenders, 1)
        times = race({name: each._replace(prepare=dist.barrier) for name, each in contenders.items()}, 3)
        for name in list(contenders)[1:] if rank == 0 else ():
            report_cost(f"Shards of {what}, {name}", times[name], times["local"], "a local pull", None)
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.spawn(on_rank, (sys.argv[1] if sys.argv[1:] else "cuda", scratch), nprocs=2)
