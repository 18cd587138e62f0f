"""Finds the adapter_config.json that governs an adapter, and parses it into an `AdapterConfig`.

Parsing takes any config that a report can describe. A merge needs more, which `require_mergeable` checks.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import os
import posixpath
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any, TypeAlias, TypedDict

from .._base.parsing import parse_json
from .._base.text import StrPath, is_url, listed, quoted, shown
from .._errors import FormatError
from .._io.opening import locate

# What is particular to the adapter folders that mlx-lm writes.

MLX_WEIGHTS = "adapters.safetensors"
_SNAPSHOT = re.compile(r"\d{7,}_adapters\.safetensors")


def _is_mlx_file(name: str) -> bool:
    return name == MLX_WEIGHTS or bool(_SNAPSHOT.fullmatch(name))


def is_snapshot(name: str, folder: Collection[str]) -> bool:
    """Whether a file holds an earlier step of training, beside the file that MLX loads."""
    return MLX_WEIGHTS in folder and bool(_SNAPSHOT.fullmatch(name))


CONFIG = "adapter_config.json"
MAX_CONFIG = 16 << 20
#: An alpha that is no finite number is text, so that a report can give it as strict JSON.
Alpha: TypeAlias = float | str

#: What PEFT takes for lora_alpha if a config has none.
_DEFAULT_ALPHA = 8
_MAX_ALPHA = 1e30
#: A group that repeats, as in `(a+)+`, can make a match take for ever.
_REPEATED_GROUP = re.compile(r"(?<!\\)\)[*+{]")
_FIRST_NUMBER = re.compile(r".*?\.[^.]*\.(?P<at>\d+)\.")
#: The values of PEFT's init_lora_weights, besides False, with which neither factor starts at zero.
_NONZERO_INITS = ("pissa", "olora", "corda", "loftq", "orthogonal", "lora_ga")
#: With these values of init_lora_weights, PEFT rewrites the base weights as it sets the adapter up.
_REWRITES_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga", "astra")
#: Besides these, any `use_*` or `*_config` that is set and not known to be plain selects a variant of LoRA.
_VARIANTS = ("trainable_token_indices", "layer_replication", "alora_invocation_tokens")
_PLAIN = ("use_dora", "use_rslora", "eva_config", "loftq_config", "megatron_config", "runtime_config")


def cannot_compute(label: str, cause: str) -> FormatError:
    return FormatError(
        f"{label}: {cause}, so rxhash can't compute its merge. Merge it with the library that made it, and "
        "compare with that result, without an adapter."
    )


def _invalid(label: str, cause: str) -> FormatError:
    return FormatError(f"{label}: {CONFIG} {cause}. Export the adapter again.")


@functools.lru_cache(4096)  # A rank_pattern may have a key for each layer, which is more than `re` keeps.
def _compiled(label: str, setting: str, pattern: str, template: str = "{}") -> re.Pattern[str]:
    """A regular expression from a config, inside the `template` that PEFT puts around it."""
    if _REPEATED_GROUP.search(pattern):
        raise FormatError(
            f"{label}: the {setting} {quoted(pattern)} repeats a group, so matching it may never "
            f"end. Simplify it in {CONFIG}."
        )
    try:
        return re.compile(template.format(pattern))
    except (re.error, RecursionError, OverflowError):
        raise _invalid(
            label, f"has the {setting} {quoted(pattern)}, which is no regular expression"
        ) from None


class ScaleFacts(TypedDict):
    """The settings that, with the rank, scale an adapter's effect."""

    lora_alpha: Alpha
    alpha_pattern: dict[str, Alpha]
    use_rslora: bool


