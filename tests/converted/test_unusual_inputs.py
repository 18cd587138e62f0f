"""Conversions with edited settings, and options that do not suit a conversion."""

import json

import gguf
import numpy as np
import pytest
import transformers
from gguf_editing import VECTORS, Editable, failures, pair, with_config, with_keys
from safetensors.torch import load_file

import rxhash


@pytest.mark.parametrize(
    ("name", "key", "wrong", "harmless"),
    [
        ("llama-bf16", "llama.attention.causal", False, True),
        ("llama-bf16", "llama.rope.scaling.attn_factor", 2.0, 1.0),
        ("llama-bf16", "llama.expert_count", 4, 0),
        ("gemma3-bf16", "gemma3.final_logit_softcapping", 5.0, 0.0),
        ("gemma3-bf16", "gemma3.attention.sliding_window_pattern", 1, 6),
        ("gemma2-f32", "gemma2.attention.sliding_window_pattern", [False], [True]),
    ],
)
def test_a_file_may_not_switch_on_what_the_model_lacks(name, key, wrong, harmless, tmp_path):
    model, file = pair(name)
    assert failures(rxhash.diff(model, with_keys(file, tmp_path, {key: wrong}))).keys() == {key}
    assert key not in rxhash.verify(with_keys(file, tmp_path, {key: harmless}), against=model).unchecked


@pytest.mark.parametrize("name", ["llama-bf16", "mixtral-bf16", "qwen3-q8_0", "gemma2-f32", "gemma3-bf16"])
def test_a_config_without_a_rope_base_has_that_of_transformers(name, tmp_path):
    model, file = pair(name)
    folder = with_config(model, tmp_path / "model", rope_parameters=None)
    rope = transformers.AutoConfig.from_pretrained(folder).rope_parameters
    base = rope.get("full_attention", rope)["rope_theta"]
    key = Editable(file).keys["general.architecture"] + ".rope.freq_base"
    assert not failures(rxhash.diff(folder, with_keys(file, tmp_path, {key: float(base)})))
    assert failures(rxhash.diff(folder, with_keys(file, tmp_path, {key: 5e5}))).keys() == {key}


@pytest.mark.parametrize(("period", "differs"), [(6, False), (4, True)])
def test_a_long_list_of_layer_types_is_compared(period, differs, tmp_path):
    model, file = pair("gemma3-bf16")
    types = transformers.Gemma3TextConfig(num_hidden_layers=62, sliding_window_pattern=period).layer_types
    folder = with_config(model, tmp_path / "model", num_hidden_layers=62, layer_types=types)
    assert ("gemma3.attention.sliding_window_pattern" in failures(rxhash.diff(folder, file))) == differs


def test_a_gemma_without_sliding_layers_needs_no_window(tmp_path):
    model, file = pair("gemma3-bf16")
    folder = with_config(model, tmp_path / "model", layer_types=None, sliding_window_pattern=1)
    rxhash.verify(with_keys(file, tmp_path, {"gemma3.attention.sliding_window": None}), against=folder)
    assert failures(rxhash.diff(folder, file)).keys() == {"gemma3.attention.sliding_window_pattern"}


def test_dynamic_rope_scaling_is_only_named(tmp_path):
    model, file = pair("llama-bf16")
    rope = {"rope_type": "dynamic", "factor": 4, "rope_theta": 1e4}
    folder = with_config(model, tmp_path / "model", rope_parameters=rope)
    assert "llama.rope.scaling" in rxhash.verify(file, against=folder).unchecked
    assert failures(rxhash.diff(folder, with_keys(file, tmp_path, {"llama.rope.scaling.factor": 4.0})))


def test_a_number_stored_as_text_is_called_text(tmp_path):
    model, file = pair("llama-bf16")
    result = rxhash.diff(model, with_keys(file, tmp_path, {"llama.block_count": "2"}))
    assert "2 in the config, the text '2' in the GGUF file" in str(result)


def test_a_broken_config_is_not_taken_for_none(tmp_path):
    model, file = pair("llama-bf16")
    folder = with_config(model, tmp_path / "model")
    (folder / "config.json").write_text(json.dumps({"rope_theta": 5})[:-1])
    with pytest.raises(rxhash.FormatError, match="can't be read as JSON"):
        rxhash.diff(folder, file)
    rxhash.verify(file, against=folder / "model.safetensors")


def test_a_wrong_or_absent_head_is_named(tmp_path):
    model, file = pair("qwen2-f16")
    untied = with_config(model, tmp_path / "model", tie_word_embeddings=False)
    assert "output.weight" in rxhash.diff(untied, file).unchecked
    edited = Editable(file)
    edited.tensors["output.weight"] = -edited.tensors["token_embd.weight"]
    assert "as the tied head output.weight" in str(rxhash.diff(model, edited.save(tmp_path / "a.gguf")))


def test_a_rounding_on_the_way_is_named(tmp_path):
    model, file = pair("llama3-bf16")
    edited, name = Editable(file), "token_embd.weight"
    edited.tensors[name] = gguf.dequantize(edited.tensors[name], edited.types.pop(name)).astype(np.float32)
    (detail,) = failures(rxhash.diff(model, edited.save(tmp_path / "a.gguf"))).values()
    assert "rounded to bf16 on the way" in detail


def test_options_that_do_not_suit_a_conversion_are_explained():
    model, file = pair("llama3-bf16")
    with pytest.raises(rxhash.FormatError, match="so that some tensors remain"):
        rxhash.diff(model, file, exclude="*")
    assert "without --cast" in str(rxhash.diff(model, file, cast="bf16"))
    assert "leave out --whole" in str(rxhash.diff(model, file, whole=True))


def test_a_later_part_points_to_the_first():
    with pytest.warns(Warning, match="part 2 of 4"):
        result = rxhash.diff(VECTORS / "mixtral", VECTORS / "mixtral-split-00002-of-00004.gguf")
    assert "give the first one" in str(result)


def test_the_model_can_be_renamed_as_the_actual_side():
    model, file = pair("llama-bf16")
    weights = {f"_orig_mod.{name}": each for name, each in load_file(model / "model.safetensors").items()}
    assert rxhash.verify(weights, against=file, rename={r"^_orig_mod\.": ""}).to_dict()["compared"] == 21


def test_llama_cpp_caps_gemma_2_where_the_file_does_not_say(tmp_path):
    (model, file), key = pair("gemma2-f32"), "gemma2.attn_logit_softcapping"
    silent = with_keys(file, tmp_path, {key: None})
    rxhash.verify(silent, against=model)
    uncapped = with_config(model, tmp_path / "model", attn_logit_softcapping=None)
    assert failures(rxhash.diff(uncapped, silent)).keys() == {key}
