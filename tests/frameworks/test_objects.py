"""Every value inside a Python object is compared or named."""

import argparse
import collections
import copy
import dataclasses
import enum
import pathlib
import random

import ml_dtypes
import numpy as np
import pytest
import torch
from support import kinds, python, reference_digest, weights
from torch_support import small_net

from rxhash import FormatError, Manifest, MismatchError, StrictWeightChecker, diff, digest, verify

W, X, Y = weights("w", "x", "y").values()
Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass(slots=True)
class Ema:
    shadow: list
    decay: float = 0.9


class Stateful:
    def __init__(self, value, forgotten=None):
        self.value, self.forgotten = value, forgotten

    def state_dict(self):
        return {"kept": self.value}


class TorchNode:
    def __init__(self, value, scale=1):
        self.value, self.scale = value, scale


torch.utils._pytree.register_pytree_node(
    TorchNode, lambda node: ([node.value], node.scale), lambda values, scale: TorchNode(*values, scale)
)


@pytest.mark.parametrize(
    ("wrap", "name"),
    [
        (lambda x: Ema([x]), "o.shadow.0"),
        (lambda x: collections.deque([x]), "o.0"),
        (lambda x: Pair(1, x), "o.1"),
        (lambda x: argparse.Namespace(mean=x), "o.mean"),
        (Stateful, "o.kept"),
        (TorchNode, "o.0"),
    ],
)
def test_arrays_inside_objects(wrap, name):
    assert kinds(diff({"w": W, "o": wrap(X)}, {"w": W, "o": wrap(Y)})) == {name: "changed"}
    assert verify({"w": W, "o": wrap(X)}, against={"w": W, "o": wrap(X.copy())}).unchecked == []
    assert digest({"w": W, "o": wrap(X)}).digest == reference_digest("tree", {"w": W, name: X})


def test_what_objects_keep_beside_their_arrays():
    assert kinds(diff(Ema([X]), Ema([X], 0.5))) == {"decay": "extra"}
    assert kinds(diff(TorchNode(X), TorchNode(X, 2))) == {"__context__": "extra"}
    assert verify(Stateful(X, Y), against=Stateful(X, W)).unchecked == ["forgotten"]
    assert verify({"w": W, "o": iter([X])}, against={"w": W, "o": object()}).unchecked == ["o"]


@pytest.mark.parametrize(
    ("make", "draw"),
    [
        (lambda: torch.Generator().manual_seed(1), lambda each: torch.rand(1, generator=each)),
        (lambda: np.random.default_rng(1), lambda each: each.random()),
        (lambda: np.random.RandomState(1), lambda each: each.rand()),
        (lambda: random.Random(1), lambda each: each.random()),
    ],
)
def test_generators(make, draw):
    assert verify({"w": W, "rng": make()}, against={"w": W, "rng": make()}).unchecked == []
    draw(used := make())
    assert not diff({"w": W, "rng": make()}, {"w": W, "rng": used}).identical


def training_state(steps):
    net = small_net()
    optimizer = torch.optim.Adam(net.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 5)
    for _ in range(steps):
        net(torch.eye(4)).sum().backward()
        optimizer.step()
    return {"model": net, "optimizer": optimizer, "scheduler": scheduler}


def test_a_scheduler_and_a_module_inside_a_mapping():
    state, other = training_state(1), training_state(1)
    assert verify(other, against=state).unchecked == []
    other["scheduler"].step()
    other["model"][1].cache += 1
    result = diff(state, other)
    assert kinds(result) == {
        "model.1.cache": "buffer",
        "scheduler.last_epoch": "extra",
        "scheduler._step_count": "extra",
    }
    assert "--allow" not in str(result)


