"""`adapter=`, against PEFT's own merge."""

import copy
import json

import numpy as np
import peft
import pytest
import torch
import transformers
from merging import ADAPTER, Q, adapted, by_hand, failing, merged, on_base, saved
from safetensors.torch import load_file, save_file
from support import cli, extra_memory, python, save
from torch_support import small_llama

from rxhash import FormatError, MismatchError, diff, digest, verify
from rxhash._adapters.gate import failures


@pytest.mark.parametrize("autocast", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("size", [0.001, 0.3])
def test_a_right_merge_passes_and_a_wrong_one_gives_its_scale(dtype, autocast, size):
    base = small_llama().to(dtype)
    model = adapted(base, size, autocast)
    for safe in (False, True):
        result = verify(merged(model, safe_merge=safe), against=base, adapter=model)
        assert [(each.kind, each.cause) for each in result.findings] == [("changed", "merged")] * 6
    for times, scale in ((0, "0"), (2, "4"), (4, "8"), (0.5, "1"), (-1, "-2"), (1.1, "2.2")):
        found = failing(diff(base, merged(model, times), adapter=model, allow="merged"))
        assert len(found) == 6
        assert all(each.endswith(f"scale {scale} found, 2 expected") for each in found.values()), found


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("tied", "settings"),
    [
        (False, {"use_rslora": True, "r": 3}),
        (False, {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {r"1\.self_attn\.._proj": 5}}),
        (False, {"target_modules": ["embed_tokens", "lm_head"]}),
        (False, {"modules_to_save": ["lm_head", "norm"], "bias": "all"}),
        (False, {"target_modules": ["q_proj"], "bias": "lora_only", "lora_bias": True}),
        (True, {}),
        (False, {"target_modules": ["embed_tokens", "q_proj"], "use_dora": True}),
        (True, {"modules_to_save": ["embed_tokens"]}),
        (True, {"modules_to_save": ["lm_head"]}),
        (True, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    ],
    ids=str,
)
def test_each_setting_from_folders_and_models(tmp_path, dtype, tied, settings):
    base = small_llama(tie_word_embeddings=tied, attention_bias=True).to(dtype)
    model = adapted(base, **settings)
    base_folder, adapter, merged_folder = saved(tmp_path, base, model)
    for expected in (base, base_folder):
        for actual in (merged(model), merged_folder):
            assert not failing(diff(expected, actual, adapter=adapter))
        for wrong in (base, base_folder, merged(model, 2)):
            assert failing(diff(expected, wrong, adapter=adapter))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("targets", [["c_attn", "c_proj"], ["attn.c_proj", "lm_head"]])
def test_gpt2s_transposed_weights(tmp_path, targets):
    config = transformers.GPT2Config(n_embd=16, n_layer=1, n_head=2, vocab_size=50, tie_word_embeddings=False)
    config.bos_token_id = config.eos_token_id = 0
    torch.manual_seed(0)
    base = transformers.GPT2LMHeadModel(config)
    base, adapter, result = saved(tmp_path, base, adapted(base, target_modules=targets))
    assert verify(result, against=base, adapter=adapter).findings


@pytest.mark.filterwarnings("ignore")
def test_a_vision_language_model_whose_checkpoint_has_other_names(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(image_size=8, patch_size=4, **sizes),
        text_config=transformers.LlamaConfig(vocab_size=30, **sizes),
    )
    torch.manual_seed(0)
    base = transformers.LlavaForConditionalGeneration(config)
    model = adapted(base, target_modules=["q_proj", "lm_head"])
    folder, adapter, result = saved(tmp_path, base, model)
    for actual in (result, merged(model)):
        assert len(verify(actual, against=folder, adapter=adapter).findings) == 3
    assert len(failing(diff(folder, base, adapter=adapter))) == 3


@pytest.mark.parametrize(
    ("module", "a", "b", "message"),
    [
        ("mlp.experts.w1", (3, 2, 8), (3, 6, 2), "stacked experts"),
        ("q", (2, 4, 3), (6, 1, 1), "grouped convolution"),
    ],
)
def test_factors_with_another_kind_of_product_are_refused(tmp_path, module, a, b, message):
    base, adapter, result = by_hand(tmp_path)
    factors = {f"{module}.lora_A.weight": np.ones(a), f"{module}.lora_B.weight": np.ones(b)}
    save(adapter / "adapter_model.safetensors", factors)
    with pytest.raises(FormatError, match=message):
        diff(base, result, adapter=adapter)


def test_convolutions_and_attention_in_mappings():
    nn = torch.nn
    torch.manual_seed(0)
    layers = {"a": nn.Conv1d(3, 5, 3), "b": nn.Conv2d(3, 5, (2, 3)), "c": nn.Conv2d(3, 5, 1)}
    base = nn.ModuleDict(layers | {"d": nn.Conv3d(2, 3, 2), "e": nn.MultiheadAttention(8, 2)})
    model = adapted(base, target_modules=list("abcde"))
    assert len(verify(merged(model).state_dict(), against=base.state_dict(), adapter=model).findings) == 6
    assert len(failing(diff(base, merged(model, 2), adapter=model))) == 6


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", [Q, "model.norm.weight", "lm_head.weight"])
@pytest.mark.parametrize("times", [1.05, float("nan"), float("inf")])
def test_one_wrong_element_fails(dtype, name, times):
    base = small_llama().to(dtype)
    model = adapted(base, modules_to_save=["lm_head"])
    weights = merged(model).state_dict()
    weights[name].view(-1)[weights[name].argmax()] *= times
    found = failing(diff(base.state_dict(), weights, adapter=model, allow="merged", values=True))
    assert list(found) == [name]
    assert name != Q or "in 1 value;" in found[name]


def test_a_merge_excuses_neither_a_cast_nor_a_renaming(tmp_path):
    base = small_llama()
    model = adapted(base)
    folder, adapter, _ = saved(tmp_path, base, model)
    narrow = copy.deepcopy(base).bfloat16()
    loaded = peft.PeftModel.from_pretrained(narrow, adapter, autocast_adapter_dtype=False)
    for actual in (merged(model).bfloat16().state_dict(), merged(loaded).state_dict()):
        assert failing(diff(folder, actual, adapter=adapter))[Q] == "f32 to bf16"
        verify(actual, against=folder, adapter=adapter, allow="rounded")
        verify(actual, against=folder, adapter=adapter, cast="bfloat16")
    unmerged = copy.deepcopy(base).bfloat16().state_dict()
    assert len(failing(diff(folder, unmerged, adapter=adapter, allow="rounded"))) == 6
    renamed = {f"module.{name}": each for name, each in merged(model).state_dict().items()}
    assert Q in failing(diff(folder, renamed, adapter=adapter))
    verify(renamed, against=folder, adapter=adapter, allow="renamed")
    verify(merged(model), against=folder, adapter=adapter, include="*.layers.0.*", scheme="strict")


def test_a_tensor_that_the_loader_widens_must_still_be_merged(tmp_path):
    config = transformers.T5Config(d_model=8, d_ff=16, d_kv=4, num_layers=1, num_heads=2, vocab_size=20)
    torch.manual_seed(0)
    transformers.T5ForConditionalGeneration(config).half().save_pretrained(tmp_path)
    base = transformers.T5ForConditionalGeneration.from_pretrained(tmp_path, dtype=torch.float16)
    model = adapted(base, target_modules=["wo"])
    verify(merged(model), against=tmp_path, adapter=model)
    assert len(failing(diff(tmp_path, base, adapter=model))) == 2


def test_a_fresh_adapter_proves_nothing():
    base = small_llama()
    model = adapted(base, size=0, modules_to_save=["lm_head"])
    with pytest.raises(MismatchError, match="nothing shows that it was merged"):
        verify(merged(model), against=base, adapter=model, allow="merged")
    verify(merged(model), against=base, adapter=model, allow="unchecked:adapter")


def test_values_are_measured_from_the_merge(tmp_path):
    base, adapter, result = by_hand(tmp_path, (700, 300))
    assert diff(base, result, adapter=adapter, values=True).findings[0].values["rel_l2"] < 1e-6
    assert diff(base, base, adapter=adapter, values=True).findings[0].values["rel_l2"] > 0.5


def test_the_commands_need_no_torch(tmp_path):
    base, adapter, result = by_hand(tmp_path)
    code = "import rxhash, sys; b, a, m = sys.argv[1:]; rxhash.verify(m, against=b, adapter=a)"
    done = python("-c", f"{code}; assert 'torch' not in sys.modules", base, adapter, result)
    assert done.returncode == 0, done.stderr
    assert cli("diff", base, result, "--adapter", adapter / "adapter_model.safetensors").returncode == 0
    by_hand(tmp_path, scale=8)
    done = cli("verify", result, "--against", base, "--adapter", adapter)
    assert done.returncode == 1
    assert "scale 8 found, 2 expected" in done.stdout


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"peft_type": "ADALORA"}, "ADALORA"),
        ({"init_lora_weights": "pissa"}, "rewrites the base"),
        ({"trainable_token_indices": [1]}, "trainable_token_indices"),
        ({"use_something_new": True}, "use_something_new"),
        ({"r": 3}, "factors have rank 2"),
        ({"lora_alpha": "4"}, "no valid lora_alpha"),
        ({"rank_pattern": {"(": 2}}, "no regular expression"),
    ],
)
def test_a_merge_that_cannot_be_computed_is_refused(tmp_path, config, message):
    base, adapter, result = by_hand(tmp_path, **config)
    with pytest.raises(FormatError, match=message):
        diff(base, result, adapter=adapter)


