"""Which tensors a module has, and what they are called."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from ... import _native
from ..._base.libraries import is_instance
from ..._errors import FormatError
from ..framework import Contents, holds_arrays
from .stacks.stack import Substitute
from .stacks.table import contents_by_stack, stacks, world_size, wrapped_by_stack

_ACTIVATION = "torch.distributed.algorithms._checkpoint.checkpoint_wrapper"
#: What every module has in its `__dict__`.
_STANDARD_ATTRIBUTES = tuple(vars(torch.nn.Module()))
#: A module that has one of these gets a closer look.
_TELLING_ATTRIBUTES = frozenset(
    {"_actual_script_module", "_concrete_type", "state_dict", "_save_to_state_dict"}
    | {"_disable_adapters", "_adapters_disabled"}
)
_ADAPTER_SETTINGS = ("scaling", "_disable_adapters", "_active_adapter")


def _wrapped_child(module: torch.nn.Module) -> tuple[str, bool] | None:
    """For a wrapper: the name of what it wraps, and whether `state_dict` shows that name."""
    if isinstance(module, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel):
        return "module", True
    if is_instance(module, "torch._dynamo.eval_frame", "OptimizedModule"):
        return "_orig_mod", True
    if is_instance(module, _ACTIVATION, "ActivationWrapper"):
        return "_checkpoint_wrapped_module", False
    return None


def _inside(module: torch.nn.Module) -> torch.nn.Module | None:
    """What it holds, if it is a wrapper."""
    wrapper = _wrapped_child(module)
    return module.get_submodule(wrapper[0]) if wrapper else wrapped_by_stack(module)


def unwrapped(module: torch.nn.Module) -> torch.nn.Module:
    """The model inside the wrappers of torch and of every stack."""
    inner = _inside(module)
    return module if inner is None else unwrapped(inner)


def without_wrappers(name: str, module: torch.nn.Module) -> str:
    """A saved name, without the keys that this module's own wrappers add to it."""
    key, _, rest = name.partition(".")
    if not rest:
        return name
    child = module._modules.get(key)
    inner = _inside(module)
    if inner is not None:
        return without_wrappers(rest if child is inner else name, inner)
    return name if child is None else f"{key}.{without_wrappers(rest, child)}"


def without_stacks(root: torch.nn.Module) -> torch.nn.Module:
    """The module as it was before a stack took it over, with a `Shard` in place of each sharded parameter.

    The modules that must change are shallow copies, so the live model is untouched, and `state_dict` runs
    the model's own hooks but not those of a wrapper, which would gather.
    """
    known = stacks()
    substitutes: dict[int, list[Substitute]] = {}

    def rebuilt(module: torch.nn.Module) -> torch.nn.Module:
        if isinstance(module, torch.jit.ScriptModule) and id(module) not in substitutes:
            return module
        for stack in known:
            for substitute in stack.substitutes(module):
                substitutes.setdefault(id(substitute.owner), []).append(substitute)
            inner = stack.wrapped(module)
            if inner is not None:
                return rebuilt(inner)
        children = {}
        for name, child in module._modules.items():
            stand_in = child if child is None else rebuilt(child)
            if stand_in is not child:
                children[name] = stand_in
        if not children and id(module) not in substitutes:
            return module
        return _copy_with(module, children, substitutes.get(id(module), []))

    # Every stack needs a process group, so most programs are spared the walk.
    return rebuilt(root) if world_size() or wrapped_by_stack(root) is not None else root


def _copy_with(
    module: torch.nn.Module, children: Mapping[str, object], substitutes: list[Substitute]
) -> torch.nn.Module:
    twin = object.__new__(type(module))
    own = twin.__dict__
    own.update(module.__dict__)
    own["_modules"] = {**module._modules, **children}
    own["_parameters"] = dict(module._parameters.items())
    own["_buffers"] = dict(module._buffers.items())
    for _, name, value in substitutes:
        own.pop(name, None)  # FSDP1 leaves views of its flat parameter as plain attributes.
        own["_buffers" if name in own["_buffers"] else "_parameters"][name] = value
    return twin


def _saves_as_usual(kind: type) -> bool:
    methods = ("state_dict", "_save_to_state_dict", "get_extra_state")
    return all(getattr(kind, name) is getattr(torch.nn.Module, name) for name in methods)


def _runs_the_module(name: str, value: object) -> bool:
    """Lightning and FSDP2 hang their own machinery on a module, and that is no part of the module's state."""
    if name.endswith(("_trainer", "_fabric")):
        homes = ("lightning.pytorch", "pytorch_lightning", "lightning.fabric", "lightning_fabric")
        return any(is_instance(value, home, "Trainer" if "pytorch" in home else "Fabric") for home in homes)
    return "__composable_api_" in name


