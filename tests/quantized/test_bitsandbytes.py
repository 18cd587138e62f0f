"""Weights that bitsandbytes really wrote, alone and in the folders of transformers."""

import json
import shutil

import pytest
import torch
import transformers
from quantized_support import assert_fails, assert_proved, assert_real_error, passes, weight
from safetensors.torch import load_file, save_file

import rxhash

functional = pytest.importorskip("bitsandbytes.functional")

KINDS = {
    "nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
    "nested": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
    "fp4": {"load_in_4bit": True, "bnb_4bit_quant_storage": "bfloat16"},
    "int8": {"load_in_8bit": True},
}
UP = "model.layers.0.mlp.up_proj"
STATE = ".quant_state.bitsandbytes__nf4"


def load(base, kind):
    config = transformers.BitsAndBytesConfig(**KINDS[kind])
    return transformers.AutoModelForCausalLM.from_pretrained(
        base, quantization_config=config, device_map="cpu"
    )


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("bitsandbytes")
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=96, hidden_size=128, intermediate_size=288, num_hidden_layers=1, num_attention_heads=4
    )
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(root / "base")
    for kind in KINDS:
        load(root / "base", kind).save_pretrained(root / kind)
    return root


def four_bits(plain, **options):
    codes, state = functional.quantize_4bit(plain, **{"quant_type": "nf4"} | options)
    parts = {f"w.{name}": each for name, each in state.as_dict(packed=True).items()}
    return {"w": codes} | parts, functional.dequantize_4bit(codes, state)


def with_state(state, **changes):
    text = json.dumps(json.loads(bytes(state.tolist())) | changes)
    return torch.tensor(list(text.encode()), dtype=torch.uint8)


@pytest.mark.parametrize("kind", KINDS)
def test_a_folder_that_transformers_wrote_is_proved_and_healthy(folders, kind):
    assert_proved(folders / "base", folders / kind)
    assert passes(folders / "base", load(folders / "base", kind))
    assert rxhash.scan(folders / kind).healthy


@pytest.mark.parametrize("kind", ["nested", "int8"])
def test_gpt2s_transposed_layers_are_followed(kind, tmp_path):
    config = transformers.GPT2Config(
        vocab_size=96, n_embd=64, n_layer=1, n_head=2, bos_token_id=1, eos_token_id=1
    )
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path / "base")
    load(tmp_path / "base", kind).save_pretrained(tmp_path / kind)
    assert_proved(tmp_path / "base", tmp_path / kind)


def one_changed(tensor, change):
    tensor = tensor.clone()
    tensor.view(-1)[5] = change(tensor.view(-1)[5])
    return tensor


BROKEN = {
    "an absmax 0.1% off": ("nf4", ".weight.absmax", lambda x: one_changed(x, lambda a: a * 1.001)),
    "stale absmax": ("nf4", ".weight.absmax", lambda x: x.roll(1)),
    "negative absmax": ("nf4", ".weight.absmax", torch.neg),
    "NaN absmax": ("nf4", ".weight.absmax", lambda x: one_changed(x, lambda a: torch.nan)),
    "exchanged nibbles": ("nf4", ".weight", lambda x: x << 4 | x >> 4),
    "one code": ("nf4", ".weight", lambda x: one_changed(x, lambda a: a ^ 2)),
    "code book": ("nf4", ".weight.quant_map", lambda x: one_changed(x, lambda a: a * 1.01)),
    "block size": ("nf4", f".weight{STATE}", lambda x: with_state(x, blocksize=128)),
    "shape": ("nf4", f".weight{STATE}", lambda x: with_state(x, shape=[128, 288])),
    "type": ("nf4", f".weight{STATE}", lambda x: with_state(x, quant_type="fp4")),
    "half a state": ("nf4", f".weight{STATE}", lambda x: x[:20]),
    "one nested code": ("nested", ".weight.absmax", lambda x: one_changed(x, lambda a: a ^ 4)),
    "nested absmax": ("nested", ".weight.nested_absmax", lambda x: x * 1.05),
    "nested book": ("nested", ".weight.nested_quant_map", lambda x: x * 0.9),
    "offset": ("nested", f".weight{STATE}", lambda x: with_state(x, nested_offset=0.0)),
    "nested nibbles": ("nested", ".weight", lambda x: x << 4 | x >> 4),
    "a row's scale": ("int8", ".SCB", lambda x: one_changed(x, lambda a: a * 1.002)),
    "one byte": ("int8", ".weight", lambda x: one_changed(x, lambda a: a ^ 2)),
    "tiles": ("int8", ".weight_format", lambda x: x + 2),
}


@pytest.mark.parametrize("fault", [*BROKEN, *KINDS])
def test_a_broken_folder_fails_at_its_layer(folders, fault, tmp_path):
    """A kind alone stands for another layer's codes."""
    kind, ending, change = BROKEN.get(fault, (fault, ".weight", None))
    file = shutil.copytree(folders / kind, tmp_path / "broken") / "model.safetensors"
    weights = {name: each.clone() for name, each in load_file(file).items()}
    other = weights["model.layers.0.mlp.gate_proj.weight"].clone()
    weights[UP + ending] = change(weights[UP + ending]) if change else other
    save_file(weights, file, {"format": "pt"})
    assert_fails(folders / "base", file.parent)
    unproved = [each.name for each in rxhash.diff(folders / "base", file.parent).findings if not each.cause]
    assert f"{UP}.weight" in unproved
    assert all(name.startswith(UP) for name in unproved)


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize("kind", ["nf4", "fp4"])
@pytest.mark.parametrize(("shape", "block"), [((300, 256), 64), ((90, 200), 128), ((37, 21), 64)])
def test_blocks_may_cross_rows_and_be_cut_short_or_dead(shape, block, kind, is_nested):
    plain = weight(*shape, dtype=torch.float32)
    plain[8:16] = 0
    plain[16:24] *= 1e-6
    plain[30, 3] = 5
    made, decoded = four_bits(plain, blocksize=block, quant_type=kind, compress_statistics=is_nested)
    assert_proved({"w": plain}, made)
    assert_real_error({"w": plain}, made, "w", decoded)
    plain[-1, -1] += 1
    assert_fails({"w": plain}, made)


def test_nested_scales_that_have_lost_their_precision_fail():
    """Each is the nearest code under its own scale, which is so large that all decode as the offset."""
    plain = weight(64, 256)
    made, _ = four_bits(plain, compress_statistics=True)
    made["w.absmax"].fill_(127)
    made["w.nested_absmax"].fill_(1e6)
    assert_fails({"w": plain}, made)


def test_two_forms_of_one_weight_agree_and_those_of_two_weights_do_not():
    plain = weight(64, 256)
    nested, _ = four_bits(plain, compress_statistics=True)
    assert passes(four_bits(plain)[0], nested)
    assert_fails(four_bits(weight(64, 256, seed=1))[0], nested)


@pytest.mark.parametrize("skipped", [[], ["vision_tower"], ["lm_head", "model.layers.0"]])
def test_a_list_of_skipped_layers_must_fit_the_weights(folders, skipped, tmp_path):
    folder = shutil.copytree(folders / "nf4", tmp_path / "copy")
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"]["llm_int8_skip_modules"] = skipped
    (folder / "config.json").write_text(json.dumps(config))
    assert [each.name for each in rxhash.scan(folder).problems] == ["config.json/quantization_config"]
