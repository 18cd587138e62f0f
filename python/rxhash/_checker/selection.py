"""Applies the weight checker's `include` and `exclude`, with care for tensors that have several names."""

from __future__ import annotations

from typing import Any

from .._base.globs import Globs
from .._frameworks.checker_listing import checker_entries
from .._frameworks.opening import is_module
from .._hashing.transforms import Transforms


def _every_name(model: Any, method: str) -> list[tuple[str, Any]]:
    """Unlike a module's usual listing, this has a tied tensor under each of its names."""
    if is_module(model):
        import torch

        # A subclass's own method may not take the argument, but it may give other names.
        ties = getattr(torch.nn.Module, method)(model, remove_duplicate=False)
        own = dict(getattr(model, method)())
        listed = set(map(id, own.values()))
        return [
            *own.items(),
            *((name, each) for name, each in ties if name not in own and id(each) in listed),
        ]
    return list(getattr(model, method, tuple)())


class Selection:
    """What the filters pick from a model. A pattern that matches nothing is an error."""

    def __init__(self, model: Any, include: Globs, exclude: Globs) -> None:
        self._model = model
        self._options = options = Transforms(include=include, exclude=exclude)
        #: Values that an `exclude` pattern names. Scrambling must leave their memory alone.
        self.excluded: list[tuple[str, Any]] = []
        if not options.filters:
            self.entries = checker_entries(model)
            return
        kept: dict[int, tuple[str, Any]] = {}
        for name, value in (*_every_name(model, "named_parameters"), *_every_name(model, "named_buffers")):
            if options.keeps(name):
                kept.setdefault(id(value), (name, value))
            elif any(matches(name) for matches in options.exclude.values()):
                self.excluded.append((name, value))
        #: Each value once, under the first of its names that the filters keep.
        self.entries = list(kept.values())

    def parameters(self) -> list[tuple[str, Any]]:
        names = {name for name, _ in _every_name(self._model, "named_parameters")}
        return [(name, value) for name, value in self.entries if name in names]

    def unread(self) -> list[str]:
        """The tensors that the filters pick, but that are neither parameters nor buffers."""
        if not is_module(self._model):
            return []
        from .._frameworks.torch.modules import unread_by_checker

        return list(filter(self._options.keeps, unread_by_checker(self._model)))

    def check_matched(self) -> None:
        self._options.check_matched()