class Survey:
    """One walk over a module's tree."""

    def __init__(self, root: torch.nn.Module) -> None:
        self.root = root
        #: The prefixes that wrappers lengthen, each with its plain form.
        self.prefixes: dict[str, str] = {}
        self.unsaved: dict[str, object] = {}
        #: What `state_dict` would give, in far less time. It holds only if no module is custom or hooked.
        self.entries: dict[str, object] = {}
        self.is_custom = False
        self.buffers: dict[str, object] = {}
        #: Plain attributes that may hold tensors.
        self.attributes: dict[str, object] = {}
        self.settings: dict[str, object] = {}
        self.extra_states: list[str] = []
        self.modules: list[torch.nn.Module] = []
        #: The modules that have hooks to run before they are saved, each with its prefix.
        self.hooked: list[tuple[torch.nn.Module, str]] = []
        #: A module of each class that needs no closer look, and of each other class.
        self.usual: dict[type, torch.nn.Module] = {}
        self.unusual: dict[type, torch.nn.Module] = {}
        #: The number of parameters and buffers. It exceeds that of their names if two share one.
        self.count = _native.walk_modules(root, self, _STANDARD_ATTRIBUTES, _TELLING_ATTRIBUTES)

    def look_at(self, module: torch.nn.Module, plain: str) -> tuple[torch.nn.Module, tuple[str, bool] | None]:
        """The core's walk calls it for the first module of each class, and for each odd one."""
        module = module.__dict__.get("_actual_script_module", module)  # What torch.jit.trace wraps.
        own = module.__dict__
        kind = type(module)
        wrapper = None
        if kind not in self.usual:
            wrapper = _wrapped_child(module)
            (self.usual if wrapper is None and _saves_as_usual(kind) else self.unusual)[kind] = module
        if (
            self.unusual
            or own.get("_state_dict_hooks")
            or "state_dict" in own
            or "_save_to_state_dict" in own
        ):
            self.is_custom = True
        if "_concrete_type" in own:  # A scripted module keeps its attributes in C++.
            self.attributes |= {
                plain + name: getattr(module, name) for name in own["_concrete_type"].get_attributes()
            }
        if "_disable_adapters" in own:  # A layer of PEFT's, whose factors don't show how they are applied.
            self.settings |= {plain + name: own[name] for name in _ADAPTER_SETTINGS if name in own}
        # A soft prompt has no layers.
        if own.get("_adapters_disabled") and "prompt_encoder" in own["_modules"]:
            self.settings[plain + "_disable_adapters"] = True
        if kind.get_extra_state is not torch.nn.Module.get_extra_state:
            self.extra_states.append(plain + "_extra_state")
        return module, wrapper

    def unread(self, saved: Mapping[str, object], replaced: Iterable[object] = ()) -> list[str]:
        """The names that hold tensors which are neither among `saved` nor buffers, nor `replaced` by those."""
        candidates = self.attributes | (self.entries if saved is not self.entries else {})
        if not candidates:
            return []
        seen = set(map(id, (*saved.values(), *self.unsaved.values(), *self.modules, *replaced)))
        return [
            name
            for name, value in candidates.items()
            if name not in saved and not _runs_the_module(name, value) and holds_arrays(value, seen)
        ]


@functools.lru_cache(64)
def _can_keep_vars(method: Callable[..., object]) -> bool:
    parameters = inspect.signature(method).parameters.values()
    return any(each.name == "keep_vars" or each.kind is each.VAR_KEYWORD for each in parameters)


def contents_of(module: torch.nn.Module) -> Contents:
    described = contents_by_stack(module)
    if described is not None:
        return described
    survey = survey_modules(module)
    if survey.hooked and not survey.is_custom:  # FSDP2's hooks put the shards back in place.
        for each, prefix in survey.hooked:
            for hook in each._state_dict_pre_hooks.values():
                hook(each, prefix, True)
        survey = Survey(survey.root)
    saved = _state_dict(survey.root, survey.prefixes) if survey.is_custom else survey.entries
    replaced = () if survey.root is module else (*module.modules(), *module.parameters())
    unread = survey.unread(saved, replaced)
    return Contents(
        saved | survey.settings if survey.settings else saved,
        survey.unsaved,
        unread,
        attributes={name: survey.entries.get(name, survey.attributes.get(name)) for name in unread},
    )


def unread_by_checker(module: torch.nn.Module) -> list[str]:
    """What holds tensors, and is neither a parameter nor a buffer."""
    survey = survey_modules(module)
    return survey.unread(survey.entries) + survey.extra_states


def survey_modules(module: torch.nn.Module) -> Survey:
    try:
        survey = Survey(module)
        examples = [*survey.usual.values(), *survey.unusual.values()]
        if any(stack.has_taken_over(examples, survey.entries.values()) for stack in stacks()):
            return Survey(without_stacks(module))
        return survey
    except RecursionError:
        raise FormatError("The module contains itself, or nests too deeply. Pass one of its parts.") from None


def _state_dict(module: torch.nn.Module, prefixes: Mapping[str, str]) -> dict[str, Any]:
    # The parameters themselves, as detached ones lose the marks that say that they are shards.
    state = (
        module.state_dict(keep_vars=True) if _can_keep_vars(type(module).state_dict) else module.state_dict()
    )
    if not prefixes:
        return state

    def plain(name: str) -> str:
        end = len(name)
        while (end := name.rfind(".", 0, end)) >= 0:
            if name[: end + 1] in prefixes:
                return prefixes[name[: end + 1]] + name[end + 1 :]
        return name

    entries = {plain(name): value for name, value in state.items()}
    if len(entries) < len(state):
        raise FormatError(
            "Two tensors have one name once the wrappers are left out. Digest the state_dict()."
        )
    return entries
