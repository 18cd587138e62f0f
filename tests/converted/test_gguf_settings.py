"""A GGUF file's settings and tokenizer, against its folder's and against another GGUF file's."""

import json
import shutil
import subprocess
import sys

import gguf
import pytest
import tokenizers
import transformers
from gguf_editing import VECTORS, Editable, failures, pair, with_config, with_keys
from support import finish_gguf

import rxhash

GGML = "tokenizer.ggml."
TEMPLATE = "{% for message in messages %}{{ message['role'] }}: {{ message['content'] }}</s>{% endfor %}"


def failing(result):
    return {each.name: each.kind for each in result.findings if not each.cause}


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture
def bpe(tmp_path):
    """A folder with a byte-level BPE, and a file into which the converter's own SpecialVocab put it."""
    model, file = pair("llama-bf16")
    folder = with_config(model, tmp_path / "bpe")
    (folder / "tokenizer.model").unlink()
    words = ["<unk>", "<s>", "</s>", "a", "b", "c", "ab", "abc"]
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({word: at for at, word in enumerate(words)}, [("a", "b"), ("ab", "c")])
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    specials = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    templates = {"default": TEMPLATE, "tool use": "tools"}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=templates, **specials
    )
    tokenizer.save_pretrained(folder)

    writer = gguf.GGUFWriter(tmp_path / "vocab.gguf", "llama")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(words + [f"[PAD{at}]" for at in range(8, 32)])
    writer.add_token_types([3] * 3 + [1] * 5 + [5] * 24)
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer)
    finish_gguf(writer)
    edited = Editable(file)
    del edited.keys[f"{GGML}scores"]
    edited.keys |= Editable(tmp_path / "vocab.gguf").keys
    return folder, edited.save(tmp_path / "bpe.gguf")


def test_a_healthy_file_leaves_nothing_unchecked(bpe):
    for model, file in bpe, pair("llama-bf16"), pair("gemma3-bf16"):
        for result in rxhash.verify(file, against=model), rxhash.verify(model, against=file):
            assert set(result.unchecked) <= {"config.json/query_pre_attn_scalar"}
            assert "tensors only" not in str(result)


