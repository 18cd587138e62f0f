"""Sets the settings in a GGUF file's metadata beside those of the model's config."""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ..._base.text import shortened
from ..findings import Difference, Unchecked, Weight
from ..verdict import Outcome, Sort
from .recognition import FAMILIES

#: Each GGUF key, without its architecture, with the config's keys for it. The first that is set counts.
_CONFIG_KEYS = {
    "block_count": ("num_hidden_layers",),
    "context_length": ("max_position_embeddings",),
    "embedding_length": ("hidden_size",),
    "feed_forward_length": ("intermediate_size",),
    "vocab_size": ("vocab_size",),
    "attention.head_count": ("num_attention_heads",),
    "attention.head_count_kv": ("num_key_value_heads",),
    "attention.key_length": ("head_dim",),
    "attention.value_length": ("head_dim",),
    "attention.layer_norm_rms_epsilon": ("rms_norm_eps",),
    "attention.sliding_window": ("sliding_window",),
    "attn_logit_softcapping": ("attn_logit_softcapping",),
    "final_logit_softcapping": ("final_logit_softcapping",),
    "expert_count": ("num_local_experts", "num_experts"),
    "expert_used_count": ("num_experts_per_tok",),
    "expert_feed_forward_length": ("moe_intermediate_size",),
    "expert_shared_feed_forward_length": ("shared_expert_intermediate_size",),
    "rope.dimension_count": ("head_dim",),
    "rope.freq_base": ("rope.rope_theta", "rope_theta"),
    "rope.freq_base_swa": ("rope.sliding_attention.rope_theta", "rope_local_base_freq"),
    "rope.scaling.type": ("rope.rope_type", "rope.type"),
    "rope.scaling.factor": ("rope.factor",),
    "rope.scaling.original_context_length": ("rope.original_max_position_embeddings",),
    "rope.scaling.yarn_attn_factor": ("rope.attention_factor",),
    "rope.scaling.yarn_beta_fast": ("rope.beta_fast",),
    "rope.scaling.yarn_beta_slow": ("rope.beta_slow",),
}
#: What llama.cpp takes where a file has no such key.
_DEFAULTS: dict[str, object] = {
    "rope.freq_base": 10_000,
    "rope.freq_base_swa": 10_000,
    "rope.scaling.yarn_beta_fast": 32,
    "rope.scaling.yarn_beta_slow": 1,
}
_GEMMA2_DEFAULTS = {
    "attn_logit_softcapping": 50,
    "final_logit_softcapping": 30,
    "attention.sliding_window": 4096,
}
#: Keys that no config has, with the values at which llama.cpp computes what the model does.
_NEUTRAL: dict[str, object] = {"attention.causal": True, "rope.scaling.attn_factor": 1}
#: Keys that switch a feature on, which a config without the setting does not have.
_SWITCHES = ("expert_count", "expert_used_count", "attn_logit_softcapping", "final_logit_softcapping")
#: The rope base that transformers takes where a config has none, if it is not llama.cpp's 10,000.
_ROPE_BASES = dict.fromkeys(("mixtral", "gemma3", "gemma3_text"), 1_000_000)
#: A config with more layers than this is damaged, and fails by its count.
_MAX_LAYERS = 1024
_WINDOW, _PATTERN = "attention.sliding_window", "attention.sliding_window_pattern"
_ROPE = re.compile(r"^rope_(parameters|scaling)\.(full_attention\.)?")


def _count(value: object) -> int | None:
    return value if isinstance(value, int) and value > 0 else None


def _are_equal(ours: object, theirs: object) -> bool:
    if isinstance(ours, int | float) and isinstance(theirs, float):
        with contextlib.suppress(OverflowError):
            return math.isclose(ours, theirs, rel_tol=2.0**-23)  # GGUF stores a float32.
    return ours == theirs


def _dotted(value: object, name: str = "") -> Iterator[tuple[str, object]]:
    if not isinstance(value, dict):
        yield name, value
        return
    for key, each in value.items():
        yield from _dotted(each, f"{name}.{key}" if name else key)


def _flattened(config: object) -> dict[str, object]:
    """The language model's values, with the several spellings of the rotary settings under `rope.`."""
    values = {}
    for key, value in sorted(_dotted(config), key=lambda each: each[0].startswith("text_config.")):
        if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
            value = int(value)  # Writers disagree on whether it is 8 or 8.0.
        values[_ROPE.sub("rope.", key.removeprefix("text_config."))] = value
    return values


