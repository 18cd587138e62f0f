"""Lists a module for the weight checker in one walk, where torch's own methods would take two more."""

from __future__ import annotations

import torch

from .._frameworks.torch.modules import Survey, survey_modules
from .._frameworks.walk import checker_entries

#: What decides the result of `named_parameters` and `named_buffers`.
_LISTING = ("named_parameters", "named_buffers", "named_modules", "_named_members", "__eq__", "__hash__")


def _lists_as_usual(module: torch.nn.Module, survey: Survey) -> bool:
    kinds = set(map(type, survey.modules))
    return not (
        survey.prefixes
        or "" in module._modules
        or survey.modules[0] is not module
        or any(issubclass(kind, torch.jit.ScriptModule) for kind in kinds)
        or any(
            getattr(kind, name) is not getattr(torch.nn.Module, name) for kind in kinds for name in _LISTING
        )
        or any(name.endswith(_LISTING) for name in survey.attributes)
    )


def _entries(module: torch.nn.Module, survey: Survey) -> list[tuple[str, object]] | None:
    """What `checker_entries` would give. None if the survey can't tell."""
    if not _lists_as_usual(module, survey):
        return None
    buffers, count = survey.buffers, survey.count
    parameters = [value for name, value in survey.entries.items() if name not in buffers]
    waiting = set(map(id, parameters))
    # Two tensors may share a name, or one may be both a parameter and a buffer.
    if count != len(parameters) + len(buffers) or not waiting.isdisjoint(map(id, buffers.values())):
        return None
    if count == len(waiting):
        return list(survey.entries.items())
    entries: list[tuple[str, object]] = []
    for name, value in survey.entries.items():
        if id(value) in waiting:
            waiting.remove(id(value))
            entries.append((name, value))
    return [*entries, *module.named_buffers()] if buffers else entries


def entries_and_unread(module: torch.nn.Module) -> tuple[list[tuple[str, object]], list[str]]:
    """The results of `checker_entries` and of `unread_by_checker`."""
    survey = survey_modules(module)
    unread = survey.unread(survey.entries) + survey.extra_states
    entries = _entries(module, survey) if survey.root is module else None
    return entries or checker_entries(module), unread
