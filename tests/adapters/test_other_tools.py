"""Adapters that kohya's scripts, diffusers, MLX, llama.cpp and older PEFT write."""

import io
import json
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from safetensors.numpy import save_file
from support import Pipe, tar_of

from rxhash import FormatError, diff, lora

KOHYA = Path(__file__).parents[1] / "vectors/kohya/lora.safetensors"


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype("f4")


def facts(folder, tensors):
    save_file(tensors, folder / "lora.safetensors")
    return lora.inspect(folder / "lora.safetensors").to_dict()


def on_base(adapter, base):
    return lora._inspect_on_base(adapter, base, None, None).to_dict()["unfit_factors"]


def test_a_file_from_kohyas_scripts_is_read_but_not_fitted_to_a_base():
    found, base = lora.inspect(KOHYA).to_dict(), {"a.weight": normal(8, 8)}
    assert (found["ranks_in_adapter"], found["trained"], found["other_tensors"]) == ([4], True, [])
    with pytest.raises(FormatError, match=r"kohya's.*Leave out --base"):
        on_base(KOHYA, base)
    with pytest.raises(FormatError, match=r"kohya's.*Merge it with the tool"):
        diff(base, base, adapter=KOHYA)


@pytest.mark.parametrize(
    ("a", "b", "a_shape", "b_shape"),
    [
        ("m.lora_down.weight", "m.lora_up.weight", (2, 5), (7, 2)),
        ("m.lora_down.weight", "m.lora_up.weight", (2, 5, 3, 3), (7, 2, 1, 1)),
        ("m.lora_down.weight", "m.lora_up.weight", (2, 5, 3), (7, 2, 1)),
        ("m.lora.down.weight", "m.lora.up.weight", (2, 5), (7, 2)),
        ("m.processor.to_q_lora.down.weight", "m.processor.to_q_lora.up.weight", (2, 5), (7, 2)),
        ("m.lora_linear_layer.down.weight", "m.lora_linear_layer.up.weight", (2, 5), (7, 2)),
        ("m.lora_a.weight", "m.lora_b.weight", (2, 5), (7, 2)),
        ("m.lora_a", "m.lora_b", (5, 2), (2, 7)),
        ("m.lora_a", "m.lora_b", (5, 2), (2, 5)),
        ("m.lora_a", "m.lora_b", (3, 2, 5), (3, 7, 2)),
    ],
)
def test_each_naming_gives_the_rank_and_the_state(tmp_path, a, b, a_shape, b_shape):
    found = facts(tmp_path, {a: normal(*a_shape), b: normal(*b_shape)})
    assert (found["ranks_in_adapter"], found["trained"], found["fresh"]) == ([2], True, False)
    found = facts(tmp_path, {a: normal(*a_shape), b: np.zeros(b_shape, "f4")})
    assert (found["trained"], found["fresh"]) == (False, True)


def test_a_zero_alpha_or_middle_kernel_is_not_trained(tmp_path):
    pair = {"m.lora_down.weight": normal(2, 5, 1, 1), "m.lora_up.weight": normal(7, 2, 1, 1)}
    for name, shape, kind in (("m.alpha", (), "alpha"), ("m.lora_mid.weight", (2, 2, 3, 3), "lora_mid")):
        found = facts(tmp_path, pair | {name: np.zeros(shape, "f4")})
        assert found["why_not_trained"] == [f"its {kind} tensor is 0 in 1 pair"]


def test_the_components_of_mlxs_factors_are_transposed_too(tmp_path):
    a, b = normal(5, 2), normal(2, 7)
    a[:, 0] = b[1] = 0
    assert "product is zero" in facts(tmp_path, {"m.lora_a": a, "m.lora_b": b})["why_not_trained"][0]


def mlx_folder(folder, kind="lora", dtype="f4", **parameters):
    """Writes an adapter as mlx-lm does, and returns its base and their merge."""
    base = {"q.weight": normal(6, 6), "up.weight": normal(9, 6), "embed_tokens.weight": normal(11, 6)}
    factors, merged = {}, {}
    for name, weight in base.items():
        is_embedding = name.startswith("embed")
        inputs, outputs = weight.shape if is_embedding else weight.shape[::-1]
        a, b = normal(inputs, 2), normal(2, outputs)
        factors |= {name.replace("weight", "lora_a"): a, name.replace("weight", "lora_b"): b}
        merged[name] = weight + (20 * a @ b if is_embedding else 20 * b.T @ a.T)
    for name in ("adapters.safetensors", "0000100_adapters.safetensors"):
        save_file({key: value.astype(dtype) for key, value in factors.items()}, folder / name)
    config = {"fine_tune_type": kind, "lora_parameters": {"rank": 2, "scale": 20.0} | parameters}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return base, merged


