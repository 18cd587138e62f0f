"""A module as a source."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

import torch

from ..._base.extras import UNREAD
from ..._tensor.base import Refused, Tensor
from ..._tensor.source import Group, Reading, Source
from ..._tensor.views import renamed
from ..checker_listing import checker_entries, checker_group
from ..walk import Walk, flatten
from .bulk import split_off_simple
from .modules import contents_of, unread_by_checker
from .tensors import is_dtensor

if TYPE_CHECKING:
    from .loaders.view import CheckpointView


def as_checker_lists_it(entries: list[tuple[str, object]], in_bulk: bool) -> Group:
    """The entries in their order, so they go in bulk only if all of them can."""
    parts = split_off_simple(named) if in_bulk and len(named := dict(entries)) == len(entries) else None
    return Group(aliases={}, bulk=[parts[0]]) if parts and not parts[1] else checker_group(entries)


class ModuleSource(Source):
    """`view` gives it the names and layout of a checkpoint. Without one it has those of its state dict."""

    def __init__(self, module: torch.nn.Module, reading: Reading, view: CheckpointView | None = None) -> None:
        super().__init__("the module")
        if reading.as_saved and view is None:
            from .loaders.table import saved_view

            view = saved_view(module)
        self._module, self._reading, self._view = module, reading, view

    def _as_viewed(self, view: CheckpointView) -> Group:
        walk, ready = (
            Walk("The module"),
            {n: each for n, each in view.entries.items() if isinstance(each, Tensor)},
        )
        values = {name: each for name, each in view.entries.items() if name not in ready}
        walk.add_contents("", self._module, contents_of(self._module)._replace(children=values), 1)
        walk.group.tensors += (renamed(each, name) for name, each in ready.items())
        walk.group.aliases = None if view.keeps_ties else {}
        return walk.group

    def _as_state_dict(self, in_bulk: bool) -> Group:
        contents, walk = contents_of(self._module), Walk("The module")
        if (
            in_bulk
            and isinstance(contents.children, Mapping)
            and (parts := split_off_simple(contents.children))
        ):
            walk.group.bulk, contents = [parts[0]], contents._replace(children=parts[1])
        walk.add_contents("", self._module, contents, 1)
        return walk.group

    def _as_checker(self, in_bulk: bool) -> Group:
        module, entries = self._module, checker_entries(self._module)
        group, first = as_checker_lists_it(entries, in_bulk), {id(value): name for name, value in entries}
        group.extras |= dict.fromkeys(unread_by_checker(module), UNREAD)
        every = (
            *module.named_parameters(remove_duplicate=False),
            *module.named_buffers(remove_duplicate=False),
        )
        group.aliases = {
            name: first[id(value)] for name, value in every if first.get(id(value), name) != name
        }
        return group

    def groups(self, in_bulk: bool = False) -> Iterator[Group]:
        # Addresses in bulk are checked only once, so none of the user's code may run while they are read.
        in_bulk = in_bulk and not self._reading.calls_back
        if self._view is not None:
            yield self._as_viewed(self._view)
        else:
            yield self._as_checker(in_bulk) if self._reading.as_checker else self._as_state_dict(in_bulk)


def has_dtensors(source: object) -> bool:
    if "torch.distributed.tensor" not in sys.modules or not isinstance(source, torch.nn.Module | Mapping):
        return False
    tensors = flatten(source, "The model").tensors
    return any(isinstance(each, Refused) and is_dtensor(each.value) for each in tensors)
