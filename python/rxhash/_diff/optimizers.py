"""Names the parameter that each entry of an optimizer's state belongs to, which torch gives only a number."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from .._base.libraries import is_instance
from .._frameworks.opening import is_module
from .summary import OptimizerEntry

#: How deep in nested containers a model and its optimizer are looked for.
_MAX_DEPTH = 4
_STATE_ENTRY = re.compile(r"(?:^|(?<=[./]))state\.(\d+)(?=[./])")


def _objects(value: object, prefix: str = "", depth: int = _MAX_DEPTH) -> Iterator[tuple[str, Any]]:
    if is_module(value) or is_instance(value, "torch.optim", "Optimizer"):
        yield prefix, value
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        yield from _objects(
            {each.name: getattr(value, each.name, None) for each in dataclasses.fields(value)}, prefix, depth
        )
    elif depth and isinstance(value, Mapping | list | tuple):
        for key, each in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _objects(each, f"{prefix}{key}.", depth - 1)


def _parameter_names(given: object) -> dict[str, list[str | None]]:
    """For each optimizer's prefix, the names of its parameters in the order by which it numbers them."""
    found = list(_objects(given))
    modules = [(prefix, each) for prefix, each in found if is_module(each)]
    names = {
        id(parameter): (prefix if len(modules) > 1 else "") + name.replace("_orig_mod.", "")
        for prefix, module in reversed(modules)
        for name, parameter in module.named_parameters()
    }
    return {
        prefix: [names.get(id(parameter)) for group in each.param_groups for parameter in group["params"]]
        for prefix, each in found
        if not is_module(each)
    }


def optimizer_entries(names: Iterable[str], given: Sequence[object]) -> dict[str, OptimizerEntry]:
    """`given` are the two sides. One that holds both an optimizer and its model gives the parameters' names."""
    matches = [match for name in names for match in _STATE_ENTRY.finditer(name)]
    sides = list(map(_parameter_names, given)) if matches else []
    entries: dict[str, OptimizerEntry] = {}
    for match in matches:
        name = match.string
        number = int(match[1])
        prefix = name[: match.start()]
        # Two optimizers may number the parameters differently, and then the number has both names.
        known = [each for side in sides for each in side.get(prefix, [])[number : number + 1] if each]
        if known:
            parameter = " or ".join(dict.fromkeys(known))
            entries.setdefault(
                name, OptimizerEntry(parameter, f"{prefix}state[{parameter}]{name[match.end() :]}")
            )
    return entries