def test_an_optimizer_that_was_never_restored():
    restored, fresh = training_state(1), training_state(0)
    for source, expected in (
        (fresh["optimizer"], restored["optimizer"]),
        (fresh["optimizer"].state_dict(), digest(restored["optimizer"])),
        (fresh["optimizer"], str(digest(restored["optimizer"]))),
        (fresh, restored),
    ):
        with pytest.raises(MismatchError, match="No optimizer state"):
            verify(source, against=expected)
    with pytest.raises(FormatError, match="no optimizer state"):
        diff(fresh["optimizer"], fresh["optimizer"])


def test_jax_and_a_flax_train_state():
    """In a process of its own, since JAX's threads make the other tests' forks unsafe."""
    code = """
import flax.linen as nn, jax, jax.numpy as jnp, optax, rxhash
from flax import nnx
from flax.training.train_state import TrainState

def changed(a, b):
    return sorted(finding.name for finding in rxhash.diff(a, b).findings)

model = nn.Dense(3)
params = model.init(jax.random.key(0), jnp.ones(2))["params"]
state = TrainState.create(apply_fn=model.apply, params=params, tx=optax.adam(0.1))
stepped = state.apply_gradients(grads=jax.tree.map(jnp.ones_like, params))
assert len(changed(state, stepped)) == len(jax.tree.leaves(state)), changed(state, stepped)
assert "params.kernel" in changed(state, stepped)
assert "apply_fn" in rxhash.verify(state, against=state).unchecked

class Node:
    def __init__(self, value, name="a"):
        self.value, self.name = value, name

jax.tree_util.register_pytree_node(Node, lambda n: ([n.value], n.name), lambda name, v: Node(*v, name))
assert changed({"n": Node(jnp.ones(2))}, {"n": Node(jnp.zeros(2), "b")}) == ["n.0", "n.__context__"]
assert changed({"k": jax.random.key(0)}, {"k": jax.random.key(1)}) == ["k.key"]
first, same, other = (nnx.Linear(2, 3, rngs=nnx.Rngs(seed)) for seed in (0, 0, 1))
for view in (lambda each: each, nnx.state):
    assert not changed(view(first), view(same))
    assert [name.split(".")[0] for name in changed(view(first), view(other))] == ["kernel"]
"""
    done = python("-c", code, env={"JAX_PLATFORMS": "cpu"})
    assert done.returncode == 0, done.stderr


Mode = enum.Enum("Mode", "train eval")


