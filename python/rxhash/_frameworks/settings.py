"""Asks the real loaders what a folder's settings mean, so that rxhash needs no table of keys and defaults.

A loader sees only a temporary copy of the settings, which holds no code and no weights, and it is kept offline.
"""

from __future__ import annotations

import contextlib
import copy
import hashlib
import importlib
import inspect
import json
import logging
import math
import re
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from .._base.libraries import is_instance
from .._base.parsing import JsonObject
from .._base.side_file import ACTIVATION, Role, json_values, role_of
from .._base.text import first_line

#: Loaders make a list with an item for each layer or label, so a damaged count must not reach them.
_MAX_COUNTS = {"layers?$": 4096, "labels$": 1 << 20}
_SENTENCE_CONFIG = "config_sentence_transformers.json"
_TOKENIZER_ATTRIBUTES = (
    *("chat_template", "response_template", "padding_side", "truncation_side"),
    *("split_special_tokens", "clean_up_tokenization_spaces", "model_input_names"),
)


class LoaderMissing(Exception):
    """A package that the loader needs is not installed. The text says which."""


class Unloadable(Exception):
    """The loader refuses the files. The text is its reason."""


def _plain(value: Any) -> Any:
    """As JSON would give it back, so that a tuple equals a list, and an object's own address plays no part."""

    def simpler(each: Any) -> object:
        if isinstance(each, set | frozenset):
            return sorted(each, key=str)
        if hasattr(each, "to_dict") or hasattr(each, "tolist"):
            return each.to_dict() if hasattr(each, "to_dict") else each.tolist()
        return re.sub(r" at 0x\w+", "", str(each))

    return json.loads(json.dumps(value, default=simpler))


def _json(path: Path) -> Any:
    return json.loads(path.read_bytes()) if path.exists() else {}


@contextlib.contextmanager
def copy_for_loaders(files: Mapping[str, bytes | None]) -> Iterator[Path]:
    """A temporary folder with those of the files that a loader reads, and no code."""
    with tempfile.TemporaryDirectory(prefix="rxhash-") as folder:
        for name, data in files.items():
            is_inside = ".." not in name.split("/") and "\\" not in name and "\0" not in name
            if data is not None and is_inside and role_of(name) not in (None, Role.CODE):
                path = Path(folder, name)
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(data)
        yield Path(folder)


def is_known_to_transformers(config: JsonObject) -> bool:
    """Whether the installed version has the model's class, and is no older than the one that saved the config."""
    try:
        import transformers
        from packaging.version import InvalidVersion, Version
    except ImportError:
        return False
    with contextlib.suppress(InvalidVersion):
        if Version(str(config.get("transformers_version"))) > Version(transformers.__version__):
            return False
    return str(config.get("model_type")) in transformers.CONFIG_MAPPING


def inner_model(module: Any) -> Any:
    """The one transformers model that a module is or wraps, or None."""
    found = []
    waiting = [module]
    while waiting:
        each = waiting.pop()
        if is_instance(each, "transformers.modeling_utils", "PreTrainedModel"):
            found.append(each)
        else:
            waiting += each.children()
    return found[0] if len(found) == 1 else None


def load_config(folder: Path, model: Any) -> Any:
    import transformers

    for name, value in json_values(_json(folder / "config.json")):
        for ending, most in _MAX_COUNTS.items():
            if re.search(ending, name) and isinstance(value, int) and value > most:
                raise ValueError(f"{name} is {value:,}")
    if model is not None:  # Its class is loaded already, even if that came with a download.
        return type(model.config).from_pretrained(folder)
    return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)


def config_values(config: Any) -> JsonObject:
    values: JsonObject = _plain(config.to_dict())
    if values.get("quantization_config"):
        from transformers.quantizers.auto import AutoQuantizationConfig

        # A loaded model has the defaults filled in. The method may need a package that is not there.
        with contextlib.suppress(Exception):
            filled = AutoQuantizationConfig.from_dict(copy.deepcopy(values["quantization_config"]))
            values["quantization_config"] = _plain(filled.to_dict())
    return values


def with_activation(values: JsonObject, folder: Path) -> JsonObject:
    """sentence-transformers has kept a cross-encoder's last function in three places. This gives it one."""
    oldest = values.pop("sbert_ce_default_activation_function", None)
    older = (values.pop("sentence_transformers", None) or {}).get("activation_fn")
    named = str(_json(folder / _SENTENCE_CONFIG).get("activation_fn") or older or oldest or "")
    default = ".Sigmoid" if len(values.get("id2label") or ()) == 1 else ".Identity"
    is_default = not named or named.endswith(default)
    values[ACTIVATION] = "the default" if is_default else named.rpartition(".")[2]
    return values