@dataclasses.dataclass(frozen=True)
class AdapterConfig:
    """An adapter's settings in PEFT's terms. The defaults are those of an adapter that has no config."""

    #: How messages name the adapter.
    label: str
    #: The config's path within the adapter's source.
    file: str | None = None
    is_mlx: bool = False
    peft_type: str = "LORA"
    rank: int | None = None
    rank_pattern: dict[str, int] = dataclasses.field(default_factory=dict)
    alpha: Alpha | None = None
    alpha_pattern: dict[str, Alpha] = dataclasses.field(default_factory=dict)
    use_rslora: bool = False
    use_dora: bool = False
    fan_in_fan_out: bool = False
    init_lora_weights: bool | str = True
    #: The parameters whose factors stack all experts.
    target_parameters: tuple[str, ...] = ()
    #: The keys that are set and make it neither LoRA nor PEFT's DoRA, such as `use_qalora`.
    variants: tuple[str, ...] = ()
    #: Each of these two is a regular expression, or else the ends of modules' names.
    target_modules: str | tuple[str, ...] | None = None
    exclude_modules: str | tuple[str, ...] = ()
    modules_to_save: tuple[str, ...] = ()
    layers_to_transform: tuple[object, ...] = ()
    layers_pattern: tuple[str, ...] = ()
    ensure_weight_tying: bool = False

    @property
    def ranks(self) -> list[int]:
        """The ranks that it allows, its default first. With none, it allows any."""
        return [] if self.rank is None else [self.rank, *self.rank_pattern.values()]

    @property
    def nonzero_init(self) -> str | None:
        """The setting with which an adapter looks trained before its first step, if it has one."""
        if self.init_lora_weights is False or self._starts_as(_NONZERO_INITS):
            return f"init_lora_weights={shown(self.init_lora_weights)}"
        return None

    @property
    def _default_alpha(self) -> Alpha:
        return _DEFAULT_ALPHA if self.alpha is None else self.alpha

    @property
    def _alpha_name(self) -> str:
        return "the scale" if self.is_mlx else "lora_alpha"

    def _starts_as(self, inits: tuple[str, ...]) -> bool:
        return str(self.init_lora_weights).lower().startswith(inits)

    def _first_match(self, setting: str, keys: Iterable[str], module: str) -> str | None:
        """The key of a `rank_pattern` or an `alpha_pattern` that PEFT applies to a module."""
        for key in keys:
            pattern = _compiled(self.label, setting, key, r"(?:^|\.)(?:{})$")
            if key == module or pattern.search(module):
                return key
        return None

    def _names(self, setting: str, names: str | tuple[str, ...], module: str) -> bool:
        if isinstance(names, str):
            return bool(_compiled(self.label, setting, names).fullmatch(module))
        return any(f".{module}".endswith(f".{name}") for name in names)

    def _is_in_chosen_layer(self, module: str) -> bool:
        if not self.layers_to_transform:
            return True
        patterns = []
        for each in self.layers_pattern:
            patterns.append(_compiled(self.label, "layers_pattern", each, r"(?:^|.*?\.){}\.(?P<at>\d+)\."))
        for pattern in patterns or [_FIRST_NUMBER]:
            found = pattern.match(module)
            if found:
                return found["at"] is not None and int(found["at"]) in self.layers_to_transform
        return False

    def targets(self, module: str) -> bool | None:
        """Whether PEFT adapts the module of this name. It is None if only the model's class could tell."""
        if self._names("exclude_modules", self.exclude_modules, module):
            return False
        if any(f".{name}." in f".{module}." for name in self.modules_to_save):
            return False
        targets = self.target_modules
        if isinstance(targets, str) and targets.lower() == "all-linear":
            return None
        if targets is None:
            return None if self._is_in_chosen_layer(module) else False
        if not self._names("target_modules", targets, module):
            may_be_tied = self.ensure_weight_tying and not _FIRST_NUMBER.match(module)
            return None if may_be_tied else False
        return isinstance(targets, str) or module in targets or self._is_in_chosen_layer(module)

    def targets_parameter(self, name: str) -> bool:
        return self._names("target_parameters", self.target_parameters, name)

    def saves_a_copy(self, name: str) -> bool:
        """Whether PEFT trains a copy of this tensor's module, which leaves a tensor that was tied to it alone."""
        return not self.ensure_weight_tying and any(f"{each}." in name for each in self.modules_to_save)

    def rank_of(self, name: str) -> int | None:
        """The rank for a module or a parameter, by its name in the base model."""
        key = self._first_match("rank_pattern", self.rank_pattern, name)
        return self.rank if key is None else self.rank_pattern[key]

    def alpha_of(self, name: str) -> Alpha:
        key = self._first_match("alpha_pattern", self.alpha_pattern, name)
        return self._default_alpha if key is None else self.alpha_pattern[key]

    def stacked_parameters(self, module: str) -> list[str]:
        """The module's parameters that `target_parameters` names."""
        module = module.replace(".base_layer", "")
        found = []
        for target in self.target_parameters:
            owner, _, parameter = target.rpartition(".")
            if f".{module}".endswith(f".{owner}" if owner else "experts"):
                found.append(parameter)
        return found

    def zero_alpha(self, module: str) -> str | None:
        """The setting that gives this module an alpha of 0, if one does."""
        if self.alpha != 0 and 0 not in self.alpha_pattern.values():
            return None
        # PEFT matches the names of the base model, and of the parameter where it adapts one.
        name = module.removeprefix("base_model.model.").replace(".base_layer", "")
        names = [f"{name}.{parameter}" for parameter in self.stacked_parameters(module)] or [name]
        if any(self.alpha_of(each) != 0 for each in names):
            return None
        if self._first_match("alpha_pattern", self.alpha_pattern, names[0]) is None:
            return self._alpha_name
        return "the alpha from alpha_pattern"

    def problems(self) -> list[str]:
        """What keeps the adapter from being fresh or trained, whatever its factors hold."""
        if isinstance(self.alpha, str):
            return [f"{self._alpha_name} is {self.alpha}, which is not a finite number"]
        for key, alpha in self.alpha_pattern.items():
            if isinstance(alpha, str):
                return [f"the alpha_pattern for {quoted(key)} is {alpha}, which is not a finite number"]
        return []

    def scale_facts(self) -> ScaleFacts | None:
        if self.file is None:
            return None
        return ScaleFacts(
            lora_alpha=self._default_alpha, alpha_pattern=self.alpha_pattern, use_rslora=self.use_rslora
        )

    def require_mergeable(self) -> None:
        """Refuse an adapter whose merge is not a plain product at a known scale."""
        if self.file is None:
            raise FormatError(
                f"{self.label}: no {CONFIG} was found, so the adapter's scale is unknown. Give the folder "
                "that holds it and the weights, unpacked if it is an archive."
            )
        if self.peft_type != "LORA":
            setting = "fine_tune_type" if self.is_mlx else "peft_type"
            raise cannot_compute(self.label, f"its {setting} is {quoted(self.peft_type)} and not LoRA")
        if "use_dora" in self.variants:
            raise cannot_compute(self.label, "it is a DoRA adapter of MLX")
        if self.variants:
            raise cannot_compute(self.label, f"its config sets {quoted(self.variants[0])}")
        if self._starts_as(_REWRITES_BASE):
            init = shown(self.init_lora_weights)
            raise cannot_compute(self.label, f"init_lora_weights={init} also rewrites the base")
        if self.rank is None:
            raise _invalid(self.label, "gives no valid rank")
        if not _is_usable(self.alpha):
            raise _invalid(self.label, "gives no valid scale" if self.is_mlx else "gives no valid lora_alpha")
        if not all(map(_is_usable, self.alpha_pattern.values())):
            raise _invalid(self.label, "gives no valid alpha_pattern")

    def scale(self, module: str, rank: int) -> float:
        """What multiplies the product of a module's factors, which have this rank, in a mergeable adapter."""
        declared = self.rank_of(module)
        if declared != rank:
            cause = f"gives {quoted(module)} the rank {declared}, but its factors have rank {rank}"
            raise _invalid(self.label, cause)
        return float(self.alpha_of(module)) / (math.sqrt(rank) if self.use_rslora else rank)


