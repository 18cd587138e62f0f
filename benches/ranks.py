"""`distributed.digest` on two real ranks, and the time of one rank among many that are simulated."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from common import ROUNDS, reference, report_cost, tiny_tensors, title
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor

import rxhash.distributed
from rxhash._bench import timing
from rxhash._bench.timing import Contender, Timing, race
from rxhash._hashing.options import DigestOptions
from rxhash._ranks.digest import digest_on_all_ranks

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from simulated_ranks import Replay, World
from stacks import on_ranks

#: The simulation runs every rank once, so this bounds its time.
SIMULATED_TENSORS = 1000


def together(work: Contender) -> Contender:
    return work._replace(prepare=dist.barrier)


def on_two_ranks(rank: int) -> list[tuple[str, Timing, Timing, str, float]]:
    mesh = dist.init_device_mesh("cpu", (2,))
    rows = []

    def measure(work: str, ours: Contender, base: Contender, base_name: str, goal: float) -> None:
        ours.run()
        times = race({"ours": together(ours), "base": together(base)}, 2 * ROUNDS)
        rows.append((work, times["ours"], times["base"], base_name, goal))

    model = tiny_tensors(2000)
    is_right = timing.lists(reference(model.state_dict()))
    replicas = Contender(lambda: rxhash.distributed.check_replicas(model, threads=1), is_right)
    measure("check_replicas", replicas, Contender(model.state_dict, bool), "state_dict()", 1.1)
    for layer in (*model.layers, model):
        fully_shard(layer, mesh=mesh)
    again = Contender(lambda: rxhash.distributed.digest(model, threads=1), is_right)
    listing = Contender(lambda: list(model.named_parameters()), bool)
    measure("Again, FSDP2 on 2 real ranks", again, listing, "named_parameters()", 6)

    wholes = {str(number): torch.randn(1024, 4096).bfloat16() for number in range(64)}
    columns = {
        name: distribute_tensor(each, mesh, [Shard(1)], src_data_rank=None) for name, each in wholes.items()
    }
    local = {name: each.to_local() for name, each in columns.items()}
    moved = Contender(lambda: rxhash.distributed.digest(columns, threads=1), timing.lists(reference(wholes)))
    here = Contender(lambda: rxhash.digest(local, threads=1), timing.lists(reference(local)))
    measure("Shards of columns, 268 MB a rank", moved, here, "a local digest", 5)
    return rows


def simulated(size: int) -> dict[str, Contender]:
    """The first rank's calls. It gets again what the others have sent it, so no network's time is in them."""
    model = tiny_tensors(SIMULATED_TENSORS)
    state = model.state_dict()
    is_right = timing.lists(reference({name: each.repeat(size, 1) for name, each in state.items()}))
    world = World(size)
    options = DigestOptions(threads=1)
    arrivals = []
    for _ in "first", "again":
        found = world.run(lambda ranks: digest_on_all_ranks(ranks, model, {"*": 0}, options))
        assert is_right(found[-1])
        arrivals.append(world.ranks[0].arrived)
        world.ranks[0].arrived = []
    ranks = [Replay(size, ())]

    def call(is_first: bool) -> Contender:
        def prepare() -> None:
            if is_first:
                ranks[0] = Replay(size, ())
            ranks[0].arrived = iter(arrivals[not is_first])

        return Contender(lambda: digest_on_all_ranks(ranks[0], model, {"*": 0}, options), is_right, prepare)

    listing = Contender(lambda: list(model.named_parameters()), bool)
    return {f"first {size}": call(True), f"again {size}": call(False), "listing": listing}


if __name__ == "__main__":
    title("Ranks")
    for row in on_ranks(2, on_two_ranks)[0]:
        report_cost(*row)
    sizes = 2, 64, 512
    times = race({name: each for size in sizes for name, each in simulated(size).items()}, 2 * ROUNDS)
    for size in sizes:
        report_cost(
            f"Again, among {size} simulated",
            times[f"again {size}"],
            times["listing"],
            "named_parameters()",
            6,
        )
    report_cost("The first call among 512", times["first 512"], times["first 2"], "that among 2", 3)
