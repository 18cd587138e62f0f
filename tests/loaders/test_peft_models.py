"""Live PEFT models against their adapters' folders."""

import copy
import json

import pytest
import torch
from architectures import flipped, randomised, tiny
from peft import (
    AdaLoraConfig,
    IA3Config,
    LoHaConfig,
    LoKrConfig,
    LoraConfig,
    PeftModel,
    PromptTuningConfig,
    get_peft_model,
)
from safetensors.torch import load_file
from torch_support import small_llama, torch_reference
from transformers import MixtralConfig, MixtralForCausalLM

from rxhash import MismatchError, diff, digest, lora, verify

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def lora_config(**settings):
    return LoraConfig(**{"r": 4, "lora_alpha": 8, "target_modules": ["q_proj", "v_proj"]} | settings)


def trained_and_loaded(config, folder, base=None):
    base = base or small_llama().to(torch.bfloat16)
    trained = randomised(get_peft_model(copy.deepcopy(base), config, autocast_adapter_dtype=False))
    trained.save_pretrained(folder)
    return trained, PeftModel.from_pretrained(base, folder, adapter_name="served")


def found(result):
    return [(finding.kind, finding.name) for finding in result.findings]


@pytest.fixture
def model(tmp_path):
    return trained_and_loaded(lora_config(), tmp_path)[1]


CONFIGS = {
    "LoRA": lora_config(),
    "DoRA": lora_config(use_dora=True),
    "rsLoRA with patterns": lora_config(
        use_rslora=True, rank_pattern={"q_proj": 2}, alpha_pattern={"0.self_attn.v_proj": 3}
    ),
    "a saved head": lora_config(modules_to_save=["lm_head"]),
    "an embedding": lora_config(target_modules=["embed_tokens", "q_proj"]),
    "experts": lora_config(target_parameters=["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]),
    "IA3": IA3Config(target_modules=["k_proj", "down_proj"], feedforward_modules=["down_proj"]),
}


@pytest.mark.parametrize("kind", CONFIGS)
def test_an_adapter_passes_and_a_flipped_bit_does_not(kind, tmp_path):
    base = tiny("qwen3_moe") if kind == "experts" else None
    trained, loaded = trained_and_loaded(CONFIGS[kind], tmp_path, base)
    saved = load_file(tmp_path / "adapter_model.safetensors")
    assert digest(trained, as_saved=True).digest == torch_reference("tree", saved)
    for model in (trained, loaded):
        for other in (tmp_path, digest(tmp_path), tmp_path / "adapter_model.safetensors"):
            assert verify(model, against=other).identical
        result = verify(tmp_path, against=model)
        assert "base_model.model.model.norm.weight" in result.unchecked
        assert "differs" not in str(result)
    for name, tensor in loaded.state_dict().items():
        if "served" in name and ".layers.1." not in name:
            with flipped(tensor), pytest.raises(MismatchError):
                verify(loaded, against=tmp_path)


def test_a_soft_prompt(tmp_path):
    config = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    _, model = trained_and_loaded(config, tmp_path, small_llama())
    assert verify(model, against=tmp_path).identical
    with model.disable_adapter():
        assert found(diff(tmp_path, model)) == [("extra", "disable_adapters")]
        disabled = digest(model, whole=True)
    assert disabled != digest(model, whole=True)
    with flipped(model.prompt_encoder["served"].embedding.weight):
        assert found(diff(tmp_path, model)) == [("changed", "prompt_embeddings")]


def test_an_adapter_that_transformers_loaded_by_itself(model, tmp_path):
    plain = small_llama()
    plain.load_adapter(str(tmp_path))
    assert verify(plain, against=tmp_path).identical
    plain.disable_adapters()
    assert found(diff(tmp_path, plain)) == [("extra", "disable_adapters")]


def test_a_disabled_or_merged_adapter_is_reported(model, tmp_path):
    with model.disable_adapter():
        assert found(diff(tmp_path, model)) == [("extra", "disable_adapters")]
        with pytest.raises(MismatchError, match="is disabled"):
            verify(model, against=tmp_path, include="*lora_*", allow=["renamed", "widened"])
        assert "is disabled in 4 of 4 layers" in lora.inspect(model).to_dict()["why_not_trained"][0]
    model.merge_adapter()
    assert found(diff(tmp_path, model)) == [("extra", "merged_adapters")]
    assert not verify(model, against=tmp_path, allow="extra:merged_adapters").identical


def test_another_scale_is_reported(model, tmp_path):
    layer = model.base_model.model.model.layers[1].self_attn.q_proj
    layer.set_scale("served", 0.5)
    (finding,) = diff(tmp_path, model).findings
    assert finding.name.endswith("layers.1.self_attn.q_proj.scaling")
    assert "by 1, and its config gives 2" in finding.detail
    layer.set_scale("served", 1)
    config = tmp_path / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"lora_alpha": 16}))
    for other in (tmp_path, digest(tmp_path)):
        assert found(diff(other, model)) == [("extra", "adapter_config.json/lora_alpha")]


