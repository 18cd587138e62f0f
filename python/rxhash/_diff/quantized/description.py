"""Holds a folder's `quantization_config` against its weights, since a loader builds its layers from that alone."""

from __future__ import annotations

import functools
import itertools
import math
import re
from collections.abc import Collection, Iterator, Sequence

from ..._base.parsing import JsonObject
from ..._base.text import listed, quoted
from .layout import BYTE_CODES, PLAIN, Layout, Quantized, Stored
from .table import weights_among

_KEYS = ("quantization_config", "compression_config")
#: NVIDIA's Model Optimizer, and early releases of AutoGPTQ and AutoAWQ, describe the weights in a file apart.
_OWN_FILES = ("hf_quant_config.json", "quantize_config.json", "quant_config.json")
#: For each method that rxhash knows, an ending that one of a weight's tensors must have.
_ENDINGS = {
    "awq": (".qweight",),
    "bitsandbytes": (".quant_map", ".SCB"),
    "compressed-tensors": ("_scale", "_packed"),
    "fbgemm_fp8": ("_scale",),
    "fp8": ("_scale", "_scale_inv"),
    "gptq": (".qweight",),
    "torchao": ("qdata",),
}
_SKIP_LISTS = ("modules_to_not_convert", "llm_int8_skip_modules", "ignored_layers", "ignore")
#: With one of these, a method picks its layers in a way that rxhash does not follow.
_OWN_CHOICES = ("dynamic", "modules_in_block_to_quantize", "modules_to_convert")
#: Files don't say which matrices are linear layers, but those with these names are.
_LINEAR = re.compile(
    r"\.((q|k|v|o|qkv|gate|up|down|gate_up)_proj|query|key|value|query_key_value|fc[12]|c_attn|c_proj|c_fc)$"
)
_HEAD = "lm_head"
_NUMBER = re.compile(r"\.\d+\.")


def _texts(value: object) -> list[str]:
    return [each for each in value if isinstance(each, str)] if isinstance(value, list) else []


@functools.lru_cache(1024)
def _compiled(pattern: str) -> re.Pattern[str] | None:
    """None if it is no regular expression, or one that might run for long."""
    choices = len(re.findall(r"[*+?{(]", pattern))
    if choices > 4 or len(pattern) > 200 or re.search(r"\)[*+{]", pattern):
        return None
    try:
        return re.compile(pattern)
    except (re.error, OverflowError):
        return None


def _from_its_layer(name: str) -> str:
    """Loaders rename what comes before a layer's number, and a config may have either name."""
    number = _NUMBER.search(name)
    return name[number.start() :] if number else name


def _may_name(pattern: str, module: str) -> bool:
    """Loaders differ in how they read a pattern, so this is true if any of them might find the module."""
    if _from_its_layer(pattern) in f"{module}.":
        return True
    compiled = _compiled(pattern.removeprefix("re:"))
    return compiled is None or bool(compiled.search(module[-200:]))


class _Description:
    def __init__(self, config: JsonObject) -> None:
        self._config = config
        is_bitsandbytes = config.get("load_in_4bit") or config.get("load_in_8bit")
        self.method = str(config.get("quant_method") or ("bitsandbytes" if is_bitsandbytes else ""))
        self._skipped = {pattern for key in _SKIP_LISTS for pattern in _texts(config.get(key))}
        self._expressions = [_compiled(each[3:]) for each in self._skipped if each.startswith("re:")]
        groups = config.get("config_groups")
        #: compressed-tensors' schemes for weights, each with the layers that it is for.
        self._schemes: list[tuple[JsonObject, list[str]]] = []
        for group in groups.values() if isinstance(groups, dict) else ():
            if isinstance(group, dict) and isinstance(group.get("weights"), dict):
                self._schemes.append((group["weights"], _texts(group.get("targets"))))

    def _skips(self, module: str) -> bool:
        if module in self._skipped:
            return True
        if self.method != "compressed-tensors":
            steps = module.split(".")
            parents = itertools.accumulate(steps, "{}.{}".format)
            if steps[-1] in self._skipped or not self._skipped.isdisjoint(parents):
                return True
        return any(each and each.match(module[-200:]) for each in self._expressions)

    def _fits(self, layout: Layout) -> bool:
        config = self._config
        if self.method == "bitsandbytes":
            if config.get("load_in_8bit"):
                return layout.code_type == "I8"
            return layout.code_type.lower() == str(config.get("bnb_4bit_quant_type", "fp4"))
        if self.method in ("fp8", "fbgemm_fp8"):
            return layout.code_type == "F4" or (
                layout.code_type != "I8" and _has_blocks(layout, config.get("weight_block_size"))
            )
        if self.method == "compressed-tensors":
            return any(_has_scheme(layout, scheme) for scheme, _ in self._schemes)
        return True

    def describes(self, weight: Quantized) -> bool:
        if not any(part.endswith(_ENDINGS[self.method]) for part in weight.parts):
            return False
        if self._skips(weight.name.removesuffix(".weight")):
            return False
        return not isinstance(weight, Layout) or self._fits(weight)

    def calls_quantized(self, module: str) -> bool:
        """For a linear layer. It is false wherever there is a doubt."""
        # torchao passes over the layers whose shapes don't suit it.
        if self.method == "torchao" or any(map(self._config.get, _OWN_CHOICES)):
            return False
        if any(_may_name(pattern, module) for pattern in self._skipped):
            return False
        if self.method == "bitsandbytes" and self._config.get("llm_int8_skip_modules") is not None:
            return True  # The list replaces the default one, which has the head.
        if self.method != "compressed-tensors":
            return module != _HEAD  # The other methods leave it alone unasked.
        if module == _HEAD and any(_HEAD in pattern for pattern in self._skipped):
            return False
        # At any other stage, the weights are stored as floats.
        if self._config.get("quantization_status") != "compressed" or self._config.get("format") == "dense":
            return False
        for _, targets in self._schemes:
            for target in targets:
                expression = _compiled(target[3:]) if target.startswith("re:") else None
                if target in ("Linear", module) or (expression and expression.match(module[-200:])):
                    return True
        return False