def test_a_tokenizer_is_compared_without_transformers(bpe):
    code = (
        "import sys, rxhash; assert rxhash.diff(*sys.argv[1:]).passed and 'transformers' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, *bpe], check=True)


def swapped(items):
    return [*items[:3], items[4], items[3], *items[5:]]


@pytest.mark.parametrize(
    ("key", "change"),
    [
        (f"{GGML}tokens", swapped),
        (f"{GGML}tokens", lambda tokens: [*tokens[:7], "[PAD7]", *tokens[8:]]),
        (f"{GGML}token_type", lambda types: [3, 3, 1, *types[3:]]),
        (f"{GGML}merges", lambda merges: merges[::-1]),
        (f"{GGML}merges", lambda merges: merges[:1]),
        (f"{GGML}model", "llama"),
        (f"{GGML}pre", "qwen2"),
        (f"{GGML}pre", None),
        (f"{GGML}eos_token_id", 0),
        (f"{GGML}eos_token_id", None),
        (f"{GGML}eot_token_id", 3),
        (f"{GGML}bos_token_id", 2),
        (f"{GGML}unknown_token_id", 2),
        (f"{GGML}add_bos_token", False),
        (f"{GGML}add_bos_token", None),
        (f"{GGML}add_eos_token", True),
        ("tokenizer.chat_template", lambda text: text.replace(": ", ":")),
        ("tokenizer.chat_template", None),
        ("tokenizer.chat_template.tool_use", "other"),
    ],
)
def test_another_tokenizer_fails_against_the_folder_and_against_the_file(key, change, bpe, tmp_path):
    folder, file = bpe
    edited = Editable(file)
    if callable(change):
        change = change(edited.keys[key])
    broken = with_keys(file, tmp_path, {key: change})
    assert failing(rxhash.diff(folder, broken)) == failing(rxhash.diff(broken, folder)) == {key: "setting"}
    for original in file, rxhash.Manifest.load(saved(file, tmp_path)):
        for result in rxhash.diff(original, broken), rxhash.diff(broken, original):
            assert failing(result) == {f"__metadata__/{key}": "setting"}
    for original in folder, file:
        assert "tensors only" in str(rxhash.verify(broken, against=original, tensors_only=True))


def saved(file, folder):
    path = folder / f"{file.stem}.json"
    rxhash.digest(file).save(path)
    return path


@pytest.mark.parametrize(
    ("key", "change"),
    [
        ("tokens", swapped),
        ("scores", lambda scores: [0.0] * len(scores)),
        ("token_type", lambda types: [1] * len(types)),
        ("add_bos_token", lambda _: False),
        ("add_space_prefix", lambda _: False),
    ],
)
def test_a_sentencepiece_model_is_compared(key, change, tmp_path):
    model, file = pair("llama-bf16")
    broken = with_keys(file, tmp_path, {GGML + key: change(Editable(file).keys.get(GGML + key))})
    assert failing(rxhash.diff(model, broken)) == {GGML + key: "setting"}


def test_the_end_token_must_be_one_that_the_source_stops_at(tmp_path):
    model, file = pair("llama3-bf16")
    folder = with_config(model, tmp_path / "model")
    other = with_keys(file, tmp_path, {f"{GGML}eos_token_id": 7})
    assert failures(rxhash.diff(folder, other)) == {f"{GGML}eos_token_id": "2 against 7"}
    assert failures(rxhash.diff(other, folder))[f"{GGML}eos_token_id"] == "7 against 2"
    (folder / "generation_config.json").write_text('{"eos_token_id": [5, 7]}')
    rxhash.verify(other, against=folder)
    assert failing(rxhash.diff(folder, file)) == {f"{GGML}eos_token_id": "setting"}


def test_the_template_in_force_is_that_of_transformers(bpe, tmp_path):
    """The converter takes the stale one of tokenizer_config.json."""
    folder, file = bpe
    edit_json(folder / "tokenizer_config.json", chat_template="stale")
    assert transformers.AutoTokenizer.from_pretrained(folder).get_chat_template() == TEMPLATE
    rxhash.verify(file, against=folder)
    stale = with_keys(file, tmp_path, {"tokenizer.chat_template": gguf.SpecialVocab(folder).chat_template})
    assert failing(rxhash.diff(folder, stale)) == {"tokenizer.chat_template": "setting"}


@pytest.mark.parametrize(
    ("name", "text", "found"),
    [
        ("tokenizer.json", '{"model": {', {"tokenizer.json": "setting"}),
        ("tokenizer.json", '{"model": 3}', {"tokenizer": "setting"}),
        ("tokenizer_config.json", '{"added_tokens_decoder": {"x": {}}}', {"tokenizer": "setting"}),
        ("generation_config.json", "[", {"generation_config.json": "setting"}),
        ("tokenizer.json", None, {f"{GGML}tokens": "unchecked"}),
    ],
)
def test_a_damaged_tokenizer_is_a_finding(name, text, found, bpe):
    folder, file = bpe
    if text is None:
        (folder / name).unlink()
    else:
        (folder / name).write_text(text)
    assert failing(rxhash.diff(folder, file)) == found


def test_a_sentencepiece_model_that_is_not_read_fails(tmp_path, monkeypatch):
    model, file = pair("llama-bf16")
    folder = with_config(model, tmp_path / "model")
    for text in "version https://git-lfs.github.com/spec/v1", "":
        (folder / "tokenizer.model").write_text(text)
        assert failing(rxhash.diff(folder, file)) == {"tokenizer.model": "setting"}
    monkeypatch.setitem(sys.modules, "sentencepiece", None)
    assert failing(rxhash.diff(model, file)) == {"tokenizer.model": "unchecked"}


@pytest.mark.parametrize(("key", "value"), [(f"{GGML}pre", "viking"), ("llama.attention.scale", 0.5)])
def test_what_can_not_be_compared_is_unproved(key, value, bpe, tmp_path):
    folder, file = bpe
    edited = with_keys(file, tmp_path, {key: value})
    assert failing(rxhash.diff(folder, edited)) == {key: "unchecked"}
    rxhash.verify(edited, against=folder, allow=f"unchecked:{key}")


def test_a_lost_step_for_digits_fails_only_if_a_merge_has_one(bpe, tmp_path):
    """transformers 5 saves SmolLM2's tokenizer without that step."""
    folder, file = bpe
    edited = with_keys(file, tmp_path, {f"{GGML}pre": "smollm"})
    assert rxhash.verify(edited, against=folder).unchecked == [f"{GGML}pre"]
    model = json.loads((folder / "tokenizer.json").read_text())["model"]
    edit_json(folder / "tokenizer.json", model=model | {"merges": [["1", "2"]]})
    assert failing(rxhash.diff(folder, edited))[f"{GGML}pre"] == "setting"


def test_a_setting_that_the_config_leaves_out_has_the_default_of_transformers(tmp_path):
    model, file = pair("gemma3-bf16")
    folder = shutil.copytree(model, tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    del config["rms_norm_eps"]
    (folder / "config.json").write_text(json.dumps(config))
    rxhash.verify(file, against=folder)
    key = "gemma3.attention.layer_norm_rms_epsilon"
    assert failing(rxhash.diff(folder, with_keys(file, tmp_path, {key: 0.5}))) == {key: "setting"}


def test_an_activation_that_llama_cpp_does_not_use_fails(tmp_path):
    model, file = pair("llama-bf16")
    folder = with_config(model, tmp_path / "model", hidden_act="relu")
    assert failing(rxhash.diff(folder, file)) == {"config.json/hidden_act": "setting"}
    folder = with_config(model, tmp_path / "both ways", is_causal=False)
    assert list(failing(rxhash.diff(folder, file))) == ["llama.attention.causal"]


@pytest.mark.parametrize(
    ("key", "value"), [("llama.rope.freq_base", 10.0), ("general.architecture", "qwen2")]
)
def test_two_files_with_other_settings_differ(key, value, tmp_path):
    file = VECTORS / "llama-bf16.gguf"
    other = with_keys(file, tmp_path, {key: value})
    for sides in (
        (file, other),
        (saved(file, tmp_path), other),
        (saved(file, tmp_path), saved(other, tmp_path)),
    ):
        assert failing(rxhash.diff(*sides)) == {f"__metadata__/{key}": "setting"}


def test_provenance_and_a_default_that_is_spelled_out_are_no_difference(tmp_path):
    file = VECTORS / "llama-bf16.gguf"
    keys = {"general.name": "mine", "quantize.imatrix.file": "a", "llama.attention.key_length": None}
    other = with_keys(file, tmp_path, keys | {f"{GGML}add_bos_token": True})
    for sides in (file, other), (saved(file, tmp_path), other), (file, saved(other, tmp_path)):
        assert rxhash.diff(*sides).passed
    assert set(failing(rxhash.diff(saved(file, tmp_path), saved(other, tmp_path))).values()) == {"unchecked"}


def test_long_arrays_are_shown_where_they_part(tmp_path):
    tokens = list(map(str, range(3000)))
    first = with_keys(VECTORS / "llama-bf16.gguf", tmp_path, {f"{GGML}tokens": tokens}).rename(
        tmp_path / "a.gguf"
    )
    tokens[2000] = "x"
    (detail,) = failures(rxhash.diff(first, with_keys(first, tmp_path, {f"{GGML}tokens": tokens}))).values()
    assert detail == 'at item 2,000: "2000" against "x"'


@pytest.mark.parametrize("has_matrix", [False, True])
def test_the_report_says_when_an_importance_matrix_loosens_the_bounds(has_matrix, tmp_path):
    model, file = pair("llama-bf16")
    edited = Editable(file)
    name = "blk.0.attn_q.weight"
    kind = gguf.GGMLQuantizationType.Q4_0
    edited.tensors[name] = gguf.quantize(gguf.dequantize(edited.tensors[name], edited.types[name]), kind)
    edited.types[name] = kind
    if has_matrix:
        edited.keys["quantize.imatrix.file"] = "imatrix.gguf"
    quantized = edited.save(tmp_path / "a.gguf")
    for original in model, file:
        assert (
            "looser bounds" in str(rxhash.verify(quantized, against=original, allow="quantized"))
        ) == has_matrix
