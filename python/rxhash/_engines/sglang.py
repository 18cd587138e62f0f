"""All that rxhash knows of SGLang: what runs in each of its schedulers, and how to reach those."""

from __future__ import annotations

import abc
import contextlib
import importlib
import inspect
import json
import time
import zlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from .._base.parsing import parse_json
from .._base.text import first_line, shortened
from .._errors import StateError
from .connection import PATIENCE, Connection, HttpRoute, bears_a_key, is_loopback, own_key
from .messages import SGLANG_ACTION, EngineRequest
from .worker import Rank, answer

if TYPE_CHECKING:
    import torch

    from .adapters.loaded import LoadedAdapter

#: With a nonce after it, this asks for the answers of the later pipeline stages.
_COLLECT = "collect "
_UNGUARDED = (
    "no key guards its weight checker, and it may listen beyond loopback, so rxhash gives no answer there. Set "
    "RXHASH_API_KEY to one secret there and here, or start it with --admin-api-key. Older versions check a key "
    "only if they have one tokenizer worker"
)

# Brings the answers of SGLang's later pipeline stages to the first, by way of their process group's store.
#
# A request reaches a later stage only after the first has replied, so the two can't take part in one
# collective.

#: The store takes values of up to 8 MiB.
_CHUNK = 4 << 20


def _key(rank: int, nonce: str) -> str:
    """There are 16 for each rank, so that two checks seldom meet, and what nobody collects can't pile up."""
    return f"rxhash/{rank}/{nonce[:1]}"


def _store() -> Any:
    import torch.distributed as dist

    return dist.distributed_c10d._get_default_store()


def _leave(answer: str) -> None:
    import torch.distributed as dist

    nonce, data = json.loads(answer)["nonce"], zlib.compress(answer.encode(), 1)
    key, starts = _key(dist.get_rank(), nonce), range(0, len(data), _CHUNK)
    for number, start in enumerate(starts):
        _store().set(f"{key}/{number}", data[start : start + _CHUNK])
    _store().set(key, f"{nonce} {len(starts)}")


def _collect(nonce: str, ranks_of_a_stage: int) -> list[str]:
    """All their answers to one request, or none if one has yet to come. It never waits."""
    import torch.distributed as dist

    store, keys = _store(), [_key(rank, nonce) for rank in range(ranks_of_a_stage, dist.get_world_size())]
    if dist.get_rank() or not (keys and store.check(keys)):
        return []
    notes = [store.get(key).decode().partition(" ") for key in keys]
    if any(own != nonce for own, _, _ in notes):
        return []
    return [
        zlib.decompress(b"".join(store.get(f"{key}/{number}") for number in range(int(count)))).decode()
        for key, (_, _, count) in zip(keys, notes, strict=True)
    ]


def _from_sglang(module: str, name: str) -> Any:
    """A function or class of SGLang's, or None if this version has no such thing."""
    try:
        return getattr(importlib.import_module(f"sglang.srt.{module}"), name, None)
    except ModuleNotFoundError:
        return None


def _gets_requests_alone(runner: Any) -> bool:
    """Whether each replica of the attention gets a request in a step of its own, while the others go on serving."""
    if is_local := _from_sglang("runtime_context", "is_control_broadcast_local"):
        return bool(is_local())
    settings = runner.server_args
    return bool(settings.enable_dp_attention and settings.enable_dp_attention_local_control_broadcast)