def test_sides_without_values_are_refused(tmp_path):
    base, adapter, result = by_hand(tmp_path)
    for expected, actual, message in (
        (digest(base), result, "only digests"),
        (base, digest(result), "only digests"),
        (str(digest(base)), result, "such as tree:<hex>"),
        (base, {"q.weight": np.zeros((6, 8), np.int8)}, "quantised"),
    ):
        with pytest.raises(FormatError, match=message):
            verify(actual, against=expected, adapter=adapter)
    with pytest.raises(TypeError, match="folder"):
        diff(base, result, adapter={})
    with pytest.raises(FormatError, match="scale is unknown"):
        diff(base, result, adapter=base)


@pytest.mark.parametrize("kind", ["lora", "dora", "experts"])
def test_memory_is_bounded(tmp_path, kind):
    if kind == "lora":
        paths = by_hand(tmp_path, (4096, 4096))
    else:
        base = torch.nn.ModuleDict({"q": torch.nn.Embedding(4096, 4096)})
        settings = {"target_modules": ["q"], "use_dora": True}
        if kind == "experts":
            base["q"].weight.data = base["q"].weight.data.view(2, 2048, 4096)
            settings = {"target_modules": [], "target_parameters": ["q.weight"]}
        model = adapted(base, **settings)
        paths = tmp_path / "base.safetensors", tmp_path / "adapter", tmp_path / "merged.safetensors"
        save_file(base.state_dict(), paths[0])
        model.save_pretrained(paths[1])
        save_file(model.merge_and_unload().state_dict(), paths[2])
    base, adapter, result = map(str, paths)
    work = f"rxhash.verify({result!r}, against={base!r}, adapter={adapter!r}, threads=1)"
    assert extra_memory("import numpy, rxhash", work) < 60


