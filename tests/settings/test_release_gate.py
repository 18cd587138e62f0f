"""Harmless and broken copies of three real models, each judged with no options."""

import json
import shutil

import pytest
import transformers
from support import SMOL

import rxhash

pytestmark = pytest.mark.hub

WHISPER = "openai/whisper-tiny"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'a' * 64}\nsize 2104556\n"


class Copy:
    """A copy of a model's folder. Its weights are links, and its other files are its own."""

    def __init__(self, original, path):
        def place(source, target):
            is_weights = source.endswith(".safetensors")
            return (path / target).symlink_to(source) if is_weights else shutil.copyfile(source, target)

        self.original = original
        self.path = shutil.copytree(original, path, copy_function=place)

    def read(self, name):
        return json.loads((self.path / name).read_text())

    def write(self, name, text):
        (self.path / name).write_text(text if isinstance(text, str) else json.dumps(text))

    def set(self, name, **values):
        self.write(name, self.read(name) | values)

    def edit(self, name, change):
        content = self.read(name)
        change(content)
        self.write(name, content)

    def remove(self, *patterns):
        for pattern in patterns:
            for file in self.path.glob(pattern):
                file.unlink()

    def save_again(self, *loaders):
        """Keep nothing but what the libraries write."""
        shutil.rmtree(self.path)
        for loader in loaders:
            getattr(transformers, loader).from_pretrained(self.original).save_pretrained(self.path)


def reformatted(copy):
    for file in copy.path.glob("*.json"):
        text = json.dumps(copy.read(file.name), indent=1, sort_keys=file.name != "tokenizer.json")
        file.write_bytes(text.replace("\n", "\r\n").encode())


def moved_template(copy, change=str):
    config = copy.read("tokenizer_config.json")
    copy.write("chat_template.jinja", change(config.pop("chat_template")))
    copy.write("tokenizer_config.json", config)


def new_rope_spelling(config):
    config["rope_parameters"] = {"rope_type": "default", "rope_theta": config.pop("rope_theta")}
    del config["rope_scaling"]
    config["dtype"] = config.pop("torch_dtype")


def merges_as_pairs(tokenizer):
    merges = tokenizer["model"]["merges"]
    is_text = isinstance(merges[0], str)
    tokenizer["model"]["merges"] = [each.split(" ") if is_text else " ".join(each) for each in merges]


def with_training_state(copy):
    for name in "README.md", "trainer_state.json", "optimizer.pt", "train.log", ".gitattributes":
        copy.write(name, "{}")


def sentence_transformer_saved_again(copy):
    from sentence_transformers import SentenceTransformer

    shutil.rmtree(copy.path)
    SentenceTransformer(str(copy.original), device="cpu").save(str(copy.path), create_model_card=False)


def exchanged_ids(tokenizer):
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["the"], vocabulary["and"] = vocabulary["and"], vocabulary["the"]


def with_a_stray_adapter(copy):
    copy.write("adapter_config.json", {"peft_type": "LORA", "r": 4})