def _has_blocks(layout: Layout, block: object) -> bool:
    """Whether there is one scale for each such block of the last two axes, if a block is given at all."""
    if not isinstance(block, list) or len(block) != 2 or len(layout.shape) < 2:
        return True
    if not all(isinstance(length, int) and length > 0 for length in block):
        return False
    counts = tuple(-(-size // length) for size, length in zip(layout.shape[-2:], block, strict=True))
    return layout.scale_shape[-2:] == counts


def _has_scheme(layout: Layout, scheme: JsonObject) -> bool:
    if scheme.get("num_bits", 8) != layout.bits:
        return False
    if (scheme.get("type", "int") == "int") != (layout.code_type == "I8"):
        return False
    if scheme.get("symmetric") is False and not layout.zero_point:
        return False
    strategy = scheme.get("strategy")
    if strategy == "tensor":
        return math.prod(layout.scale_shape[-2:]) == 1
    if strategy == "channel":
        return _has_blocks(layout, [1, layout.shape[-1]])
    if strategy in ("group", "tensor_group"):
        return _has_blocks(layout, [1, scheme.get("group_size")])
    return _has_blocks(layout, scheme.get("block_structure"))


def _without_scales(tensors: Stored, weights: Collection[Quantized]) -> Iterator[str]:
    """The linear layers that are not quantised, in the stacks of layers where some are, or in all if none is."""
    kinds = {_NUMBER.sub(".", weight.name) for weight in weights}
    stacks = {_NUMBER.split(weight.name)[0] for weight in weights}
    parts = {part for weight in weights for part in weight.parts}
    head = f"{_HEAD}.weight"
    if head in tensors.names and head not in parts:
        yield _HEAD
    for name in tensors.names:
        module = name.removesuffix(".weight")
        if name == module or name in parts or not _NUMBER.search(name):
            continue
        entry = tensors.entry(name)
        has_lost_scale = entry.dtype in BYTE_CODES and f"{module}.scale" not in tensors.names
        if len(entry.shape) != 2 or not (entry.dtype in PLAIN or has_lost_scale):
            continue
        is_linear = _LINEAR.search(module) or _NUMBER.sub(".", name) in kinds
        if is_linear and (not weights or _NUMBER.split(name)[0] in stacks):
            yield module


def misdescribed(
    tensors: Stored, configs: Sequence[JsonObject], files: Collection[str], is_partial: bool
) -> Iterator[str]:
    """What is wrong. `configs` are the model's config and those of its parts."""
    found = [config[key] for config in configs for key in _KEYS if config.get(key)]
    if not found and ("model_type" not in configs[0] or any(name in files for name in _OWN_FILES)):
        return
    weights = weights_among(tensors)
    config = found[0] if found and isinstance(found[0], dict) else {}
    description = _Description(config)
    if not (description.method or "quant_algo" in config):
        if weights:
            yield (
                f"it is absent or names no method, so a loader takes the codes of {listed(weights, 2)} "
                "for plain weights. Save the config that the quantiser wrote"
            )
        return
    if description.method not in _ENDINGS:
        return
    method = quoted(description.method)
    strangers = [name for name, weight in weights.items() if not description.describes(weight)]
    if strangers:
        yield (
            f"it does not describe how {listed(strangers, 2)} came to be quantised: its method {method}, its "
            "bits or blocks, or its list of skipped layers is wrong"
        )
    plain = [] if is_partial else list(_without_scales(tensors, weights.values()))
    plain = list(filter(description.calls_quantized, plain))
    if plain:
        yield (
            f"it has {method} for {listed(plain, 2)}, for which the weights have no scales. Quantise each, "
            "or list it among the skipped layers"
        )