def test_exchanged_sides_are_named(tmp_path):
    base, adapter, result = by_hand(tmp_path)
    assert "base and result exchanged" in failing(diff(result, base, adapter=adapter))["q.weight"]


def test_the_advice_for_a_rescaled_adapter_leads_to_a_pass(tmp_path):
    base = small_llama()
    model = adapted(base)
    for layer in model.modules():
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            layer.set_scale("default", 0.5)
    with pytest.raises(FormatError, match="change lora_alpha"):
        verify(merged(model), against=base, adapter=model)
    model.save_pretrained(tmp_path)
    config = tmp_path / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"lora_alpha": 4}))
    assert len(verify(merged(model), against=base, adapter=tmp_path).findings) == 6


def edit_weights(folder, change, file="model.safetensors"):
    save_file(change(load_file(folder / file)), folder / file, {"format": "pt"})


def logits(model):
    with torch.no_grad():
        return model.eval()(torch.arange(16)[None]).logits


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("autocast", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_dora_of_each_kind_of_layer(dtype, autocast):
    nn = torch.nn
    torch.manual_seed(0)
    plain = {"a": nn.Linear(300, 300), "b": nn.Embedding(3000, 40), "c": nn.Conv2d(3, 5, 3)}
    for layers in (plain, {"a": transformers.Conv1D(24, 24)}):
        base = nn.ModuleDict(layers).to(dtype)
        model = adapted(base, 0.1, autocast, target_modules=list(layers), use_dora=True)
        names = [f"{name}.weight" for name in layers]
        for safe in (False, True):
            result = verify(merged(model, safe_merge=safe), against=base, adapter=model, values=True)
            assert [each.name for each in result.findings] == names
        twice = adapted(merged(model), 0, autocast, target_modules=list(layers), use_dora=True)
        peft.set_peft_model_state_dict(twice, peft.get_peft_model_state_dict(model))
        one_off = merged(model)
        for name in names:
            weight = one_off.get_parameter(name).data
            weight.view(-1)[weight.argmax()] *= 1.001 if dtype == torch.float32 else 1.06
        for wrong in (base, merged(model, 0), merged(model, 2), merged(twice), one_off):
            assert list(failing(diff(base, wrong, adapter=model))) == names


def test_dora_needs_its_magnitudes_and_its_setting(tmp_path):
    base, adapter, result = by_hand(tmp_path, use_dora=True)
    assert len(failing(diff(base, result, adapter=adapter))) == 3
    by_hand(tmp_path)
    edit_weights(adapter, lambda old: old | {"q.lora_magnitude_vector": torch.ones(6)}, ADAPTER)
    with pytest.raises(FormatError, match="lora_magnitude_vector"):
        diff(base, result, adapter=adapter)


def mixture(kind, width):
    sizes = {"vocab_size": 40, "hidden_size": 16, "num_hidden_layers": 2, "intermediate_size": width}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_experts_per_tok": 2}
    if kind == "qwen2_moe":
        sizes |= {"num_experts": 3, "moe_intermediate_size": width, "shared_expert_intermediate_size": 8}
    else:
        sizes |= {"num_local_experts": 3, "head_dim": 8}
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **sizes))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("kind", "width", "parameters"),
    [
        ("mixtral", 24, None),
        ("mixtral", 16, ["mlp.experts.down_proj"]),
        ("qwen2_moe", 8, None),
        ("gpt_oss", 16, ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]),
        ("gpt_oss", 16, ["mlp.experts.down_proj"]),
    ],
    ids=str,
)
def test_stacked_experts(tmp_path, dtype, kind, width, parameters):
    base = mixture(kind, width).to(dtype)
    targets = ["q_proj"] if parameters else "all-linear"
    model = adapted(base, 0.1, target_modules=targets, target_parameters=parameters)
    folder, adapter, result = saved(tmp_path, base, model)
    assert not failures(on_base(tmp_path), None, None)
    for expected in (base, folder, model):
        for actual in (merged(model), result):
            verify(actual, against=expected, adapter=model if expected is model else adapter, values=True)
    verify(result, against=folder, adapter=adapter, exclude="*.1.*")
    for times in (0, 2):
        found = failing(diff(base, merged(model, times), adapter=adapter))
        assert f"scale {2 * times} found" in found["model.layers.1.mlp.experts.down_proj"]
    for spoil in ("expert", "value"):
        wrong = merged(model)
        weight = wrong.model.layers[1].mlp.experts.down_proj.data[2]
        if spoil == "expert":
            weight.copy_(base.model.layers[1].mlp.experts.down_proj[2])
        else:
            weight.view(-1)[weight.argmax()] *= 1.05
        for expected in (base, folder):
            assert len(failing(diff(expected, wrong, adapter=adapter))) == 1
    lost = "1.mlp.experts.lora_"
    edit_weights(adapter, lambda old: {name: old[name] for name in old if lost not in name}, ADAPTER)
    unadapted = on_base(tmp_path)["unadapted_weights"]
    assert unadapted
    assert set(failing(diff(folder, result, adapter=adapter))) == set(unadapted)


