"""Traces of DDP and FSDP2, on two real ranks that run this file."""

import contextlib
import json
import sys

import pytest
import torch
import torch.distributed as dist
import torchrun
from support import TESTS_ON_PATH, cli, python
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from rxhash import distributed, watch

#: Each fault is planted on rank 1 at step 2.
FAULTS = {"batch": "input", "rng": "torch", "forward": "2", "backward": "", "optimizer": "lr"}


def train(kind, log=None, fault=None):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.3), nn.Linear(8, 8), nn.Linear(8, 2))
    if kind == "fsdp":
        mesh = init_device_mesh("cpu", (2,))
        for module in (net[0], net[2], net):
            model = fully_shard(module, mesh=mesh)
    else:
        model = nn.parallel.DistributedDataParallel(net, gradient_as_bucket_view=True)
    optimizer, rank = torch.optim.AdamW(model.parameters(), lr=0.01), dist.get_rank()
    # The replicas of DDP are watched through one rank, because a fault makes them differ.
    options = {"log": log and f"{log}-{rank}"} if kind == "ddp" else {"log": log, "group": None}
    with watch(model, optimizer, trace=True, **options) if log else contextlib.nullcontext():
        for step in range(1, 3):
            now = fault if (step, rank) == (2, 1) else None
            if now == "rng":
                torch.rand(1)
            if now == "forward":
                net[2].register_forward_hook(lambda *call: call[2] * 1.01, prepend=True)
            optimizer.param_groups[0]["lr"] = 0.02 if now == "optimizer" else 0.01
            for part in range(2):
                batch = torch.full((3, 4), step + rank + part + (now == "batch") / 2)
                (model(batch) - int(now == "backward")).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    return None if fault else distributed.digest(model)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("traces")
    done = python(torchrun.__file__, __file__, folder, env={"PYTHONPATH": TESTS_ON_PATH})
    assert done.returncode == 0, done.stderr
    return folder


def compared(a, b):
    return json.loads(cli("log", a, b, "--json").stdout)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_on_one_rank_is_named(folder, fault):
    for kind, suffix, rank in (("fsdp", "", 1), ("ddp", "-1", None)):
        result = compared(folder / f"{kind}-a{suffix}", folder / f"{kind}-{fault}{suffix}")
        cause = result["cause"]
        assert (result["step"], cause["stage"], cause["name"], cause["rank"]) == (
            2,
            fault,
            FAULTS[fault],
            rank,
        )


def test_the_other_rank_of_ddp_sees_it_in_the_exchanged_gradients(folder):
    assert (
        "as the optimizer got it"
        in compared(folder / "ddp-a-0", folder / "ddp-batch-0")["cause"]["description"]
    )


def test_one_log_for_all_ranks_of_ddp(folder):
    cause = compared(folder / "group-a", folder / "group-batch")["cause"]
    assert (cause["stage"], cause["rank"]) == ("batch", 1)


@pytest.mark.parametrize("name", ["fsdp-{}", "ddp-{}-0", "group-{}"])
def test_equal_runs_agree(folder, name):
    result = compared(folder / name.format("a"), folder / name.format("b"))
    assert (result["identical"], result["traced"]) == (True, 2)
    assert not [each for each in result["unchecked"] if each.startswith("the ")]
    trace = json.loads((folder / name.format("a")).read_text().splitlines()[1])["trace"][0]
    assert sum(trace["kinds"][kind][0] == "gradient" for kind, _, _ in trace["events"]) == 12


if __name__ == "__main__":
    dist.init_process_group("gloo")
    for kind in ("fsdp", "ddp", "group"):
        logs = f"{sys.argv[1]}/{kind}"
        assert train(kind) == train(kind, f"{logs}-a") == train(kind, f"{logs}-b")
        for fault in ["batch"] if kind == "group" else FAULTS:
            train(kind, f"{logs}-{fault}", fault)
    dist.destroy_process_group()
