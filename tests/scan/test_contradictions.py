"""A release that contradicts itself is a problem for `scan`, and fails the check of a conversion."""

import json
import shutil
import subprocess
import sys

import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

import rxhash

HEAD = "lm_head.weight"
EMBEDDING = "model.embed_tokens.weight"
UP = "model.layers.0.mlp.up_proj.weight"
TIE = "config.json/tie_word_embeddings"
QUANTIZATION = "config.json/quantization_config"
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'a' * 64}\nsize 2104556\n"
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128], "modules_to_not_convert": ["lm_head"]}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=64, hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=4
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    vocabulary = {word: number for number, word in enumerate(["<unk>", "<s>", "</s>", *map(str, range(70))])}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>").save_pretrained(folder)
    return folder


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "release")


def update(folder, name="config.json", **values):
    (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | values))


def rewrite(folder, change):
    weights = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    change(weights)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def to_fp8(folder, keep=(), **description):
    def change(weights):
        for name in [name for name in weights if name.endswith("proj.weight") and name not in keep]:
            scale = weights[name].abs().max().view(1, 1) / 448
            weights[name] = (weights[name] / scale).to(torch.float8_e4m3fn)
            weights[f"{name}_scale_inv"] = scale

    rewrite(folder, change)
    update(folder, quantization_config=FP8 | description)


def problems(folder, **options):
    return {each.name for each in rxhash.scan(folder, **options).problems if each.kind == "setting"}


