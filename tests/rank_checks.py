"""Scenarios that run on every rank of a real gloo group. `test_distributed.py` starts the processes."""

import contextlib
import json
import sys
import threading
import traceback
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support import SCHEMES
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch_support import torch_reference

import rxhash
from rxhash import FormatError, MismatchError, _native, distributed

SCENARIOS = []


def scenario(function):
    SCENARIOS.append(function)
    return function


class Net(torch.nn.Module):
    """Its shards are uneven, some are empty, and some are smaller than a leaf while others span many."""

    def __init__(self, tied=True):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.head = torch.nn.Embedding(1013, 132), torch.nn.Linear(132, 1013, bias=False)
        self.up, self.down, self.gate = (
            torch.nn.Linear(132, 302),
            torch.nn.Linear(302, 132),
            torch.nn.Linear(132, 1),
        )
        self.register_buffer("steps", torch.tensor(7))
        self.register_buffer("cache", torch.ones(3), persistent=False)
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, ids):
        hidden = self.down(self.up(self.embed(ids)))
        return self.head(hidden).square().mean() + self.gate(hidden).mean()


def line():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def same_manifest(ours, theirs):
    assert (ours, ours.tensors, ours.aliases, ours.buffers) == (
        theirs,
        theirs.tensors,
        theirs.aliases,
        theirs.buffers,
    )


@contextlib.contextmanager
def traffic():
    """Records the bytes that this rank sends in each collective, and the thread that sends them."""
    sent = []

    def counting(function):
        def call(out, data, *rest, **options):
            sent.append((data.nbytes, threading.current_thread()))
            return function(out, data, *rest, **options)

        return call

    with mock.patch.object(dist, "all_to_all_single", counting(dist.all_to_all_single)):
        yield sent


@scenario
def ddp_and_fsdp2(rank, size, folder):
    for model in (torch.nn.parallel.DistributedDataParallel(Net()), fully_shard(Net(), mesh=line())):
        same_manifest(distributed.digest(model), rxhash.digest(Net()))
    same_manifest(distributed.digest(model.state_dict()), rxhash.digest(Net().state_dict()))
    split = {r"^up\.weight": (0, [("a", 100), ("b", 202)]), r"^down\.weight": (1, [("c", 2), ("d", 300)])}
    for scheme in SCHEMES:
        options = {
            "scheme": scheme,
            "cast": "bf16",
            "split": split,
            "exclude": "gate.bias",
            "rename": {"^embed": "wte"},
        }
        assert distributed.digest(model, **options) == rxhash.digest(Net(), **options)


@scenario
def tensor_parallelism_alone_and_with_fsdp2(rank, size, folder):
    plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
    models = [parallelize_module(Net(), line(), plan)]
    if size == 4:
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        models += [
            fully_shard(parallelize_module(Net(), mesh["tp"], plan), mesh=mesh["dp"]),
            fully_shard(Net(), mesh=mesh),
        ]
    with mock.patch("rxhash._ranks.plan.ROUND", 65536):
        for model in models:
            for scheme in SCHEMES:
                assert distributed.digest(model, scheme=scheme) == rxhash.digest(Net(), scheme=scheme)


@scenario
def every_placement(rank, size, folder):
    from torch.distributed.tensor.placement_types import _StridedShard

    torch.manual_seed(1)
    placements = {
        "0": Shard(0),
        "1": Shard(1),
        "2": Shard(2),
        "r": Replicate(),
        "s": _StridedShard(0, split_factor=2),
    }
    shapes = [(24, 37, 101), (1, 9, 20_011), (2, 1, 1), (0, 3, 3)]
    tensors = {
        f"{key}{shape}": torch.randn(shape)
        for key in placements
        for shape in shapes[: 1 if key == "s" else 4]
    }
    mesh = line()
    sharded = {
        name: distribute_tensor(tensor, mesh, [placements[name[0]]]) for name, tensor in tensors.items()
    }
    assert distributed.digest(sharded).digest == torch_reference("tree", tensors)
    with pytest.raises(FormatError, match="partial"):
        distributed.digest({"w": DTensor.from_local(torch.ones(2), mesh, [Partial()])})


@scenario
def pipeline_stages(rank, size, folder):
    state = Net(tied=False).state_dict()
    stage = {name: state[name] for name in list(state)[rank :: size - 1]} if rank < size - 1 else {}
    assert distributed.digest(stage, exclude="gate.bias") == rxhash.digest(state, exclude="gate.bias")


