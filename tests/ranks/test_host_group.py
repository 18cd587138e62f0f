"""Groups that carry no CPU tensors, as under NCCL alone. "cuda:gloo" is such a group that needs no GPU."""

import os
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from rxhash import FormatError, digest, distributed
from rxhash._ranks import collectives


def on_each_of_three_ranks(rank, folder):
    dist.init_process_group("cuda:gloo", f"file://{folder}/group", rank=rank, world_size=3)
    whole = torch.arange(6.0 * 30000).view(6, -1)
    # Rank 0 belongs to more groups than rank 2, and rank 1 makes no call for their pair.
    first, pair, unconnected = dist.new_group([0]), dist.new_group([0, 2]), dist.new_group([0, 1, 2])
    if rank == 0:
        assert distributed.digest({"w": whole}, group=first) == digest({"w": whole})
    if rank != 1:
        shard = {"w": whole.chunk(2, 1)[rank // 2]}
        assert distributed.digest(shard, group=pair, shards={"w": 1}) == digest({"w": whole})
    assert distributed.digest({"w": whole.chunk(3)[rank]}, shards={"w": 0}) == digest({"w": whole})
    with pytest.raises(FormatError, match=r"Rank 1: .* meta device"):
        distributed.check_replicas({"w": whole.to("meta" if rank == 1 else "cpu")})
    later = dist.new_group(backend="gloo")  # The user's own groups still get equal names on all ranks.
    dist.all_reduce(total := torch.ones(1), group=later)
    assert total == 3

    def fails_on_rank_2(*arguments, connect=collectives._connect):
        twin = connect(*arguments)
        if rank == 2:
            raise RuntimeError("no route")
        return twin

    with (
        mock.patch.object(collectives, "_connect", fails_on_rank_2),
        pytest.warns(UserWarning, match="no route.*GLOO_SOCKET_IFNAME"),
    ):
        assert collectives.host_group(unconnected) is None
    dist.all_reduce(total, group=later)
    if rank == 2:
        os._exit(0)
    with pytest.raises(RuntimeError, match="stopped answering"):
        distributed.check_replicas({"w": whole})
    os._exit(0)


def test_digests_go_over_a_gloo_group_of_their_own(tmp_path):
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    processes = [subprocess.Popen([sys.executable, __file__, rank, tmp_path], env=env) for rank in "012"]
    try:
        assert [process.wait(90) for process in processes] == [0, 0, 0]
    finally:
        for process in processes:
            process.kill()


if __name__ == "__main__":
    on_each_of_three_ranks(int(sys.argv[1]), sys.argv[2])
