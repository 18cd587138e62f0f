"""Sets the settings in a GGUF file's metadata beside those of the model's config."""

from __future__ import annotations

import contextlib
import json
import math
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ..._base.side_file import Role
from ..._base.text import shortened
from ..findings import Difference, Unchecked, Weight
from ..settings.values import setting_difference
from .metadata import ARCHITECTURE, DEFAULTS, in_force, quotient, token_count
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
#: Keys that no config has, with the values at which llama.cpp computes what the model does.
_NEUTRAL: dict[str, object] = {"rope.scaling.attn_factor": 1}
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
        self.architecture = str(metadata[ARCHITECTURE])
        self.family = FAMILIES[self.architecture]
        self.has_config = config is not None
        self.config = _flattened(config or {})
        self._whole_config = config
        self._metadata = metadata
        self.tokens = token_count(metadata)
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
    def rows(self) -> int | None:
        """How many tokens a file must have at least, if the tokenizer has that many."""
        counts = [_count(self._given("vocab_size")), self.family.tokens]
        return min(filter(None, counts), default=None)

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
            return quotient(self._given("embedding_length"), self._given("attention.head_count"))
        return value

    def _settings(self) -> Iterator[Setting]:
        for key in _CONFIG_KEYS:
            ours = self._in_config(key)
            # A vocabulary that was cut is judged with its embedding.
            if not (key == "vocab_size" and self.family.tokens):
                name = f"{self.architecture}.{key}"
                is_silent = ours is None and not self._is_off(key)
                yield Setting(name, ours, self._stored(key) if is_silent else in_force(self._metadata, name))
        is_causal = self.config.get("is_causal") is not False and not self.config.get(
            "use_bidirectional_attention"
        )
        causal = f"{self.architecture}.attention.causal"
        yield Setting(causal, is_causal, self._metadata.get(causal, True))
        for key, value in self._metadata.items():
            family, _, rest = key.partition(".")
            is_pattern = rest == _PATTERN and self.family.window_period
            if family == self.architecture and rest not in _CONFIG_KEYS and not is_pattern and key != causal:
                yield Setting(key, _NEUTRAL.get(rest), value)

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

    def _is_idle(self, key: str) -> bool:
        """Whether llama.cpp computes what the model does with a stored value that the config does not give."""
        if key in ("context_length", "vocab_size"):
            return True
        if key.startswith("rope.scaling."):
            scaling = in_force(self._metadata, f"{self.architecture}.rope.scaling.type")
            return scaling == "none" or self._stored(key) == DEFAULTS.get(key)
        has_windows = self.family.window_period and self._layer_types != self._windows(1)
        return key in (_WINDOW, _PATTERN, "rope.freq_base_swa") and not has_windows

    def _left_to_defaults(self, keys: list[str], is_reversed: bool) -> Iterator[Difference]:
        """The file has these settings and config.json does not, so transformers is asked for its defaults."""
        from ..._frameworks.settings import LOADERS, LoaderMissing, Unloadable, copy_for_loaders

        note = "the GGUF file sets it, and rxhash finds no such setting in the config"
        loaded = {}
        if "model_type" in self.config and any(key.partition(".")[2] in _CONFIG_KEYS for key in keys):
            with copy_for_loaders({Role.CONFIG.value: json.dumps(self._whole_config).encode()}) as folder:
                try:
                    filled = Settings(LOADERS[Role.CONFIG].meaning(folder), self._metadata)
                    loaded = {each.key: each.in_config for each in filled._settings()}
                except LoaderMissing:
                    note += ". Install transformers, which knows the defaults"
                except Unloadable as error:
                    note += f", which transformers can't load: {error}"
        for key in keys:
            ours = loaded.get(key)
            theirs = self._metadata[key]
            if ours is None:
                yield Difference("unchecked", key, note=note)
            elif not _are_equal(ours, theirs):
                yield setting_difference(key, *((theirs, ours) if is_reversed else (ours, theirs)))

    def _built_in(self, is_reversed: bool) -> Iterator[Difference | Unchecked]:
        """No GGUF file has these settings, because llama.cpp has them built in for each architecture."""
        is_gemma = self.architecture.startswith("gemma")
        key = "hidden_activation" if self.config.get("hidden_activation") and is_gemma else "hidden_act"
        ours = self.config.get(key)
        # Gemma's first configs say "gelu" for the tanh form.
        names = ("gelu_pytorch_tanh", "gelu_new", "gelu") if is_gemma else ("silu", "swish")
        if ours is not None and ours not in names:
            pair = (names[0], ours) if is_reversed else (ours, names[0])
            yield setting_difference(f"config.json/{key}", *pair)
        fixed: dict[str, object] = {}
        if self.architecture in ("qwen2moe", "qwen3moe"):
            fixed["norm_topk_prob"] = self.architecture == "qwen3moe"
        if self.family.window_period:
            width = quotient(self._given("embedding_length"), self._given("attention.head_count"))
            is_27b = self.count("block_count") == (46 if self.architecture == "gemma2" else 62)
            fixed["query_pre_attn_scalar"] = width if is_27b else self.count("attention.key_length")
        elif self.config.get("use_sliding_window", True) and self.config.get("sliding_window"):
            fixed["sliding_window"] = None
        for key, theirs in fixed.items():
            if self.config.get(key, theirs) != theirs:
                detail = (
                    f"{_text(self.config[key])} in the config, but llama.cpp always takes {_text(theirs)}"
                )
                yield Unchecked(f"config.json/{key}", Weight.SUSPECT, detail)

    def compare(self, in_full: bool, is_reversed: bool) -> Iterator[Difference | Unchecked]:
        """Without `in_full`, only a setting that both sides give can fail."""
        if not self.has_config:
            detail = "the model has none at hand, so head counts and other settings are taken on trust"
            yield Unchecked("config.json", Weight.SUSPECT, detail)
            return
        if (kind := self.config.get("model_type")) and kind not in self.family.model_types:
            detail = f"rxhash knows no conversion of the model type {_text(kind)} to {self.architecture}"
            yield Difference("extra", ARCHITECTURE, note=detail)
        if self.family.window_period:
            yield from self._compare_windows()
        if self.rope_type == "dynamic":
            detail = "the converter drops the config's dynamic scaling, which acts beyond the context length"
            yield Unchecked(f"{self.architecture}.rope.scaling", Weight.SUSPECT, detail)
        unsettled = []
        for key, ours, theirs in self._settings():
            is_off = ours is None and self._is_off(key.partition(".")[2])
            if _are_equal(ours, theirs) or (is_off and theirs == 0):
                continue
            detail = f"{_text(ours, theirs)} in the config, {_text(theirs, ours)} in the GGUF file"
            if ours is None and not is_off and not in_full:
                yield Unchecked(key, Weight.SUSPECT, "rxhash finds no such setting in the config")
            elif ours is None and not is_off:
                if not self._is_idle(key.partition(".")[2]):
                    unsettled.append(key)
            elif key.endswith(".context_length"):
                # It is only llama.cpp's default for the size of its cache, and publishers often change it.
                yield Unchecked(key, Weight.SUSPECT, detail)
            else:
                yield Difference("extra", key, note=detail)
        if unsettled:
            yield from self._left_to_defaults(unsettled, is_reversed)
        if in_full:
            yield from self._built_in(is_reversed)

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


def _text(value: object, other: object = None) -> str:
    if isinstance(value, str) and isinstance(other, int | float):
        return f"the text {shortened(repr(value), 40)}"
    return "none" if value is None else shortened(str(value), 40)