@scenario
def plain_shards(rank, size, folder):
    state, axes = Net(tied=False).state_dict(), {"up.*": 0, "down.weight": -1, "gate.weight": 0}
    own = dict(state)
    for name, axis in (("up.weight", 0), ("up.bias", 0), ("down.weight", 1), ("gate.weight", 0)):
        own[name] = state[name].tensor_split(size, axis)[rank]
    for scheme in SCHEMES:
        assert distributed.digest(own, shards=axes, scheme=scheme) == rxhash.digest(state, scheme=scheme)
    for source, given, says in (
        ({"w": torch.ones(2, 2 + rank)}, {"w": 0}, "don't add up"),
        ({"w": torch.ones(2 + rank)}, None, "shards="),
        ({"w": torch.ones(2)}, {"w": 1}, "axis 1"),
        ({"w": torch.ones(2)}, {"z": 0}, "matches no"),
    ):
        with pytest.raises(FormatError, match=says):
            distributed.digest(source, shards=given)


@scenario
def row_shards_exchange_little_in_few_collectives(rank, size, folder):
    torch.manual_seed(2)
    tensors, mesh = {f"w{n}": torch.randn(2003, 499) for n in range(12)}, line()
    sharded = {
        name: distribute_tensor(tensor, mesh, [Shard(0)], src_data_rank=None)
        for name, tensor in tensors.items()
    }
    with traffic() as sent:
        assert distributed.digest(sharded) == rxhash.digest(tensors)
    leaves = sum(tensor.nbytes for tensor in tensors.values()) // 65536 // size
    assert sum(count for count, _ in sent) <= len(tensors) * (2 * 65536 + 400 * size) + 32 * leaves
    assert 0 < len(sent) <= 9


@scenario
def long_runs_of_a_stacked_tensor_stay_where_they_are(rank, size, folder):
    torch.manual_seed(3)
    whole = torch.randn(3, 67 * size, 4001)
    sharded = {"w": distribute_tensor(whole, line(), [Shard(1)], src_data_rank=None)}
    with traffic() as sent:
        assert distributed.digest(sharded) == rxhash.digest({"w": whole})
    assert sum(count for count, _ in sent) < len(whole) * 2 * 65536 + 4096


@scenario
def a_plain_digest_never_takes_a_shard_for_the_whole(rank, size, folder):
    for scheme in SCHEMES:
        with pytest.raises(FormatError, match=r"rxhash\.distributed\.digest"):
            rxhash.digest(fully_shard(Net(), mesh=line()), scheme=scheme)
        for keeps_names in (False, True):
            old = FullyShardedDataParallel(Net(), device_id=torch.device("cpu"), use_orig_params=keeps_names)
            with pytest.raises(FormatError, match=r"rxhash\.distributed\.digest"):
                rxhash.digest(old, scheme=scheme)


@scenario
def replicas_that_disagree(rank, size, folder):
    model, odd = Net(), size // 2
    with traffic() as sent:
        assert distributed.check_replicas(model) == rxhash.digest(model)
    assert sum(count for count, _ in sent) < 128 * size
    model.up.weight.data.view(torch.int32)[3, 3] ^= rank == odd
    for check in (distributed.check_replicas, distributed.digest):
        with pytest.raises(MismatchError) as caught:
            check(model)
        assert (caught.value.ranks, caught.value.names) == ([odd] if size > 2 else [], ["up.weight"])
    if size == 4:
        mesh = init_device_mesh("cpu", (2, 2))
        for axis, position in ((0, 0), (0, 40_000), (0, -1), (1, 5)):
            tensor = distribute_tensor(torch.ones(602, 301), mesh, [Replicate(), Shard(axis)])
            tensor.to_local().view(-1)[position] += rank == 3
            with pytest.raises(MismatchError, match="'w'"):
                distributed.check_replicas({"w": tensor})
        hybrid = fully_shard(Net(), mesh=init_device_mesh("cpu", (2, 2), mesh_dim_names=("copy", "shard")))
        assert distributed.check_replicas(hybrid) == rxhash.digest(Net())
        hybrid.cache += rank == 3
        with pytest.raises(MismatchError) as caught:
            distributed.check_replicas(hybrid)
        assert (caught.value.ranks, caught.value.names) == ([3], ["cache"])


@scenario
def nothing_has_a_replica(rank, size, folder):
    with pytest.raises(FormatError, match="nothing has a replica"):
        distributed.check_replicas(fully_shard(torch.nn.BatchNorm1d(8), mesh=line()))
    alone, _ = dist.new_subgroups(1)
    with pytest.raises(FormatError, match="nothing has a replica"):
        distributed.check_replicas(Net(), group=alone)


