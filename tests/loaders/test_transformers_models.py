"""Live transformers models against the checkpoints that they were loaded from."""

import re
from unittest import mock

import pytest
import torch
import transformers
from architectures import check, flipped, randomised, tiny
from safetensors.torch import load_file, save_file
from torch_support import torch_reference

from rxhash import MismatchError, diff, digest, verify
from rxhash._frameworks.torch.loaders import view

CAUSAL = (
    "llama gpt2 gpt_neox mixtral qwen3_moe deepseek_v3 gemma3 gemma4_text qwen3_next gpt_oss mamba marian"
)
VISION = "llava qwen2_vl"


def saved_and_loaded(model_type, folder):
    auto = "AutoModelForImageTextToText" if model_type in VISION.split() else "AutoModelForCausalLM"
    fresh = tiny(model_type, getattr(transformers, auto))
    fresh.save_pretrained(folder)
    return fresh, type(fresh).from_pretrained(folder)


def found(result):
    return [(finding.kind, finding.name) for finding in result.findings]


@pytest.fixture(scope="module")
def mixtral_folder(tmp_path_factory):
    saved_and_loaded("mixtral", folder := tmp_path_factory.mktemp("mixtral"))
    return folder


@pytest.fixture
def mixtral(mixtral_folder):
    return transformers.AutoModelForCausalLM.from_pretrained(mixtral_folder)


@pytest.mark.parametrize("model_type", [*CAUSAL.split(), *VISION.split()])
def test_a_healthy_model_passes_and_a_flipped_bit_does_not(model_type, tmp_path):
    fresh, loaded = saved_and_loaded(model_type, tmp_path)
    check(loaded, tmp_path)
    assert digest(fresh, as_saved=True).digest == torch_reference(
        "tree", load_file(tmp_path / "model.safetensors")
    )
    digest(tmp_path).save(manifest := tmp_path / "manifest.json")
    for model in (fresh, loaded):
        assert verify(model, against=manifest).identical
        assert verify(tmp_path, against=model).identical
        assert verify(model, against=digest(model)).identical
    assert verify(fresh, against=str(digest(tmp_path))).identical


def test_an_optional_buffer_passes_only_as_zeros(tmp_path):
    tiny("bart", transformers.AutoModel).save_pretrained(tmp_path)
    model = transformers.BartForConditionalGeneration.from_pretrained(tmp_path)
    assert "final_logits_bias" in verify(model, against=tmp_path).unchecked
    model.final_logits_bias[0, 5] = 1
    assert found(diff(tmp_path, model)) == [("unexpected", "final_logits_bias")]


def test_the_plain_digest_keeps_the_live_names(mixtral):
    assert digest(mixtral).digest == torch_reference("tree", mixtral.state_dict())


def test_a_finding_has_the_checkpoints_name(mixtral, mixtral_folder):
    with flipped(mixtral.model.layers[1].mlp.experts.gate_up_proj):
        result = diff(mixtral_folder, mixtral, values=True)
    assert found(result) == [("changed", "model.layers.1.block_sparse_moe.experts.3.w3.weight")]
    assert result.findings[0].values["differing"] == 1


def test_unstacking_experts_copies_nothing(mixtral, mixtral_folder):
    with mock.patch.object(view, "_Computed", side_effect=AssertionError):
        assert diff(mixtral_folder, mixtral).identical


