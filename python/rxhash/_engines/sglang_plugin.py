"""The SGLang plugin named `rxhash`. Every SGLang process loads this file, so it imports next to nothing.

It adds an action to SGLang's own weight checker. The request follows the action's name in the same string, since
that is the only field that every version carries to its ranks.
"""

from __future__ import annotations

import importlib.util
import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_MANAGERS = "sglang.srt.managers"


def _is_ours(request: object) -> bool:
    from .messages import SGLANG_ACTION

    action = getattr(request, "action", None)
    return isinstance(action, str) and action.startswith(SGLANG_ACTION)


def _before_front(manager: object, obj: object, request: object = None) -> None:
    if request is not None and _is_ours(obj):
        from .sglang import admit

        admit(manager, request)


def _around_check(original: Any, manager: object, recv_req: Any) -> object:
    if not _is_ours(recv_req):
        return original(manager, recv_req)
    from .sglang import in_scheduler

    return in_scheduler(manager, recv_req.action)


def _updater() -> str:
    """The class that takes a scheduler's requests about weights."""
    if importlib.util.find_spec(f"{_MANAGERS}.scheduler_components"):
        return f"{_MANAGERS}.scheduler_components.weight_updater.SchedulerWeightUpdaterManager"
    return f"{_MANAGERS}.scheduler_update_weights_mixin.SchedulerUpdateWeightsMixin"


def register() -> None:
    """SGLang calls this whenever rxhash is installed. Sealing waits for the user to name the plugin."""
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    front = f"{_MANAGERS}.tokenizer_control_mixin.TokenizerControlMixin"
    HookRegistry.register(f"{front}.check_weights", _before_front, HookType.BEFORE)
    HookRegistry.register(f"{_updater()}.check_weights", _around_check, HookType.AROUND)
    if "rxhash" in map(str.strip, os.environ.get("SGLANG_PLUGINS", "").split(",")):
        from .sglang import around_building, around_loading

        runner = "sglang.srt.model_executor.model_runner.ModelRunner"
        HookRegistry.register(f"{runner}.load_model", around_loading, HookType.AROUND)
        HookRegistry.register(
            "sglang.srt.model_loader.loader._initialize_model", around_building, HookType.AROUND
        )
