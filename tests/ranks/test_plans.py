"""Random tilings of random tensors over many ranks, against `hashlib`, and the plan that is kept between calls."""

import itertools
import random

import pytest
import torch
from simulated_ranks import World
from support import SCHEMES
from torch_support import torch_reference

from rxhash import FormatError, MismatchError, diff, digest
from rxhash._frameworks.torch.stacks.stack import Piece, shard_of
from rxhash._hashing.options import DigestOptions
from rxhash._ranks import plan
from rxhash._ranks.digest import digest_on_all_ranks

SHAPES = [(), (7,), (200_003,), (5, 3), (301, 257), (3, 300_000), (6, 50, 130), (2, 3, 90, 70), (0, 4)]
DTYPES = [torch.uint8, torch.bfloat16, torch.float32]


def tiled(whole, size, draw):
    """A grid of uneven tiles, each on one or two ranks."""
    cuts = [
        sorted({0, length, *(draw.randint(0, length) for _ in range(draw.choice([0, 0, 1, 3])))})
        for length in whole.shape
    ]
    pieces = [[] for _ in range(size)]
    for box in itertools.product(*map(itertools.pairwise, cuts)):
        values = whole[tuple(itertools.starmap(slice, box))]
        for rank in draw.sample(range(size), draw.choice([1, 1, min(2, size)])):
            pieces[rank].append(Piece(tuple(start for start, _ in box), values.clone()))
    return [shard_of(whole.shape, whole.dtype, own) for own in pieces]


def digests(world, states, shards=None, takes_clues=False, **options):
    options = DigestOptions.among(options)
    return world.run(
        lambda ranks: digest_on_all_ranks(ranks, states[ranks.rank], shards, options, takes_clues)
    )


@pytest.mark.parametrize("seed", range(24))
def test_any_tiling_has_the_digest_of_the_whole(seed, monkeypatch):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    monkeypatch.setattr(plan, "ROUND", draw.choice([1 << 17, 1 << 20, 8 << 20]))
    size = draw.choice([1, 2, 3, 5, 9])
    wholes = {f"w{n}": (9 * torch.rand(draw.choice(SHAPES))).to(draw.choice(DTYPES)) for n in range(12)}
    wholes["nan"] = torch.ones(301, 257).index_put_(
        tuple(torch.randint(257, (2, 1))), torch.tensor(torch.nan)
    )
    parts = {name: tiled(whole, size, draw) for name, whole in wholes.items()}
    states = [{name: each[rank] for name, each in parts.items()} for rank in range(size)]
    world = World(size)
    for scheme in (*SCHEMES, "tree"):
        found = digests(world, states, scheme=scheme, takes_clues=True)
        assert {each.digest for each in found} == {torch_reference(scheme, wholes)}
    assert found[-1]._table.suspects() == ["nan"]
    halves = {name: each.half() if each.is_floating_point() else each for name, each in wholes.items()}
    del halves["nan"]
    assert {each.digest for each in digests(world, states, cast="f16", exclude="nan")} == {
        torch_reference("tree", halves)
    }


def test_a_kept_plan_notices_each_change():
    draw = random.Random(0)
    world = World(3)
    states = [{"a": torch.randn(40, 700), "b": torch.randn(3), "c": torch.randn(90, 500)} for _ in range(3)]

    def change(state, kind):
        name = draw.choice(["a", "c"])
        if kind == "written":
            state[name][-1, -1] += 1
        elif kind == "replaced":
            state[name] = torch.randn_like(state[name])
        elif kind == "resized":
            state[name].resize_(draw.randint(1, 200), state[name].shape[1]).normal_()
        elif kind == "transposed":
            state[name] = state[name].T.contiguous().T
        elif kind == "new" and state.pop("d", None) is None:
            state["d"] = torch.randn(5)

    for kind in draw.choices(["nothing", "written", "replaced", "resized", "transposed", "new"], k=60):
        change(draw.choice(states), kind)
        names = {name for state in states for name in state}
        whole = {name: torch.cat([state[name] for state in states if name in state]) for name in names}
        assert {each.digest for each in digests(world, states, {"*": 0})} == {torch_reference("tree", whole)}
    states[1]["a"].untyped_storage().resize_(0)
    assert {(type(each), "freed" in str(each)) for each in digests(world, states, {"*": 0})} == {
        (FormatError, True)
    }


def test_a_kept_plan_compares_replicas_anew():
    world = World(4)
    states = [{"a": torch.ones(20_000), "b": torch.ones(3)} for _ in range(4)]
    assert len(set(digests(world, states))) == 1
    states[2]["a"][19_999] = 2
    for error in digests(world, states):
        assert (type(error), error.names, error.ranks) == (MismatchError, ["a"], [2])


def test_a_value_on_which_the_ranks_disagree_equals_no_single_one():
    states = [{"w": torch.ones(3), "step": step} for step in (3, 0)]
    manifest, _ = digests(World(2), states)
    assert [each.detail for each in diff(states[0], manifest).findings] == [
        "3 against 3 on rank 0, 0 on rank 1"
    ]
    assert diff(manifest, digests(World(2), states)[0]).passed
    assert not diff(manifest, digests(World(2), states[::-1])[0]).passed


@pytest.mark.filterwarnings("ignore:The ranks disagree")
def test_a_buffer_on_which_the_ranks_disagree_is_not_proved():
    models = [torch.nn.Linear(1, 1, bias=False), torch.nn.Linear(1, 1, bias=False)]
    for rank, model in enumerate(models):
        model.weight.data.fill_(1)
        model.register_buffer("table", torch.full((2,), rank), persistent=False)
    assert not diff(digest(models[0]), digests(World(2), models)[0]).passed