def halve(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


FLAWS = {
    "pointer": ("tokenizer.json", lambda f: (f / "tokenizer.json").write_text(POINTER)),
    "pointer to a protobuf": ("tokenizer.model", lambda f: (f / "tokenizer.model").write_text(POINTER)),
    "half a protobuf": ("tokenizer.model", lambda f: (f / "tokenizer.model").write_bytes(b"\n\x0e\n\x05<u")),
    "half a config": ("config.json", lambda f: halve(f / "config.json")),
    "a list": ("generation_config.json", lambda f: (f / "generation_config.json").write_text("[]")),
    "no model in the tokenizer": ("tokenizer.json", lambda f: update(f, "tokenizer.json", model={})),
    "unequal tie": (TIE, lambda f: update(f, tie_word_embeddings=True)),
    "T5's tie": (
        TIE,
        lambda f: update(f, model_type="t5", tie_word_embeddings=True, transformers_version="4.57"),
    ),
    "no head": (TIE, lambda f: rewrite(f, lambda weights: weights.pop(HEAD))),
    "end id": ("config.json/eos_token_id", lambda f: update(f, eos_token_id=[2, 64])),
    "added pad token": ("tokenizer/pad_token", lambda f: update(f, "tokenizer_config.json", pad_token="69")),
}


@pytest.mark.parametrize("flaw", FLAWS)
def test_a_flaw_fails_a_scan_and_a_conversion_but_not_a_copy(folder, flaw):
    name, damage = FLAWS[flaw]
    damage(folder)
    assert problems(folder) == {name}
    copy = shutil.copytree(folder, folder.parent / "copy")
    assert rxhash.diff(folder, copy).passed
    rewrite(copy, lambda weights: weights.update({UP: weights[UP].bfloat16()}))
    result = rxhash.diff(folder, copy, allow="rounded")
    assert not result.passed
    assert [each.name for each in result.findings if each.kind == "setting"] == [name]
    assert rxhash.diff(folder, copy, allow="rounded", tensors_only=True).passed
    assert rxhash.diff(folder, copy, allow=["rounded", f"setting:{name}"]).passed


def test_a_cast_and_a_manifest_of_it_are_conversions(folder):
    update(folder, tie_word_embeddings=True)
    cast = shutil.copytree(folder, folder.parent / "cast")
    rewrite(cast, lambda weights: weights.update({name: each.half() for name, each in weights.items()}))
    for actual in cast, rxhash.digest(cast):
        assert [each.name for each in rxhash.diff(folder, actual, cast="f16").findings] == [TIE]


def stored_twice(folder):
    rewrite(folder, lambda weights: weights.update({HEAD: weights[EMBEDDING].double()}))
    update(folder, tie_word_embeddings=True)


def without_head(folder, **config):
    rewrite(folder, lambda weights: weights.pop(HEAD))
    update(folder, **config)


HARMLESS = {
    "as it is": lambda f: None,
    "no padding": lambda f: update(f, pad_token_id=-1),
    "tied": lambda f: without_head(f, tie_word_embeddings=True),
    "stored twice": stored_twice,
    "classifier": lambda f: without_head(f, architectures=["LlamaForSequenceClassification"]),
    "T5 as transformers saves it": lambda f: update(f, model_type="t5", tie_word_embeddings=True),
    "repeated key": lambda f: (f / "generation_config.json").write_text('{"top_k": 1, "top_k": 1}'),
    "odd values": lambda f: update(
        f, model_type="new", architectures=3, text_config=[], eos_token_id={}, quantization_config=1
    ),
    "fp8": to_fp8,
    "listed layer": lambda f: to_fp8(f, [UP], modules_to_not_convert=["model.layers.0.mlp.up_proj"]),
    "slow pattern": lambda f: to_fp8(f, [UP], modules_to_not_convert=["(.*)*(.*)*(.*)*x"]),
}


@pytest.mark.parametrize("change", HARMLESS)
def test_a_healthy_release_gets_no_remark(folder, change):
    HARMLESS[change](folder)
    report = rxhash.scan(folder).to_dict()
    assert report["problems"] == report["notes"] == []


def test_a_head_that_a_filter_left_out_is_not_lost(folder):
    assert not problems(folder, exclude="lm_head.*")


def undescribed(folder):
    to_fp8(folder)
    update(folder, quantization_config=None)


MISDESCRIBED = {
    "no description": undescribed,
    "a plain layer": lambda f: to_fp8(f, [UP]),
    "another method": lambda f: to_fp8(f, quant_method="awq"),
    "no method": lambda f: to_fp8(f, quant_method=None),
    "other blocks": lambda f: to_fp8(f, weight_block_size=[32, 32]),
    "a skipped layer": lambda f: to_fp8(f, modules_to_not_convert=["up_proj"]),
    "another layer is listed": lambda f: to_fp8(f, [UP], modules_to_not_convert=["model.layers.10.mlp"]),
}


@pytest.mark.parametrize("fault", MISDESCRIBED)
def test_quantised_weights_must_be_as_the_config_says(original, folder, fault):
    MISDESCRIBED[fault](folder)
    assert problems(folder) == {QUANTIZATION}
    assert not rxhash.diff(original, folder, allow="quantized").passed
    assert rxhash.diff(original, folder, allow="quantized", tensors_only=True).passed


def test_a_config_that_kept_its_description_after_dequantising_is_a_problem(folder):
    update(folder, quantization_config=FP8)
    assert problems(folder) == {QUANTIZATION}


def test_an_end_token_that_generation_does_not_stop_at_is_a_note(folder):
    update(folder, "tokenizer_config.json", eos_token="5")
    report = rxhash.scan(folder).to_dict()
    assert report["healthy"]
    assert [each["name"] for each in report["notes"]] == ["generation_config.json/eos_token_id"]
    update(folder, "generation_config.json", eos_token_id=[2, 8])
    assert rxhash.scan(folder).to_dict()["notes"] == []


def test_an_adapter_is_not_held_to_its_base_models_config(original, folder):
    peft = pytest.importorskip("peft")
    model = transformers.AutoModelForCausalLM.from_pretrained(original)
    config = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["embed_tokens"])
    peft.get_peft_model(model, config).save_pretrained(folder, save_embedding_layers=False)
    (folder / "model.safetensors").unlink()
    assert not problems(folder)
    (folder / "adapter_config.json").write_text(POINTER)
    assert problems(folder) == {"adapter_config.json"}


@pytest.mark.parametrize(
    ("file", "values", "name"),
    [
        ("config.json", {"num_hidden_layers": "two"}, "config.json"),
        ("tokenizer_config.json", {"padding_side": "up"}, "tokenizer"),
    ],
)
def test_valid_json_that_transformers_refuses_is_a_problem(folder, file, values, name):
    update(folder, file, **values)
    assert problems(folder) == {name}
    update(folder, transformers_version="99.0")
    assert not problems(folder)


def test_a_scan_of_a_weights_file_imports_nothing_heavy(original):
    code = "import rxhash, sys; rxhash.scan(sys.argv[1]); print({'torch', 'transformers'} & set(sys.modules))"
    weights = original / "model.safetensors"
    assert subprocess.check_output([sys.executable, "-c", code, weights], text=True) == "set()\n"
