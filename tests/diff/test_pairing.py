"""`allow="renamed"` accepts a renamed model, and never a shuffled one."""

import itertools
import random
import re

import numpy as np
import pytest
import torch
from support import SCHEMES, kinds, weights

from rxhash import MismatchError, diff, digest, verify
from rxhash._diff.pairing import links


def passes(expected, actual, **options):
    try:
        verify(actual, against=expected, allow="renamed", **options)
    except MismatchError:
        return False
    return True


def renamed(tensors, *edits):
    def rename(name):
        for old, new in edits:
            name = re.sub(old, new, name)
        return name

    result = {rename(name): tensor for name, tensor in tensors.items()}
    assert len(result) == len(tensors)
    return result


def exchanged(tensors, first, second, within=""):
    """The same names, where those with `first` and those with `second` hold each other's tensors."""

    def partner(name):
        other = name.replace(first, second) if first in name else name.replace(second, first)
        return other if within in name and other in tensors else name

    return {name: tensors[partner(name)] for name in tensors}


def model(layers=3, experts=2, towers=("vision_tower", "language_model.model")):
    parts = [f"self_attn.{each}_proj" for each in "qkvo"]
    parts += [f"mlp.experts.{n}.{each}_proj" for n in range(experts) for each in ("gate", "up", "down")]
    blocks = [f"{tower}.layers.{n}" for tower in towers for n in range(layers)]
    names = [f"{block}.{part}.weight" for block in blocks for part in parts]
    names += [f"{block}.self_attn.q_proj.bias" for block in blocks]
    names += [f"{tower}.embed_tokens.weight" for tower in towers] + ["lm_head.weight"]
    norms = [f"{block}.{each}_layernorm" for block in blocks for each in ("input", "post_attention")]
    norms += [f"{tower}.norm" for tower in towers]
    ones = {f"{norm}.weight": np.ones(4, np.float32) for norm in norms}
    return weights(*names, shape=(4,)) | ones | {f"{norm}.bias": np.zeros(4, np.float32) for norm in norms}


MOVE = (r"language_model\.model\.", "model.language_model."), ("^vision_tower", "model.vision_tower")
RENAMINGS = {
    "moved": MOVE,
    "prefix": [("^", "base_model.model.")],
    "numbered prefix": [("^", "0.gpt2.")],
    "towers": [("vision_tower", "visual"), (r"language_model\.model", "text")],
    "h": [("layers", "h")],
    "gamma": [(r"norm\.weight", "norm.gamma"), (r"norm\.bias", "norm.beta")],
    "kernel": [(r"proj\.weight", "proj.kernel")],
    "query": [("q_proj", "query"), ("k_proj", "key"), ("v_proj", "value"), ("o_proj", "dense")],
    "wq": [(r"self_attn\.(.)_proj", r"attention.w\1"), ("input_layernorm", "attention_norm")],
    "ffn": [("post_attention_layernorm", "ffn_norm"), ("mlp", "feed_forward")],
    "ln_1": [("input_layernorm", "ln_1"), ("post_attention_layernorm", "ln_2")],
    "wrapped": [(r"([qv]_proj)\.", r"\1.base_layer.")],
    "one layer wrapped": [(r"(layers|h)\.1\.", r"\1.1._checkpoint_wrapped_module.")],
    "flax": [(r"(layers|h|experts)\.(\d)", r"\1_\2"), (r"\.", "/")],
    "flat": [(r"\.", "_")],
}
SHUFFLES = {
    "two layers": lambda m: exchanged(m, "layers.0.", "layers.1."),
    "reversed layers": lambda m: exchanged(m, "layers.0.", "layers.2."),
    "shifted layers": lambda m: exchanged(exchanged(m, "layers.0.", "layers.1."), "layers.1.", "layers.2."),
    "renumbered layers": lambda m: renamed(m, (r"(?<=layers\.)\d", lambda n: str(int(n[0]) + 1))),
    "q and k": lambda m: exchanged(m, "q_proj", "k_proj"),
    "q and k once": lambda m: exchanged(m, "q_proj", "k_proj", "layers.1."),
    "gate and up": lambda m: exchanged(m, "gate_proj", "up_proj"),
    "experts": lambda m: exchanged(m, "experts.0", "experts.1"),
    "layers and experts": lambda m: exchanged(m, "0.mlp.experts.1", "1.mlp.experts.0"),
    "towers": lambda m: exchanged(m, "vision_tower", "language_model.model"),
    "weight and bias": lambda m: exchanged(m, ".weight", ".bias"),
    "a norm's weight and bias": lambda m: exchanged(m, ".weight", ".bias", "norm"),
}


