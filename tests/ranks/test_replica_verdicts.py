"""The verdicts of `check_replicas` and of a sharded `watch`, on two real ranks that run this file."""

import math
import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from stacks import deepspeed_on_cpu, on_ranks, tiny_llama, zero_config
from support import TESTS_ON_PATH
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch_support import small_net

from rxhash import FormatError, MismatchError, distributed, watch


def replicas(rank):
    with pytest.raises(FormatError, match="empty"):
        distributed.check_replicas({"w": torch.ones(0)})
    with pytest.raises(FormatError, match="nothing has a replica"):
        distributed.check_replicas(torch.nn.ModuleDict({str(rank): torch.nn.Linear(2, 2)}))
    with pytest.raises(MismatchError):
        distributed.check_replicas({"w": torch.ones(2), f"only{rank}": torch.ones(2)})
    net = small_net()
    if rank:
        net.absorbed = torch.ones(2)
    with pytest.warns(UserWarning, match="'absorbed'"):
        distributed.check_replicas(net)


def sharded_watch(rank):
    net = fully_shard(small_net(), mesh=init_device_mesh("cpu", (2,)))
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    with watch(net, optimizer) as handle:
        net[1].running_mean += 1
        optimizer.step()
        with pytest.raises(MismatchError, match="Only buffers moved"):
            handle.assert_moved()
        if rank:
            net[0].weight.data.to_local()[0, 0] = math.nan
        optimizer.step()
    with pytest.raises(MismatchError, match=r"moved to NaN: '0\.weight'"):
        handle.assert_moved()
    with watch(net, optimizer, every=2, include="2.*") as handle:
        optimizer.step()
        optimizer.step()
        handle.assert_frozen("2.*")
        optimizer.step()
        with pytest.raises(RuntimeError, match="after step 2"):
            handle.assert_frozen("2.*")


def test_on_two_ranks(tmp_path):
    # The ranks run this file without pytest, so they must be told where the shared test modules lie.
    env = os.environ | {"PYTHONPATH": TESTS_ON_PATH}
    ranks = [subprocess.Popen([sys.executable, __file__, str(rank), tmp_path], env=env) for rank in range(2)]
    try:
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


def under_zero(rank):
    for stage in (1, 2, 3):
        model = tiny_llama()
        config = {"train_micro_batch_size_per_gpu": 1} | zero_config(stage)
        optimizer = torch.optim.AdamW(model.parameters())
        engine, *_ = deepspeed_on_cpu().initialize(model=model, optimizer=optimizer, config=config)
        if stage == 3:
            with pytest.raises(FormatError, match="nothing has a replica"):
                distributed.check_replicas(engine)
            continue
        distributed.check_replicas(engine)
        model.lm_head.weight.data[0, 0] += rank == 1
        with pytest.raises(MismatchError) as caught:
            distributed.check_replicas(engine)
        assert (caught.value.names, caught.value.ranks) == (["lm_head.weight"], [1])


@pytest.mark.matrix
def test_replicas_under_zero():
    on_ranks(3, under_zero)


if __name__ == "__main__":
    dist.init_process_group("gloo", f"file://{sys.argv[2]}/rendezvous", rank=int(sys.argv[1]), world_size=2)
    replicas(dist.get_rank())
    sharded_watch(dist.get_rank())
    dist.destroy_process_group()
