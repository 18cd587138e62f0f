"""All that rxhash knows of vLLM: what runs in its workers, its engine cores and its route, and how to reach those."""

from __future__ import annotations

import asyncio
import contextlib
import copy
import json
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from .._base.json_digest import json_digest
from .._base.libraries import is_async_vllm, is_vllm_object
from .._base.text import first_line, shortened
from .._errors import FormatError, StateError
from .connection import Connection, HttpRoute, bears_a_key, is_loopback, own_key
from .messages import ASLEEP, VLLM_PATH, AdapterAnswer, EngineRequest, check_length, parse_request
from .worker import Rank, answer

if TYPE_CHECKING:
    import torch

    from .adapters.loaded import LoadedAdapter

T = TypeVar("T")

#: After a failed call, a worker's replies lag behind by one call, and each further failure may add one.
MAX_LAG = 8
_NEEDS_KEY = (
    "it has no API key and listens beyond loopback, so its answers would give its weights to anyone who can "
    "reach it. Set RXHASH_API_KEY to one secret there and here, or start it with --api-key or --host 127.0.0.1"
)


def _groups(*kinds: str) -> dict[str, Any]:
    from vllm.distributed import parallel_state

    return {kind: getattr(parallel_state, f"get_{kind}_group")() for kind in kinds}


class _VllmBuilder:
    """Builds twins of the model that an engine with this config serves."""

    def __init__(self, config: Any) -> None:
        self._live_config = config

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        from vllm.config import CompilationMode, set_current_vllm_config
        from vllm.model_executor.layers.rotary_embedding import _ROPE_DICT
        from vllm.model_executor.offloader.base import NoopOffloader, get_offloader, set_offloader
        from vllm.utils.torch_utils import set_default_torch_dtype

        # Layers enter themselves in the config, with the offloader and in the cache of rotary modules.
        # Those must know only the live ones.
        self._config = config = copy.copy(self._live_config)
        config.compilation_config = compilation = copy.copy(config.compilation_config)
        compilation.static_forward_context = {}
        compilation.static_all_moe_layers = []
        compilation.mode = CompilationMode.NONE
        offloader = get_offloader()
        rotary_modules = dict(_ROPE_DICT)
        try:
            set_offloader(NoopOffloader())
            _ROPE_DICT.clear()
            with set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype):
                yield
        finally:
            _ROPE_DICT.clear()
            _ROPE_DICT.update(rotary_modules)
            set_offloader(offloader)

    def build(self) -> torch.nn.Module:
        import torch
        from vllm.model_executor.model_loader.utils import initialize_model

        with torch.device(self._config.load_config.device or self._config.device_config.device):
            twin: torch.nn.Module = initialize_model(vllm_config=self._config)
        return twin


class _Worker(_VllmBuilder, Rank):
    def __init__(self, worker: Any) -> None:
        super().__init__(worker.vllm_config)
        self._worker = worker

    def engine(self) -> str:
        import vllm

        return f"vLLM {vllm.__version__}"

    def place(self) -> dict[str, tuple[int, int]]:
        parallel = self._worker.vllm_config.parallel_config
        groups = _groups("pp", "pcp", "tp")
        # The replicas of a dense model each take themselves for the only one, so the route counts them.
        index = parallel.data_parallel_index
        return {"dp": (index, max(parallel.data_parallel_size, index + 1))} | {
            kind: (group.rank_in_group, group.world_size) for kind, group in groups.items()
        }

    def model(self) -> torch.nn.Module:
        model: torch.nn.Module = self._worker.get_model()
        return model

    def ties_embeddings(self) -> bool:
        return bool(
            getattr(self._worker.vllm_config.model_config.hf_text_config, "tie_word_embeddings", False)
        )

    def folder(self) -> str:
        return str(self._worker.vllm_config.model_config.model)

    def group(self) -> torch.distributed.ProcessGroup | None:
        group: torch.distributed.ProcessGroup = _groups("tp")["tp"].cpu_group
        return group

    def adapters(self) -> list[LoadedAdapter]:
        from .adapters.vllm import VllmAdapter

        numbers = self._worker.list_loras() if self._worker.vllm_config.lora_config else ()
        return [VllmAdapter(self._worker, number) for number in sorted(numbers)]

    def unchecked(self) -> list[str]:
        return ["the draft model"] if self._worker.vllm_config.speculative_config else []


def _add_route_without_endpoint_plugins(attach_router: Callable[[Any], None]) -> None:
    from vllm import plugins

    if hasattr(plugins, "load_endpoint_plugins"):
        return
    from vllm.entrypoints import serve

    register_routes = serve.register_vllm_serve_api_routers

    def register_with_ours(app: Any) -> None:
        register_routes(app)
        attach_router(app)

    serve.register_vllm_serve_api_routers = register_with_ours