@pytest.mark.parametrize("edits", RENAMINGS.values(), ids=RENAMINGS)
def test_a_renaming_passes_and_hides_no_shuffle(edits):
    expected = model()
    actual = renamed(expected, *edits)
    for scheme in SCHEMES:
        assert passes(expected, actual, scheme=scheme)
        assert passes(actual, digest(expected, scheme=scheme))
        assert passes(digest(expected, scheme=scheme), actual)
    assert passes(digest(expected), digest(actual))
    for label, shuffle in SHUFFLES.items():
        shuffled = renamed(shuffle(expected), *edits)
        assert not passes(expected, shuffled), label
        assert not passes(digest(shuffled, scheme="strict"), expected), label


@pytest.mark.parametrize("most", [links.MAX_CANDIDATES, 600], ids=["all rated", "looked up"])
def test_a_random_renaming_passes_if_and_only_if_nothing_was_shuffled(monkeypatch, most):
    monkeypatch.setattr(links, "MAX_CANDIDATES", most)
    for seed in range(150):
        rng = random.Random(seed)
        towers = rng.sample(["vision_tower", "language_model.model"], rng.randint(1, 2))
        expected = model(rng.randint(1, 3), rng.randint(0, 2), towers)
        actual = dict(rng.sample(list(expected.items()), len(expected)))
        if rng.random() < 0.3:
            names = rng.sample(list(actual), rng.randint(2, 4))
            actual |= {name: expected[other] for name, other in zip(names, np.roll(names, 1), strict=True)}
        elif rng.random() < 0.5:
            actual = rng.choice(list(SHUFFLES.values()))(actual)
        is_intact = all(np.array_equal(actual.get(name), tensor) for name, tensor in expected.items())
        edits = [edit for each in RENAMINGS.values() if rng.random() < 0.25 for edit in each]
        sides, scheme = [expected, renamed(actual, *edits)], rng.choice(SCHEMES)
        if actual.keys() != expected.keys() and any("h_1" in name for name in sides[1]):
            continue  # `h_1` for `layers.0` is a new word that counts from 1.
        if rng.random() < 0.4:
            sides[0] = digest(expected, scheme=scheme)
        rng.shuffle(sides)
        assert passes(*sides, scheme=scheme) == is_intact, seed


@pytest.mark.parametrize("part", ["layers.{}.weight", "{}.weight", "{}"])
@pytest.mark.parametrize("labels", ["0123", "abcd"])
def test_only_the_true_order_passes_under_moved_components(part, labels):
    vision = weights(*(f"vision_tower.{part.format(each)}" for each in labels), seed=1)
    text = weights(*(f"language_model.model.{part.format(each)}" for each in labels))
    for at, order in enumerate(itertools.permutations(text.values())):
        actual = renamed(vision | dict(zip(text, order, strict=True)), *MOVE)
        assert passes(vision | text, actual) == (at == 0)


def test_each_rule_of_a_model_is_named():
    expected = model()
    assert {finding.detail for finding in diff(expected, renamed(expected, *MOVE)).findings} == {
        "the prefix 'model.' is added",
        "the prefix 'language_model.model.' becomes 'model.language_model.'",
    }


@pytest.mark.parametrize("scheme", SCHEMES)
def test_wholly_new_names_must_keep_their_numbers_and_treat_all_layers_alike(scheme):
    expected = weights(*(f"layers.{n}.{part}" for n in range(3) for part in ("left", "right")))
    expected |= {f"layers.{n}.{part}": np.ones(3) for n in range(3) for part in ("first", "second")}
    edits = (r"layers\.", "b"), ("left", "x"), ("right", "y"), ("first", "m"), ("second", "n")
    for ours in (expected, digest(expected, scheme=scheme)):
        assert passes(ours, renamed(expected, *edits), scheme=scheme)
        for shuffled in (exchanged(expected, ".0.", ".1."), exchanged(expected, "left", "right", ".1.")):
            assert not passes(ours, renamed(shuffled, *edits), scheme=scheme)


