"""The buffers that a live transformers model computes for itself, against what its folder's config gives."""

import pytest
import torch
import transformers
from architectures import check_buffers, tiny
from peft import LoraConfig, get_peft_model

from rxhash import diff, digest, verify

NAME = "model.rotary_emb.inv_freq"
ROPES = {
    "default": {},
    "dynamic": {"factor": 2.0},
    "longrope": {
        "factor": 2.0,
        "short_factor": [1.0] * 4,
        "long_factor": [3.0] * 4,
        "original_max_position_embeddings": 8,
    },
}


def llama(folder, rope="default", kind=transformers.LlamaForCausalLM):
    config = transformers.LlamaConfig(
        vocab_size=32,
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=16,
        rope_parameters={"rope_type": rope, "rope_theta": 1e4, **ROPES[rope]},
    )
    model = kind(config)
    model.save_pretrained(folder)
    return model


def found(result):
    return [(finding.kind, finding.name) for finding in result.findings]


@pytest.mark.parametrize(
    "values",
    [torch.zeros(4), torch.tensor([-1.4e20, 3e-41, torch.nan, 3e-41]), 10010.0 ** -(torch.arange(4) / 4)],
    ids=["zero", "leftover memory", "another base"],
)
def test_wrong_frequencies_fail(tmp_path, values):
    model = llama(folder := tmp_path / "model")
    digest(folder).save(manifest := tmp_path / "manifest.json")
    assert NAME not in verify(model, against=folder).unchecked
    model.model.rotary_emb.inv_freq.copy_(values)
    for pair in (folder, model), (model, folder), (manifest, model), (folder, torch.compile(model)):
        assert found(diff(*pair)) == [("buffer", NAME)]
    assert diff(folder, model, tensors_only=True).passed
    assert diff(folder, model, exclude="*.inv_freq").passed
    assert diff(folder, model, allow="buffer").passed == bool(values.isfinite().all())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_frequencies_may_be_cast_with_the_model(tmp_path, dtype):
    model = llama(tmp_path).to(dtype)
    verify(model, against=tmp_path, cast=dtype)
    model.model.rotary_emb.inv_freq[1] *= 1.01
    assert found(diff(tmp_path, model, cast=dtype)) == [("buffer", NAME)]


@pytest.mark.parametrize("rope", ["dynamic", "longrope"])
def test_a_long_input_changes_the_frequencies_rightly(tmp_path, rope):
    model = llama(tmp_path, rope)
    rotary = model.model.rotary_emb
    for length in (3, 40):
        model(torch.zeros(1, length, dtype=torch.long))
        verify(model, against=tmp_path)
    assert not rotary.inv_freq.equal(rotary.original_inv_freq)
    rotary.inv_freq[1] *= 1.01
    assert found(diff(tmp_path, model)) == [("buffer", NAME)]


def test_a_table_that_grew_is_compared_as_far_as_the_config_gives_it(tmp_path):
    model = tiny("xglm")
    model.save_pretrained(tmp_path)
    table = model.model.embed_positions
    table.make_weights(len(table.weights) + 8, table.embedding_dim, table.padding_idx)
    assert "model.embed_positions.weights" in verify(model, against=tmp_path).unchecked
    table.weights.zero_()
    assert found(diff(tmp_path, model)) == [("buffer", "model.embed_positions.weights")]


class OldStyle(transformers.LlamaForCausalLM):
    """As in code that was written for transformers 4, `_init_weights` knows nothing of these buffers."""

    def __init__(self, config):
        super().__init__(config)
        self.register_buffer("frequencies", 0.5 ** torch.arange(4), persistent=False)
        self.register_buffer("noise", torch.randn(4), persistent=False)


def test_a_buffer_that_the_loader_does_not_fill_is_computed_too_unless_it_is_random(tmp_path):
    model = llama(tmp_path, kind=OldStyle)
    state = torch.get_rng_state()
    assert check_buffers(model, tmp_path) == ["noise"]
    assert torch.get_rng_state().equal(state)
    model.frequencies.zero_()
    assert found(diff(tmp_path, model)) == [("buffer", "frequencies")]


def test_the_model_inside_a_peft_model(tmp_path):
    base = llama(tmp_path)
    adapted = get_peft_model(base, LoraConfig(target_modules=["q_proj"]))
    allow = ["renamed", "unexpected:*.lora_*"]
    verify(adapted, against=tmp_path, allow=allow)
    base.model.rotary_emb.inv_freq.zero_()
    assert not diff(tmp_path, adapted, allow=allow).passed


@pytest.mark.parametrize("model_type", ["gemma3_text", "gptj", "gpt_neo", "bert"])
def test_other_kinds_of_buffer(tmp_path, model_type):
    fresh = tiny(model_type)
    fresh.save_pretrained(tmp_path)
    for model in fresh, type(fresh).from_pretrained(tmp_path):
        assert check_buffers(model, tmp_path) == []