@scenario
def an_error_on_one_rank_is_raised_on_all(rank, size, folder):
    with pytest.raises(FormatError, match=r"Rank 1: .*meta"):
        distributed.digest({"w": torch.ones(2, device="meta" if rank == 1 else "cpu")})
    with pytest.raises(FormatError, match="different options"):
        distributed.digest({"w": torch.ones(2)}, scheme=SCHEMES[rank % 2])
    for axis in (0, 1):
        shard = torch.ones(300, 300)
        if rank == 1:
            shard.untyped_storage().resize_(0)
        with pytest.raises(FormatError, match=r"Rank 1: .*freed"):
            distributed.digest({"w": shard}, shards={"w": axis})
    dist.barrier()


@scenario
def whole_covers_plain_values(rank, size, folder):
    state = {"model": fully_shard(Net(), mesh=line()), "position": 5, f"seed{rank}": rank}
    seeds = {f"seed{each}": each for each in range(size)}
    expected = rxhash.digest({"model": Net(), "position": 5, **seeds}, whole=True)
    found = distributed.digest(state, whole=True)
    assert (found, found.extras, found.options) == (expected, expected.extras, {"whole": True})
    for odd in (6, torch.tensor(5)):
        with pytest.raises(MismatchError) as caught:
            distributed.digest(state | {"position": odd if rank == 1 else 5}, whole=True)
        assert caught.value.names == ["position"]
        if size > 2 and type(odd) is int:
            assert caught.value.ranks == [1]
    with pytest.raises(FormatError, match="different options"):
        distributed.digest({"w": torch.ones(2)}, whole=rank == 1)
    stored = folder.parent / "stored"
    assert distributed.digest(stored, whole=True) == rxhash.digest(stored, whole=True)


@scenario
def a_subgroup(rank, size, folder):
    group = dist.new_group(list(range(1, size)))
    if rank:
        expected = rxhash.digest({"w": torch.arange(1, size)})
        assert distributed.digest({"w": torch.tensor([rank])}, group=group, shards={"w": 0}) == expected


@scenario
def watching_a_sharded_model(rank, size, folder):
    model = fully_shard(Net(), mesh=line())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with traffic() as sent, rxhash.watch(model, optimizer, background=True, log=folder / "log") as handle:
        for _ in range(2):
            model(torch.arange(5)).backward()
            optimizer.step()
        handle.assert_moved("up.*")
    assert {thread for _, thread in sent} == {threading.main_thread()}
    full = {name: t.full_tensor() if isinstance(t, DTensor) else t for name, t in model.state_dict().items()}
    assert handle.latest == rxhash.digest(full, exclude="head.weight")
    dist.barrier()
    assert len((folder / "log").read_text().splitlines()) == 3


@scenario
def a_distributed_checkpoint(rank, size, folder):
    def state(model):
        odd = {
            "turned": torch.arange(24.0).view(2, 3, 4).permute(2, 0, 1),
            "fp8": torch.ones(3).to(torch.float8_e4m3fn),
        }
        return {
            "model": model.state_dict(),
            **odd,
            "empty": torch.ones(0),
            "settings": {"betas": (0.9, 0.99), "name": "x"},
        }

    expected = rxhash.digest(state(Net(tied=False)))
    parallel = parallelize_module(
        Net(tied=False), line(), {"up": ColwiseParallel(), "down": RowwiseParallel()}
    )
    for name, model in (("fsdp", fully_shard(Net(tied=False), mesh=line())), ("tp", parallel)):
        dcp.save(state(model), checkpoint_id=folder / name)
        for manifest in (rxhash.digest(folder / name), distributed.digest(folder / name)):
            assert (manifest, manifest.extras) == (expected, expected.extras)


@scenario
def a_stored_checkpoint_is_shared_out_evenly(rank, size, folder):
    path = folder.parent / "stored"
    for scheme in SCHEMES:
        assert distributed.digest(path, scheme=scheme, cast="bf16") == rxhash.digest(
            path, scheme=scheme, cast="bf16"
        )
    calls = []
    with traffic() as sent:
        manifest = distributed.digest(path, progress=lambda *call: calls.append(call))
    same_manifest(manifest, rxhash.digest(path))
    total = sum(tensor.nbytes for tensor in manifest.tensors.values())
    assert abs(calls[-1][0] - total / size) <= _native.LEAF
    assert sum(count for count, _ in sent) < total / 1000
    assert distributed.digest(f"file://{path}") == manifest


def main(rank, size, folder):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{folder}/rendezvous", rank=rank, world_size=size)
    outcomes = {}
    try:
        for function in SCENARIOS:
            outcomes[function.__name__] = "did not finish"
            function(rank, size, folder)
            outcomes[function.__name__] = "passed"
    except BaseException:
        outcomes[function.__name__] = traceback.format_exc()
    (folder / f"{rank}.json").write_text(json.dumps(outcomes))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]))
