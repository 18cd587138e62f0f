"""All that rxhash knows of vLLM: what runs in its workers, its engine cores and its route, and how to reach those."""

from __future__ import annotations

import asyncio
import contextlib
import copy
import json
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from .._base.libraries import is_async_vllm
from .._base.text import first_line, shortened
from .._errors import FormatError, StateError
from .connection import Connection, HttpRoute
from .messages import ASLEEP, VLLM_PATH, EngineRequest, check_length, parse_request
from .worker import Rank, answer

if TYPE_CHECKING:
    import torch

#: After a failed call, a worker's replies lag behind by one call, and each further failure may add one.
MAX_LAG = 8


class _Worker(Rank):
    def __init__(self, worker: Any) -> None:
        self._worker = worker

    def engine(self) -> str:
        import vllm

        return f"vLLM {vllm.__version__}"

    def place(self) -> dict[str, tuple[int, int]]:
        from vllm.distributed import parallel_state

        parallel = self._worker.vllm_config.parallel_config
        groups = {kind: getattr(parallel_state, f"get_{kind}_group")() for kind in ("pp", "pcp", "tp")}
        # The replicas of a dense model each take themselves for the only one, so the route counts them.
        index = parallel.data_parallel_index
        return {"dp": (index, max(parallel.data_parallel_size, index + 1))} | {
            kind: (group.rank_in_group, group.world_size) for kind, group in groups.items()
        }

    def model(self) -> torch.nn.Module:
        model: torch.nn.Module = self._worker.get_model()
        return model

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        from vllm.config import CompilationMode, set_current_vllm_config
        from vllm.model_executor.offloader.base import get_offloader, set_offloader
        from vllm.utils.torch_utils import set_default_torch_dtype

        # Layers enter themselves in the config and with the offloader, which must know only the live ones.
        self._config = config = copy.copy(self._worker.vllm_config)
        config.compilation_config = compilation = copy.copy(config.compilation_config)
        compilation.static_forward_context, compilation.static_all_moe_layers = {}, []
        compilation.mode, offloader = CompilationMode.NONE, get_offloader()
        set_offloader(None)
        try:
            with set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype):
                yield
        finally:
            set_offloader(offloader)

    def build(self) -> torch.nn.Module:
        from vllm.model_executor.model_loader.utils import initialize_model

        twin: torch.nn.Module = initialize_model(vllm_config=self._config)
        return twin

    def ties_embeddings(self) -> bool:
        return bool(
            getattr(self._worker.vllm_config.model_config.hf_text_config, "tie_word_embeddings", False)
        )

    def folder(self) -> str:
        return str(self._worker.vllm_config.model_config.model)

    def group(self) -> torch.distributed.ProcessGroup | None:
        from vllm.distributed.parallel_state import get_tp_group

        group: torch.distributed.ProcessGroup = get_tp_group().cpu_group
        return group

    def unchecked(self) -> list[str]:
        return ["the draft model"] if self._worker.vllm_config.speculative_config else []


def in_worker(worker: object, request: object) -> str:
    # vLLM's dev mode lets anyone call a worker's method with JSON, with no key. JSON can't hold bytes.
    return answer(_Worker(worker), request if isinstance(request, bytes) else "null")


def _has_nonce(reply: object, nonce: str) -> bool:
    return isinstance(reply, str) and reply.startswith("{") and nonce in reply[:100]


def in_core(core: Any, request: bytes) -> str:
    """The answers of this core's workers as a JSON list. The core does nothing else meanwhile, so it can't doze off."""
    nonce, failure = (
        "",
        "some of its ranks keep answering earlier calls, as after one that failed. Restart it",
    )
    try:
        nonce = parse_request(request).nonce
        if "weights" in core.model_executor.sleeping_tags:
            raise FormatError(ASLEEP)
        answers: dict[int, str] = {}
        for _ in range(MAX_LAG):
            try:
                replies = core.model_executor.collective_rpc("rxhash_answer", args=(request,))
            except RuntimeError as error:  # The failure of an earlier call may be the next reply in line.
                failure = f"its workers failed ({first_line(error)}). See its log"
                continue
            answers |= {rank: reply for rank, reply in enumerate(replies) if _has_nonce(reply, nonce)}
            if len(answers) == len(replies):
                return f"[{','.join(answers.values())}]"
    except FormatError as error:
        failure = str(error)
    except Exception as error:
        failure = f"rxhash can't reach the workers of this version of vLLM ({first_line(error)}). Upgrade rxhash there"
    return json.dumps([{"nonce": nonce, "place": {}, "error": failure}])