def _is_usable(alpha: Alpha | None) -> bool:
    return isinstance(alpha, int | float) and abs(alpha) < _MAX_ALPHA


def _rank(label: str, value: object) -> int:
    if type(value) is not int or not 0 < value < 1 << 32:
        raise _invalid(label, "gives no valid rank")
    return value


def _alpha(value: object) -> Alpha:
    if type(value) is int or (type(value) is float and math.isfinite(value)):
        return value
    return shown(value)


def _pattern(label: str, content: dict[str, Any], key: str) -> dict[str, object]:
    pattern = content.get(key) or {}
    if not isinstance(pattern, dict):
        raise _invalid(label, f"gives no valid {key}")
    return pattern


def _items(value: object) -> tuple[object, ...]:
    """PEFT takes one item in the place of a list."""
    if value is None or value == "":
        return ()
    return tuple(value) if isinstance(value, list) else (value,)


def _texts(value: object) -> tuple[str, ...]:
    return tuple(map(str, _items(value)))


def _module_names(value: object) -> str | tuple[str, ...]:
    return value if isinstance(value, str) else _texts(value)


def _from_peft(label: str, file: str, content: dict[str, Any]) -> AdapterConfig:
    variants = []
    for key, value in content.items():
        may_be_variant = key in _VARIANTS or key.startswith("use_") or key.endswith("_config")
        if value and may_be_variant and key not in _PLAIN:
            variants.append(key)
    ranks = _pattern(label, content, "rank_pattern")
    alphas = _pattern(label, content, "alpha_pattern")
    peft_type = content.get("peft_type", "LORA")
    init = content.get("init_lora_weights")
    targets = content.get("target_parameters")
    modules = content.get("target_modules")
    return AdapterConfig(
        label,
        file,
        peft_type=peft_type if isinstance(peft_type, str) else shown(peft_type),
        rank=_rank(label, content["r"]) if "r" in content else None,
        rank_pattern={key: _rank(label, value) for key, value in ranks.items()},
        alpha=_alpha(content["lora_alpha"]) if "lora_alpha" in content else None,
        alpha_pattern={key: _alpha(value) for key, value in alphas.items()},
        use_rslora=bool(content.get("use_rslora")),
        use_dora=bool(content.get("use_dora")),
        fan_in_fan_out=bool(content.get("fan_in_fan_out")),
        init_lora_weights=init if isinstance(init, bool | str) else True,
        target_parameters=tuple(map(str, targets)) if isinstance(targets, list) else (),
        variants=tuple(variants),
        target_modules=None if modules is None else _module_names(modules),
        exclude_modules=_module_names(content.get("exclude_modules")),
        modules_to_save=_texts(content.get("modules_to_save")),
        layers_to_transform=_items(content.get("layers_to_transform")),
        layers_pattern=_texts(content.get("layers_pattern")),
        ensure_weight_tying=bool(content.get("ensure_weight_tying")),
    )