def test_an_adapter_that_has_lost_a_layer_fails(tmp_path):
    base = small_llama()
    folder, adapter, result = saved(tmp_path, base, adapted(base))
    edit_weights(adapter, lambda old: {n: old[n] for n in old if "0.self_attn.q_" not in n}, ADAPTER)
    edit_weights(result, lambda old: old | {Q: base.state_dict()[Q]})
    assert list(failing(diff(folder, result, adapter=adapter))) == [Q]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("settings", [{}, {"use_dora": True}, {"modules_to_save": ["lm_head"]}], ids=str)
def test_a_trainer_is_the_base_of_its_own_merge(tmp_path, dtype, settings):
    base = small_llama().to(dtype)
    trainer = adapted(base, 0.1, **settings)
    before = digest(trainer)
    merged(trainer).save_pretrained(tmp_path)
    for actual in (merged(trainer), tmp_path):
        verify(actual, against=trainer, adapter=trainer)
    assert digest(trainer) == before
    for wrong in (base, merged(trainer, 2)):
        assert not diff(trainer, wrong, adapter=trainer).passed
    trainer.merge_adapter()
    with pytest.raises(FormatError, match="unmerge_adapter"):
        diff(trainer, tmp_path, adapter=trainer)
    trainer.unmerge_adapter()
    verify(tmp_path, against=trainer, adapter=trainer)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("ensure_weight_tying", [False, True])
