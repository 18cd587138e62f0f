"""Follows the rules by which transformers loads a checkpoint, so that rxhash needs no table of architectures.

The checkpoint's names go forward through the rules to the live tensors. Where a rule also converts, as
when it stacks experts, the live tensors come back through its reverse. These interfaces are internal to
transformers, and `table.py` deals with their absence.
"""

from __future__ import annotations

import copy
import functools
import re
import types
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch

from ...._base.libraries import is_instance
from ..tensors import from_torch
from .view import CheckpointView, Converter, Fault, Listing, rehearse, stand_in

LIBRARY = "transformers"


def knows(module: torch.nn.Module) -> bool:
    return is_instance(module, "transformers.modeling_utils", "PreTrainedModel")


class _Route(NamedTuple):
    """The way of one name of the checkpoint into the model."""

    name: str
    #: The name after the rules that only rename, and the live name at the end.
    renamed: str
    target: str
    #: The rule that converts its tensor, if one does.
    converter: Any


def _rules(model: Any) -> list[Any]:
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming

    rules = get_model_conversion_mapping(model, hf_quantizer=getattr(model, "hf_quantizer", None))
    # A `key_mapping` that was given to from_pretrained is known only from the rules that the model remembers.
    known = [rule.source_patterns for rule in rules]
    remembered = getattr(model, "_weight_conversions", None) or ()
    own = [rule for rule in remembered if type(rule) is WeightRenaming and rule.source_patterns not in known]
    return [*copy.deepcopy(own), *rules]


def _routes(model: Any, live: Mapping[str, Any], names: Iterable[str]) -> list[_Route]:
    from transformers import core_model_loading

    loading: Any = core_model_loading
    rules, prefix, routes = _rules(model), model.base_model_prefix, []
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    for name in sorted(names, key=loading.dot_natural_key):  # Some rules remember the names before.
        renamed, _ = loading.rename_source_key(name, renamings, [])
        target, pattern = loading.rename_source_key(renamed, [], converters, prefix, live)
        if target not in live and name in live:
            target, pattern = loading.rename_source_key(name, [], [], prefix, live)
        converter = pattern and next(rule for rule in converters if rule.rename_source_key(renamed)[1])
        routes.append(_Route(name, renamed, target, converter))
    return routes