def _from_mlx(label: str, file: str, content: dict[str, Any]) -> AdapterConfig:
    parameters = content["lora_parameters"]
    rank = _rank(label, parameters.get("rank"))
    scale = _alpha(parameters.get("scale"))
    kind = str(content.get("fine_tune_type", "lora"))
    variants = []
    if kind == "dora" or content.get("use_dora"):
        variants.append("use_dora")
    if "alpha" in parameters:  # It is then unclear which of the two scaled the product.
        variants.append("lora_parameters.alpha")
    return AdapterConfig(
        label,
        file,
        is_mlx=True,
        peft_type="LORA" if kind in ("lora", "dora") else kind,
        rank=rank,
        # MLX multiplies by its scale, where PEFT multiplies by `lora_alpha / r`.
        alpha=scale if isinstance(scale, str) else _alpha(scale * rank),
        variants=tuple(variants),
    )


def _home(file: str, configs: Mapping[str, object]) -> str:
    """The nearest folder at or above a file that has a config, or else the file's own folder."""
    parts = file.split("/")[:-1]
    for depth in range(len(parts), -1, -1):
        folder = "/".join(parts[:depth])
        if posixpath.join(folder, CONFIG) in configs:
            return folder
    return "/".join(parts)


def find_config(label: str, factor_files: Iterable[str], configs: Mapping[str, object]) -> AdapterConfig:
    """The config that governs the files that hold the factors. `configs` has each one's JSON by its path."""
    homes = sorted({_home(file, configs) for file in factor_files}) or [""]
    if len(homes) > 1:
        raise FormatError(
            f"{label}: it holds {len(homes):,} adapters, in {listed(home or '.' for home in homes)}. "
            "Give one of those folders."
        )
    file = posixpath.join(homes[0], CONFIG)
    if file not in configs:
        return AdapterConfig(label)
    content = configs[file]
    if not isinstance(content, dict):
        raise _invalid(label, "is no JSON object")
    if "r" not in content and isinstance(content.get("lora_parameters"), dict):
        return _from_mlx(label, file, content)
    return _from_peft(label, file, content)


def configs_at(place: StrPath) -> dict[str, object]:
    """The config in a folder, or beside a local file that has the name under which PEFT or MLX loads it."""
    if not is_url(place) and os.path.isfile(place):
        name = os.path.basename(place)
        if not (name.startswith("adapter_model.") or _is_mlx_file(name)):
            return {}
        place = os.path.dirname(os.path.abspath(place))
    location = locate(place)
    if location is None:
        return {}
    with location.folder as folder:
        if not location.is_folder or CONFIG not in folder.listing(location.path)[0]:
            return {}
        with folder.open(location.path + CONFIG) as opened:
            return {CONFIG: parse_json(opened.reader.read_small_file(MAX_CONFIG), opened.reader.label)}