def test_an_mlx_folder_is_read_fitted_and_its_merge_proved(tmp_path):
    base, merged = mlx_folder(tmp_path)
    found = lora.inspect(tmp_path).to_dict()
    assert (found["trained"], found["config_rank"]) == (True, 2)
    assert found["unchecked"] == ["0000100_adapters.safetensors"]
    assert on_base(tmp_path, base) == {}
    assert set(on_base(tmp_path, base | {"up.weight": normal(6, 9)})) == {"up.lora_a", "up.lora_b"}
    for adapter in (tmp_path, tmp_path / "adapters.safetensors"):
        assert [each.cause for each in diff(base, merged, adapter=adapter).findings] == ["merged"] * 3
    turned = merged | {"q.weight": base["q.weight"] + (merged["q.weight"] - base["q.weight"]).T}
    assert [each.name for each in diff(base, turned, adapter=tmp_path).findings if not each.cause] == [
        "q.weight"
    ]
    with pytest.raises(FormatError, match="quantised by MLX"):
        on_base(tmp_path, base | {"q.scales": normal(6, 1)})
    mlx_folder(tmp_path, scale=0)
    assert lora.inspect(tmp_path).to_dict()["why_not_trained"] == ["the scale is 0 in 3 pairs"]


@pytest.mark.parametrize("settings", [{"kind": "dora"}, {"alpha": 16}, {"dtype": "f2"}])
def test_an_mlx_merge_that_is_no_plain_product_is_refused(tmp_path, settings):
    base, merged = mlx_folder(tmp_path, **settings)
    with pytest.raises(FormatError, match="can't compute its merge"):
        diff(base, merged, adapter=tmp_path)


def test_a_pickled_adapter_has_the_digests_of_its_safetensors_twin(tmp_path):
    tensors = {"q.lora_B.weight": normal(6, 2), "q.lora_A.weight": normal(2, 4)}
    twin, folder = facts(tmp_path, tensors), tmp_path / "old"
    folder.mkdir()
    pickled = {name: torch.from_numpy(each.T.copy()).T for name, each in tensors.items()}
    torch.save(pickled, path := folder / "adapter_model.bin")
    torch.save({"lr": 1}, folder / "training_args.bin")
    (folder / "adapter_config.json").write_text('{"r": 2, "lora_alpha": 4}')
    archive = tar_of({f"old/{each.name}": each.read_bytes() for each in folder.iterdir()})
    for source in (folder, path, io.BytesIO(path.read_bytes()), Pipe(path.read_bytes()), Pipe(archive)):
        found = lora.inspect(source).to_dict()
        assert all(found[key] == twin[key] for key in ("adapter_sha256", "digest", "trained"))
    assert (found["config_rank"], found["unchecked"]) == (2, ["training_args.bin"])
    base = {"q.weight": normal(6, 4)}
    merged = {"q.weight": base["q.weight"] + 2 * normal(6, 2) @ normal(2, 4)}
    assert on_base(folder, base) == {}
    assert [each.cause for each in diff(base, merged, adapter=folder).findings] == ["merged"]
    pickled["q.lora_A.weight"][0, 0] = torch.nan
    torch.save(pickled, path)
    assert "NaN" in lora.inspect(folder).to_dict()["problems"][0]


def test_adapters_of_other_kinds_are_told_what_they_are(tmp_path):
    writer = gguf.GGUFWriter(path := tmp_path / "a.gguf", "llama")
    writer.add_tensor("blk.0.attn_q.weight.lora_a", normal(2, 4))
    writer.add_tensor("blk.0.attn_q.weight.lora_b", normal(4, 2))
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file):
        step()
    writer.close()
    base = {"q.weight": normal(4, 4)}
    for call in (
        lambda: lora.inspect(path),
        lambda: lora.inspect(tmp_path),
        lambda: diff(base, base, adapter=path),
    ):
        with pytest.raises(FormatError, match="GGUF"):
            call()
    with pytest.raises(FormatError, match="LoHa or LoKr"):
        facts(tmp_path, {"m.lokr_w1": normal(2, 2), "m.lokr_w2": normal(3, 3)})


@pytest.mark.parametrize(
    "names",
    [
        ["m.lora_up.bias"],
        ["m.diff_b"],
        ["n.diff"],
        ["n.hada_w1_a", "n.hada_w2_a"],
        ["n.lokr_w1", "n.lokr_w2"],
    ],
)
def test_what_changes_the_base_beside_zero_factors_is_not_fresh(tmp_path, names):
    tensors = {"m.lora_down.weight": normal(2, 5), "m.lora_up.weight": np.zeros((7, 2), "f4")}
    tensors |= {name: normal(7) for name in names}
    assert not facts(tmp_path, tensors)["fresh"]
    assert facts(tmp_path, tensors | {names[-1]: np.zeros(7, "f4")})["fresh"]


def test_a_folder_with_one_torch_file_says_to_give_that_file(tmp_path):
    torch.save({"m.lora_down.weight": torch.ones(2, 5)}, tmp_path / "style.ckpt")
    with pytest.raises(FormatError, match=r"'style\.ckpt', give that file"):
        lora.inspect(tmp_path)