class Setting(NamedTuple):
    """One GGUF key, with each side's value. None stands for a side that does not give it."""

    key: str
    in_config: object
    in_gguf: object


class Settings:
    """`config` is the content of config.json, or None if the model came without one."""

    def __init__(self, config: object, metadata: Mapping[str, object]) -> None:
        self.architecture = str(metadata["general.architecture"])
        self.family = FAMILIES[self.architecture]
        self.has_config = config is not None
        self.config = _flattened(config or {})
        self._metadata = metadata
        self.rope_type = self._given("rope.scaling.type")
        self._layer_types = self.config.get("layer_types")
        if self._layer_types is None:
            period = self.config.get("sliding_window_pattern", self.family.window_period)
            self._layer_types = self._windows(period)

    def _windows(self, pattern: object) -> list[str] | None:
        """What config.json would hold for a pattern, which is a period or a flag for each layer."""
        layers = self.count("block_count") or 0
        if isinstance(pattern, int) and pattern >= 0 and layers <= _MAX_LAYERS:
            pattern = [not pattern or (at + 1) % pattern for at in range(layers)]
        if not isinstance(pattern, list):
            return None
        return ["sliding_attention" if each else "full_attention" for each in pattern]

    def _is_off(self, key: str) -> bool:
        """Whether the config's silence about a feature means that the model does not have it."""
        if key not in _SWITCHES or "model_type" not in self.config:
            return False
        if key.startswith("expert"):
            return self.architecture == "llama" and self.config["model_type"] != "mixtral"
        return key in self.config or self.architecture == "gemma3"

    def _given(self, key: str) -> object:
        values = (self.config.get(name) for name in _CONFIG_KEYS[key])
        return next((value for value in values if value is not None), None)

    def _stored(self, key: str) -> object:
        return self._metadata.get(f"{self.architecture}.{key}")

    def count(self, key: str) -> int | None:
        """The config has the say, so that a file can't vouch for its own mistake."""
        return _count(self._given(key)) or _count(self._stored(key))

    @property
    def tokens(self) -> int | None:
        """The size of the file's vocabulary. The core gives only a description of a long array."""
        tokens = self._metadata.get("tokenizer.ggml.tokens")
        if isinstance(tokens, list):
            return len(tokens)
        found = re.search(r"(\d{1,20}) items", str(tokens))
        return int(found[1]) if found else None

    def _in_config(self, key: str) -> object:
        value = self._given(key)
        if key == "rope.scaling.type":
            return "none" if value in (None, "default", "llama3", "dynamic") else value
        if key.startswith("rope.scaling.") and self.rope_type == "llama3":
            return None  # These went into the tensor rope_freqs.
        if key.startswith("rope.scaling.") and self.rope_type == "dynamic":
            return None
        if key == _WINDOW and (not self.family.window_period or self._layer_types == self._windows(1)):
            return None  # Either llama.cpp has no window for the architecture, or no layer uses it.
        if value is None and key == "rope.freq_base" and "model_type" in self.config:
            return _ROPE_BASES.get(str(self.config["model_type"]), 10_000)
        if value is None and key == "attention.head_count_kv" and self.architecture == "llama":
            return self._given("attention.head_count")
        if value is None and _CONFIG_KEYS[key] == ("head_dim",) and not self.architecture.startswith("gemma"):
            return _quotient(self._given("embedding_length"), self._given("attention.head_count"))
        return value

    def _in_gguf(self, key: str) -> object:
        if (value := self._stored(key)) is not None:
            return value
        if key == "attention.head_count_kv":
            return self._stored("attention.head_count")
        if key == "rope.scaling.type":
            factor = self._stored("rope.scaling.factor") or self._stored("rope.scale_linear")
            return "none" if factor in (None, 0, 1) else "linear"  # llama.cpp applies a factor with no type.
        if self.architecture == "gemma2" and key in _GEMMA2_DEFAULTS:
            return _GEMMA2_DEFAULTS[key]
        if key == "rope.dimension_count":
            return self._in_gguf("attention.key_length")
        if _CONFIG_KEYS[key] == ("head_dim",):
            return _quotient(self._stored("embedding_length"), self._stored("attention.head_count"))
        return self.tokens if key == "vocab_size" else _DEFAULTS.get(key)

    def _settings(self) -> Iterator[Setting]:
        for key in _CONFIG_KEYS:
            ours = self._in_config(key)
            # A vocabulary that was cut is judged with its embedding.
            if not (key == "vocab_size" and self.family.tokens):
                theirs = self._stored(key) if ours is None and not self._is_off(key) else self._in_gguf(key)
                yield Setting(f"{self.architecture}.{key}", ours, theirs)
        for key, value in self._metadata.items():
            family, _, rest = key.partition(".")
            is_pattern = rest == _PATTERN and self.family.window_period
            if family == self.architecture and rest not in _CONFIG_KEYS and not is_pattern:
                is_given = rest == "attention.causal" and self.config.get("use_bidirectional_attention")
                yield Setting(key, False if is_given else _NEUTRAL.get(rest), value)

    def _compare_windows(self) -> Iterator[Difference]:
        pattern, key = self._stored(_PATTERN), f"{self.architecture}.{_PATTERN}"
        if self.architecture == "gemma3" and not self._stored(_WINDOW):
            pattern = 1
        stored = self._windows(self.family.window_period if pattern is None else pattern)
        if stored is None or self._layer_types is None:
            yield Difference("unchecked", key, note="rxhash can't tell which layers use the sliding window")
        elif stored != self._layer_types:
            detail = "llama.cpp will use the sliding window in other layers than the config says"
            yield Difference("extra", key, note=detail)

    def compare(self) -> Outcome:
        found = list(self._compare())
        differences = [each for each in found if isinstance(each, Difference)]
        outside = [each for each in found if isinstance(each, Unchecked)]
        return Outcome(Sort.VALUE, differences=differences, outside=outside)

    def _compare(self) -> Iterator[Difference | Unchecked]:
        if not self.has_config:
            detail = "the model has none at hand, so head counts and other settings are taken on trust"
            yield Unchecked("config.json", Weight.SUSPECT, detail)
            return
        if (kind := self.config.get("model_type")) and kind not in self.family.model_types:
            detail = f"rxhash knows no conversion of the model type {_text(kind)} to {self.architecture}"
            yield Difference("extra", "general.architecture", note=detail)
        if self.family.window_period:
            yield from self._compare_windows()
        if self.rope_type == "dynamic":
            detail = "the converter drops the config's dynamic scaling, which acts beyond the context length"
            yield Unchecked(f"{self.architecture}.rope.scaling", Weight.SUSPECT, detail)
        for key, ours, theirs in self._settings():
            is_off = ours is None and self._is_off(key.partition(".")[2])
            if _are_equal(ours, theirs) or (is_off and theirs == 0):
                continue
            detail = f"{_text(ours, theirs)} in the config, {_text(theirs, ours)} in the GGUF file"
            if ours is None and not is_off:
                yield Unchecked(key, Weight.SUSPECT, "rxhash finds no such setting in the config")
            elif key.endswith(".context_length"):
                # It is only llama.cpp's default for the size of its cache, and publishers often change it.
                yield Unchecked(key, Weight.SUSPECT, detail)
            else:
                yield Difference("extra", key, note=detail)

    def rope_factors(self) -> list[float] | None:
        """What Llama 3 divides each rotary frequency by. None if the config does not say."""
        names = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
        given = [self._given("rope.freq_base"), *(self.config.get(f"rope.{name}") for name in names)]
        numbers = [each for each in given if isinstance(each, int | float) and 0 < each < 1e30]
        size = _count(self._in_config("attention.key_length"))
        if self.rope_type != "llama3" or len(numbers) < len(given) or not size or size > 1 << 16:
            return None
        base, factor, low, high, context = numbers
        factors = []
        for at in range(0, size, 2):
            turns = context / (2 * math.pi * base ** (at / size))
            kept = 1.0 if turns >= high else 0.0 if turns <= low else (turns - low) / (high - low)
            factors.append(1 / (kept + (1 - kept) / factor))
        return factors


def _quotient(width: object, heads: object) -> int | None:
    return width // heads if isinstance(width, int) and isinstance(heads, int) and heads > 0 else None


def _text(value: object, other: object = None) -> str:
    if isinstance(value, str) and isinstance(other, int | float):
        return f"the text {shortened(repr(value), 40)}"
    return "none" if value is None else shortened(str(value), 40)