HARMLESS = {
    "the same bytes": (SMOL, lambda copy: None),
    "reformatted JSON": (SMOL, reformatted),
    "saved again": (SMOL, lambda copy: copy.save_again("AutoModelForCausalLM", "AutoTokenizer")),
    "a moved template": (SMOL, moved_template),
    "transformers 5's spelling": (SMOL, lambda copy: copy.edit("config.json", new_rope_spelling)),
    "a dropped default": (SMOL, lambda copy: copy.edit("config.json", lambda each: each.pop("mlp_bias"))),
    "provenance": (SMOL, lambda copy: copy.set("config.json", transformers_version="9", _name_or_path="x")),
    "no cache": (SMOL, lambda copy: copy.set("config.json", use_cache=False)),
    "merges as pairs": (SMOL, lambda copy: copy.edit("tokenizer.json", merges_as_pairs)),
    "no legacy files": (
        SMOL,
        lambda copy: copy.remove("vocab.json", "merges.txt", "special_tokens_map.json"),
    ),
    "no generation config": (SMOL, lambda copy: copy.remove("generation_config.json")),
    "one end token in a list": (SMOL, lambda copy: copy.set("generation_config.json", eos_token_id=[2])),
    "training state": (SMOL, with_training_state),
    "whisper reformatted": (WHISPER, reformatted),
    "whisper saved again": (
        WHISPER,
        lambda copy: copy.save_again("AutoModelForSpeechSeq2Seq", "AutoProcessor"),
    ),
    "minilm reformatted": (MINILM, reformatted),
    "minilm saved again": (MINILM, sentence_transformer_saved_again),
}
#: Each with how the name of its one finding starts.
BROKEN = {
    "a rope base": (SMOL, lambda copy: copy.set("config.json", rope_theta=10000), "config.json/rope_"),
    "no rope base": (
        SMOL,
        lambda copy: copy.edit("config.json", lambda each: each.pop("rope_theta")),
        "config",
    ),
    "an epsilon": (SMOL, lambda copy: copy.set("config.json", rms_norm_eps=1e-6), "config.json/rms_norm_eps"),
    "a dtype that casts": (SMOL, lambda copy: copy.set("config.json", torch_dtype="float16"), "config.json/"),
    "half a config": (SMOL, lambda copy: copy.write("config.json", '{"model_type": "lla'), "config.json"),
    "no config": (SMOL, lambda copy: copy.remove("config.json"), "config.json"),
    "an end token": (SMOL, lambda copy: copy.set("generation_config.json", eos_token_id=0), "generation_"),
    "sampling": (SMOL, lambda copy: copy.set("generation_config.json", do_sample=True), "generation_"),
    "a template": (
        SMOL,
        lambda copy: moved_template(copy, lambda text: text[:-30]),
        "tokenizer/chat_template",
    ),
    "a second template": (
        SMOL,
        lambda copy: copy.write("chat_template.jinja", "x"),
        "tokenizer/chat_template",
    ),
    "no template": (
        SMOL,
        lambda copy: copy.set("tokenizer_config.json", chat_template=None),
        "tokenizer/chat",
    ),
    "no tokenizer": (SMOL, lambda copy: copy.remove("*token*", "vocab.json", "merges.txt"), "tokenizer"),
    "a pointer": (SMOL, lambda copy: copy.write("tokenizer.json", LFS_POINTER), "tokenizer"),
    "a lost merge": (
        SMOL,
        lambda copy: copy.edit("tokenizer.json", lambda each: each["model"]["merges"].pop(900)),
        "tokenizer/model.merges",
    ),
    "a stray adapter": (SMOL, with_a_stray_adapter, "adapter_config.json"),
    "a sampling rate": (
        WHISPER,
        lambda copy: copy.set("preprocessor_config.json", sampling_rate=8000),
        "proc",
    ),
    "no processor": (WHISPER, lambda copy: copy.remove("preprocessor_config.json"), "processor"),
    "suppressed tokens": (
        WHISPER,
        lambda copy: copy.set("generation_config.json", suppress_tokens=[]),
        "gen",
    ),
    "lost languages": (WHISPER, lambda copy: copy.remove("generation_config.json"), "generation_config.json"),
    "another pooling": (
        MINILM,
        lambda copy: copy.set(
            "1_Pooling/config.json", pooling_mode_cls_token=True, pooling_mode_mean_tokens=False
        ),
        "modules.json/module 1",
    ),
    "no normalisation": (MINILM, lambda copy: copy.edit("modules.json", list.pop), "modules.json/module 2"),
    "shorter inputs": (
        MINILM,
        lambda copy: copy.set("sentence_bert_config.json", max_seq_length=8),
        "tokenizer/",
    ),
    "capital letters": (
        MINILM,
        lambda copy: copy.set("tokenizer_config.json", do_lower_case=False),
        "tokenizer/",
    ),
    "exchanged ids": (
        MINILM,
        lambda copy: copy.edit("tokenizer.json", exchanged_ids),
        "tokenizer/model.vocab",
    ),
}


@pytest.fixture
def copy_of(hub_model, tmp_path):
    def copy(name):
        return Copy(hub_model(name), tmp_path / "copy")

    return copy


@pytest.mark.filterwarnings("ignore::DeprecationWarning:sentence_transformers")
@pytest.mark.parametrize("name", HARMLESS)
def test_a_harmless_copy_passes(copy_of, name):
    model, change = HARMLESS[name]
    copy = copy_of(model)
    change(copy)
    assert rxhash.verify(copy.path, against=copy.original).identical


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_copy_fails_and_so_it_does_against_a_manifest(copy_of, tmp_path, name):
    model, change, start = BROKEN[name]
    copy = copy_of(model)
    change(copy)
    result = rxhash.diff(copy.original, copy.path)
    assert not result.passed
    assert {(each.kind, each.name[: len(start)]) for each in result.findings} == {("setting", start)}
    rxhash.digest(copy.original).save(tmp_path / "manifest.json")
    assert not rxhash.diff(tmp_path / "manifest.json", copy.path).passed
    assert rxhash.diff(copy.original, copy.path, tensors_only=True).passed
