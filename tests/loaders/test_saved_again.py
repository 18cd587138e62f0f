"""Folders that a library loaded and saved again, and the live models in between."""

import shutil
import subprocess
import sys

import pytest
import torch
import transformers
from architectures import randomised, tiny
from safetensors.torch import load_file, save_file

from rxhash import diff, digest, verify

BERT = {
    "vocab_size": 32,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}


def found(result):
    return [(finding.kind, finding.name) for finding in result.findings]


def rewrite(folder, change):
    weights = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    save_file(change(weights), folder / "model.safetensors", metadata={"format": "pt"})


def without(name):
    return lambda weights: {key: each for key, each in weights.items() if key != name}


def old_bert(folder):
    """As on the hub: old names for the norms, a stored buffer and tie, and a pooler that its class lacks."""
    model = randomised(transformers.BertForMaskedLM(transformers.BertConfig(**BERT)))
    model.save_pretrained(folder)
    more = {
        "bert.embeddings.position_ids": torch.arange(512)[None],
        "bert.pooler.dense.bias": torch.ones(16),
        "cls.predictions.decoder.weight": model.get_input_embeddings().weight.detach(),
    }
    rewrite(folder, lambda old: {k.replace("Norm.weight", "Norm.gamma"): v for k, v in old.items()} | more)
    return model


def unprefixed_gpt2(folder):
    model = tiny("gpt2")
    model.save_pretrained(folder)
    mask = {"h.0.attn.bias": torch.ones(4, 4)}
    rewrite(folder, lambda old: {k.removeprefix("transformer."): v for k, v in old.items()} | mask)
    return model


def detr(folder):
    backbone = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8], depths=[1], out_features=["stage1"]
    )
    sizes = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "num_queries": 2}
    model = transformers.DetrModel(transformers.DetrConfig(backbone_config=backbone, **sizes))
    model.save_pretrained(folder)
    mean = next(name for name in digest(folder).tensors if name.endswith("running_mean"))
    rewrite(folder, lambda old: old | {mean.replace("running_mean", "num_batches_tracked"): torch.tensor(0)})
    return model


def wav2vec2(folder):
    config = transformers.Wav2Vec2Config(conv_dim=[8], conv_stride=[2], conv_kernel=[2], **BERT)
    model = transformers.Wav2Vec2ForCTC(config)
    model.save_pretrained(folder)
    rewrite(folder, without("wav2vec2.masked_spec_embed"))
    return model


def bart(folder):
    model = tiny("bart", transformers.AutoModelForSeq2SeqLM)
    model.save_pretrained(folder)
    rewrite(folder, without("final_logits_bias"))
    return model


def deepseek(folder):
    model = tiny("deepseek_v3")
    model.save_pretrained(folder)
    return model


def saved_again(make, tmp_path):
    old = tmp_path / "old"
    model = type(make(old)).from_pretrained(old)
    model.save_pretrained(tmp_path / "new")
    return model, old, tmp_path / "new"


@pytest.mark.parametrize("make", [old_bert, unprefixed_gpt2, detr, wav2vec2, bart, deepseek])
def test_loading_and_saving_changes_nothing(make, tmp_path):
    model, old, new = saved_again(make, tmp_path)
    assert digest(old) != digest(new)
    digest(old).save(manifest := tmp_path / "manifest.json")
    for pair in (old, model), (old, new), (new, old), (manifest, new), (old, digest(new)):
        assert diff(*pair).identical


def test_the_rules_excuse_no_damage(tmp_path):
    _, old, new = saved_again(old_bert, tmp_path)
    rewrite(new, lambda weights: {k.replace("Norm.gamma", "Norm.weight"): v for k, v in weights.items()})
    name = "bert.embeddings.LayerNorm.weight"
    changes = {
        "changed": lambda weights: weights | {name: torch.rand(16)},
        "missing": without(name),
        "renamed": lambda weights: without(name)(weights) | {f"{name}s": weights[name]},
    }
    for kind, change in changes.items():
        rewrite(shutil.copytree(new, tmp_path / kind), change)
        assert found(diff(old, tmp_path / kind)) == [(kind, "bert.embeddings.LayerNorm.gamma")]
        assert not diff(tmp_path / kind, old).passed
    for extra in "bert.embeddings.LayerNorm.gamma", "bert.embeddings.scale", "cls.predictions.decoder.weight":
        rewrite(
            shutil.copytree(new, tmp_path / extra), lambda each, extra=extra: each | {extra: torch.ones(16)}
        )
        assert not diff(old, tmp_path / extra).passed


