"""`rxhash lora --base`: whether an adapter fits a model."""

import json

import numpy as np
import peft
import pytest
from merging import TARGETS, Q, adapted, by_hand, failing, on_base, saved
from support import cli, save
from torch_support import small_llama

from rxhash import FormatError, diff, digest, lora
from rxhash._adapters.gate import failures


def test_factors_that_fit_no_weight(tmp_path):
    base, adapter, _ = by_hand(tmp_path)
    digest(base).save(tmp_path / "base.json")
    for each in (base, tmp_path / "base.json"):
        done = cli("lora", adapter, "--base", each)
        assert done.returncode == 0
        assert "2 of 2 factors" in done.stdout
    for module, weight, reason in (("language.q", (6, 8), "no weight of that name"), ("q", (8, 6), "[8, 6]")):
        _, adapter, _ = by_hand(tmp_path / module, weight, module)
        names = [f"base_model.model.{module}.lora_{side}.weight" for side in "AB"]
        done = cli("lora", adapter, "--base", base)
        assert done.returncode == 1
        assert all(each in done.stdout for each in (*names, reason))
        assert list(failing(diff(base, base, adapter=adapter))) == names


def with_adapted_head(folder, config, **more):
    _, adapter, _ = by_hand(folder, module="lm_head")
    save(folder / "base/model.safetensors", {"model.embed_tokens.weight": np.ones((6, 8), "f4"), **more})
    (folder / "base/config.json").write_text(json.dumps(config))
    return adapter, folder / "base"


def unfit(adapter, base):
    return lora._inspect_on_base(adapter, base, None, None).to_dict()["unfit_factors"]


@pytest.mark.parametrize("options", [{}, {"scheme": "strict"}, {"cast": "bf16"}], ids=str)
@pytest.mark.parametrize(
    ("config", "fits"),
    [
        ({"tie_word_embeddings": True}, True),
        ({"vocab_size": 6}, True),
        ({"tie_word_embeddings": False}, False),
        ({"tie_word_embeddings": None}, False),
        ({"text_config": {"tie_word_embeddings": False}}, False),
        ({"tie_word_embeddings": False} | {f"key{number}": 0 for number in range(300)}, False),
    ],
)
def test_a_manifest_has_a_tied_head_only_if_its_folder_has(tmp_path, config, fits, options):
    adapter, base = with_adapted_head(tmp_path, config)
    digest(base, **options).save(tmp_path / "base.json")
    assert unfit(adapter, tmp_path / "base.json") == unfit(adapter, base)
    assert bool(unfit(adapter, base)) != fits


@pytest.mark.parametrize(
    "options",
    [
        {"exclude": "lm_head.*"},
        {"include": "model.*"},
        {"whole": True},
        {"rename": {"lm_head": "other"}},
        {"split": {"lm_head": (0, [("lm_head", 6), ("rest", 1)])}},
    ],
    ids=str,
)
def test_a_manifest_of_other_tensors_than_the_models_is_no_base(tmp_path, options):
    adapter, base = with_adapted_head(
        tmp_path, {"vocab_size": 7}, **{"lm_head.weight": np.ones((7, 8), "f4")}
    )
    assert unfit(adapter, base)
    digest(base, **options).save(tmp_path / "base.json")
    with pytest.raises(FormatError, match=next(iter(options))):
        unfit(adapter, tmp_path / "base.json")


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"target_modules": ["k_proj", "q_proj"]},
        {"target_modules": ["proj", "self_attn.v_proj"]},
        {"target_modules": r".*\.1\..*[qk]_proj"},
        {"target_modules": [*TARGETS, "lm_head"]},
        {"exclude_modules": ["0.mlp.down_proj"]},
        {"exclude_modules": ".*attn.*"},
        {"modules_to_save": ["mlp"]},
        {"layers_to_transform": 0},
        {"layers_to_transform": [1], "layers_pattern": "layers"},
        {"layers_to_transform": [1], "target_modules": [Q.removesuffix(".weight"), "v_proj"]},
    ],
    ids=str,
)
def test_the_config_targets_what_peft_adapts(tmp_path, changes):
    def layers(model):
        names = [name for name, each in model.named_modules() if isinstance(each, peft.tuners.lora.LoraLayer)]
        return {name.removeprefix("base_model.model.") for name in names}

    base = small_llama(tie_word_embeddings=False)
    model = adapted(base)
    saved(tmp_path, base, model)
    facts = on_base(tmp_path, **changes)
    wanted = layers(adapted(base, **changes))
    assert set(facts["untargeted_pairs"]) == {
        f"base_model.model.{name}.lora_B.weight" for name in layers(model) - wanted
    }
    assert set(facts["unadapted_weights"]) == {f"{name}.weight" for name in wanted - layers(model)}
    assert bool(failures(facts, None, None)) == bool(changes)
    assert diff(tmp_path / "base", tmp_path / "merged", adapter=tmp_path / "adapter").passed != bool(changes)


def test_each_module_has_its_own_rank(tmp_path):
    base = small_llama()
    saved(tmp_path, base, adapted(base, rank_pattern={"q_proj": 2}))
    assert not failures(on_base(tmp_path), None, None)
    with pytest.warns(UserWarning, match="rank"):
        facts = on_base(tmp_path, rank_pattern={"v_proj": 2})
    assert len(facts["misranked_pairs"]) == 4
    assert failures(facts, None, None)


def test_replicated_layers_are_not_called_unfit(tmp_path):
    base = small_llama()
    base.save_pretrained(tmp_path / "base")
    adapted(base, layer_replication=[[0, 2], [0, 1]]).save_pretrained(tmp_path / "adapter")
    with pytest.raises(FormatError, match="layer_replication"):
        on_base(tmp_path)
