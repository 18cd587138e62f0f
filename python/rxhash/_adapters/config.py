"""Finds the adapter_config.json that governs an adapter, and reads its ranks and alphas."""

from __future__ import annotations

import math
import posixpath
import re
from collections.abc import Iterable
from typing import TypedDict

from .._base.text import listed, quoted, shown
from .._errors import FormatError
from .factors import factor_named
from .mlx import as_peft_config, mlx_parameters
from .reading import CONFIG, Contents

#: A group that repeats, as in `(a+)+`, can make a match take for ever.
_REPEATED_GROUP = re.compile(r"(?<!\\)\)[*+{]")
#: The values of PEFT's init_lora_weights, besides False, with which neither factor starts at zero.
_NONZERO_INITS = ("pissa", "olora", "corda", "loftq", "orthogonal", "lora_ga")


def _home(file: str, contents: Contents) -> str:
    """The nearest folder at or above a file that has a config, or else the file's own folder."""
    parts = file.split("/")[:-1]
    folders = ["/".join(parts[:depth]) for depth in range(len(parts), -1, -1)]
    return next((each for each in folders if posixpath.join(each, CONFIG) in contents.configs), folders[0])


def _config_file(contents: Contents) -> str | None:
    files = {numbers.file for name, numbers in contents.numbers.items() if factor_named(name)}
    homes = sorted({_home(file, contents) for file in files})
    if len(homes) > 1:
        raise FormatError(
            f"{contents.label}: it holds {len(homes):,} adapters, in {listed(home or '.' for home in homes)}. "
            "Give one of those folders."
        )
    return next((name for home in homes if (name := posixpath.join(home, CONFIG)) in contents.configs), None)


def is_finite(value: object) -> bool:
    return type(value) is int or (type(value) is float and math.isfinite(value))


def first_match(label: str, setting: str, keys: Iterable[str], module: str) -> str | None:
    """The key of a `rank_pattern` or an `alpha_pattern` that PEFT applies to a module."""
    for key in keys:
        if _REPEATED_GROUP.search(key):
            raise FormatError(
                f"{label}: the {setting} {quoted(key)} repeats a group, so matching it may never "
                f"end. Simplify it in {CONFIG}."
            )
        try:
            if key == module or re.search(rf"(?:^|\.)(?:{key})$", module):
                return key
        except (re.error, RecursionError, OverflowError):
            raise FormatError(
                f"{label}: {CONFIG} has the {setting} {quoted(key)}, which is no regular expression. "
                "Export the adapter again."
            ) from None
    return None


class Scale(TypedDict):
    """The settings that, with the rank, scale an adapter's effect. An alpha that is no finite number is text."""

    lora_alpha: object
    alpha_pattern: dict[str, object]
    use_rslora: bool


class Config:
    """An adapter's settings. If it has no config file, they are defaults that allow any rank."""

    def __init__(self, contents: Contents) -> None:
        self._label, self.file = contents.label, _config_file(contents)
        config = contents.configs[self.file] if self.file else {}
        self._alpha_name = "lora_alpha"
        if (parameters := mlx_parameters(config)) is not None:
            config, self._alpha_name = as_peft_config(parameters), "the scale"
        if not isinstance(config, dict):
            raise self._error("gives no valid rank")
        pattern = config.get("rank_pattern") or {}
        if not isinstance(pattern, dict) or not all(
            type(r) is int and r > 0 for r in (config.get("r", 1), *pattern.values())
        ):
            raise self._error("gives no valid rank")
        #: The ranks that it allows, its default first.
        self.ranks: list[int] = [config["r"], *pattern.values()] if "r" in config else []
        targets = config.get("target_parameters")
        self._parameters = (
            [str(each).rpartition(".") for each in targets] if isinstance(targets, list) else []
        )
        self._alpha, self._alphas = config.get("lora_alpha", 8), config.get("alpha_pattern") or {}
        if not isinstance(self._alphas, dict):
            raise self._error("has an alpha_pattern that is no mapping")
        init = config.get("init_lora_weights")
        is_nonzero = init is False or (isinstance(init, str) and init.lower().startswith(_NONZERO_INITS))
        #: The setting with which an adapter looks trained before its first step, if it has one.
        self.nonzero_init = f"init_lora_weights={shown(init)}" if is_nonzero else None
        self.fan_in_fan_out = bool(config.get("fan_in_fan_out"))
        self._rslora = bool(config.get("use_rslora"))
        self._has_zero = 0 in (self._alpha, *self._alphas.values())

    def _error(self, cause: str) -> FormatError:
        return FormatError(f"{self._label}: {CONFIG} {cause}. Export the adapter again.")

    def problems(self) -> list[str]:
        alphas = {self._alpha_name: self._alpha} | {
            f"the alpha_pattern for {quoted(key)}": alpha for key, alpha in self._alphas.items()
        }
        return [
            f"{name} is {shown(alpha)}, which is not a finite number"
            for name, alpha in alphas.items()
            if not is_finite(alpha)
        ][:1]

    def scale(self) -> Scale | None:
        """The scale as strict JSON, or None if there is no config file."""

        def plain(alpha: object) -> object:
            return alpha if is_finite(alpha) else shown(alpha)

        if self.file is None:
            return None
        pattern = {key: plain(alpha) for key, alpha in self._alphas.items()}
        return {"lora_alpha": plain(self._alpha), "alpha_pattern": pattern, "use_rslora": self._rslora}

    def stacked_parameters(self, module: str) -> list[str]:
        """The module's parameters that `target_parameters` names. Their factors stack all experts."""
        module = module.replace(".base_layer", "")
        return [name for owner, _, name in self._parameters if module.endswith(owner or "experts")]

    def zero_alpha(self, module: str) -> str | None:
        """The setting that gives this module an alpha of 0, if one does."""
        if not self._has_zero:
            return None
        # PEFT matches the names of the base model, and of the parameter where it adapts one.
        name = module.removeprefix("base_model.model.").replace(".base_layer", "")
        names = [f"{name}.{parameter}" for parameter in self.stacked_parameters(module)] or [name]
        keys = [first_match(self._label, "alpha_pattern", self._alphas, each) for each in names]
        if any((self._alpha if key is None else self._alphas[key]) != 0 for key in keys):
            return None
        return self._alpha_name if keys[0] is None else "the alpha from alpha_pattern"
