"""Sees a model with PEFT adapters as an adapter's folder holds it, and checks that the adapter is in force."""

from __future__ import annotations

import contextlib
import json
import math
import re
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ...._base.libraries import is_instance
from ...._base.text import counted, listed, quoted
from ...._errors import FormatError
from ..stacks.table import is_shard
from . import transformers
from .view import CheckpointView, Fault, Listing, stand_in

LIBRARY = "peft"
_SETTINGS = (".scaling", "._disable_adapters", "._active_adapter")
#: The parts of a module's path that are not in the name that an adapter's config gives it.
_WRAPPERS = re.compile(r"^base_model\.model\.|_orig_mod\.|\.(base_layer|_checkpoint_wrapped_module)\b")


def knows(module: torch.nn.Module) -> bool:
    """transformers' own models can hold adapters too, from `add_adapter` or `load_adapter`."""
    return _is_wrapper(module) or getattr(module, "_hf_peft_config_loaded", False) is True


def _is_wrapper(module: torch.nn.Module) -> bool:
    return is_instance(module, "peft.peft_model", "PeftModel")


def _active(model: Any) -> list[str]:
    return list(model.active_adapters if _is_wrapper(model) else model.active_adapters())


def _saved(model: Any, live: Mapping[str, Any], adapter: str, embeddings: bool) -> dict[str, Any]:
    from peft import get_peft_model_state_dict

    # PEFT would gather a DTensor from all ranks, so it is shown a stand-in.
    tensors = {name: each for name, each in live.items() if torch.is_tensor(each)}
    shown = {name: stand_in(each) if is_shard(each) else each for name, each in tensors.items()}
    real = {id(each): live[name] for name, each in shown.items()}
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        saved = get_peft_model_state_dict(model, shown, adapter, save_embedding_layers=embeddings)
    prefix = "" if _is_wrapper(model) else "base_model.model."
    return {prefix + name: real.get(id(each), each) for name, each in saved.items()}


def _implied_scale(config: Any, path: str, layer: Any, adapter: str) -> float:
    from peft.utils.other import get_pattern_key

    name = _WRAPPERS.sub("", path)
    if parameter := getattr(layer, "parameter_name", None):
        name = f"{name}.{parameter}"
    alphas, rank = config.alpha_pattern or {}, layer.r[adapter]
    default = config.lora_alpha if hasattr(config, "lora_alpha") else config.alpha
    if config.peft_type == "ADALORA":  # Its layers divide by the rank that remains, as they compute.
        return float(default if default > 0 else rank)
    alpha: Any = alphas.get(get_pattern_key(list(alphas), name), default)
    return float(alpha / (math.sqrt(rank) if getattr(config, "use_rslora", False) else rank))


def _faults(model: Any, adapter: str) -> Iterator[Fault]:
    """Everything by which the model computes something other than its base with just this adapter."""
    config, subject = model.peft_config[adapter], f"the adapter {quoted(adapter)}"
    layers = {path: each for path, each in model.named_modules() if "_disable_adapters" in vars(each)}
    disabled = sum(bool(each._disable_adapters) for each in layers.values())
    if disabled or vars(model).get("_adapters_disabled"):
        where = f" in {disabled:,} of {counted(len(layers), 'layer')}" if disabled else ""
        yield Fault("extra", "disable_adapters", f"{subject} is disabled{where}")
    if merged := {name for each in layers.values() for name in vars(each).get("merged_adapters", ())}:
        yield Fault("extra", "merged_adapters", f"{listed(sorted(merged))} is merged into the base weights")
    active = {tuple(each.active_adapters) for each in layers.values() if _holds(each, adapter)}
    if others := (active | {tuple(_active(model))}) - {(adapter,)}:
        names = listed(min(others)) or "none"
        yield Fault(
            "extra", "active_adapters", f"{subject} should be the one in use, but the model uses {names}"
        )
    if config.peft_type not in ("LORA", "ADALORA", "LOHA", "LOKR"):
        return
    for path, layer in layers.items():
        if adapter in vars(layer).get("scaling", ()):
            found, implied = layer.scaling[adapter], _implied_scale(config, path, layer, adapter)
            if not math.isclose(found, implied, rel_tol=1e-9):
                detail = f"the layer scales {subject} by {found:.9g}, and its config gives {implied:.9g}"
                yield Fault("extra", f"{path}.scaling", detail)