@pytest.mark.parametrize(
    ("names", "others"),
    [
        ("x", "y"),
        ("qwen2.w", "qwen3.w"),
        ("a.b.weight b.a.weight", "m.a.b.kernel m.b.a.kernel"),
        ("attn.weight attn.extra.weight", "m.attn.weight m.attn.more.weight"),
        ("fc1.w fc2.w", "linear1.w linear2.w"),
        ("a.weight a.scale", "b.weight b.scale"),
        ("dense_h_to_4h.w dense_4h_to_h.w", "m.dense_h_to_4h.k m.dense_4h_to_h.k"),
        ("layers.0.experts.1.w layers.1.experts.0.w", "experts.1.layers.0.w experts.0.layers.1.w"),
        ("layers.0.norm.w norm.w", "h.0.norm.w top.norm.w"),
        ("self_attn.o_proj.w mlp.fc.w", "self_attn.dense.w mlp.c_proj.w"),
    ],
)
def test_names_that_differ_little(names, others):
    expected, others = weights(*names.split()), others.split()
    assert passes(expected, dict(zip(others, expected.values(), strict=True)))
    if len(others) > 1:
        assert not passes(expected, dict(zip(others[::-1], expected.values(), strict=True)))


@pytest.mark.parametrize(
    ("name", "other"), [("layers.0.w", "h.1.w"), ("q_proj", "key"), ("a.weight", "a.bias")]
)
def test_a_lone_tensor_does_not_take_another_role(name, other):
    assert kinds(diff(weights(name), weights(other))) == {name: "missing", other: "unexpected"}


def modules(names):
    """Random weights, and the equal biases of a fresh model."""
    tensors = weights(*(f"{name}.weight" for name in names.split()))
    return tensors | {f"{name}.bias": np.zeros(3) for name in names.split()}


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize(
    ("names", "others"),
    [
        ("0 2 4", "fc1 fc2 fc3"),
        ("net.0 net.2 net.4", "layers.0 layers.1 layers.2"),
        ("classifier.0 classifier.3 classifier.6", "fc6 fc7 fc8"),
        ("layers.0 layers.1 layers.2", "block1 block2 block3"),
        ("fc1 fc2 fc3", "Dense_0 Dense_1 Dense_2"),
        ("net.8 net.10 net.12", "fc1 fc2 fc3"),
        ("h.0.mlp.0 h.0.mlp.2 h.1.mlp.0 h.1.mlp.2", "h.0.mlp.fc1 h.0.mlp.fc2 h.1.mlp.fc1 h.1.mlp.fc2"),
        ("layers.0 layers.1 layers.2 layers.3", "stage.0.0 stage.0.1 stage.1.0 stage.1.1"),
    ],
)
def test_a_new_way_of_counting_passes_in_the_true_order_only(scheme, names, others):
    expected = modules(names)
    actual = dict(zip(modules(others), expected.values(), strict=True))
    assert passes(digest(expected, scheme=scheme), actual)
    assert passes(digest(actual, scheme=scheme), expected)
    moved = [name for name in actual if name.endswith("weight")]
    for at, order in enumerate(itertools.permutations(actual[name] for name in moved)):
        assert passes(expected, actual | dict(zip(moved, order, strict=True)), scheme=scheme) == (at == 0)


