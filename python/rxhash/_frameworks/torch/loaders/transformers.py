"""Follows the rules by which transformers loads a checkpoint, so that rxhash needs no table of architectures.

The checkpoint's names go forward through the rules to the live tensors. Where a rule also converts, as
when it stacks experts, the live tensors come back through its reverse. These interfaces are internal to
transformers, and `table.py` deals with their absence.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import importlib
import json
import re
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch

from ...._base.libraries import is_instance
from ...._tensor.views import Cut, cut_of
from ..tensors import from_torch
from .twin import config_from, default_dtype, twin_of
from .view import CheckpointView, Converter, Fault, Listing, rehearse, stand_in

LIBRARY = "transformers"
#: wav2vec 2.0 and its kin put this in the place of the frames that training masks. Their checkpoints often lack it.
_TRAINING_MASK = "masked_spec_embed"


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

    quantizer = getattr(model, "hf_quantizer", None)
    if is_instance(quantizer, "transformers.quantizers.quantizer_torchao", "TorchAoHfQuantizer"):
        quantizer = None  # Its rule has no reverse, so `_flattened` stands in for that.
    rules = get_model_conversion_mapping(model, hf_quantizer=quantizer)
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


def _parts_of_other_classes(model: Any, names: list[str]) -> set[str]:
    """Such as BERT's pooler, in a checkpoint for BertForMaskedLM, which never builds one."""
    from transformers.models.auto import modeling_auto

    def loaded_by(kind: Any) -> set[str]:
        twin = twin_of(kind, model.config)
        state = twin.state_dict()
        return {each.name for each in _routes(twin, state, names) if each.target in state}

    parts: set[str] = set()
    with contextlib.suppress(Exception):  # A class may need more than its config.
        own = loaded_by(type(model))
        for mapping in modeling_auto.MODEL_MAPPING, modeling_auto.MODEL_FOR_PRETRAINING_MAPPING:
            if type(model.config) in mapping:
                parts |= loaded_by(mapping[type(model.config)]) - own
    return parts


def _unused(model: Any, live: Mapping[str, Any], leftovers: list[_Route], listing: Listing) -> dict[str, str]:
    """Those of the checkpoint's leftover names that the model is right not to have, with the reasons."""
    owner = type(model).__name__
    unused = dict.fromkeys(_ignored(model, leftovers), f"{owner} ignores it when it loads")
    for route in leftovers:
        norm, _, own = route.target.rpartition(".")
        means = (f"{prefix}{norm}.running_mean" for prefix in ("", f"{model.base_model_prefix}."))
        if own == "num_batches_tracked" and any(each in live for each in means):
            unused[route.name] = f"{owner} has a frozen batch norm, which counts no batches"
    rest = [each.name for each in leftovers if each.name not in unused]
    if rest and listing.architecture == owner:
        reason = f"it belongs to a part that {owner}, the checkpoint's own class, does not have"
        unused |= dict.fromkeys(sorted(_parts_of_other_classes(model, rest)), reason)
    return unused


def _unneeded(model: Any, names: Iterable[str]) -> dict[str, str]:
    """The live names that a checkpoint may lack, with the reasons."""
    never_saved = model._keys_to_ignore_on_save or ()
    reasons = {}
    for name in names:
        if name in never_saved:
            reasons[name] = f"{type(model).__name__} never saves it"
        elif name.rpartition(".")[2] == _TRAINING_MASK:
            reasons[name] = "only training uses it, and the loader makes one up if the checkpoint has none"
    return reasons


def _flattened(live: Mapping[str, Any], listing: Listing) -> tuple[dict[str, Any], list[Fault]]:
    """Takes torchao's tensors apart if the checkpoint has them so, with their settings in its header."""
    flat = dict(live)
    faults = []
    endings = {name.rpartition(".")[2] for name in listing.shapes}
    for name, tensor in live.items():
        if not hasattr(tensor, "tensor_data_names"):
            continue
        path, _, own = name.rpartition(".")
        if f"_{own}_{tensor.tensor_data_names[0]}" not in endings:
            continue
        del flat[name]
        for part in (*tensor.tensor_data_names, *getattr(tensor, "optional_tensor_data_names", ())):
            if getattr(tensor, part) is not None:
                flat[f"{path}._{own}_{part}"] = getattr(tensor, part)
        if name in listing.metadata:
            saving = importlib.import_module("torchao.prototype.safetensors.safetensors_utils")
            found = json.loads(json.dumps(tensor, cls=saving.TensorSubclassAttributeJSONEncoder))
            stored = json.loads(listing.metadata[name])
            # A later torchao has more settings than the one that wrote the file.
            differing = [key for key, each in stored["_data"].items() if found["_data"].get(key) != each]
            if differing or found["_type"] != stored["_type"]:
                what = ", ".join(differing) or "class"
                faults.append(Fault("extra", name, f"the header of its file gives it another {what}"))
    return flat, faults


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

    def __init__(self, model: Any, dtypes: set[object], targets: Mapping[str, str]) -> None:
        self._model = model
        self._targets = targets
        self._dtype = next((each for each in (torch.bfloat16, torch.float16) if each in dtypes), None)
        declared = *(model._keep_in_fp32_modules or ()), *(model._keep_in_fp32_modules_strict or ())
        self._patterns = [each.replace("*", ".*") for each in declared]

    @functools.cached_property
    def _built_wide(self) -> set[str]:
        """The loader also keeps the dtype of a tensor that the class itself creates in float32."""
        try:
            twin = twin_of(type(self._model), self._model.config, default_dtype(self._dtype or torch.float32))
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


def _description(model: Any) -> str:
    return f"as transformers loads a checkpoint into {type(model).__name__}"