def _seal_each_served_model() -> None:
    from vllm.model_executor.model_loader import base_loader

    from . import seals

    initialize_model = base_loader.initialize_model

    # The loaders call it by this name, and twins are built by another.
    def initialize_with_seals(vllm_config: Any, **options: Any) -> object:
        model = initialize_model(vllm_config=vllm_config, **options)
        config = options.get("model_config") or vllm_config.model_config
        if config is vllm_config.model_config and config.runner_type != "draft":
            seals.attach(model, _VllmBuilder(vllm_config))
        return model

    base_loader.initialize_model = initialize_with_seals


def add_hooks(attach_router: Callable[[Any], None]) -> None:
    """A vLLM that lacks the place for a hook starts without it. A check then says what is missing."""
    with contextlib.suppress(ImportError, AttributeError):
        _seal_each_served_model()
    with contextlib.suppress(ImportError, AttributeError):
        _add_route_without_endpoint_plugins(attach_router)


def in_worker(worker: object, request: object) -> str:
    # vLLM's dev mode lets anyone call a worker's method with JSON, with no key. JSON can't hold bytes.
    return answer(_Worker(worker), request if isinstance(request, bytes) else "null")


def _has_nonce(reply: object, nonce: str) -> bool:
    return isinstance(reply, str) and reply.startswith("{") and nonce in reply[:100]


def _is_asleep(core: Any) -> bool:
    return "weights" in core.model_executor.sleeping_tags


def in_core(core: Any, request: bytes) -> str:
    """The answers of this core's workers as a JSON list. The core does nothing else meanwhile, so it can't doze off."""
    nonce, failure = (
        "",
        "some of its ranks keep answering earlier calls, as after one that failed. Restart it",
    )
    try:
        nonce = parse_request(request).nonce
        if _is_asleep(core):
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


def _refusal(settings: Any, authorization: str) -> tuple[str, int] | None:
    """Why this caller gets no answer, and the status. Digests of small slices would tell it the weights.

    The key is checked here too, since vLLM's own guard misses the route under some root paths.
    """
    from vllm import envs

    keys = [key for key in (*(settings.api_key or [envs.VLLM_API_KEY]), own_key()) if key]
    if not keys:
        is_local = settings.uds or is_loopback(settings.host)
        return None if is_local else (_NEEDS_KEY, 403)
    return None if bears_a_key(authorization, keys) else ("Unauthorized", 401)


def _adapter_names(state: Any) -> dict[int, str | None]:
    """By each id that the server has given out. An unloaded adapter has None, though the workers still keep it."""
    models = getattr(state, "openai_serving_models", None)
    if models is None:
        return {}
    unloaded = dict.fromkeys(range(1, models.lora_id_counter.value + 1))
    return unloaded | {each.lora_int_id: name for name, each in models.lora_requests.items()}


async def in_route(request: Any) -> object:
    from starlette.responses import JSONResponse, Response

    state = request.app.state
    if refusal := _refusal(state.args, request.headers.get("Authorization", "")):
        cause, status = refusal
        return JSONResponse({"error": cause}, status)
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            check_length(len(body))
        await asyncio.to_thread(parse_request, text := bytes(body))
    except FormatError as error:
        return JSONResponse({"error": str(error)}, 400)
    try:
        engine = state.engine_client
        cores = await ask_each_core(engine, text)
        replicas = engine.vllm_config.parallel_config.data_parallel_size
        adapters = json.dumps(_adapter_names(state))
    except Exception as error:
        cause = f"rxhash can't reach the workers of this vLLM ({first_line(error)}). Install one version on each node"
        return JSONResponse({"error": cause}, 500)
    reply = f'{{"replicas":{replicas},"adapters":{adapters},"cores":[{",".join(cores)}]}}'
    return Response(reply, media_type="application/json")


# The client's side.


_NO_PLUGIN = (
    "it has not loaded the rxhash plugin. Install rxhash in its environment, and start it with rxhash among the "
    "names in VLLM_PLUGINS"
)


_EVICTED = AdapterAnswer("it is not in memory, and its next request reads it from disk again")


def _as_served(answer: dict[str, Any], names: dict[str, str | None]) -> dict[str, Any]:
    """A worker knows an adapter only by its id, and not whether a request can still name it."""

    def renamed(held: dict[str, Any]) -> dict[str, Any]:
        served = {name: held.get(number, _EVICTED) for number, name in names.items() if name is not None}
        return served | {number: each for number, each in held.items() if number not in names}

    if "factors" in answer:
        answer["factors"] = renamed(answer["factors"])
    if "adapters" in answer:
        answer["adapters"] = list(renamed(dict.fromkeys(answer["adapters"])))
    return answer