@pytest.mark.parametrize(
    ("make", "name"),
    [(bart, "final_logits_bias"), (deepseek, "model.layers.1.mlp.gate.e_score_correction_bias")],
)
def test_what_the_loader_adds_or_widens_must_be_exact(make, name, tmp_path):
    _, old, new = saved_again(make, tmp_path)
    rewrite(new, lambda weights: weights | {name: weights[name] + 1e-5})
    assert [each for _, each in found(diff(old, new)) + found(diff(new, old))] == [name, name]


def test_a_tensor_that_is_never_saved_may_be_dropped_but_not_added(tmp_path):
    tiny("marian", transformers.AutoModelForSeq2SeqLM).save_pretrained(tmp_path / "new")
    name = "model.encoder.embed_positions.weight"
    rewrite(shutil.copytree(tmp_path / "new", tmp_path / "old"), lambda old: old | {name: torch.ones(4, 4)})
    assert name in verify(tmp_path / "new", against=tmp_path / "old").unchecked
    assert ("unexpected", name) in found(diff(tmp_path / "new", tmp_path / "old"))


def test_a_config_of_absurd_sizes_is_not_built(tmp_path):
    _, old, new = saved_again(old_bert, tmp_path)
    for folder in old, new:
        transformers.BertConfig.from_pretrained(folder, num_hidden_layers=10**6).save_pretrained(folder)
    assert not diff(old, new).passed


def test_other_values_alone_import_no_loader(tmp_path):
    model = old_bert(tmp_path / "old")
    model.save_pretrained(tmp_path / "one")
    model.cls.predictions.bias.data += 1
    model.save_pretrained(tmp_path / "two")
    code = "import rxhash, sys; assert not rxhash.diff('one', 'two').passed and 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


def test_a_cast_may_leave_tensors_as_they_were(tmp_path):
    config = transformers.T5Config(vocab_size=32, d_model=16, d_ff=16, d_kv=4, num_layers=1, num_heads=2)
    transformers.T5ForConditionalGeneration(config).save_pretrained(tmp_path / "f32")
    model = transformers.T5ForConditionalGeneration.from_pretrained(tmp_path / "f32", dtype=torch.float16)
    model.save_pretrained(tmp_path / "f16")
    assert "wo.weight" in str(verify(tmp_path / "f16", against=tmp_path / "f32", cast="f16"))


def test_a_tensor_that_keeps_its_dtype_under_a_cast_must_be_exact():
    trainer = {"weight": torch.randn(8, 4), "bias": 7 + torch.arange(8) / 1000}
    engine = trainer | {"weight": trainer["weight"].bfloat16()}
    assert verify(engine, against=trainer, cast="bf16").identical
    engine["bias"] = trainer["bias"].bfloat16().float()
    result = diff(trainer, engine, cast="bf16")
    assert found(result) == [("widened", "bias")]
    assert not result.passed
    assert "--allow" not in str(result)


def test_a_manifest_that_was_cast_vouches_for_no_rounded_router_bias(tmp_path):
    fresh = randomised(tiny("deepseek_v3").float())
    fresh.save_pretrained(tmp_path)
    model = type(fresh).from_pretrained(tmp_path, dtype=torch.bfloat16)
    bias = model.model.layers[1].mlp.gate.e_score_correction_bias
    bias.copy_(bias.bfloat16())
    assert not diff(tmp_path, model, cast="bf16").passed
    assert not diff(digest(tmp_path, cast="bf16"), model).passed