@pytest.mark.parametrize("config", [LoKrConfig(alpha=4), LoHaConfig(alpha=4), AdaLoraConfig(total_step=9)])
def test_the_scale_of_other_kinds(config, tmp_path):
    config.target_modules = {"q_proj"}
    model, _ = trained_and_loaded(config, tmp_path)
    assert verify(model, against=tmp_path).identical
    model.base_model.model.model.layers[0].self_attn.q_proj.scale_layer(0)
    assert [name.rpartition(".")[2] for _, name in found(diff(tmp_path, model))] == ["scaling"]


def test_a_bare_digest_and_the_base(tmp_path):
    small_llama().save_pretrained(tmp_path / "base")
    model = get_peft_model(small_llama(), lora_config())
    verify(model, against=tmp_path / "base", allow=["renamed", "unexpected:*.lora_*"])
    model.save_pretrained(folder := tmp_path / "adapter")
    assert "base_model.model.lm_head.weight" in verify(model, against=str(digest(folder))).unchecked
    with model.disable_adapter(), pytest.raises(MismatchError, match="is disabled"):
        verify(model, against=str(digest(folder)))
    model.merge_and_unload()
    assert "as after merge_and_unload" in str(diff(folder, model))


def test_with_two_adapters_the_one_in_use_must_be_the_folders(model, tmp_path):
    model.add_adapter("other", lora_config())
    assert verify(model, against=tmp_path).identical
    model.set_adapter("other")
    assert found(diff(tmp_path, model)) == [("extra", "active_adapters")]
    model.base_model.set_adapter(["served", "other"])
    assert found(diff(tmp_path, model)) == [("extra", "active_adapters")]


def test_inspect_takes_a_live_model(tmp_path):
    fresh = get_peft_model(small_llama(), lora_config())
    assert lora.inspect(fresh).to_dict()["fresh"]
    trained, _ = trained_and_loaded(lora_config(), tmp_path)
    live, stored = lora.inspect(trained).to_dict(), lora.inspect(tmp_path).to_dict()
    assert live == stored | {"files": {}}
    assert live["trained"]
    with pytest.raises(TypeError, match="no PEFT adapter"):
        lora.inspect(small_llama())


def test_the_base_of_an_adapter_whose_experts_the_loader_stacks(tmp_path):
    sizes = {"vocab_size": 96, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    config = MixtralConfig(**sizes, num_attention_heads=8)
    MixtralForCausalLM(config).save_pretrained(tmp_path)
    base = MixtralForCausalLM.from_pretrained(tmp_path)
    model = get_peft_model(base, LoraConfig(r=4, target_modules=["q_proj"]))
    allow = ["renamed", "unexpected:*.lora_*"]
    assert verify(model, against=tmp_path, allow=allow).to_dict()["compared"] == 65
    with torch.no_grad():
        base.model.layers[1].mlp.experts.down_proj[5] = 0
        base.model.layers[0].self_attn.q_proj.base_layer.weight[0, 0] += 1
    with pytest.raises(MismatchError) as caught:
        verify(model, against=tmp_path, allow=allow)
    assert [each.name for each in caught.value.diff.findings if each.kind != "unexpected"] == [
        "model.layers.1.block_sparse_moe.experts.5.w2.weight",
        "model.layers.0.self_attn.q_proj.weight",
    ]