@pytest.mark.parametrize(
    ("first", "second", "shown"),
    [
        (0.3, float("nan"), "0.3 against NaN"),
        (float("inf"), -float("inf"), "Infinity against -Infinity"),
        (np.float32("nan"), np.float32(0.5), "NaN against 0.5"),
        (ml_dtypes.bfloat16(1), ml_dtypes.bfloat16(2), "1.0 against 2.0"),
        (np.complex64(1j), np.complex64(2j), "2j"),
        (np.longdouble(1), np.longdouble(1) + np.finfo(np.longdouble).eps, "1.0"),
        (np.timedelta64(1, "ns"), np.timedelta64(1, "ps"), "[ps]"),
        (torch.float16, torch.bfloat16, "torch.bfloat16"),
        (np.dtype("f2"), np.dtype("f4"), "float32"),
        (np.float16, np.float32, "float32"),
        ({"q", "k"}, {"q", "v"}, '"q","v"'),
        (Mode.train, Mode.eval, "Mode.eval"),
        (pathlib.Path("a"), pathlib.Path("b"), "'b'"),
        (1 << 20_000, 1 << 20_001, "int"),
        (float("nan"), "NaN", 'NaN against "NaN"'),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_plain_values(tmp_path, first, second, shown):
    [finding] = diff({"w": W, "v": first}, {"w": W, "v": second}).findings
    assert (finding.kind, shown in finding.detail) == ("extra", True)
    assert digest({"w": W, "v": first}) == digest({"w": W})
    digest({"w": W, "v": first}).save(tmp_path / "m.json")
    assert verify({"w": W, "v": copy.deepcopy(first)}, against=tmp_path / "m.json").unchecked == []
    assert kinds(diff(tmp_path / "m.json", {"w": W, "v": second})) == {"v": "extra"}


def test_a_manifest_that_could_not_read_a_value_raises_no_false_alarm():
    old = digest({"w": W, "lr": 0.1, "args": object()})
    result = verify({"w": W, "lr": 0.1, "args": argparse.Namespace(seed=1)}, against=old)
    assert result.unchecked == ["args", "args.seed"]


@pytest.mark.parametrize("scheme", ["tree", "strict"])
@pytest.mark.filterwarnings("ignore:The two sides are the same tensors")
def test_tensors_in_plain_attributes_are_named(scheme):
    net = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.LSTM(2, 2))
    net[0].absorbed = net[0].weight.T.contiguous()
    net[0].caches, net[0].hidden, net[0].sizes = {"k": [np.ones(2)]}, [torch.nn.Linear(1, 1)], [1, 2]
    result = verify(net, against=net.state_dict(), scheme=scheme)
    assert result.unchecked == ["0.absorbed", "0.caches", "0.hidden"]
    assert "0.absorbed" in str(result)


@pytest.mark.filterwarnings("ignore:The two sides are the same tensors")
def test_parameters_that_a_state_dict_leaves_out_are_named():
    net = small_net()
    net.register_state_dict_post_hook(lambda module, state, *_: state.__delitem__("0.weight"))
    assert verify(net, against=net).unchecked == ["0.weight"]


def reply(*nets):
    """As sglang-omni's leading rank answers."""
    results = [StrictWeightChecker(net).checksum() for net in nets]
    ranks = [{"rank": rank, "success": True, "data": result} for rank, result in enumerate(results)]
    return results[0] | {"tp_size": len(nets), "rank_results": ranks}


def test_every_rank_of_a_reply_is_read(tmp_path):
    net, bad = small_net(), small_net()
    bad[2].bias.data += 1
    good, faulty = reply(net, net), reply(net, bad)
    digest(faulty, scheme="strict").save(tmp_path / "m.json")
    assert verify(net, against=good).identical
    assert verify(faulty, against=Manifest.load(tmp_path / "m.json")).identical
    assert digest(good, scheme="strict") != digest(faulty, scheme="strict")
    for sides in ((net, faulty), (faulty, net), (good, faulty), (good, tmp_path / "m.json")):
        assert [(f.kind, f.name, f.detail) for f in diff(*sides).findings] == [
            ("changed", "2.bias", "on rank 1")
        ]
    assert diff(net, faulty, exclude="2.bias").identical
    first, second = good["rank_results"]
    for ranks, says in (
        ([first], "1 of 2"),
        ([first, first], "not one from each"),
        ([first, {"rank": 1, "success": False, "error": "OOM"}], "rank 1 gave no checksums.*OOM"),
        ([faulty["rank_results"][1] | {"rank": 0}, second], "first rank"),
    ):
        with pytest.raises(FormatError, match=says):
            diff(net, good | {"rank_results": ranks})


def test_what_lies_beside_a_result_is_not_dropped():
    result = StrictWeightChecker(small_net()).checksum()
    assert kinds(diff(result | {"w": X}, result | {"w": Y})) == {"w": "changed"}
    assert verify(result | {"step": 1}, against=result).unchecked == ["step"]


@pytest.mark.parametrize(
    "mischief", ["p.data = torch.zeros(1)", "p.untyped_storage().resize_(0)"], ids=["replaced", "freed"]
)
def test_a_progress_function_cannot_crash_the_process(mischief):
    code = f"""
import torch, rxhash
net = torch.nn.ParameterList(torch.ones(1 << 17) for _ in range(1200))
before = rxhash.digest(net)
def progress(done, total):
    for p in net.parameters():
        {mischief}
try:
    print(rxhash.digest(net, progress=progress, threads=2) == before)
except rxhash.FormatError as error:
    print("freed" in str(error))
"""
    done = python("-c", code, env={"MALLOC_MMAP_THRESHOLD_": "65536"})
    assert (done.returncode, done.stdout) == (0, "True\n"), done.stderr


def test_a_nan_has_one_cast():
    values = torch.full((37, 5), torch.nan)
    layouts = (values, values.T.contiguous().T, values.numpy())
    assert len({digest(each, cast="bf16") for each in layouts}) == 1


def test_views_in_a_torch_file_are_read_and_not_mapped(tmp_path):
    z = torch.randn(700, 900, dtype=torch.complex64)
    views = {
        "t": z.T,
        "conj": z.conj(),
        "neg": torch._neg_view(z),
        "step": z[::3, 5::7],
        "wide": z[0].expand(9, -1),
    }
    torch.save(views, tmp_path / "m.pt")
    assert digest(tmp_path / "m.pt") == digest(views)
    code = """
import os, sys, rxhash
try:
    rxhash.digest(sys.argv[1], progress=lambda *_: os.truncate(sys.argv[1], 0))
except rxhash.FormatError as error:
    print(error)
"""
    assert "changed while" in python("-c", code, tmp_path / "m.pt").stdout


def test_the_scale_of_a_live_adapter():
    from peft import LoraConfig, get_peft_model

    def model(alpha):
        return get_peft_model(small_net(), LoraConfig(r=2, lora_alpha=alpha, target_modules=["0"]))

    assert kinds(diff(model(8), model(64))) == {"base_model.model.0.scaling.default": "extra"}
    verify({"wrapped": model(8)}, against=model(8), allow="renamed")
    (disabled := model(8)).disable_adapter_layers()
    assert list(kinds(diff(model(8), disabled)).values()) == ["extra"]


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("scheme", ["tree", "strict"])
@pytest.mark.filterwarnings("ignore:The two sides are the same tensors")
def test_scripted_and_traced_modules(scheme):
    net = torch.nn.Linear(2, 2)
    assert verify(torch.jit.trace(net, torch.ones(2)), against=net, scheme=scheme).unchecked == []
    net.table = torch.ones(2)
    assert verify(torch.jit.script(net), against=net.state_dict(), scheme=scheme).unchecked == ["table"]


def test_arrays_that_hang_on_other_objects_are_named():
    class Batch(dict):
        pass

    state = training_state(1) | {"batch": Batch(x=X)}
    state["model"][0].weight.scale = state["optimizer"].master = state["batch"].mask = torch.ones(2)
    state["model"].rng = torch.Generator()
    assert verify(state, against=state).unchecked == [
        "batch.mask",
        "model.0.weight.scale",
        "model.rng",
        "optimizer.master",
    ]


def test_no_allow_is_suggested_for_what_the_other_side_holds_in_another_way():
    net, embedding = small_net(), torch.ones(3, 2)
    for expected, actual in (
        ({"w": W, "scale": torch.tensor(3.0)}, {"w": W, "scale": 5.0}),
        (net, net.state_dict() | {"1.cache": torch.zeros(3)}),
        (
            {"embed_tokens.weight": embedding},
            {"embed_tokens.weight": embedding, "lm_head.weight": 2 * embedding},
        ),
        (digest({"w": W, "x": X}, include="w"), {"w": W, "x": Y}),
        ({"w": W, "x": X}, {"w": W, "y": Y}),
    ):
        assert (report := str(diff(expected, actual))).startswith("DIFFERENT")
        assert "--allow" not in report


def test_bare_tensors_are_named_by_position():
    net = small_net()
    expected = digest({str(position): each for position, each in enumerate(net.parameters())})
    assert digest(net.parameters()) == digest(list(net.parameters())) == expected
    with pytest.raises(FormatError, match="no order"):
        digest(set(net.parameters()))
    assert kinds(diff([W, X], [W, X.astype("f2")])) == {"1": "rounded"}