def _config(folder: Path, model: Any) -> JsonObject:
    return with_activation(config_values(load_config(folder, model)), folder)


def _built_config(folder: Path, model: Any) -> JsonObject:
    """Some classes fill in or overrule fields as they are built. On the meta device that takes no memory."""
    import torch
    import transformers

    config = load_config(folder, model)
    kind: Any = type(model) if model is not None else getattr(transformers, config.architectures[0])
    if not issubclass(kind, transformers.PreTrainedModel):
        raise ValueError("its architecture is no model")
    with torch.device("meta"):
        return with_activation(config_values(kind(config).config), folder)


def _generation(folder: Path, model: Any) -> JsonObject:
    import transformers

    kind: Any = transformers.GenerationConfig
    if (folder / "generation_config.json").exists():
        config = kind.from_pretrained(folder)
    else:  # This is what a model falls back on.
        config = kind.from_pretrained(folder, config_file_name="config.json", _from_model_config=True)
    values = {key: value for key, value in _plain(config.to_dict()).items() if value is not None}
    if isinstance(values.get("eos_token_id"), int):
        values["eos_token_id"] = [values["eos_token_id"]]
    if isinstance(values.get("eos_token_id"), list):
        values["eos_token_id"] = sorted(set(values["eos_token_id"]))
    # transformers 5 leaves a default unset until it generates.
    defaults: JsonObject = getattr(config, "_get_default_generation_params", dict)()
    return {"output_attentions": False, "output_hidden_states": False} | defaults | values


def _longest_input(folder: Path, of_tokenizer: float) -> object:
    """sentence-transformers sets this from its own config, and its later versions store it with the tokenizer."""
    if not (folder / "modules.json").exists():
        return of_tokenizer
    for path in folder.glob("sentence_*_config.json"):
        if _json(path).get("max_seq_length"):
            return _json(path)["max_seq_length"]
    positions = _json(folder / "config.json").get("max_position_embeddings", -1)
    return min(of_tokenizer, positions) if positions > 0 else of_tokenizer


def _tokenizer(folder: Path, model: Any) -> JsonObject:
    import transformers

    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    if hasattr(tokenizer, "backend_tokenizer"):
        values: JsonObject = json.loads(tokenizer.backend_tokenizer.to_str())
    else:
        values = {"class": type(tokenizer).__name__, "vocab": tokenizer.get_vocab()}
        values["merges"] = list(getattr(tokenizer, "bpe_ranks", ()))
        # What else such a tokenizer reads, and which of its arguments matter, is its own affair.
        models = [*folder.glob("*.model*"), *folder.glob("*.spm"), *folder.glob("*.tiktoken")]
        values["files"] = {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in models}
        values["options"] = {key: each for key, each in vars(tokenizer).items() if isinstance(each, bool)}
    # transformers sets these two anew at each call.
    values |= {"truncation": None, "padding": None}
    values |= {name: getattr(tokenizer, name, None) for name in _TOKENIZER_ATTRIBUTES}
    if isinstance(values["chat_template"], str):  # Jinja drops one last line break.
        values["chat_template"] = values["chat_template"].removesuffix("\n")
    values |= tokenizer.special_tokens_map
    values["special_ids"] = sorted(set(tokenizer.all_special_ids) - {None})
    values["model_max_length"] = _longest_input(folder, tokenizer.model_max_length)
    plain: JsonObject = _plain(values)
    return plain


def _processor(folder: Path, model: Any) -> JsonObject:
    import transformers

    auto: Any = transformers.AutoProcessor
    processor = auto.from_pretrained(folder, trust_remote_code=False)
    if isinstance(processor, transformers.PreTrainedTokenizerBase):
        raise ValueError("it finds no processor")
    values: JsonObject = _plain(
        processor.to_dict() | {"chat_template": getattr(processor, "chat_template", None)}
    )
    return values


def _adapter(folder: Path, model: Any) -> JsonObject:
    import peft

    values: JsonObject = _plain(peft.PeftConfig.from_pretrained(str(folder)).to_dict())
    return values


