"""What a scan finds inside a tensor, and the healthy tensors about which it stays quiet."""

import hashlib

import numpy as np
import pytest
from support import save

from rxhash import scan


def noise(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype("f4")


def with_zeros(index, shape=(512, 384), flat=False):
    weight = noise(*shape)
    (weight.ravel() if flat else weight)[index] = 0
    return weight


def remarks(source):
    result = scan(source).to_dict()
    return [(each["kind"], each["name"]) for each in result["problems"] + result["notes"]]


def test_a_hole_is_found_however_the_tensor_is_read(tmp_path):
    tensors = {"up.weight": with_zeros(np.s_[60_001:140_000], flat=True)}
    save(path := tmp_path / "model.safetensors", tensors)
    with path.open("rb") as file:
        for source in tensors, path, iter(tensors.items()), file:
            (problem,) = scan(source).problems
            assert "bytes 240,004 to 559,999" in problem.detail


@pytest.mark.parametrize(
    ("kind", "tensors"),
    [
        ("zeros", {"up.weight": with_zeros(np.s_[64:])}),
        ("zeros", {"wide.weight": with_zeros(np.s_[3, 999:3047], (16, 14336))}),
        ("zeros", {"l.weight_scale": np.arange(8, dtype="f4") // 4, "l.weight": np.ones((8, 8), "i1")}),
        ("zeros", {"l.weight_scale": np.zeros(1, "f4"), "l.weight": np.arange(64, dtype="i1").reshape(8, 8)}),
        ("zeros", {"model.norm.weight": np.zeros(8, "f4"), "a.norm.weight": np.ones(8, "f4")}),
        ("zeros", {"rotary.inv_freq": np.zeros(8, "f4")}),
        ("huge", {"up.weight": noise(64, 64) + np.float32(3e38) * (np.arange(4096) == 9).reshape(64, 64)}),
        (
            "huge",
            {"up.weight": np.where(np.arange(4096).reshape(64, 64), noise(64, 64) / 50, 6e4).astype("f2")},
        ),
        ("huge", {"rotary.inv_freq": np.array([-1.4e20, 3e-41], "f4")}),
    ],
)
def test_damage(kind, tensors):
    assert remarks(tensors) == [(kind, next(iter(tensors)))]


def test_stacked_experts_that_are_copies():
    experts = noise(4, 8, 16)
    assert not remarks({"mlp.experts.up": experts})
    assert remarks({"mlp.experts.up": experts[[0, 1, 2, 1]]}) == [("copy", "mlp.experts.3.up.weight")]


@pytest.mark.parametrize(
    "tensors",
    [
        {
            "embed_tokens.weight": with_zeros(np.s_[200:]),
            "lm_head.weight": with_zeros(np.s_[100:], (500, 384)),
        },
        {"pruned_heads.weight": with_zeros(np.s_[64:192]), "columns.weight": with_zeros(np.s_[:, 64:])},
        {"wide.weight": with_zeros(np.s_[:, 999:3047], (16, 14336))},
        {"sparse.weight": with_zeros(np.abs(noise(512, 384)) < 3.9)},
        {"conv.weight": with_zeros(np.s_[3:9], (32, 256, 3, 3))},
        {"experts.down": with_zeros(np.s_[:, 100:], (4, 128, 256))},
        {"attn.bias": np.tril(np.ones((2100, 2100), "f4")), "attn.masked_bias": np.array(-3e38, "f4")},
        {f"{n}.norm.weight": np.zeros(8, "f4") for n in range(3)} | {"w": noise(4, 4)},
        {"norm3.weight": np.zeros(8, "f4"), "norm3.running_var": np.full(8, 1e10, "f4")},
        {"state.0.exp_avg": with_zeros(np.s_[9:]), "flat": with_zeros(np.s_[70:9000], (20_000,))},
    ],
    ids=lambda tensors: next(iter(tensors)),
)
def test_healthy_tensors(tensors):
    assert not remarks(tensors)


def test_a_file_that_is_named_by_its_hash(tmp_path):
    save(path := tmp_path / "model.safetensors", {"w": noise(4, 4)})
    data = path.read_bytes()
    blob = path.rename(tmp_path / f"sha256-{hashlib.sha256(data).hexdigest()}")
    assert "by the hash in its name" in str(scan(blob))
    blob.write_bytes(data[:-4] + bytes(4))
    assert [each.kind for each in scan(blob).problems] == ["checksum"]


@pytest.mark.parametrize(("kind", "count"), [("llama", 3), ("gemma2", 0)])
def test_norms_that_are_all_zero(tmp_path, kind, count):
    save(
        tmp_path / "model.safetensors",
        {f"{n}.norm.weight": np.zeros(8, "f4") for n in range(3)} | {"w": noise(4, 4)},
    )
    (tmp_path / "config.json").write_text(f'{{"model_type": "{kind}"}}')
    assert [each for each, _ in remarks(tmp_path)] == ["zeros"] * count


def test_an_adapter_may_start_with_nothing_but_zeros():
    assert scan({"base_model.model.q.oft_R.weight": np.zeros((4, 28), "f4")}).healthy