def _holds(layer: Any, adapter: str) -> bool:
    return any(adapter in (getattr(layer, name, None) or ()) for name in layer.adapter_layer_names)


def _view(model: Any, live: Mapping[str, Any], adapter: str, entries: dict[str, Any]) -> CheckpointView:
    held = set(map(id, entries.values()))
    # A layer's settings are not left out, since `_faults` checks them.
    others = [name for name, each in live.items() if id(each) not in held and not name.endswith(_SETTINGS)]
    config = json.loads(json.dumps(model.peft_config[adapter].to_dict(), default=_as_json))
    return CheckpointView(
        f"as PEFT saves the adapter {quoted(adapter)}",
        entries,
        keeps_ties=False,
        left_out=dict.fromkeys(others, "not saved with this adapter"),
        is_kept_wide=lambda name: True,  # PEFT turns adapters into float32 as it loads them.
        faults=list(_faults(model, adapter)),
        adapter_config=config,
    )


def _as_json(value: object) -> object:
    return sorted(value) if isinstance(value, set) else str(value)


def views(model: Any, live: Mapping[str, Any], listing: Listing) -> list[CheckpointView]:
    """One for each adapter that the checkpoint may be, the active one first."""
    found, active = [], _active(model)
    is_adapter_folder = "adapter_config.json" in listing.files
    for adapter in sorted(model.peft_config, key=lambda name: name not in active):
        entries = _saved(model, live, adapter, embeddings=False)
        if not is_adapter_folder and (entries.keys() - live.keys()).isdisjoint(listing.shapes):
            continue
        if not entries:
            gone = f"the model has no layer of the adapter {quoted(adapter)} left, as after merge_and_unload"
            return [CheckpointView("", dict(live), faults=[Fault("extra", "merged_adapters", gone)])]
        if more := listing.shapes.keys() - entries.keys():  # Only the file tells if embeddings were saved.
            entries |= {
                name: each for name, each in _saved(model, live, adapter, True).items() if name in more
            }
        found.append(_view(model, live, adapter, entries))
    return found or _base_views(model, live, listing)


def _base_views(model: Any, live: Mapping[str, Any], listing: Listing) -> list[CheckpointView]:
    """The model against its base's checkpoint, where loading converted tensors, as when it stacks experts.

    Elsewhere PEFT's wrappers only add to the names, and the usual pairing sees through that.
    """
    if not _is_wrapper(model) or not transformers.knows(base := model.get_base_model()):
        return []
    unwrapped = {_WRAPPERS.sub("", name): each for name, each in live.items()}
    if len(unwrapped) < len(live) or not transformers.converts(base, unwrapped, listing):
        return []
    return transformers.views(base, unwrapped, listing)


def _saves_embeddings(model: Any, adapter: str) -> bool:
    """What PEFT's "auto" decides, but without its question to the hub."""
    config = model.peft_config[adapter]
    if not hasattr(model, "get_input_embeddings"):
        return False
    layers = model.get_input_embeddings(), model.get_output_embeddings()
    targets = getattr(config, "target_modules", None) or ()
    is_targeted = any(hasattr(each, "base_layer") for each in layers) and (
        isinstance(targets, str) or not {"embed_tokens", "lm_head"}.isdisjoint(targets)
    )
    uses_tokens = config.peft_type == "TRAINABLE_TOKENS" or getattr(config, "trainable_token_indices", None)
    if is_targeted and not uses_tokens:
        return True
    with contextlib.suppress(OSError, ValueError):  # PEFT too takes a base that it can't find as unchanged.
        if (size := getattr(model.config, "vocab_size", None)) and (base := config.base_model_name_or_path):
            return bool(type(model.config).from_pretrained(base, local_files_only=True).vocab_size != size)
    return False


def as_saved(model: Any, live: Mapping[str, Any]) -> CheckpointView:
    if len(active := _active(model)) != 1:
        raise FormatError(
            f"The model has {counted(len(active), 'active adapter')}, and each adapter is saved by itself. "
            "Choose one with set_adapter."
        )
    return _view(model, live, active[0], _saved(model, live, active[0], _saves_embeddings(model, active[0])))
