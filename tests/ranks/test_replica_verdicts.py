"""The verdicts of `check_replicas` and of a sharded `watch`, on two real ranks that run this file."""

import math
import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from support import TESTS_ON_PATH
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch_support import small_net

from rxhash import FormatError, MismatchError, distributed, watch


def replicas(rank):
    with pytest.raises(FormatError, match="empty"):
        distributed.check_replicas({"w": torch.ones(0)})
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


if __name__ == "__main__":
    dist.init_process_group("gloo", f"file://{sys.argv[2]}/rendezvous", rank=int(sys.argv[1]), world_size=2)
    replicas(dist.get_rank())
    sharded_watch(dist.get_rank())
    dist.destroy_process_group()