def _why_zeros(model: Any) -> str:
    return f"{type(model).__name__} makes it of zeros if the checkpoint has none, and so it is"


def _view(model: Any, whole: Mapping[str, Any], listing: Listing) -> CheckpointView:
    live, faults = _flattened(whole, listing)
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
        entries |= {free_name(name, entries): part for name, part in parts.items()}
        used.update(inputs)
    unneeded = _unneeded(model, sorted(live.keys() - used))
    optional = _optional_zeros(model, live, used)
    for name, value in live.items():
        if name not in used and name not in unneeded and name not in optional:
            entries[free_name(name, entries)] = value
    dtypes: set[object] = {getattr(each, "dtype", None) for each in live.values()}
    leftovers = [each for each in routes if each.target not in live and each.name not in entries]
    view = CheckpointView(
        _description(model),
        entries,
        left_out=unneeded | dict.fromkeys(optional, _why_zeros(model)),
        ignored=_unused(model, live, leftovers, listing),
        is_kept_wide=_WideTensors(model, dtypes, {each.name: each.target for each in routes}),
        faults=faults,
    )
    if "modules.json" in listing.files:
        reason = (
            f"it belongs to a module of sentence-transformers, which {type(model).__name__} does not load"
        )
        view.ignored |= {each.name: reason for each in leftovers if "/" in each.name}
    _add_ties(view, model, plain, listing)
    is_untied = any(entries[name] is not entries[twin] for name, twin in view.ties.items())
    view.is_plain = not is_untied and all(entries.get(name) is value for name, value in whole.items())
    return view


def free_name(name: str, taken: Mapping[str, object]) -> str:
    """A live name may be the checkpoint's name for another tensor, and neither may hide the other."""
    return free_name(f"{name} (in the model)", taken) if name in taken else name


def converts(model: Any, live: Mapping[str, Any], listing: Listing) -> bool:
    """Whether loading this checkpoint does more than rename its tensors."""
    return any(route.converter for route in _routes(model, live, listing.shapes))


def views(model: Any, live: Mapping[str, Any], listing: Listing) -> list[CheckpointView]:
    return [_view(model, live, listing)]


class FolderRules(NamedTuple):
    """What loading makes of the names of one folder."""

    description: str
    #: For each name, a key of its own that equals the key of any tensor that is loaded in the same way.
    places: dict[str, str]
    #: The places that are tied to another.
    ties: dict[str, str]
    #: The names that the model can do without, and those that it can if they hold zeros, with the reasons.
    spare: dict[str, str]
    zeros: dict[str, str]
    #: Those of the spare names that the loader uses if a folder has them.
    never_saved: frozenset[str]
    #: It is given a place.
    is_kept_wide: Callable[[str], bool]


def _twin_for(architecture: str, listing: Listing) -> Any:
    import transformers

    kind = getattr(transformers, architecture)
    config = config_from(listing.config or b"")
    if not issubclass(kind, transformers.PreTrainedModel) or type(config) is not kind.config_class:
        raise ValueError("its architecture is no model of its type")
    return twin_of(kind, config)


class LoadedPart(NamedTuple):
    """Where loading puts one tensor of a checkpoint."""

    target: str
    shape: tuple[int, ...]
    #: The box of the live tensor that it fills, or None if it is all of it.
    cut: Cut | None = None


def loaded_parts(listing: Listing) -> dict[str, LoadedPart]:
    """For the tensors that loading only renames, stacks or joins."""
    model = _twin_for(listing.architecture, listing)
    live = model.state_dict()
    parts = {}
    converted: dict[str, list[_Route]] = {}
    for route in _routes(model, live, listing.shapes):
        if route.target in live and route.converter:
            converted.setdefault(route.target, []).append(route)
        elif route.target in live:
            parts[route.name] = LoadedPart(route.target, tuple(live[route.target].shape))
    for target, routes in converted.items():
        reversal = _Reversal(model, routes[0])
        whole = stand_in(live[target])
        outlines = rehearse(reversal, {target: whole}) if list(reversal.inputs) == [target] else {}
        for route in routes:
            outline = outlines.get(route.renamed)
            if outline is None or outline.untyped_storage()._cdata != whole.untyped_storage()._cdata:
                continue
            cut = cut_of(whole.shape, outline.shape, outline.stride(), int(outline.storage_offset()))
            if cut and list(cut.axes) == sorted(cut.axes) and outline.shape == listing.shapes[route.name]:
                parts[route.name] = LoadedPart(target, tuple(whole.shape), cut)
    return parts


def folder_rules(architecture: str, listing: Listing) -> FolderRules:
    model = _twin_for(architecture, listing)
    live = model.state_dict(keep_vars=True)
    routes = _routes(model, live, listing.shapes)
    places = {each.name: each.renamed if each.converter else each.target for each in routes}
    if len(set(places.values())) < len(places):
        raise ValueError("two of its tensors are loaded into one")
    leftovers = [each for each in routes if each.target not in live]
    unneeded = _unneeded(model, live)
    spare = _unused(model, live, leftovers, listing)
    spare |= {name: unneeded[place] for name, place in places.items() if place in unneeded}
    optional = set(model._keys_to_ignore_on_load_missing or ()) & dict(model.named_buffers()).keys()
    zeros = {name: _why_zeros(model) for name, place in places.items() if place in optional}
    is_kept_wide = _WideTensors(model, {listing.half}, {places[each.name]: each.target for each in routes})
    never_saved = frozenset(name for name in spare if places[name] in (model._keys_to_ignore_on_save or ()))
    ties = model.all_tied_weights_keys
    return FolderRules(_description(model), places, ties, spare, zeros, never_saved, is_kept_wide)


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
