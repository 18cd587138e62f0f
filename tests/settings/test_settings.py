"""What counts as a model's settings, on each kind of side, and what a report says of them."""

import json
import pickle
import shutil
import sys

import pytest
import torch
import transformers
from support import FROZEN, cli, kinds, python, save, tar_of, weights
from torch_support import small_llama

from rxhash import FormatError, Manifest, diff, digest, verify

TENSORS = weights()
LORA = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "target_modules": ["q_proj", "v_proj"]}


def folder(path, files):
    save(path / "model.safetensors", TENSORS)
    for name, content in files.items():
        (path / name).parent.mkdir(exist_ok=True)
        (path / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return path


def stored(source, path):
    digest(source).save(path)
    return path


def edited(source, path, **values):
    shutil.copytree(source, path)
    config = json.loads((path / "config.json").read_text())
    (path / "config.json").write_text(json.dumps(config | values))
    return path


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    path = tmp_path_factory.mktemp("llama")
    small_llama().save_pretrained(path)
    return path


def test_a_healthy_copy_gets_one_line_and_imports_no_loader(tmp_path, llama):
    for name in "ab":
        shutil.copytree(llama, tmp_path / name)
        (tmp_path / name / "README.md").write_text(name)
        (tmp_path / name / "optimizer.pt").write_text(name)
    code = "import sys, rxhash; print(rxhash.verify('a', against='b'))"
    code += "; print({'numpy', 'transformers'} & {*sys.modules})"
    report, imported = python("-c", code, cwd=tmp_path).stdout.splitlines()
    assert report.startswith("IDENTICAL")
    assert "tensors only" not in report
    assert imported == "set()"
    assert diff(tmp_path / "a", tmp_path / "b").unchecked == ["optimizer.pt", "README.md"]


def test_a_side_with_no_config_by_its_nature_is_tensors_only_but_a_folder_has_lost_it(tmp_path):
    whole = folder(tmp_path / "whole", {"config.json": {"theta": 1}})
    bare = folder(tmp_path / "bare", {})
    for actual in (
        whole / "model.safetensors",
        TENSORS,
        stored(whole / "model.safetensors", tmp_path / "f.json"),
    ):
        assert str(verify(actual, against=whole)).splitlines()[0].endswith("; tensors only")
    assert "tensors only" in str(verify(whole, against=str(digest(whole))))
    assert "tensors only" in str(verify(whole, against=bare))
    (tmp_path / "bare.tar").write_bytes(
        tar_of({"model.safetensors": (bare / "model.safetensors").read_bytes()})
    )
    for actual in bare, stored(bare, tmp_path / "bare.json"), tmp_path / "bare.tar":
        assert kinds(diff(whole, actual)) == {"config.json": "setting"}


def test_a_difference_shows_both_values_and_can_be_accepted_or_left_out(tmp_path):
    ours = folder(tmp_path / "a", {"config.json": {"theta": 500000, "size": 1}})
    theirs = folder(tmp_path / "b", {"config.json": {"theta": 10000.0, "size": 1.0}})
    (finding,) = pickle.loads(pickle.dumps(diff(ours, theirs))).to_dict()["findings"]
    assert (finding["name"], finding["expected"], finding["actual"]) == ("config.json/theta", 500000, 10000)
    assert not diff(ours, theirs, allow=["extra", "changed", "missing", "setting:config.json/size"]).passed
    assert diff(ours, theirs, allow="setting:config.json/theta").passed
    for options in {"tensors_only": True}, {"exclude": "config.json"}, {"include": "a"}:
        assert verify(theirs, against=ours, **options).unchecked == ["config.json/theta"]
    assert cli("verify", theirs, "--against", ours).returncode == 1
    assert cli("verify", theirs, "--against", ours, "--tensors-only").returncode == 0


def test_long_values_are_shown_where_they_part(tmp_path):
    start = "{{ messages }} " * 50
    ours = folder(tmp_path / "a", {"chat_template.jinja": f"{start}<end>", "x.json": {"ids": [*range(500)]}})
    theirs = folder(
        tmp_path / "b", {"chat_template.jinja": f"{start}<oops>", "x.json": {"ids": [*range(499), 7]}}
    )
    template, ids = diff(ours, theirs).to_dict()["findings"]
    assert (template["expected"][-5:], template["actual"][-6:]) == ("<end>", "<oops>")
    assert (ids["expected"], ids["actual"]) == (499, 7)
    assert "499" in ids["detail"]


def test_code_counts_and_is_never_run(tmp_path):
    config = {"model_type": "strange", "auto_map": {"AutoConfig": "custom.Config"}}
    code = f"open({str(tmp_path / 'ran')!r}, 'w')\n"
    ours = folder(tmp_path / "a", {"config.json": config, "custom.py": code})
    for name, files, found in (
        ("b", {"config.json": config | {"size": 2}, "custom.py": code}, "config.json/size"),
        ("c", {"config.json": config, "custom.py": f"{code}x = 1"}, "custom.py"),
        ("d", {"config.json": config}, "code"),
    ):
        assert kinds(diff(ours, folder(tmp_path / name, files))) == {found: "setting"}
    assert not (tmp_path / "ran").exists()
    # With no auto_map, a script is any other file.
    assert diff(folder(tmp_path / "e", {"train.py": code}), folder(tmp_path / "f", {})).passed


def test_only_the_subfolders_that_a_loader_reads_count(tmp_path):
    def files(value):
        return {
            "config.json": {},
            "checkpoint-5/config.json": {"x": value},
            "onnx/tokenizer.json": {"x": value},
        }

    assert diff(folder(tmp_path / "a", files(1)), folder(tmp_path / "b", files(2))).passed


def test_code_for_generation_counts_although_no_config_names_it(tmp_path):
    files = {"config.json": {}, "custom_generate/generate.py": "one"}
    original = folder(tmp_path / "original", files)
    assert not diff(
        original, folder(tmp_path / "edited", files | {"custom_generate/generate.py": "two"})
    ).passed
    assert not diff(original, folder(tmp_path / "lost", {"config.json": {}})).passed


def test_an_added_generation_config_is_compared_with_what_the_config_gives(tmp_path, llama):
    without = shutil.copytree(llama, tmp_path / "without", ignore=shutil.ignore_patterns("generation*"))
    assert diff(without, llama).passed
    added = shutil.copytree(llama, tmp_path / "added")
    config = json.loads((added / "generation_config.json").read_text())
    (added / "generation_config.json").write_text(json.dumps(config | {"eos_token_id": 13}))
    assert [each.name for each in diff(without, added).findings] == ["generation_config.json/eos_token_id"]


def test_an_architecture_may_be_filled_in_but_not_lost(tmp_path, llama):
    unnamed = edited(llama, tmp_path / "unnamed", architectures=None)
    assert diff(unnamed, llama).passed
    assert not diff(llama, unnamed).passed


def test_only_the_line_break_that_jinja_drops_may_end_a_template(tmp_path):
    for count in range(3):
        tokenizer = transformers.BertTokenizer(chat_template="{{ messages }}" + "\n" * count)
        tokenizer.save_pretrained(folder(tmp_path / str(count), {}))
    assert diff(tmp_path / "0", tmp_path / "1").passed
    assert not diff(tmp_path / "1", tmp_path / "2").passed


def test_a_rotary_table_that_was_rounded_gets_a_remark(llama):
    loaded = transformers.LlamaForCausalLM.from_pretrained(llama, dtype=torch.bfloat16)
    assert "inv_freq" not in str(verify(loaded, against=llama, cast="bf16"))
    assert "inv_freq" in str(verify(loaded.bfloat16(), against=llama, cast="bf16"))


def test_a_setting_that_cannot_be_read_or_asked_about_is_unproved(tmp_path, llama, monkeypatch):
    broken = shutil.copytree(llama, tmp_path / "broken")
    (broken / "generation_config.json").unlink()
    (broken / "generation_config.json").symlink_to("nowhere")
    assert kinds(diff(llama, broken)) == {"generation_config.json": "unchecked"}
    other = edited(llama, tmp_path / "other", rms_norm_eps=0.5)
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert kinds(diff(llama, other)) == {"config.json": "unchecked"}
    assert diff(llama, edited(llama, tmp_path / "newer", transformers_version="9")).passed


def test_a_huge_count_is_a_finding_and_no_hang(tmp_path, llama):
    assert kinds(diff(llama, edited(llama, tmp_path / "b", num_labels=10**12))) == {"config.json": "setting"}


def test_a_manifest_keeps_enough_of_a_config_for_its_loader(tmp_path, llama):
    manifest = stored(llama, tmp_path / "manifest.json")
    respelled = edited(llama, tmp_path / "b", rope_parameters=None, rope_theta=10000)
    other = edited(llama, tmp_path / "c", rope_parameters=None, rope_theta=10)
    for pair in (manifest, respelled), (respelled, manifest):
        assert diff(*pair).identical
    assert kinds(diff(manifest, other)) == {"config.json/rope_parameters.rope_theta": "setting"}
    manifest.write_text(manifest.read_text().replace("silu", "relu"))
    with pytest.raises(FormatError, match="damaged"):
        Manifest.load(manifest)


def test_a_manifest_of_the_second_release_is_compared_as_far_as_it_records(tmp_path):
    files = {"config.json": {"theta": 1, "size": 2}, "vocab.txt": "a"}
    old = FROZEN / "manifest-1-folder.json"
    assert verify(folder(tmp_path / "a", files), against=old).unchecked == ["vocab.txt"]
    for name, more, found in (
        ("b", {"config.json": {"theta": 3, "size": 2}}, {"config.json/theta": "setting"}),
        ("c", {"config.json": {"theta": 1}}, {"config.json/size": "unchecked"}),
        ("d", {"vocab.txt": "b"}, {}),
    ):
        assert kinds(diff(old, folder(tmp_path / name, files | more))) == found
    assert kinds(diff(old, folder(tmp_path / "e", {"vocab.txt": "a"}))) == {"config.json": "setting"}


def test_a_manifest_with_the_text_of_its_settings_keeps_opening(tmp_path):
    files = {"config.json": {"theta": 1, "size": 2}, "vocab.txt": "a"}
    frozen = FROZEN / "manifest-1-settings.json"
    assert verify(folder(tmp_path / "a", files), against=frozen).unchecked == []
    assert kinds(diff(frozen, folder(tmp_path / "b", files | {"vocab.txt": "b"}))) == {"vocab.txt": "setting"}


def test_no_credential_reaches_a_finding_or_a_manifest(tmp_path):
    def files(secret, size):
        return {
            "config.json": {"password": secret, "size": size},
            "serve.yaml": f"password: {secret}\nsize: {size}",
        }

    ours = folder(tmp_path / "a", files("HUSH1", 1))
    manifest = stored(ours, tmp_path / "a.json")
    assert (
        manifest.read_text()
        == stored(folder(tmp_path / "b", files("HUSH2", 1)), tmp_path / "b.json").read_text()
    )
    for expected in ours, manifest:
        result = diff(expected, folder(tmp_path / "c", files("HUSH2", 2)))
        assert kinds(result) == {"config.json/size": "setting", "serve.yaml": "setting"}
        assert "HUSH" not in f"{result}{result.to_dict()}"


def test_a_live_models_config_counts_but_not_its_special_ids(tmp_path, llama):
    model = transformers.AutoModelForCausalLM.from_pretrained(llama)
    model.config.pad_token_id = 5
    model.config.use_cache = False
    model.generation_config.temperature = 0.1
    manifest = stored(llama, tmp_path / "manifest.json")
    for expected in llama, manifest:
        assert len(str(verify(model, against=expected)).splitlines()) <= 2
    model.config.rms_norm_eps = 0.5
    for pair in (llama, model), (manifest, model), (model, llama), (llama, torch.nn.DataParallel(model)):
        assert kinds(diff(*pair)) == {"config.json/rms_norm_eps": "setting"}
    assert kinds(diff(transformers.AutoModelForCausalLM.from_pretrained(llama), model)) == {
        "config.json/rms_norm_eps": "setting"
    }
    assert diff(llama, model, tensors_only=True).passed


def test_a_class_that_changes_its_config_as_it_is_built_is_healthy(tmp_path):
    sizes = {"vocab_size": 32, "d_model": 16, "d_ff": 16, "d_kv": 4, "num_layers": 1, "num_heads": 2}
    transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes)).save_pretrained(tmp_path)
    encoder = transformers.T5EncoderModel.from_pretrained(tmp_path)
    assert "setting" not in kinds(diff(tmp_path, encoder)).values()


def test_an_adapters_settings(tmp_path):
    def adapter(name, **values):
        return folder(tmp_path / name, {"adapter_config.json": LORA | values})

    ours = adapter("a")
    assert diff(ours, adapter("b", target_modules=["v_proj", "q_proj"], bias="none", revision="x")).identical
    assert kinds(diff(ours, adapter("c", target_modules=["q_proj"]))) == {
        "adapter_config.json/target_modules": "setting"
    }
    for tensors_only in False, True:
        found = kinds(diff(ours, adapter("d", lora_alpha=16), tensors_only=tensors_only))
        assert found == {"adapter_config.json/lora_alpha": "extra"}
    patterns = {"q_proj": 1, "layers.0.q_proj": 64}
    first = adapter("e", alpha_pattern=patterns)
    second = adapter("f", alpha_pattern=dict(reversed(patterns.items())))
    assert not diff(first, second).passed
    assert not diff(first, second, whole=True).passed