@pytest.mark.parametrize("setting", ["target_modules", "modules_to_save"])
@pytest.mark.parametrize("modules", [["embed_tokens"], ["lm_head"], ["embed_tokens", "lm_head"]], ids=str)
def test_a_merge_of_tied_weights_passes_only_if_it_computes_the_same(
    tmp_path, modules, setting, ensure_weight_tying
):
    base = small_llama(tie_word_embeddings=True)
    settings = {"ensure_weight_tying": ensure_weight_tying, setting: modules}
    # A model whose factors are tied can't be copied.
    model, plain, untied = (adapted(base, 0.1, **copy.deepcopy(settings)) for _ in range(3))
    folder, adapter, result = (tmp_path / name for name in ("base", "adapter", "merged"))
    base.save_pretrained(folder)
    model.save_pretrained(adapter)
    plain = plain.merge_and_unload()
    plain.save_pretrained(result)
    if setting == "target_modules":
        head = untied.get_output_embeddings()
        head = getattr(head, "base_layer", head)
        head.weight = torch.nn.Parameter(head.weight.detach().clone())
    untied = untied.merge_and_unload()
    untied.save_pretrained(tmp_path / "untied")
    verdicts = []
    for live, files in ((plain, result), (untied, tmp_path / "untied")):
        verdicts.append(torch.allclose(logits(live), logits(model), atol=1e-4))
        for expected in (base, folder, model):
            for actual in (live, files):
                report = diff(expected, actual, adapter=model if expected is model else adapter)
                assert report.passed == verdicts[-1], report
    assert verdicts == [setting == "modules_to_save", True]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("modules", [["embed_tokens"], ["embed_tokens", "lm_head"]], ids=str)
def test_a_merge_that_lost_its_head_names_the_head(tmp_path, modules):
    base = small_llama(tie_word_embeddings=True)
    folder, adapter, result = saved(tmp_path, base, adapted(base, modules_to_save=modules))
    edit_weights(result, lambda old: {name: old[name] for name in old if name != "lm_head.weight"})
    # PEFT may have untied the config, which then contradicts the weights too.
    found = set(failing(diff(folder, result, adapter=adapter)))
    assert found - {"config.json/tie_word_embeddings"} == {"lm_head.weight"}
    base.config.save_pretrained(result)
    assert list(failing(diff(folder, result, adapter=adapter))) == ["lm_head.weight"]


@pytest.mark.filterwarnings("ignore")
def test_a_model_with_no_head_has_no_tie_to_keep(tmp_path):
    base = small_llama(tie_word_embeddings=True).model
    model = adapted(base, target_modules=["embed_tokens"])
    folder, adapter, result = saved(tmp_path, base, model)
    for actual in (result, merged(model)):
        verify(actual, against=folder, adapter=adapter)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("tied", [False, True])
def test_an_adapter_brings_its_vocabulary_and_its_template(tmp_path, tied):
    base = small_llama(tie_word_embeddings=tied)
    base.save_pretrained(tmp_path / "base")
    base.resize_token_embeddings(104, mean_resizing=False)
    model = adapted(base)
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=True)
    merged(model).save_pretrained(tmp_path / "merged")
    for name, template in (("base", "old"), ("adapter", "new"), ("merged", "new")):
        (tmp_path / name / "chat_template.jinja").write_text(template)
    verify(tmp_path / "merged", against=tmp_path / "base", adapter=tmp_path / "adapter")
    (tmp_path / "merged/chat_template.jinja").write_text("old")
    assert not diff(tmp_path / "base", tmp_path / "merged", adapter=tmp_path / "adapter").passed


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_weights_that_were_merged_and_unmerged_are_not_merged(tmp_path, dtype):
    base = small_llama().to(dtype)
    model = adapted(base, size=0.05)
    folders = saved(tmp_path, base, model)
    model.merge_adapter()
    model.unmerge_adapter()
    details = failing(diff(base, model.unload(), adapter=folders[1])).values()
    assert {each.partition(":")[0] for each in details} == {"not merged"}
