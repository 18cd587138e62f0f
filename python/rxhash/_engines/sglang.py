"""All that rxhash knows of SGLang: what runs in each of its schedulers, and how to reach those."""

from __future__ import annotations

import abc
import contextlib
import json
import time
import zlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from .._base.parsing import parse_json
from .._base.text import first_line, shortened
from .._errors import StateError
from .connection import PATIENCE, Connection, HttpRoute
from .messages import EngineRequest
from .worker import Rank, answer

if TYPE_CHECKING:
    import torch

#: The action for SGLang's own route.
SGLANG_ACTION = "rxhash"
#: With a nonce after it, this asks for the answers of the later pipeline stages.
SGLANG_COLLECT = "collect "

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


class _Scheduler(Rank):
    def __init__(self, manager: Any) -> None:
        self._manager = manager

    @property
    def _runner(self) -> Any:
        return self._manager.tp_worker.model_runner

    def engine(self) -> str:
        import sglang

        return f"SGLang {sglang.__version__}"

    def place(self) -> dict[str, tuple[int, int]]:
        from sglang.srt.runtime_context import get_parallel

        parallel = get_parallel()
        # Where only attention is data-parallel, its replicas are among the tensor-parallel ranks.
        replicas = (parallel.dp_rank or 0, parallel.dp_size) if parallel.attn_dp_size == 1 else (0, 1)
        return {
            "dp": replicas,
            "pp": (parallel.pp_rank, parallel.pp_size),
            "tp": (parallel.tp_rank, parallel.tp_size),
        }

    def model(self) -> torch.nn.Module:
        model: torch.nn.Module = self._runner.model
        return model

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        from sglang.srt.model_loader.utils import set_default_torch_dtype

        with self._runner.model_context(), set_default_torch_dtype(self._runner.model_config.dtype):
            yield

    def build(self) -> torch.nn.Module:
        from sglang.srt.model_loader import loader

        configs = self._runner.model_config, self._runner.load_config
        twin: torch.nn.Module = loader._initialize_model(*configs, loader._get_quantization_config(*configs))
        return twin

    def ties_embeddings(self) -> bool:
        return bool(getattr(self._runner.model_config.hf_text_config, "tie_word_embeddings", False))

    def folder(self) -> str:
        return str(self._runner.model_config.model_path)

    def group(self) -> torch.distributed.ProcessGroup | None:
        from sglang.srt.distributed import get_tp_group

        group: torch.distributed.ProcessGroup = get_tp_group().cpu_group
        return group

    def unchecked(self) -> list[str]:
        return ["the draft model"] if self._manager.draft_worker else []


def _answers(manager: Any, text: str) -> list[str]:
    """The answers that this rank passes on. SGLang heeds only what the first pipeline stage returns."""
    from sglang.srt.distributed.communication_op import control_request_all_gather_object
    from sglang.srt.runtime_context import get_parallel

    if text.startswith(SGLANG_COLLECT):
        return _collect(text.removeprefix(SGLANG_COLLECT), get_parallel().tp_size)
    own = answer(_Scheduler(manager), text, "weights" in manager.offload_tags)
    if get_parallel().pp_rank:
        _leave(own)
        return []
    return list(control_request_all_gather_object(own))


def in_scheduler(manager: Any, request: Any) -> object:
    """SGLang's own reply, with each rank's answer in the place of its checksums."""
    from sglang.srt.managers.io_struct import CheckWeightsReqOutput

    try:
        from sglang.srt.managers.io_struct import ChecksumInfo

        payload = [
            ChecksumInfo(checksums={SGLANG_ACTION: each}, per_gpu_checksum="", parallelism_info=[])
            for each in _answers(manager, "".join(request.names or ()))
        ]
        return CheckWeightsReqOutput(success=True, message="", payload=payload)
    except Exception as error:
        cause = f"rxhash can't reach the ranks of this version of SGLang ({first_line(error)})"
        return CheckWeightsReqOutput(success=False, message=f"{cause}. Upgrade rxhash there")


# The client's side.


class _SglangConnection(Connection):
    @abc.abstractmethod
    def _send(self, text: str) -> list[Any]: ...

    def _answers_in(self, success: object, message: object, ranks: Any) -> list[Any]:
        if not success and "Unsupported action" in str(message):
            raise StateError(
                f"{self.label}: it has not loaded the rxhash plugin. Install rxhash in its environment, name it in "
                "SGLANG_PLUGINS if that is set, and restart it."
            )
        if not success:
            raise StateError(f"{self.label}: {shortened(str(message), 400).rstrip('.')}.")
        return [parse_json(each["checksums"][SGLANG_ACTION], self.label) for each in ranks or ()]

    def ask(self, request: EngineRequest) -> list[Any]:
        """SGLang's reply has only its first pipeline stage, and the others' answers have to be fetched."""
        answers = self._send(request.text())
        try:
            stages = answers[0]["place"]["pp"][1]
        except (LookupError, TypeError):  # The caller says what is wrong with them.
            return answers
        later, deadline = dict[object, Any](), time.monotonic() + PATIENCE
        while stages != 1 and time.monotonic() < deadline:
            fetched = self._send(SGLANG_COLLECT + request.nonce)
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
        status, reply = self._route.post(json.dumps({"action": SGLANG_ACTION, "names": [text]}))
        if status == 403:
            raise StateError(
                f"{self.label}: its weight checker is closed. Start it with --admin-api-key, and put that key in "
                "SGLANG_ADMIN_API_KEY."
            )
        if status == 401:
            raise self._route.refusal()
        try:
            return self._answers_in(reply["success"], reply["message"], reply.get("ranks"))
        except (ValueError, LookupError, TypeError):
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
                CheckWeightsReqInput(action=SGLANG_ACTION, names=[text])
            )
            success, message, ranks, _ = self._engine.loop.run_until_complete(asked)
        except Exception as error:
            raise StateError(
                f"{self.label}: rxhash can't reach its ranks ({first_line(error)}). See its log."
            ) from None
        return self._answers_in(success, message, ranks)


def connect(engine: object) -> Connection:
    return _SglangServer(engine) if isinstance(engine, str) else _SglangObject(engine)
