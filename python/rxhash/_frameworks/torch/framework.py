"""How torch's objects are read: within a walk, or as a module that is a source of its own."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch

from ..._base.extras import UNREAD
from ..._tensor.base import Tensor
from ..._tensor.source import Bulk, Group, Reading, Source
from ..._tensor.views import renamed
from ..framework import Contents, Framework, pytree_node
from ..walk import Walk, checker_entries, checker_group
from .modules import contents_of, unread_by_checker, without_stacks
from .optimizers import is_optimizer, optimizer_contents
from .stacks.table import SHARD_MARKS, LiveShards, contents_by_stack, stacks
from .tensors import PLAIN, SIMPLE_DTYPES, from_torch, inner_tensors

if TYPE_CHECKING:
    from .loaders.view import CheckpointView


class _Torch(Framework):
    tensor_types = PLAIN
    simple_dtypes = SIMPLE_DTYPES
    marks = SHARD_MARKS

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

    def unwrappers(self) -> Mapping[type, Callable[[Any], object]]:
        return {kind: unwrap for stack in stacks() for kind, unwrap in stack.unwrappers().items()}

    def pytree(self, value: object) -> Contents | None:
        if (node := torch.utils._pytree.SUPPORTED_NODES.get(type(value))) is None:
            return None
        if node.flatten_with_keys_fn:
            return pytree_node(*node.flatten_with_keys_fn(value))
        children, context = node.flatten_fn(value)
        return pytree_node(enumerate(children), context)


FRAMEWORK = _Torch()


class ModuleSource(Source):
    """`view` gives it the names and layout of a checkpoint. Without one it has those of its state dict."""

    def __init__(self, module: torch.nn.Module, reading: Reading, view: CheckpointView | None = None) -> None:
        super().__init__("the module")
        if reading.as_saved and view is None:
            from .loaders.table import saved_view

            view = saved_view(module)
        self._module, self._reading, self._view = module, reading, view

    def _as_viewed(self, view: CheckpointView, bulk: Bulk) -> Group:
        walk = Walk("The module", bulk=bulk)
        ready = {name: each for name, each in view.entries.items() if isinstance(each, Tensor)}
        values = {name: each for name, each in view.entries.items() if name not in ready}
        walk.add_contents("", self._module, contents_of(self._module)._replace(children=values), 1)
        walk.group.tensors += (renamed(each, name) for name, each in ready.items())
        walk.group.aliases = None if view.keeps_ties else {}
        return walk.finish()

    def _as_state_dict(self, bulk: Bulk) -> Group:
        walk = Walk("The module", bulk=bulk)
        walk.add_contents("", self._module, contents_of(self._module), 1)
        return walk.finish()

    def _as_checker(self, bulk: Bulk) -> Group:
        module = without_stacks(self._module)
        entries = checker_entries(module)
        first = {id(value): name for name, value in entries}
        every = (
            *module.named_parameters(remove_duplicate=False),
            *module.named_buffers(remove_duplicate=False),
        )
        aliases = {name: first[id(value)] for name, value in every if first.get(id(value), name) != name}
        group = checker_group(entries, Bulk.NONE if aliases else bulk)
        group.extras |= dict.fromkeys(unread_by_checker(module), UNREAD)
        group.aliases = aliases
        return group

    def groups(self, bulk: Bulk = Bulk.NONE) -> Iterator[Group]:
        if self._view is not None:
            yield self._as_viewed(self._view, bulk)
        else:
            yield self._as_checker(bulk) if self._reading.as_checker else self._as_state_dict(bulk)