@pytest.mark.parametrize(
    ("names", "others", "is_honest"),
    [
        ("0.w 1.w 3.w 4.w 7.w", "conv1.w bn1.w conv2.w bn2.w fc.w", True),
        ("0.w 1.w 3.w 4.w 7.w", "conv2.w bn1.w conv1.w bn2.w fc.w", False),
        ("fc1.w fc2.w fc3.w", "dense/w dense_1/w dense_2/w", True),
        ("layers.0.w layers.1.w", "block4.w block5.w", False),
        ("layers.0.w layers.1.w", "h.1.w h.2.w", False),
        ("0.w 2.w 4.w", "module.0.w module.1.w module.2.w", False),
        ("l.0.q l.1.q l.0.k l.1.k", "b1.k b2.k b1.q b2.q", False),
        ("l.0.q l.1.q l.0.k l.1.k", "b1.q b2.q b0.k b1.k", False),
        ("l.0.attn l.2.attn l.1.mlp l.3.mlp", "b2.attn b4.attn b1.mlp b3.mlp", False),
    ],
)
def test_a_new_way_of_counting_hides_no_move(names, others, is_honest):
    expected = weights(*names.split())
    actual = dict(zip(others.split(), expected.values(), strict=True))
    assert passes(expected, actual) == passes(actual, expected) == is_honest


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize(
    "edits", [[], [("^", "m.")], [("head", "output")], [("head", "output"), ("^", "m.")]], ids=str
)
@pytest.mark.filterwarnings("ignore:The two sides are the same tensors")
def test_a_name_that_is_tied_to_another_tensor(scheme, edits):
    a, b = torch.randn(3), torch.randn(3)
    expected = {"a": a, "b": b, "head": a}
    right, wrong = renamed(expected, *edits), renamed(expected | {"head": b}, *edits)
    for ours in (expected, digest(expected, scheme=scheme)):
        assert passes(ours, right, scheme=scheme)
        assert not passes(ours, wrong, scheme=scheme)
        assert not passes(ours, digest(wrong, scheme=scheme))
    if "a" in right:
        found = kinds(diff(digest(expected, scheme=scheme), digest(right, scheme=scheme)))
        # Strict digests cover the name, so two manifests can't show that one name has become another.
        new_name = {"head": "missing", "output": "unexpected"} if scheme == "strict" else {"head": "renamed"}
        assert found == (new_name if edits else {})


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("edits", [[], [("^", "base_model.model.")], [("layers", "h")]], ids=str)
@pytest.mark.parametrize("wrapped", ["_proj", "[qv]_proj", r"tower\.layers\.1\.self_attn\.q_proj"])
@pytest.mark.parametrize("factors", ["", "A", "AB"])
def test_stale_weights_under_a_wrapper_pair_and_are_changed(scheme, edits, wrapped, factors):
    expected = model(2, 1)
    stale = [name for name in expected if re.search(rf"{wrapped}\.weight", name)]
    actual = {name: tensor for name, tensor in expected.items() if name not in stale}
    actual |= {name.replace(".weight", ".base_layer.weight"): expected[name] + 1 for name in stale}
    adapter = weights(
        *(n.replace(".weight", f".lora_{f}.weight") for n in stale for f in factors), seed=1, shape=(4,)
    )
    adapter = renamed(adapter if factors else {}, *edits)
    for ours in (expected, digest(expected, scheme=scheme)):
        found = kinds(diff(ours, renamed(actual, *edits) | adapter, scheme=scheme))
        assert {name: kind for name, kind in found.items() if kind != "renamed"} == dict.fromkeys(
            stale, "changed"
        ) | dict.fromkeys(adapter, "unexpected")


def test_an_adapter_does_not_stand_in_for_its_weight():
    found = kinds(diff(weights("q.weight"), weights("q.lora_A.weight", seed=1)))
    assert found == {"q.weight": "missing", "q.lora_A.weight": "unexpected"}


def test_a_cast_model_pairs_by_its_names_alone():
    expected = model()
    actual = {name: tensor.astype(np.float16) for name, tensor in expected.items()}
    edits = *MOVE, ("layers", "h"), ("weight", "kernel"), ("o_proj", "dense")
    assert kinds(diff(expected, renamed(actual, *edits))) == dict.fromkeys(expected, "rounded")
    assert "changed" in kinds(diff(expected, renamed(SHUFFLES["q and k"](actual), *edits))).values()


def test_many_names_without_numbers():
    words = ["".join(letters) for letters in itertools.product("abcd", "wxyz")]
    names = [".".join(each) for each in itertools.product(*([f"{c}{word}" for word in words] for c in "lmn"))]
    expected = {f"{name}.weight": (n // 2).to_bytes(2) for n, name in enumerate(names)}
    edits = ("^", "model."), ("weight", "kernel")
    assert passes(expected, renamed(expected, *edits))
    assert not passes(expected, renamed(exchanged(expected, "law", "lbx"), *edits))
