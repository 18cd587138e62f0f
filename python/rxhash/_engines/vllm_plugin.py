"""The vLLM plugins named `rxhash`. Every vLLM process loads this file, so it imports next to nothing.

A request goes from the route to each engine core, and from there to the core's workers.
"""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def _in_worker(worker: object, request: object) -> str:
    from .vllm import in_worker

    return in_worker(worker, request)


def _in_core(core: object, request: bytes) -> str:
    from .vllm import in_core

    return in_core(core, request)


def register() -> None:
    """Add a method to the workers and to the engine core. This leaves `worker_extension_cls` free.

    vLLM calls this whenever rxhash is installed. Whatever changes a server waits for the user to name the plugin.
    """
    try:
        from vllm import envs
        from vllm.v1.engine.core import EngineCore
        from vllm.v1.worker.worker_base import WorkerBase
    except ImportError:
        return  # Another version must start as it would without rxhash. The client says what is amiss.
    WorkerBase.rxhash_answer = _in_worker
    EngineCore.rxhash_check = _in_core
    if Route.name in (envs.VLLM_PLUGINS or ()):
        from .vllm import add_hooks

        add_hooks(Route().attach_router)


class Route:
    """vLLM adds the route only if VLLM_PLUGINS names it."""

    name = "rxhash"
    required_tasks = None

    def attach_router(self, app: Any) -> None:
        from .messages import VLLM_PATH

        async def endpoint(request: Any) -> object:
            from .vllm import in_route

            return await in_route(request)

        app.add_route(VLLM_PATH, endpoint, methods=["POST"])

    async def init_state(self, engine_client: object, state: Any, args: object) -> None:
        """The route needs only what vLLM itself puts in the state."""