class _Reversal:
    """Turns the live tensors that one rule made back into the checkpoint's, named as after the renamings."""

    def __init__(self, model: Any, route: _Route, always_transposes: bool = False) -> None:
        self._model, self._rule, self._always_transposes = model, route.converter, always_transposes
        first, *_ = patterns = self._rule.target_patterns
        # The loader adds or drops the base model's prefix last, so the rule has its own names for them.
        unprefixed, _ = self._rule.rename_source_key(route.renamed)
        self.inputs = {
            route.target.replace(first, each): unprefixed.replace(first, each) for each in patterns
        }

    def __call__(self, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        reverse, outputs = self._rule.reverse_transform(), []
        for operation in reverse.operations:
            if self._always_transposes and hasattr(operation, "check_dims"):
                operation.check_dims = False
        for live_name, own_name in self.inputs.items():
            output, pattern = reverse.rename_source_key(own_name)
            outputs.append(output)
            reverse.add_tensor(outputs[0], own_name, pattern, tensors[live_name])
        parts = reverse.convert(
            outputs[0], model=_AnyPrefix(self._model, self.inputs), config=self._model.config
        )
        return {name: part[0] if isinstance(part, list) else part for name, part in parts.items()}


class _AnyPrefix:
    """The model, for conversions that look up a parameter by the rule's own name for it."""

    def __init__(self, model: Any, inputs: Mapping[str, str]) -> None:
        self._model, self._live_names = model, {own: live for live, own in inputs.items()}

    def get_parameter(self, name: str) -> object:
        return self._model.get_parameter(self._live_names.get(name, name))

    def __getattr__(self, name: str) -> object:
        return getattr(self._model, name)


def _converted(
    model: Any, live: Mapping[str, Any], converter: Converter, routes: list[_Route], listing: Listing
) -> tuple[dict[str, Any], Iterable[str]]:
    """The checkpoint's tensors that one rule made live tensors of, and the names of those live tensors."""
    reversal, names = _Reversal(model, routes[0]), {route.renamed: route.name for route in routes}
    inputs = tuple(reversal.inputs)
    if not all(name in live for name in inputs):
        return {}, ()
    # Some rules transpose a tensor only if its shape is not the live one, and their reverse never does.
    if listing.shapes[routes[0].name] not in (None, live[routes[0].target].shape):
        reversal = _Reversal(model, routes[0], always_transposes=True)
    parts = converter.results(reversal, inputs)
    return {names.get(name, name): part for name, part in parts.items()}, inputs if parts else ()


def _ignored(model: Any, leftovers: list[_Route]) -> list[str]:
    """The names that the class declares it has no use for."""
    report = types.SimpleNamespace(missing_keys=set(), unexpected_keys={each.target for each in leftovers})
    model._adjust_missing_and_unexpected_keys(report)
    patterns = model._keys_to_ignore_on_load_unexpected or ()

    def is_by_accident(name: str) -> bool:
        # The patterns have no anchors, so GPT-2's "attn.bias" would also excuse a lost "c_attn.bias".
        matching = [each for each in patterns if re.search(each, name)]
        return bool(matching) and not any(
            re.search(rf"(?:(?<!\w)|(?!\w))(?:{each})", name) for each in matching
        )

    return [
        each.name
        for each in leftovers
        if each.target not in report.unexpected_keys and not is_by_accident(each.target)
    ]


def _optional_zeros(model: Any, live: Mapping[str, Any], used: set[str]) -> list[str]:
    """Buffers such as BART's `final_logits_bias`. Any other tensor that may be missing would start at random."""
    names = sorted(set(model._keys_to_ignore_on_load_missing or ()) & live.keys() - used)
    return [
        name
        for name in names
        if type(live[name]) is torch.Tensor and not live[name].is_meta and not live[name].any()
    ]


class _WideTensors:
    """Tells which live tensors the loader keeps in float32 in a model of 16-bit floats."""

    def __init__(self, model: Any, live: Mapping[str, Any], targets: Mapping[str, str]) -> None:
        self._model, self._targets = model, targets
        dtypes = {getattr(each, "dtype", None) for each in live.values()}
        self._dtype = next((each for each in (torch.bfloat16, torch.float16) if each in dtypes), None)
        declared = *(model._keep_in_fp32_modules or ()), *(model._keep_in_fp32_modules_strict or ())
        self._patterns = [each.replace("*", ".*") for each in declared]

    @functools.cached_property
    def _built_wide(self) -> set[str]:
        """The loader also keeps the dtype of a tensor that the class itself creates in float32."""
        try:
            with torch.device("meta"):
                twin = self._model._from_config(copy.deepcopy(self._model.config), dtype=self._dtype)
        except Exception:  # A class may need more than its config. Its wide tensors then stay findings.
            return set()
        return {
            name for name, each in twin.state_dict().items() if getattr(each, "dtype", 0) is torch.float32
        }

    def __call__(self, name: str) -> bool:
        if self._dtype is None or (target := self._targets.get(name)) is None:
            return False
        return any(re.search(each, target) for each in self._patterns) or target in self._built_wide


def _add_ties(view: CheckpointView, model: Any, targets: Mapping[str, str], listing: Listing) -> None:
    """`targets` has the live name for each name of the checkpoint that was not converted."""
    ties: dict[str, str] = model.all_tied_weights_keys
    saved_as = {ties.get(target, target): name for name, target in targets.items()}
    for name in sorted((ties.keys() | ties.values()) - set(targets.values()) - listing.shapes.keys()):
        if (twin := saved_as.get(ties.get(name, name))) is None:
            continue
        if name in view.entries:
            view.ties[name] = twin
        elif "config.json" in listing.files and not _has_tensor(model, name):
            view.faults.append(
                Fault("missing", name, f"loading ties it to {twin}, but the model has lost it")
            )


def _has_tensor(model: Any, name: str) -> bool:
    """It may have one that no state dict lists so, as under a wrapper or a parametrization."""
    return (
        functools.reduce(lambda owner, part: getattr(owner, part, None), name.split("."), model) is not None
    )


def _view(model: Any, live: Mapping[str, Any], listing: Listing) -> CheckpointView:
    routes = _routes(model, live, listing.shapes)
    plain = {each.name: each.target for each in routes if each.target in live and not each.converter}
    entries, used = {name: live[target] for name, target in plain.items()}, set(plain.values())
    by_target: dict[str, list[_Route]] = {}
    for route in routes:
        if route.target in live and route.converter:
            by_target.setdefault(route.target, []).append(route)
    converter = Converter(live)
    for group in by_target.values():
        parts, inputs = _converted(model, live, converter, group, listing)
        entries |= {_free_name(name, entries): part for name, part in parts.items()}
        used.update(inputs)
    never_saved = set(model._keys_to_ignore_on_save or ()) & live.keys() - used
    optional = _optional_zeros(model, live, used)
    for name, value in live.items():
        if name not in used and name not in never_saved and name not in optional:
            entries[_free_name(name, entries)] = value
    owner = type(model).__name__
    leftovers = [each for each in routes if each.target not in live and each.name not in entries]
    view = CheckpointView(
        f"as transformers loads a checkpoint into {owner}",
        entries,
        left_out=dict.fromkeys(sorted(never_saved), f"{owner} never saves it")
        | dict.fromkeys(optional, f"{owner} makes it of zeros if the checkpoint has none, and so it is"),
        ignored=dict.fromkeys(_ignored(model, leftovers), f"{owner} ignores it when it loads"),
        is_kept_wide=_WideTensors(model, live, {each.name: each.target for each in routes}),
    )
    _add_ties(view, model, plain, listing)
    is_untied = any(entries[name] is not entries[twin] for name, twin in view.ties.items())
    view.is_plain = not is_untied and all(entries.get(name) is value for name, value in live.items())
    return view


def _free_name(name: str, taken: Mapping[str, object]) -> str:
    """A live name may be the checkpoint's name for another tensor, and neither may hide the other."""
    return _free_name(f"{name} (in the model)", taken) if name in taken else name


def converts(model: Any, live: Mapping[str, Any], listing: Listing) -> bool:
    """Whether loading this checkpoint does more than rename its tensors."""
    return any(route.converter for route in _routes(model, live, listing.shapes))


def views(model: Any, live: Mapping[str, Any], listing: Listing) -> list[CheckpointView]:
    return [_view(model, live, listing)]


def _spare_names(model: Any, live: Mapping[str, Any]) -> set[str]:
    """The names of tied tensors that saving drops: all that the class declares, as long as one is left."""
    declared = [
        f"{path}.{key}" if path else key
        for path, module in model.named_modules()
        for key in getattr(module, "_tied_weights_keys", None) or ()
    ]
    shared: dict[object, list[str]] = {}
    for name, value in sorted(live.items()):
        identity = from_torch(name, value).identity() if isinstance(value, torch.Tensor) else None
        shared.setdefault(identity or id(value), []).append(name)
    spare: set[str] = set()
    for names in (each for each in shared.values() if len(each) > 1):
        spare.update(
            [name for name in names if any(re.search(each, name) for each in declared)][: len(names) - 1]
        )
    return spare


def as_saved(model: Any, live: Mapping[str, Any]) -> CheckpointView:
    from transformers.core_model_loading import revert_weight_conversion

    dropped = _spare_names(model, live) | set(model._keys_to_ignore_on_save or ())
    kept = {
        name: stand_in(each) for name, each in live.items() if name not in dropped and torch.is_tensor(each)
    }
    outlines = rehearse(lambda tensors: revert_weight_conversion(model, dict(tensors)), kept)
    # The file's names come first among the entries, so a tied tensor is listed under the one that is saved.
    view = _view(model, live, Listing({name: tuple(each.shape) for name, each in outlines.items()}))
    view.is_plain &= not dropped
    return view
