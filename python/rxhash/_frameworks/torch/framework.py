"""How torch's objects are read: within a walk, or as a module that is a source of its own."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

import torch

from ..._base.extras import UNREAD
from ..._tensor.base import Tensor
from ..._tensor.source import Group, Reading, Source
from ..._tensor.views import renamed
from ..framework import Contents, Contiguous, Framework, pytree_node
from ..walk import Walk, checker_entries, checker_group
from .modules import contents_of, unread_by_checker, without_stacks
from .optimizers import is_optimizer, optimizer_contents
from .stacks.table import LiveShards, contents_by_stack
from .tensors import (
    PLAIN,
    SIMPLE_DTYPES,
    are_harmless,
    from_torch,
    inner_tensors,
    split_off_simple,
)

if TYPE_CHECKING:
    from .loaders.view import CheckpointView


class _Torch(Framework):
    tensor_types = PLAIN

    def contiguous(self, value: torch.Tensor) -> Contiguous | None:
        dtype = SIMPLE_DTYPES.get(value.dtype)
        if not (dtype and value.is_cpu and are_harmless(value.__dict__)):
            return None
        try:
            storage, address, nbytes = value.untyped_storage(), value.data_ptr(), value.nbytes
        except RuntimeError:  # It is sparse, or has no storage for some other reason.
            return None
        is_plain = not value.is_nested and value.is_contiguous() and not value.is_neg()
        # A storage that was freed is shorter than its tensor.
        if is_plain and address and 0 <= address - storage.data_ptr() <= storage.nbytes() - nbytes:
            return (address, nbytes), dtype, storage
        return None

    def contents(self, value: object) -> Contents | None:
        if isinstance(value, torch.nn.Module):
            return contents_of(value)
        if isinstance(value, torch.Generator):
            return Contents({"state": value.get_state()})
        if not isinstance(value, torch.Tensor):
            return contents_by_stack(value)
        inner = inner_tensors(value)
        return None if inner is None else Contents(inner)

    def contents_within(self, value: object, root: object) -> Contents | None:
        return optimizer_contents(value, root) if is_optimizer(value) else None

    def tensor(self, name: str, value: object) -> Tensor | None:
        return from_torch(name, value) if isinstance(value, torch.Tensor) else None

    def live_shards(self) -> LiveShards:
        return LiveShards()

    def pytree(self, value: object) -> Contents | None:
        if (node := torch.utils._pytree.SUPPORTED_NODES.get(type(value))) is None:
            return None
        if node.flatten_with_keys_fn:
            return pytree_node(*node.flatten_with_keys_fn(value))
        children, context = node.flatten_fn(value)
        return pytree_node(enumerate(children), context)


FRAMEWORK = _Torch()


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
        module = without_stacks(self._module)
        entries = checker_entries(module)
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