class _VllmServer(Connection):
    def __init__(self, address: str) -> None:
        self._route = HttpRoute(address, VLLM_PATH, "VLLM_API_KEY")
        self.label = self._route.label

    def ask(self, request: EngineRequest) -> list[Any]:
        status, reply = self._route.post(request.text())
        if status in (401, 403) and reply != {"error": _NEEDS_KEY}:
            raise self._route.refusal()
        if status in (404, 405):
            raise StateError(f"{self.label}: {_NO_PLUGIN}.")
        try:
            if status != 200 and isinstance(reply["error"], str):
                raise StateError(f"{self.label}: {shortened(reply['error'], 400).rstrip('.')}.")
            self.replicas = int(reply["replicas"])
            return [_as_served(answer, reply["adapters"]) for core in reply["cores"] for answer in core]
        except (ValueError, LookupError, TypeError, AttributeError):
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
                raise StateError(f"{self.label}: {_NO_PLUGIN}.") from None
            cause = first_line(error)
            raise StateError(f"{self.label}: rxhash can't reach its core ({cause}). See its log.") from None


#: The kinds of group that make up an engine, from the innermost out.
_KINDS = ("tp", "pcp", "pp", "dp")


class _Turn(NamedTuple):
    """What one process of a launched engine does next: it asks, or it ends its check."""

    #: The digest of its request, or None if it ends.
    request: str | None
    failure: str = ""


def _is_launched(engine: Any) -> bool:
    """Whether each rank is a process of the caller's, as under torchrun."""
    if not is_vllm_object(engine) or is_async_vllm(engine):
        return False
    parallel = engine.llm_engine.vllm_config.parallel_config
    return bool(parallel.distributed_executor_backend == "external_launcher" and parallel.world_size > 1)


def _from_each_process(own: T) -> list[T]:
    """Only the engine's own groups take part, since the caller's world may hold other engines."""
    import torch.distributed as dist

    values = [own]
    for group in _groups(*_KINDS).values():
        if group.world_size > 1:
            gathered: list[Any] = [None] * group.world_size
            dist.all_gather_object(gathered, values, group=group.cpu_group)
            values = [value for each in gathered for value in each]
    return values


def _raise_for_failure(turns: list[_Turn]) -> None:
    for number, turn in enumerate(turns):
        if turn.failure:
            raise StateError(f"{_VllmObject.label}: the check failed on its rank {number}: {turn.failure}.")


def _end(failure: str) -> list[_Turn]:
    """A rank that meant to ask learns here that another has ended, and then ends too."""
    while True:
        turns = _from_each_process(_Turn(None, failure))
        if all(turn.request is None for turn in turns):
            return turns


@contextlib.contextmanager
def in_step(engine: object) -> Iterator[None]:
    """Wraps a whole check. If it fails on one rank of a launched engine, it fails on all, so that none waits."""
    if not any(map(_is_launched, engine if isinstance(engine, list | tuple) else [engine])):
        yield
        return
    try:
        yield
    except Exception as error:
        with contextlib.suppress(RuntimeError):  # Another rank may be gone, and this error says more.
            _end(first_line(error))
        raise
    _raise_for_failure(_end(""))


class _LaunchedVllm(_VllmObject):
    """Every rank makes the same call. Each answers for itself, and gets the answers of all."""

    def __init__(self, llm: Any) -> None:
        super().__init__(llm)
        self.is_first_caller = all(group.rank_in_group == 0 for group in _groups(*_KINDS).values())

    def ask(self, request: EngineRequest) -> list[Any]:
        core = self._llm.llm_engine.engine_core.engine_core
        own = _Turn(json_digest(request._replace(nonce="").text()))
        # A rank that can't answer says so first, or the others would wait for it in the middle of their answers.
        if not hasattr(core, "rxhash_check"):
            own = own._replace(failure=_NO_PLUGIN)
        elif _is_asleep(core):
            own = own._replace(failure=ASLEEP)
        turns = _from_each_process(own)
        _raise_for_failure(turns)
        if any(turn != own for turn in turns):
            raise StateError(
                f"{self.label}: its ranks ask about different tensors. With external_launcher, make the same "
                "call on every rank, with the same reference and options."
            )
        # Each rank drew a nonce of its own. No answer can be an earlier one, since it is made in this very call.
        replies = _from_each_process(core.rxhash_check(request.text().encode()))
        return [answer | {"nonce": request.nonce} for reply in replies for answer in json.loads(reply)]


def connect(engine: object) -> Connection:
    if isinstance(engine, str):
        return _VllmServer(engine)
    return _LaunchedVllm(engine) if _is_launched(engine) else _VllmObject(engine)