class _Scheduler(Rank):
    def __init__(self, runner: Any, has_draft: bool = False) -> None:
        self._runner = runner
        self._has_draft = has_draft

    def engine(self) -> str:
        import sglang

        return f"SGLang {sglang.__version__}"

    def place(self) -> dict[str, tuple[int, int]]:
        if hasattr(self._runner, "tp_rank"):
            ranks = self._runner
            settings = self._runner.server_args
            replicas = 1 if settings.enable_dp_attention else settings.dp_size
        else:
            ranks = _from_sglang("runtime_context", "get_parallel")()
            replicas = ranks.dp_size if ranks.attn_dp_size == 1 else 1
        # Where only attention is data-parallel, its replicas are among the tensor-parallel ranks.
        return {
            "dp": (ranks.dp_rank if replicas > 1 else 0, replicas),
            "pp": (ranks.pp_rank, ranks.pp_size),
            "tp": (ranks.tp_rank, ranks.tp_size),
        }

    def model(self) -> torch.nn.Module:
        model: torch.nn.Module = self._runner.model
        return model

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        from sglang.srt.layers.rotary_embedding.factory import _ROPE_DICT
        from sglang.srt.model_loader.utils import set_default_torch_dtype

        model_context = getattr(self._runner, "model_context", contextlib.nullcontext)
        # SGLang would hand the twin the live model's rotary modules, which the twin's are to be compared with.
        live_modules = dict(_ROPE_DICT)
        _ROPE_DICT.clear()
        try:
            with model_context(), set_default_torch_dtype(self._runner.model_config.dtype):
                yield
        finally:
            _ROPE_DICT.clear()
            _ROPE_DICT.update(live_modules)

    def build(self) -> torch.nn.Module:
        import torch
        from sglang.srt.model_executor.model_runner import reserve_rope_cache_for_long_sequences as lengthen
        from sglang.srt.model_loader import loader

        runner = self._runner
        configs = runner.model_config, runner.load_config
        quantization = loader._get_quantization_config(*configs)
        with torch.device(runner.device):
            twin: torch.nn.Module = loader._initialize_model(*configs, quantization)
        # SGLang lengthens the live model's rotary tables at its start, so the twin's must grow too.
        if "server_args" in inspect.signature(lengthen).parameters:
            lengthen(twin, runner.server_args, runner.model_config)
        else:
            lengthen(twin, runner.model_config)
        return twin

    def ties_embeddings(self) -> bool:
        return bool(getattr(self._runner.model_config.hf_text_config, "tie_word_embeddings", False))

    def folder(self) -> str:
        return str(self._runner.model_config.model_path)

    def group(self) -> torch.distributed.ProcessGroup | None:
        from sglang.srt.distributed import get_tp_group

        if _gets_requests_alone(self._runner):
            raise StateError(
                "its ranks get a request at different times, so they can't join their slices. Give a checkpoint "
                "as the reference, or start it without --enable-dp-attention-local-control-broadcast"
            )
        group: torch.distributed.ProcessGroup = get_tp_group().cpu_group
        return group

    def adapters(self) -> list[LoadedAdapter]:
        from .adapters.sglang import SglangAdapter

        manager = getattr(self._runner, "lora_manager", None)
        if manager is None and any(hasattr(each, "set_lora_info") for each in self.model().modules()):
            raise LookupError("it has layers for LoRA, and no list of its adapters")
        return [SglangAdapter(manager, uid) for uid in manager.loras] if manager else []

    def unchecked(self) -> list[str]:
        return ["the draft model"] if self._has_draft else []


#: The runner that is about to build the model that it will serve. It is empty while a twin or a draft is built.
_starting: list[Any] = []


def around_loading(load_model: Any, runner: Any, *arguments: Any, **options: Any) -> object:
    if not getattr(runner, "is_draft_worker", False):
        _starting.append(runner)
    try:
        return load_model(runner, *arguments, **options)
    finally:
        _starting.clear()


def around_building(build: Any, *arguments: Any, **options: Any) -> object:
    """Every loader of SGLang's builds its model by this one function, before it loads any weight."""
    from . import seals

    runner = _starting.pop() if _starting else None
    model = build(*arguments, **options)
    if runner is not None:
        seals.attach(model, _Scheduler(runner))
    return model


# Digests of small slices would tell a caller the weights, and older versions leave the route open to all.


def _serving_settings(owner: Any) -> Any:
    get_serving = _from_sglang("runtime_context", "get_serving")
    return get_serving() if get_serving else owner.server_args


def _is_guarded(settings: Any) -> bool:
    """Whether a server with these settings keeps strangers out. An `Engine` states loopback by default."""
    if is_loopback(settings.host):
        return True
    if settings.tokenizer_worker_num == 1:
        return bool(settings.admin_api_key or settings.api_key or own_key())
    # Versions without that table of routes check no key once they have several tokenizer workers.
    return bool(_from_sglang("utils.auth", "AUTH_LEVELS") and (settings.admin_api_key or settings.api_key))


def admit(manager: Any, request: Any) -> None:
    """Refuse an HTTP request that has neither the key nor come by loopback.

    The ranks judge by the stated settings. But a program may serve SGLang's routes itself, at another address than
    the stated one and without SGLang's check of the key.
    """
    from starlette.exceptions import HTTPException

    host, _ = request.scope.get("server") or (None, None)
    if is_loopback(host) and not own_key():
        return
    settings = _serving_settings(manager)
    keys = [key for key in (settings.admin_api_key or settings.api_key, own_key()) if key]
    if not keys:
        raise HTTPException(403, _UNGUARDED)
    if not bears_a_key(request.headers.get("Authorization", ""), keys):
        raise HTTPException(401, "Unauthorized")


def _gather(manager: Any, own: object) -> list[Any]:
    """What each rank has, of those that run this request together."""
    import torch.distributed as dist

    if gather := _from_sglang("distributed.communication_op", "control_request_all_gather_object"):
        return list(gather(own))
    if _gets_requests_alone(manager.tp_worker.model_runner):
        return [own]  # If any rank goes unheard this way, the client says which.
    everyone = [None] * dist.get_world_size(manager.tp_cpu_group)
    dist.all_gather_object(everyone, own, manager.tp_cpu_group)
    return everyone


