"""A live optimizer's state, as the `state_dict()` that it would have if no stack had sharded it.

That numbers the parameters by their positions, so beside it goes the name of each, if the model is at hand.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias, cast

import torch

from ..._base.libraries import is_instance
from ..._errors import FormatError
from ..framework import SCALARS, Contents, attributes_of
from ..python import state_of
from .modules import contents_of, unwrapped
from .stacks.stack import OptimizerShare, Parameter, Shard, Slot, unplaced
from .stacks.table import described, stacks
from .tensors import is_dtensor

#: How deep in the user's containers a model is looked for.
_MAX_DEPTH = 4
#: The models beside an optimizer, each under the prefix of its names.
_Models: TypeAlias = Mapping[str, torch.nn.Module]


def is_optimizer(value: object) -> bool:
    return isinstance(value, torch.optim.Optimizer) or is_instance(
        value, "deepspeed.runtime.base_optimizer", "DeepSpeedOptimizer"
    )


def _inside_wrappers(optimizer: Any) -> Any:
    homes = ("lightning.pytorch.core.optimizer", "pytorch_lightning.core.optimizer")
    is_lightning = any(is_instance(optimizer, home, "LightningOptimizer") for home in homes)
    is_fabric = is_instance(optimizer, "lightning.fabric.wrappers", "_FabricOptimizer")
    if is_lightning or is_fabric or is_instance(optimizer, "accelerate.optimizer", "AcceleratedOptimizer"):
        return _inside_wrappers(optimizer.optimizer)
    return optimizer


def _objects_in(value: object, prefix: str = "", depth: int = _MAX_DEPTH) -> Iterator[tuple[str, object]]:
    """The models and optimizers, each with the prefix of its names."""
    if isinstance(value, torch.nn.Module) or is_optimizer(value):
        yield prefix, value
    elif depth and not isinstance(value, torch.Tensor | type):
        if not isinstance(value, Mapping | list | tuple):
            value = attributes_of(value)
        for key, each in value.items() if isinstance(value, Mapping) else enumerate(value):
            if type(each) not in SCALARS:
                yield from _objects_in(each, f"{prefix}{key}.", depth - 1)


def _models_in(value: object) -> _Models:
    return {prefix: each for prefix, each in _objects_in(value) if isinstance(each, torch.nn.Module)}


class _Places:
    """Where the parameters lie in their models, with the wrappers left out."""

    def __init__(self, models: _Models) -> None:
        #: For each module's `id`: its position in the order of `parameters()`, and the prefix of its names.
        self._modules: dict[int, tuple[int, str]] = {}
        #: For each parameter's `id`: its module's position, and its name.
        self._parameters: dict[int, tuple[int, str]] = {}
        for prefix, model in models.items():
            self._add(model, prefix if len(models) > 1 else "")

    def _add(self, module: torch.nn.Module, prefix: str) -> None:
        module = unwrapped(module)
        if id(module) in self._modules:
            return
        position = len(self._modules)
        self._modules[id(module)] = position, prefix
        for name, parameter in module._parameters.items():
            self._parameters.setdefault(id(parameter), (position, prefix + name))
        for name, child in module._modules.items():
            if child is not None:
                self._add(child, f"{prefix}{name}.")

    def find(self, parameter: Parameter) -> tuple[int, str | None]:
        """The position of its module, and its name. One that no model has comes last."""
        if isinstance(parameter, tuple):
            owner, name = parameter
            position, prefix = self._modules[id(owner)]
            return position, prefix + name
        return self._parameters.get(id(parameter), (len(self._modules), None))


def _share(optimizer: Any, models: _Models) -> OptimizerShare | None:
    optimizer = _inside_wrappers(optimizer)
    if is_instance(optimizer, "torch.distributed.optim", "ZeroRedundancyOptimizer"):
        raise FormatError(
            "A ZeroRedundancyOptimizer has its state spread over the ranks. Call consolidate_state_dict() on "
            "all of them, and pass its state_dict() on the one that has it."
        )
    for stack in stacks():
        share = stack.optimizer(optimizer, list(models.values()))
        if share is not None:
            return share
    return None


def _slots(share: OptimizerShare, places: _Places) -> list[list[Slot]]:
    if share.has_lost_order:
        return [sorted(group, key=lambda slot: places.find(slot.parameter)[0]) for group in share.slots]
    return share.slots


def _plain_names(optimizer: Any, models: _Models) -> list[str | None]:
    parameters = [each for group in optimizer.param_groups for each in group["params"]]
    places = _Places(models)
    if any(is_dtensor(each) and places.find(each)[1] is None for each in parameters):
        # After a forward pass FSDP2 may show gathered copies, until it is asked for its state.
        for model in models.values():
            contents_of(model)
        places = _Places(models)
    return [places.find(each)[1] for each in parameters]


def parameter_names(optimizer: Any, given: Sequence[torch.nn.Module]) -> list[str | None]:
    """The name of the parameter that has each number in the optimizer's state. None if no model has it."""
    models = _models_in(given)
    share = _share(optimizer, models)
    if share is None:
        return _plain_names(optimizer, models)
    places = _Places(models)
    return [places.find(slot.parameter)[1] for group in _slots(share, places) for slot in group]


def _bindings(state: Mapping[Any, object], names: Sequence[str | None]) -> dict[str, str]:
    return {f"state.{number}": name for number, name in enumerate(names) if name and number in state}


def _as_saved(optimizer: Any, models: _Models) -> Contents:
    """An optimizer whose own `state_dict()` says all, as under DDP and FSDP2."""
    saved = state_of(optimizer)
    if not isinstance(saved.get("state"), dict) or not isinstance(optimizer, torch.optim.Optimizer):
        return Contents(saved, may_hide_arrays=True)
    state = dict(cast("dict[Any, Any]", saved["state"]))
    parameters = [each for group in optimizer.param_groups for each in group["params"]]
    for number, parameter in enumerate(parameters):
        shard = described(parameter) if parameter.__dict__ and not is_dtensor(parameter) else None
        if isinstance(shard, Shard) and number in state:
            refusal = shard.refusal or "has a layout that rxhash can't read."
            state[number] = unplaced(parameter, f"is the state of a parameter that {refusal}")
    bindings = _bindings(state, _plain_names(optimizer, models)) if models else {}
    return Contents({**saved, "state": state}, may_hide_arrays=True, bindings=bindings)


def optimizer_contents(optimizer: Any, source: object) -> Contents:
    """`source` is all that is being read, in which the optimizer's model may be."""
    models = _models_in(source)
    share = _share(optimizer, models)
    if share is None:
        return _as_saved(optimizer, models)
    places = _Places(models)
    state = {}
    masters = {}
    groups = []
    names: list[str | None] = []
    for settings, slots in zip(share.param_groups, _slots(share, places), strict=True):
        groups.append({**settings, "params": list(range(len(names), len(names) + len(slots)))})
        for slot in slots:
            if slot.state:
                state[len(names)] = slot.state
            if slot.master is not None:
                masters[len(names)] = slot.master
            names.append(places.find(slot.parameter)[1])
    children = {"state": state, "param_groups": groups, **share.beside}
    if masters:
        children["master"] = masters
    return Contents(children, bindings=_bindings(state, names))


def bindings_in(source: object) -> dict[str, str]:
    """The bindings of all the optimizers in `source`, under the names that their entries have there."""
    bindings = {}
    for prefix, each in _objects_in(source):
        if is_optimizer(each):
            for entry, parameter in optimizer_contents(each, source).bindings.items():
                bindings[prefix + entry] = parameter
    return bindings
