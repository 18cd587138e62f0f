"""A model against what llama.cpp's converter made of it."""

import shutil
import subprocess
import sys

import gguf
import numpy as np
import pytest
import transformers
from gguf_editing import CONVERSIONS, VECTORS, Editable, failures, pair, with_config
from safetensors.torch import load_file, save_file

import rxhash

Q, K = (f"model.layers.0.self_attn.{each}_proj.weight" for each in "qk")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "edited.gguf"


def interleaved(rows, heads):
    order = np.arange(len(rows)).reshape(heads, 2, -1).swapaxes(1, 2).ravel()
    return rows[order], rows[np.argsort(order)]


@pytest.mark.parametrize("name", CONVERSIONS)
def test_a_conversion_passes_from_either_side(name):
    model, file = pair(name)
    # Most of these folders come without their tokenizer, which the actual side may not lack.
    lacks_tokenizer = not (model / "tokenizer.model").exists()
    assert rxhash.diff(file, model).passed != lacks_tokenizer
    backward = rxhash.verify(model, against=file, values=True, allow=["setting:tokenizer"] * lacks_tokenizer)
    for result in (rxhash.verify(file, against=model), backward):
        assert {each.cause for each in result.findings if each.name != "tokenizer"} == {"converted"}
        assert len(str(result).splitlines()) <= 20
        named = {each for finding in result.findings for each in (finding.name, finding.other)}
        assert named >= rxhash.digest(file).tensors.keys()
        assert named | set(result.unchecked) >= rxhash.digest(model).tensors.keys()


@pytest.mark.parametrize("name", CONVERSIONS)
def test_one_flipped_bit_in_any_tensor_is_not_converted(name, out):
    model, file = pair(name)
    edited = Editable(file)
    for data in edited.tensors.values():
        data.reshape(-1).view(np.uint8)[-1] ^= 4
    result = rxhash.diff(model, edited.save(out))
    failed = {each.other or each.name for each in result.findings if not each.cause}
    assert failed == edited.tensors.keys()