def _answers(manager: Any, text: str) -> list[str]:
    """The answers that this rank passes on. SGLang heeds only what the first pipeline stage returns."""
    runner = manager.tp_worker.model_runner
    rank = _Scheduler(runner, has_draft=manager.draft_worker is not None)
    place = rank.place()
    is_first_stage = place["pp"][0] == 0
    # Each node has settings of its own, and the first rank is on the one that listens.
    if is_first_stage and not _gather(manager, _is_guarded(_serving_settings(runner)))[0]:
        raise StateError(_UNGUARDED)
    if text.startswith(_COLLECT):
        return _collect(text.removeprefix(_COLLECT), place["tp"][1])
    own = answer(rank, text, "weights" in manager.offload_tags)
    if is_first_stage:
        return _gather(manager, own)
    _leave(own)
    return []


def in_scheduler(manager: Any, action: str) -> object:
    """SGLang's own reply, whose message has a line for each answer. Its other fields differ between versions."""
    from sglang.srt.managers.io_struct import CheckWeightsReqOutput

    try:
        lines = "".join(f"\n{each}\n" for each in _answers(manager, action.removeprefix(SGLANG_ACTION)))
        return CheckWeightsReqOutput(success=True, message=lines)
    except StateError as error:
        cause = str(error)
    except Exception as error:
        cause = f"rxhash can't reach the ranks of this version of SGLang ({first_line(error)}). Upgrade rxhash there"
    return CheckWeightsReqOutput(success=False, message=cause)


# The client's side.


class _SglangConnection(Connection):
    @abc.abstractmethod
    def _send(self, text: str) -> list[Any]: ...

    def _answers_in(self, success: object, message: str) -> list[Any]:
        if not success and "Unsupported action" in message:
            raise StateError(
                f"{self.label}: it has not loaded the rxhash plugin. Install rxhash in its environment, name it in "
                "SGLANG_PLUGINS if that is set, and restart it."
            )
        if not success:
            cause = message.partition(" | ")[0]  # SGLang joins the messages of its replicas.
            raise StateError(f"{self.label}: {shortened(cause, 400).rstrip('.')}.")
        # Each replica of a data-parallel attention passes on the answers of all.
        lines = dict.fromkeys(message.split("\n"))
        return [parse_json(line, self.label) for line in lines if line.startswith("{")]

    def ask(self, request: EngineRequest) -> list[Any]:
        """SGLang's reply has only its first pipeline stage, and the others' answers have to be fetched."""
        answers = self._send(request.text())
        try:
            stages = answers[0]["place"]["pp"][1]
        except (LookupError, TypeError):  # The caller says what is wrong with them.
            return answers
        later, deadline = dict[object, Any](), time.monotonic() + PATIENCE
        while stages != 1 and time.monotonic() < deadline:
            fetched = self._send(_COLLECT + request.nonce)
            later |= {json.dumps(each.get("place")): each for each in fetched}
            if len(later) >= len(answers) * (stages - 1) or any("error" in each for each in fetched):
                break
            time.sleep(0.05)
        return [*answers, *later.values()]


class _SglangServer(_SglangConnection):
    def __init__(self, address: str) -> None:
        self._route = HttpRoute(address, "/weights_checker", "SGLANG_ADMIN_API_KEY")
        self.label = self._route.label

    def _send(self, text: str) -> list[Any]:
        status, reply = self._route.post(json.dumps({"action": SGLANG_ACTION + text}))
        if status == 403:
            raise StateError(
                f"{self.label}: its weight checker is closed. Start it with --admin-api-key, and put that key in "
                "SGLANG_ADMIN_API_KEY."
            )
        if status == 401:
            raise self._route.refusal()
        try:
            return self._answers_in(reply["success"], reply["message"])
        except (ValueError, LookupError, TypeError, AttributeError):
            raise self._route.strange_reply(status, "SGLang") from None


class _SglangObject(_SglangConnection):
    label = "the SGLang engine"

    def __init__(self, engine: Any) -> None:
        self._engine = engine

    def _send(self, text: str) -> list[Any]:
        if self._engine.loop.is_running():
            raise StateError(
                f"{self.label}: its event loop is running, so this call can't wait. Call it outside the loop."
            )
        try:
            from sglang.srt.managers.io_struct import CheckWeightsReqInput

            asked = self._engine.tokenizer_manager.check_weights(
                CheckWeightsReqInput(action=SGLANG_ACTION + text)
            )
            success, message, *_ = self._engine.loop.run_until_complete(asked)
        except Exception as error:
            raise StateError(
                f"{self.label}: rxhash can't reach its ranks ({first_line(error)}). See its log."
            ) from None
        return self._answers_in(success, message)


def connect(engine: object) -> Connection:
    return _SglangServer(engine) if isinstance(engine, str) else _SglangObject(engine)