@pytest.mark.parametrize("kind", ["SentenceTransformer", "CrossEncoder"])
def test_a_model_of_sentence_transformers(kind, tmp_path):
    import sentence_transformers
    from sentence_transformers.sentence_transformer.modules import Dense

    inner = "BertModel" if kind == "SentenceTransformer" else "BertForSequenceClassification"
    getattr(transformers, inner)(transformers.BertConfig(**BERT)).save_pretrained(tmp_path / "bert")
    transformers.BertTokenizer().save_pretrained(tmp_path / "bert")
    model = getattr(sentence_transformers, kind)(str(tmp_path / "bert"), device="cpu")
    if kind == "SentenceTransformer":
        model.append(Dense(16, 4))
    model.save(str(folder := tmp_path / "saved"), create_model_card=False)
    assert verify(model, against=folder).identical
    assert digest(model, as_saved=True) == digest(folder)
    if kind == "SentenceTransformer":
        assert "2_Dense/linear.bias" in verify(model[0].auto_model, against=folder).unchecked
        assert ("missing", "2_Dense/linear.bias") in found(diff(folder, type(model)(modules=list(model)[:2])))
    *_, last = model.parameters()
    last.data += 1
    assert len(diff(folder, model).findings) == 1


@pytest.mark.parametrize(
    ("change", "name"),
    [
        (lambda model: setattr(model[1], "pooling_mode", "cls"), "module 1.pooling_mode"),
        (lambda model: setattr(model, "max_seq_length", 8), "max_seq_length"),
        (lambda model: setattr(model, "prompts", {"query": "q: "}), "prompts.query"),
    ],
)
def test_the_modules_of_a_live_sentence_transformer_count(tmp_path, change, name):
    from sentence_transformers import SentenceTransformer

    transformers.BertModel(transformers.BertConfig(**BERT)).save_pretrained(plain := tmp_path / "bert")
    transformers.BertTokenizer().save_pretrained(plain)
    model = SentenceTransformer(str(plain), device="cpu")
    assert diff(plain, model).passed
    assert diff(model, plain).passed
    model.save(str(folder := tmp_path / "saved"), create_model_card=False)
    change(model)
    for other in folder, digest(folder), SentenceTransformer(str(folder), device="cpu"):
        assert found(diff(other, model)) == [("setting", f"modules.json/{name}")]


def test_a_cross_encoders_activation_counts_wherever_it_is_stored(tmp_path):
    from sentence_transformers import CrossEncoder

    identity = "torch.nn.modules.linear.Identity"
    config = transformers.BertConfig(**BERT, num_labels=1, sbert_ce_default_activation_function=identity)
    transformers.BertForSequenceClassification(config).save_pretrained(old := tmp_path / "old")
    transformers.BertTokenizer(model_max_length=512).save_pretrained(old)
    model = CrossEncoder(str(old), device="cpu")
    model.save(str(saved := tmp_path / "saved"), create_model_card=False)
    plain = transformers.BertForSequenceClassification.from_pretrained(saved)
    for actual in model, saved, plain:
        assert diff(old, actual).passed
    model.activation_fn = torch.nn.Sigmoid()
    model.save(str(saved), create_model_card=False)
    for actual in model, saved:
        assert found(diff(old, actual)) == [("setting", "config.json/cross_encoder_activation")]


def test_a_torchao_model(tmp_path):
    from torchao.quantization import Int8WeightOnlyConfig

    tiny("llama").save_pretrained(tmp_path / "base")
    config = transformers.TorchAoConfig(Int8WeightOnlyConfig(version=2))
    load = transformers.AutoModelForCausalLM.from_pretrained
    fresh = load(tmp_path / "base", quantization_config=config, device_map="cpu")
    fresh.save_pretrained(folder := tmp_path / "int8")
    model = load(folder)
    for each in fresh, model:
        assert verify(each, against=folder).identical
    weight = model.model.layers[0].mlp.up_proj.weight
    weight.scale[0] *= 2
    weight.block_size = [1, 32]
    name = "model.layers.0.mlp.up_proj"
    assert found(diff(folder, model)) == [("changed", f"{name}._weight_scale"), ("extra", f"{name}.weight")]


@pytest.mark.hub
@pytest.mark.parametrize("name", ["google-t5/t5-small", "facebook/detr-resnet-50"])
def test_public_models(hub_model, name, tmp_path):
    folder = hub_model(name)
    kind = getattr(transformers, transformers.AutoConfig.from_pretrained(folder).architectures[0])
    model = kind.from_pretrained(folder)
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.safetensors"))
    model.save_pretrained(tmp_path)
    for pair in (folder, model), (folder, tmp_path), (tmp_path, folder):
        assert diff(*pair).identical