@pytest.mark.parametrize("name", ["llama3-bf16", "mixtral-bf16", "qwen2moe-bf16", "gemma2-f32"])
def test_a_loaded_model(name):
    folder, file = pair(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    assert "config.json" not in rxhash.verify(file, against=model).unchecked
    model.config.rms_norm_eps = 0.5
    next(model.parameters()).data[0, 0] += 1
    failed = failures(rxhash.diff(model, file))
    assert "model.embed_tokens.weight" in failed
    assert any(each.endswith("layer_norm_rms_epsilon") for each in failed)


@pytest.mark.parametrize("name", ["llama-bf16", "llama-q8_0"])
def test_a_missing_and_a_doubled_permutation_are_named(name, out):
    model, file = pair(name)
    edited = Editable(file)
    edited.tensors["blk.0.attn_q.weight"] = interleaved(edited.tensors["blk.0.attn_q.weight"], 4)[1]
    edited.tensors["blk.0.attn_k.weight"] = interleaved(edited.tensors["blk.0.attn_k.weight"], 2)[0]
    failed = failures(rxhash.diff(model, edited.save(out)))
    assert failed.keys() == {Q, K}
    assert "permutation of its rows is missing" in failed[Q]
    assert "applied twice" in failed[K]


def test_gemma_needs_its_one_and_no_permutation(out):
    model, file = pair("gemma2-f32")
    edited = Editable(file)
    edited.tensors["output_norm.weight"] -= 1
    edited.tensors["blk.0.attn_q.weight"] = interleaved(edited.tensors["blk.0.attn_q.weight"], 2)[0]
    failed = failures(rxhash.diff(model, edited.save(out)))
    assert "was not added" in failed["model.norm.weight"]
    assert "wrong here" in failed[Q]


def test_swapped_experts_are_named(out):
    model, file = pair("mixtral-bf16")
    edited = Editable(file)
    edited.tensors["blk.0.ffn_up_exps.weight"] = edited.tensors["blk.0.ffn_up_exps.weight"][[0, 2, 1]]
    assert failures(rxhash.diff(model, edited.save(out))).keys() == {
        f"model.layers.0.block_sparse_moe.experts.{at}.w3.weight" for at in (1, 2)
    }


@pytest.mark.parametrize("name", ["llama3-bf16", "qwen3moe-bf16", "llama-bf16"])
def test_no_tensor_of_either_side_can_go_missing(name, out, tmp_path):
    model, file = pair(name)
    edited = Editable(file)
    for dropped in list(edited.tensors):
        data = edited.tensors.pop(dropped)
        assert failures(rxhash.diff(model, edited.save(out))), dropped
        edited.tensors[dropped] = data
    weights, folder = load_file(model / "model.safetensors"), with_config(model, tmp_path / "model")
    for dropped in weights:
        save_file(
            {key: each for key, each in weights.items() if key != dropped}, folder / "model.safetensors"
        )
        assert failures(rxhash.diff(folder, file)), dropped
    save_file(weights | {"score.weight": weights["model.norm.weight"].clone()}, folder / "model.safetensors")
    assert failures(rxhash.diff(folder, file)).keys() == {"score.weight"}


def test_a_tied_head_may_be_stored_on_either_side(out):
    model, file = pair("qwen2-f16")
    weights = load_file(model / "model.safetensors")
    head = weights["model.embed_tokens.weight"].clone()
    assert "config.json" in rxhash.verify(file, against=weights | {"lm_head.weight": head}).unchecked
    assert failures(rxhash.diff(weights | {"lm_head.weight": -head}, file)).keys() == {"lm_head.weight"}
    edited = Editable(file)
    edited.tensors["output.weight"] = edited.tensors["token_embd.weight"].copy()
    rxhash.verify(edited.save(out), against=model)
    edited.tensors["output.weight"][3] = 0
    assert failures(rxhash.diff(model, edited.save(out)))


def test_an_embedding_may_lose_only_rows_beyond_the_vocabulary(out):
    model, file = pair("gemma3-vision-bf16")
    assert "language_model.model.embed_tokens.weight[32:]" in rxhash.diff(model, file).unchecked
    edited = Editable(file)
    edited.tensors["token_embd.weight"] = edited.tensors["token_embd.weight"][:30]
    edited.keys["tokenizer.ggml.tokens"] = edited.keys["tokenizer.ggml.tokens"][:30]
    (detail,) = failures(rxhash.diff(model, edited.save(out))).values()
    assert "has the shape [30, 16]" in detail


@pytest.mark.parametrize(
    ("name", "changes", "key"),
    [
        ("llama-bf16", {"rms_norm_eps": 1e-5}, "llama.attention.layer_norm_rms_epsilon"),
        ("llama-bf16", {"num_hidden_layers": 3}, "llama.block_count"),
        ("llama-bf16", {"num_attention_heads": 2}, "llama.attention.head_count"),
        ("llama-bf16", {"rope_parameters": None, "rope_theta": 5e5}, "llama.rope.freq_base"),
        ("llama-bf16", {"rope_scaling": {"type": "linear", "factor": 2}}, "llama.rope.scaling.factor"),
        ("llama-bf16", {"model_type": "granite"}, "general.architecture"),
        ("llama3-bf16", {"rope_parameters": {"rope_theta": 5e5}}, "rope_freqs.weight"),
        ("qwen2-f16", {"rope_parameters": {"rope_theta": 1e6}}, "qwen2.rope.scaling.type"),
        ("mixtral-bf16", {"num_experts_per_tok": 1}, "llama.expert_used_count"),
        ("gemma-f16", {"rope_parameters": {"rope_theta": 1e6}}, "gemma.rope.freq_base"),
        ("gemma2-f32", {"attn_logit_softcapping": 5}, "gemma2.attn_logit_softcapping"),
        ("gemma3-bf16", {"sliding_window": 8}, "gemma3.attention.sliding_window"),
    ],
)
def test_a_setting_that_differs_fails(name, changes, key, tmp_path):
    model, file = pair(name)
    with pytest.raises(rxhash.MismatchError) as caught:
        rxhash.verify(file, against=with_config(model, tmp_path / "model", **changes))
    assert key in caught.value.names


def test_another_context_length_is_only_named(tmp_path):
    model, file = pair("llama-bf16")
    result = rxhash.verify(file, against=with_config(model, tmp_path / "m", max_position_embeddings=9))
    assert "llama.context_length: 9 in the config, 64 in the GGUF file" in str(result)


@pytest.mark.parametrize("value", [0, -1, 3, "many", [1, 2], 1.5])
def test_a_senseless_head_count_fails(value, out):
    model, file = pair("llama-bf16")
    edited = Editable(file)
    edited.keys["llama.attention.head_count"] = value
    assert Q in failures(rxhash.diff(model / "model.safetensors", edited.save(out)))


def test_an_unknown_architecture_is_said_to_be_unknown(out):
    model, file = pair("llama-bf16")
    edited = Editable(file)
    edited.keys["general.architecture"] = "olmo"
    with pytest.raises(rxhash.MismatchError, match="architecture, 'olmo', is unknown"):
        rxhash.verify(edited.save(out), against=model)


def test_patterns_may_use_the_names_of_either_side(out):
    model, file = pair("llama-bf16")
    edited = Editable(file)
    edited.tensors["blk.1.ffn_up.weight"][0] = 0
    edited.save(out)
    for good, bad in (("blk.0.*", "blk.1.*"), ("model.layers.0.*", "model.layers.1.*")):
        assert rxhash.verify(out, against=model, include=good).to_dict()["compared"] == 9
        assert rxhash.verify(out, against=model, exclude=bad).to_dict()["compared"] == 12
        for options in ({"include": bad}, {"exclude": good}):
            assert failures(rxhash.diff(model, out, **options)).keys() == {
                "model.layers.1.mlp.up_proj.weight"
            }


def test_values_are_measured_in_the_layout_of_the_gguf_file(out):
    model, file = pair("gemma2-f32")
    edited = Editable(file)
    edited.tensors["blk.0.ffn_up.weight"][2, 5] += 1
    (values,) = (
        each.values for each in rxhash.diff(model, edited.save(out), values=True).findings if each.values
    )
    assert (values["differing"], values["index"], values["max_abs"]) == (1, [2, 5], pytest.approx(1))


def test_digests_alone_are_refused():
    model, file = pair("llama-bf16")
    for sides in ((rxhash.digest(model), file), (model, rxhash.digest(file))):
        with pytest.raises(rxhash.FormatError, match="needs the values of both models"):
            rxhash.diff(*sides)
    command = [sys.executable, "-m", "rxhash", "diff", model, "-"]
    done = subprocess.run(command, input=file.read_bytes(), capture_output=True, check=False)
    assert (done.returncode, b"needs the values of both models" in done.stderr) == (2, True)
    assert rxhash.diff(rxhash.digest(file), file).identical


def test_the_extra_is_named_if_it_is_absent(monkeypatch):
    model, file = pair("llama-q8_0")
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(rxhash.FormatError, match=r"rxhash\[gguf\]"):
        rxhash.diff(model, file)
    assert "rxhash[gguf]" in str(rxhash.diff(VECTORS / "llama-bf16.gguf", file))


@pytest.mark.skipif(not shutil.which("llama-quantize"), reason="needs llama.cpp")
@pytest.mark.parametrize("kind", ["Q4_0", "Q4_K_M", "IQ4_NL"])
def test_what_llama_quantize_makes_is_quantized(kind, out):
    model, file = pair("llama-bf16")
    subprocess.run(["llama-quantize", file, out, kind, "1"], check=True, capture_output=True)
    for original in (model, file):
        with pytest.raises(rxhash.MismatchError, match="--allow quantized"):
            rxhash.verify(out, against=original)
        rxhash.verify(out, against=original, allow="quantized")
        rxhash.verify(original, against=out, allow="quantized")
    edited = Editable(out)
    edited.tensors["blk.0.attn_q.weight"] = interleaved(edited.tensors["blk.0.attn_q.weight"], 4)[1]
    assert "is missing" in failures(rxhash.diff(model, edited.save(out.with_name("flat.gguf"))))[Q]


def test_the_file_that_was_quantised_may_have_rounded_the_model(out):
    model, file = pair("llama3-bf16")
    edited, name, kind = Editable(file), "blk.0.attn_q.weight", gguf.GGMLQuantizationType.Q8_0
    rounded = gguf.dequantize(edited.tensors[name], edited.types[name])
    edited.tensors[name], edited.types[name] = gguf.quantize(rounded, kind), kind
    result = rxhash.verify(edited.save(out), against=model, allow="quantized")
    assert [each.name for each in result.findings if each.cause == "quantized"] == [Q]


def test_a_whole_comparison_follows_no_conversion():
    result = rxhash.diff(*pair("llama-bf16"), whole=True)
    assert {each.cause for each in result.findings} == {None}