@pytest.mark.parametrize(
    ("change", "kinds"),
    [
        (lambda t: t.roll(1, 0), {"swapped"}),
        (lambda t: t.roll(t.shape[1] // 2, 1), {"swapped"}),
        (lambda t: torch.cat([t, t[:1]]), {"unexpected"}),
        (lambda t: t[:-1], {"missing"}),
    ],
    ids=["experts moved", "gate and up swapped", "one more", "one fewer"],
)
def test_damage_to_stacked_experts(mixtral, mixtral_folder, change, kinds):
    stacked = mixtral.model.layers[0].mlp.experts.gate_up_proj
    stacked.data = change(stacked.data)
    assert {kind for kind, _ in found(diff(mixtral_folder, mixtral))} == kinds


def test_other_forms_of_the_checkpoint_and_of_the_model(mixtral, mixtral_folder, tmp_path):
    mixtral.save_pretrained(tmp_path, save_original_format=False, max_shard_size="50KB")
    weights = load_file(mixtral_folder / "model.safetensors")
    for against in (tmp_path, weights, iter(weights.items()), mixtral_folder / "model.safetensors"):
        assert verify(mixtral, against=against).identical
    assert verify(torch.compile(mixtral), against=mixtral_folder).identical
    assert verify(mixtral_folder, against=mixtral.float(), cast="bf16").identical


def test_options_that_are_no_longer_needed_still_work(mixtral, mixtral_folder):
    parts = [(r"\1.block_sparse_moe.experts.{}.w2.weight".format(n), None) for n in range(4)]  # noqa: UP032
    options = {"split": {r"(.*)\.mlp\.experts\.down_proj": (0, parts)}, "allow": "renamed"}
    assert verify(
        mixtral, against=mixtral_folder, exclude=["*gate_up_proj", "*.w[13].weight"], **options
    )._summary.passes
    assert verify(mixtral, against=mixtral_folder, allow=["missing", "unexpected"]).identical
    with flipped(mixtral.lm_head.weight), pytest.raises(MismatchError, match="lm_head"):
        verify(mixtral, against=mixtral_folder, exclude=["*gate_up_proj", "*.w[13].weight"], **options)


@pytest.mark.parametrize("pattern", ["*.layers.0.*", "*block_sparse_moe*", "*.w1.weight", "*moe.experts.2.*"])
def test_globs_apply_to_the_checkpoints_names(mixtral, mixtral_folder, pattern):
    for option in ("include", "exclude"):
        assert verify(mixtral, against=mixtral_folder, **{option: pattern}).identical


def test_a_head_that_the_model_lacks_is_missing(mixtral_folder):
    bare = transformers.AutoModel.from_pretrained(mixtral_folder)
    assert found(diff(mixtral_folder, bare)) == [("missing", "lm_head.weight")]


def test_a_key_mapping_is_followed(mixtral_folder, tmp_path):
    weights = load_file(mixtral_folder / "model.safetensors")
    save_file({f"net.{name}": each for name, each in weights.items()}, tmp_path / "model.safetensors")
    transformers.AutoConfig.from_pretrained(mixtral_folder).save_pretrained(tmp_path)
    model = transformers.MixtralForCausalLM.from_pretrained(tmp_path, key_mapping={r"^net\.": ""})
    check(model, tmp_path)


def test_a_tie_excuses_only_equal_content(tmp_path):
    _, model = saved_and_loaded("gpt2", tmp_path)
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    assert diff(tmp_path, model).identical
    with flipped(model.lm_head.weight):
        assert found(diff(tmp_path, model)) == [("changed", "lm_head.weight")]
    model.lm_head.weight = None
    assert found(diff(tmp_path, model)) == [("missing", "lm_head.weight")]
    assert verify(model, against=digest(model)).identical


def test_what_the_class_ignores_is_unchecked_and_nothing_else(tmp_path):
    _, model = saved_and_loaded("gpt2", tmp_path)
    weights = load_file(file := tmp_path / "model.safetensors")
    save_file(weights | {"transformer.h.0.attn.bias": torch.ones(4, 4)}, file := tmp_path / "old.safetensors")
    result = verify(model, against=file)
    assert "transformer.h.0.attn.bias" in result.unchecked
    assert "GPT2LMHeadModel ignores it" in str(result)
    model.transformer.h[0].attn.c_attn.bias = None
    assert found(diff(file, model)) == [("missing", "transformer.h.0.attn.c_attn.bias")]


def test_float32_is_excused_only_where_the_loader_keeps_it_and_only_if_exact(tmp_path):
    fresh, model = saved_and_loaded("deepseek_v3", tmp_path / "half")
    name = "model.layers.1.mlp.gate.e_score_correction_bias"
    bias = model.state_dict()[name]
    assert bias.dtype == torch.float32
    for other in (tmp_path / "half", digest(tmp_path / "half")):
        with flipped(bias):
            assert [each for _, each in found(diff(other, model)) + found(diff(model, other))] == [name] * 2
    model.model.norm.float()
    assert found(diff(tmp_path / "half", model)) == [("widened", "model.norm.weight")]
    randomised(fresh.float()).save_pretrained(tmp_path / "full")
    narrowed = type(fresh).from_pretrained(tmp_path / "full", dtype=torch.bfloat16)
    assert verify(narrowed, against=tmp_path / "full", cast="bf16").identical


def test_a_conversion_that_copies_is_computed_as_it_is_read(tmp_path):
    config = transformers.NomicBertConfig(
        vocab_size=96, hidden_size=32, intermediate_size=48, num_hidden_layers=3, num_attention_heads=4
    )
    randomised(transformers.NomicBertModel(config)).save_pretrained(tmp_path)
    assert any("Wqkv" in name for name in digest(tmp_path).tensors)
    check(transformers.NomicBertModel.from_pretrained(tmp_path), tmp_path, flips=100)


def test_without_the_internal_interfaces_it_falls_back_and_says_so(mixtral, mixtral_folder, monkeypatch):
    monkeypatch.delattr(transformers.core_model_loading, "rename_source_key")
    result = diff(mixtral_folder, mixtral)
    assert {"missing", "unexpected"} <= {kind for kind, _ in found(result)}
    assert re.search(r"can't follow the loading rules of transformers \d", str(result))
    with pytest.warns(UserWarning, match="as_saved: rxhash can't follow"):
        assert digest(mixtral, as_saved=True) == digest(mixtral)


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "loader"),
    [
        ("google-t5/t5-small", "AutoModelForSeq2SeqLM"),
        ("google-bert/bert-base-uncased", "AutoModelForPreTraining"),
    ],
)
def test_public_models(hub_model, name, loader):
    folder = hub_model(name)
    check(getattr(transformers, loader).from_pretrained(folder), folder, flips=2)