async def ask_each_core(engine: Any, request: bytes) -> list[str]:
    """An AsyncLLM's own collective_rpc would return the first replica's answers and drop the others'."""
    client = engine.engine_core
    calls = (client._call_utility_async("rxhash_check", request, engine=each) for each in client.core_engines)
    return list(await asyncio.gather(*calls))


async def in_route(request: Any) -> object:
    from starlette.responses import JSONResponse, Response

    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            check_length(len(body))
        await asyncio.to_thread(parse_request, text := bytes(body))
    except FormatError as error:
        return JSONResponse({"error": str(error)}, 400)
    try:
        engine = request.app.state.rxhash_engine
        cores = await ask_each_core(engine, text)
        replicas = engine.vllm_config.parallel_config.data_parallel_size
    except Exception as error:
        cause = f"rxhash can't reach the workers of this vLLM ({first_line(error)}). Install one version on each node"
        return JSONResponse({"error": cause}, 500)
    return Response(f'{{"replicas":{replicas},"cores":[{",".join(cores)}]}}', media_type="application/json")


# The client's side.


def _no_plugin(label: str) -> StateError:
    return StateError(
        f"{label}: it has not loaded the rxhash plugin. Install rxhash in its environment, and start it with rxhash "
        "among the names in VLLM_PLUGINS."
    )


class _VllmServer(Connection):
    def __init__(self, address: str) -> None:
        self._route = HttpRoute(address, VLLM_PATH, "VLLM_API_KEY")
        self.label = self._route.label

    def ask(self, request: EngineRequest) -> list[Any]:
        status, reply = self._route.post(request.text())
        if status in (401, 403):
            raise self._route.refusal()
        if status in (404, 405):
            raise _no_plugin(self.label)
        try:
            if status != 200 and isinstance(reply["error"], str):
                raise StateError(f"{self.label}: {shortened(reply['error'], 400).rstrip('.')}.")
            self.replicas = int(reply["replicas"])
            return [answer for core in reply["cores"] for answer in core]
        except (ValueError, LookupError, TypeError):
            raise self._route.strange_reply(status, "vLLM") from None


class _VllmObject(Connection):
    label = "the vLLM engine"

    def __init__(self, llm: Any) -> None:
        self._llm = llm

    def _from_each_core(self, request: bytes) -> list[str]:
        if is_async_vllm(self._llm):
            return self._through_its_loop(request)
        client = self._llm.llm_engine.engine_core
        if hasattr(client, "call_utility"):
            return [client.call_utility("rxhash_check", request)]
        return [client.engine_core.rxhash_check(request)]

    def _through_its_loop(self, request: bytes) -> list[str]:
        loop = (handler := self._llm.output_handler) and handler.get_loop()
        if not (loop and loop.is_running()) or loop is asyncio._get_running_loop():
            raise StateError(
                f"{self.label}: an AsyncLLM answers on the event loop that made it, which this call must not "
                "block. From that loop, use: await asyncio.to_thread(rxhash.verify, engine, against=...)."
            )
        self.replicas = self._llm.vllm_config.parallel_config.data_parallel_size
        return asyncio.run_coroutine_threadsafe(ask_each_core(self._llm, request), loop).result()

    def ask(self, request: EngineRequest) -> list[Any]:
        try:
            return [
                answer
                for core in self._from_each_core(request.text().encode())
                for answer in json.loads(core)
            ]
        except StateError:
            raise
        except Exception as error:
            if "no attribute 'rxhash_check'" in str(error):
                raise _no_plugin(self.label) from None
            cause = first_line(error)
            raise StateError(f"{self.label}: rxhash can't reach its core ({cause}). See its log.") from None


def connect(engine: object) -> Connection:
    return _VllmServer(engine) if isinstance(engine, str) else _VllmObject(engine)