def _sentence_module(folder: Path, entry: JsonObject) -> JsonObject:
    from sentence_transformers.util import import_from_string

    if not entry["type"].startswith("sentence_transformers.") or not re.fullmatch(r"[\w/-]*", entry["path"]):
        raise ValueError("it names a module that is not sentence-transformers' own")
    kind: Any = import_from_string(entry["type"])
    parameters = inspect.signature(kind.__init__).parameters.values()
    values = {each.name: each.default for each in parameters if each.default is not each.empty}
    values |= kind.load_config(str(folder), subfolder=entry["path"].lstrip("/"), local_files_only=True)
    values.pop("max_seq_length", None)  # It is among the tokenizer's values.
    if "modality_config" in values:
        values["modality_config"] = {str(key): each for key, each in values["modality_config"].items()}
    if values.get("module_output_name", "") is None:
        values["module_output_name"] = values.get("module_input_name")
    return values | {"type": kind.__name__, "kwargs": entry.get("kwargs") or None}


def _sentence_modules(folder: Path, model: Any) -> JsonObject:
    entries = json.loads((folder / "modules.json").read_bytes())
    values: JsonObject = {"model_type": "SentenceTransformer"} | _json(folder / _SENTENCE_CONFIG)
    values["similarity_fn_name"] = values.get("similarity_fn_name") or "cosine"
    values["prompts"] = {name: text for name, text in (values.get("prompts") or {}).items() if text}
    values.pop("activation_fn", None)  # It is among the config's values.
    if model is not None:  # A live model's tokenizer is not compared, so its limit is compared here.
        of_tokenizer = _json(folder / "tokenizer_config.json").get("model_max_length", math.inf)
        values["max_seq_length"] = _longest_input(folder, of_tokenizer)
    values |= {f"module {at}": _sentence_module(folder, entry) for at, entry in enumerate(entries)}
    plain: JsonObject = _plain(values)
    return plain


def sentence_files(model: Any) -> dict[str, bytes]:
    """The settings that a live sentence-transformers model would save. Any other model has none."""
    if not hasattr(model, "_get_model_config") or "sentence_transformers" not in sys.modules:
        return {}
    entries = []
    files = {_SENTENCE_CONFIG: model._get_model_config()}
    for at, (name, module) in enumerate(model.named_children()):
        kind = type(module)
        if not kind.__module__.startswith("sentence_transformers.") or not hasattr(module, "load_config"):
            return {}
        config = module.get_config_dict()
        path = "" if at == 0 and module.save_in_root else f"{at}_{kind.__name__}/"
        if not path:
            config = config | {"max_seq_length": model.max_seq_length}
        files[path + module.config_file_name] = config
        kwargs = (model.module_kwargs or {}).get(name)
        entries.append(
            {"path": path.rstrip("/"), "type": f"{kind.__module__}.{kind.__name__}", "kwargs": kwargs}
        )
    files["modules.json"] = entries
    return {name: json.dumps(_plain(content)).encode() for name, content in files.items()}


class Loader(NamedTuple):
    package: str
    #: It is given a folder, and the live model that the folder is compared with, if any.
    read: Callable[[Path, Any], JsonObject]
    #: The other files that decide what it makes of its own.
    also_reads: tuple[Role, ...] = ()

    @property
    def name(self) -> str:
        version = importlib.import_module(self.package.replace("-", "_")).__version__
        return f"{self.package} {version}"

    def meaning(self, folder: Path, model: Any = None) -> JsonObject:
        """Raises `LoaderMissing` or `Unloadable`."""
        try:
            with quietly_and_offline():
                return self.read(folder, model)
        except ImportError as error:
            raise LoaderMissing(first_line(error)) from None
        except (KeyboardInterrupt, MemoryError):
            raise
        except BaseException as error:  # A loader raises anything, and one that is written in Rust may panic.
            raise Unloadable(first_line(error).replace(f"{folder}/", "").replace(str(folder), ".")) from None


@contextlib.contextmanager
def quietly_and_offline() -> Iterator[None]:
    """A config may name another repository, which its loader would then look up."""
    from huggingface_hub import constants

    was_offline = constants.HF_HUB_OFFLINE
    was_disabled = logging.root.manager.disable
    constants.HF_HUB_OFFLINE = True
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        constants.HF_HUB_OFFLINE = was_offline
        logging.disable(was_disabled)


LOADERS = {
    Role.CONFIG: Loader("transformers", _config, (Role.SENTENCE_MODULES,)),
    Role.GENERATION: Loader("transformers", _generation),
    Role.TOKENIZER: Loader("transformers", _tokenizer, (Role.SENTENCE_MODULES,)),
    Role.PROCESSOR: Loader("transformers", _processor),
    Role.ADAPTER: Loader("peft", _adapter),
    Role.SENTENCE_MODULES: Loader("sentence-transformers", _sentence_modules),
}
BUILT_CONFIG = Loader("transformers", _built_config)
