"""The SGLang plugin named `rxhash`. Every SGLang process loads this file, so it imports next to nothing.

It adds an action to SGLang's own weight checker, whose route needs the server's admin key.
"""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_CHECK = "sglang.srt.managers.scheduler_components.weight_updater.SchedulerWeightUpdaterManager.check_weights"


def _around_check(original: Any, manager: object, request: Any) -> object:
    if getattr(request, "action", None) != "rxhash":
        return original(manager, request)
    from .sglang import in_scheduler

    return in_scheduler(manager, request)


def register() -> None:
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    HookRegistry.register(_CHECK, _around_check, HookType.AROUND)
