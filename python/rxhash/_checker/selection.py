"""Applies the weight checker's `include` and `exclude`, with care for tensors that have several names."""

from __future__ import annotations

from typing import TYPE_CHECKING, cast

from .._frameworks.checker_listing import checker_entries
from .._frameworks.opening import is_module
from .._hashing.options import TensorRules
from .._hashing.transforms import Transforms

if TYPE_CHECKING:
    from torch.nn import Module


def _every_name(model: object, method: str) -> list[tuple[str, object]]:
    """List parameters or buffers. Unlike a module's usual listing, a tied tensor comes under each name."""
    if is_module(model):
        import torch

        # A subclass's method may not take `remove_duplicate`, but may give other names, so both are asked.
        ties = getattr(torch.nn.Module, method)(model, remove_duplicate=False)
        own = dict(getattr(model, method)())
        listed = set(map(id, own.values()))
        return [
            *own.items(),
            *((name, each) for name, each in ties if name not in own and id(each) in listed),
        ]
    return list(getattr(model, method, tuple)())


def _computed_buffers(model: Module) -> set[int]:
    """The `id` of each buffer that no checkpoint holds, under any of its names."""
    computed = set()
    saved = set(map(id, model.parameters()))
    for module in model.modules():
        for name, buffer in module._buffers.items():
            if name in module._non_persistent_buffers_set:
                computed.add(id(buffer))
            else:
                saved.add(id(buffer))
    return computed - saved


class TensorSelection:
    """What the filters pick from a model. A pattern that matches nothing is an error."""

    def __init__(self, model: object, rules: TensorRules) -> None:
        self._model = model
        self._transforms = transforms = Transforms(rules)
        #: Values that an `exclude` pattern names. Scrambling must leave their memory alone.
        self.excluded: list[tuple[str, object]] = []
        self._unread: list[str] | None = None
        if not rules.filters and is_module(model):
            from .listing import entries_and_unread

            self.entries, self._unread = entries_and_unread(cast("Module", model))
            return
        if not rules.filters:
            self.entries = checker_entries(model)
            return
        kept: dict[int, tuple[str, object]] = {}
        for name, value in (*_every_name(model, "named_parameters"), *_every_name(model, "named_buffers")):
            if transforms.keeps(name):
                kept.setdefault(id(value), (name, value))
            elif rules.excludes(name):
                self.excluded.append((name, value))
        #: Each value once, under the first of its names that the filters keep.
        self.entries = list(kept.values())

    def weights(self) -> list[tuple[str, object]]:
        """The entries that a weight sync has to restore, which are all but the non-persistent buffers."""
        if not is_module(self._model):  # Only a module says which of its buffers are persistent.
            return self.entries
        computed = _computed_buffers(cast("Module", self._model))
        return [(name, value) for name, value in self.entries if id(value) not in computed]

    def unread(self) -> list[str]:
        """The tensors that the filters pick, but that are neither parameters nor buffers."""
        if self._unread is not None:
            return self._unread
        if not is_module(self._model):
            return []
        from .._frameworks.torch.modules import unread_by_checker

        return list(filter(self._transforms.keeps, unread_by_checker(cast("Module", self._model))))

    def check_matched(self) -> None:
        self._transforms.check_matched()
