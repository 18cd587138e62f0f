"""Tells listeners of every optimizer's step, without keeping them or their models alive."""

from __future__ import annotations

import weakref
from typing import Protocol

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle


class Listener(Protocol):
    def before_any_update(self, optimizer: torch.optim.Optimizer) -> None: ...


_listeners: weakref.WeakSet[Listener] = weakref.WeakSet()
#: All listeners share one hook, because a finalizer could remove its own while torch goes through the hooks.
_hooks: list[RemovableHandle] = []


def _tell(optimizer: torch.optim.Optimizer, *_: object) -> None:
    if not torch.compiler.is_compiling():  # Leaving a compiled step could change the bits that it computes.
        for listener in list(_listeners):
            listener.before_any_update(optimizer)


def listen(listener: Listener) -> None:
    _listeners.add(listener)
    if not _hooks:
        _hooks.append(register_optimizer_step_pre_hook(_tell))


def leave(listener: Listener) -> None:
    _listeners.discard(listener)
    if _hooks and not _listeners:
        _hooks.pop().remove()
