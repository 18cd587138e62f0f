"""Puts a request to every rank of an engine, and brings back the answers that can be believed."""

from __future__ import annotations

import abc
import itertools
import json
import math
import os
import secrets
import time
import urllib.parse
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import urllib3

from .._base.dtypes import LIBRARY_NAME
from .._base.json_digest import json_digest
from .._base.libraries import ADDRESS, is_async_vllm, is_vllm_object
from .._base.parsing import is_count, parse_json
from .._base.text import counted, first_line, label_of, shortened
from .._errors import FormatError, StateError, TransferError
from .._io.connections import Connections, cause_of
from .messages import (
    SGLANG_ACTION,
    SGLANG_COLLECT,
    VLLM_PATH,
    Answer,
    EngineRequest,
    Listed,
    Slice,
    parse_request,
)

# Carries a request to every rank of an engine, over HTTP or within this process, and brings their answers.

#: A first check builds a plan, and a large model takes a while to hash.
_PATIENCE = 900
_TIMEOUT = urllib3.Timeout(connect=10, read=_PATIENCE)
MAX_REPLY = 1 << 30
_INSTALL = {
    "vllm": "Install rxhash in its environment, and start it with rxhash among the names in VLLM_PLUGINS",
    "sglang": "Install rxhash in its environment, name it in SGLANG_PLUGINS if that is set, and restart it",
}


class Connection(abc.ABC):
    label: str
    #: How many data-parallel replicas the engine's front has, if it says.
    replicas = 1
    is_sglang = False

    @abc.abstractmethod
    def ask(self, request: str) -> list[Any]:
        """The answers as they came, which are not yet checked."""

    def _no_plugin(self, engine: str) -> StateError:
        return StateError(f"{self.label}: it has not loaded the rxhash plugin. {_INSTALL[engine]}.")

    def _from_sglang(self, success: object, message: object, ranks: Any) -> list[Any]:
        if not success and "Unsupported action" in str(message):
            raise self._no_plugin("sglang")
        if not success:
            raise StateError(f"{self.label}: {shortened(str(message), 400).rstrip('.')}.")
        return [parse_json(each["checksums"][SGLANG_ACTION], self.label) for each in ranks or ()]


class _Http(Connection):
    _KEYS: ClassVar = {"vllm": "VLLM_API_KEY", "sglang": "SGLANG_ADMIN_API_KEY"}

    def __init__(self, address: str) -> None:
        engine, scheme, rest = ADDRESS.fullmatch(address.strip()).groups()  # type: ignore[union-attr]
        self._engine, self.label = engine.lower(), label_of(address.strip())
        self._variable, self.is_sglang = self._KEYS[self._engine], self._engine == "sglang"
        try:
            parts = urllib.parse.urlsplit(f"{(scheme or 'http').lower()}://{rest}")
            is_valid = parts.hostname and parts.port != 0 and not (parts.query or "@" in rest)
        except ValueError:
            is_valid = False
        if not is_valid:
            shown = f"{self._engine}://..." if "@" in rest else self.label
            raise FormatError(
                f"{shown}: write the address as {self._engine}://HOST:PORT, and put the key in {self._variable}."
            )
        # Clients of the OpenAI API are given an address that ends in /v1.
        root = f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/').removesuffix('/v1')}"
        self._url = root + (VLLM_PATH if self._engine == "vllm" else "/weights_checker")
        self._key = os.environ.get(self._variable, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise FormatError(
                f"{self._variable} holds a character that no header can carry. Set it to the key alone."
            )

    def _post(self, body: str) -> tuple[int, bytes]:
        headers = {"Content-Type": "application/json"} | (
            {"Authorization": f"Bearer {self._key}"} if self._key else {}
        )
        connections = Connections()
        try:
            reply = connections.post(self._url, self.label, headers, body.encode(), _TIMEOUT)
            return reply.status, reply.read(MAX_REPLY)
        except (urllib3.exceptions.HTTPError, OSError) as error:
            raise TransferError(
                f"{self.label}: no answer came ({cause_of(error)}). Check the address, and that the server has started."
            ) from None
        finally:
            connections.close()

    def _refused(self, status: int) -> StateError:
        if status == 403 and self._engine == "sglang":
            remedy = f"Start it with --admin-api-key, and put that key in {self._variable}"
            return StateError(f"{self.label}: its weight checker is closed. {remedy}.")
        cause = f"it refused the key in {self._variable}" if self._key else "it asks for a key"
        return StateError(f"{self.label}: {cause}. Set {self._variable} to the key that it was started with.")

    def ask(self, request: str) -> list[Any]:
        is_vllm = self._engine == "vllm"
        status, body = self._post(
            request if is_vllm else json.dumps({"action": SGLANG_ACTION, "names": [request]})
        )
        if status in (401, 403):
            raise self._refused(status)
        if status in (404, 405) and is_vllm:
            raise self._no_plugin("vllm")
        try:
            reply = json.loads(
                body.replace(self._key.encode(), b"***") if self._key and status != 200 else body
            )
            if not is_vllm:
                return self._from_sglang(reply["success"], reply["message"], reply.get("ranks"))
            if status != 200 and isinstance(reply["error"], str):
                raise StateError(f"{self.label}: {shortened(reply['error'], 400).rstrip('.')}.")
            self.replicas = int(reply["replicas"])
            return [answer for core in reply["cores"] for answer in core]
        except (ValueError, LookupError, TypeError, RecursionError):
            name = "vLLM" if is_vllm else "SGLang"
            raise TransferError(
                f"{self.label}: its reply, with status {status}, is not that of {name} with the rxhash plugin. "
                "Check the address and the engine's name in it."
            ) from None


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
        import asyncio

        from .vllm_server import ask_each_core

        loop = (handler := self._llm.output_handler) and handler.get_loop()
        if not (loop and loop.is_running()) or loop is asyncio._get_running_loop():
            raise StateError(
                f"{self.label}: an AsyncLLM answers on the event loop that made it, which this call must not "
                "block. From that loop, use: await asyncio.to_thread(rxhash.verify, engine, against=...)."
            )
        self.replicas = self._llm.vllm_config.parallel_config.data_parallel_size
        return asyncio.run_coroutine_threadsafe(ask_each_core(self._llm, request), loop).result()

    def ask(self, request: str) -> list[Any]:
        try:
            return [answer for core in self._from_each_core(request.encode()) for answer in json.loads(core)]
        except StateError:
            raise
        except Exception as error:
            if "no attribute 'rxhash_check'" in str(error):
                raise self._no_plugin("vllm") from None
            cause = first_line(error)
            raise StateError(f"{self.label}: rxhash can't reach its core ({cause}). See its log.") from None


class _SglangObject(Connection):
    label = "the SGLang engine"
    is_sglang = True

    def __init__(self, engine: Any) -> None:
        self._engine = engine

    def ask(self, request: str) -> list[Any]:
        if self._engine.loop.is_running():
            raise StateError(
                f"{self.label}: its event loop is running, so this call can't wait. Call it outside the loop."
            )
        try:
            from sglang.srt.managers.io_struct import CheckWeightsReqInput

            asked = self._engine.tokenizer_manager.check_weights(
                CheckWeightsReqInput(action=SGLANG_ACTION, names=[request])
            )
            success, message, ranks, _ = self._engine.loop.run_until_complete(asked)
        except Exception as error:
            raise StateError(
                f"{self.label}: rxhash can't reach its ranks ({first_line(error)}). See its log."
            ) from None
        return self._from_sglang(success, message, ranks)


def connect(engine: object) -> Connection:
    if isinstance(engine, str):
        return _Http(engine)
    return _VllmObject(engine) if is_vllm_object(engine) else _SglangObject(engine)


# Asks an engine, and believes its answers only if each is to this request and no rank's is lacking.

_TEXTS = ("refused", "untraced", "unfilled", "spoiled")


class RankAnswer(NamedTuple):
    #: Ranks are counted over the replicas, then the stages, then the tensor-parallel ranks.
    number: int
    #: How a report names it, such as "3 (pp1 tp1)".
    label: str
    answer: Answer


def _with_later_stages(connection: Connection, answers: list[Any], nonce: str) -> list[Any]:
    """SGLang's reply has only its first pipeline stage, and the others' answers have to be fetched."""
    try:
        stages = answers[0]["place"]["pp"][1]
    except (LookupError, TypeError):  # The caller says what is wrong with them.
        return answers
    later, deadline = dict[object, Any](), time.monotonic() + _PATIENCE
    while connection.is_sglang and stages != 1 and time.monotonic() < deadline:
        fetched = connection.ask(SGLANG_COLLECT + nonce)
        later |= {json.dumps(each.get("place")): each for each in fetched}
        if len(later) >= len(answers) * (stages - 1) or any("error" in each for each in fetched):
            break
        time.sleep(0.05)
    return [*answers, *later.values()]


def _round(connection: Connection, request: EngineRequest) -> list[Any]:
    answers = _with_later_stages(connection, connection.ask(request.text()), request.nonce)
    if not answers or not all(isinstance(each, dict) for each in answers):
        raise StateError(f"{connection.label}: no rank answered. See the server's log.")
    for answer in answers:
        if "error" in answer:
            raise StateError(f"{connection.label}: {shortened(str(answer['error']), 600).rstrip('.')}.")
        if answer.get("nonce") != request.nonce:
            raise StateError(
                f"{connection.label}: a rank answered an earlier request, not this one. Restart the server, and "
                "take out any cache on the way to it."
            )
    return answers


def _slice(entry: Any, listing: Sequence[Listed], parameters: int) -> Slice:
    tensor, box, casts, parameter, digest = entry
    ranges = tuple((start, stop) for start, stop in box)
    is_inside = is_count(tensor) and all(
        is_count(start) and is_count(stop) and start < stop <= size
        for (start, stop), size in zip(ranges, listing[tensor].shape, strict=True)
    )
    if not (is_inside and parameter in range(parameters) and all(each in LIBRARY_NAME for each in casts)):
        raise ValueError
    return Slice(tensor, ranges, tuple(casts), parameter, str(digest))


def _checked(answer: Any, listing: Sequence[Listed]) -> Answer:
    parameters = [(str(name), str(doubt)) for name, doubt in answer["parameters"]]
    texts = {key: {name: str(why) for name, why in answer[key].items()} for key in _TEXTS}
    place = {kind: (int(index), int(size)) for kind, (index, size) in answer["place"].items()}
    return Answer(
        nonce=answer["nonce"],
        place=place,
        slices=[_slice(each, listing, len(parameters)) for each in answer["slices"]],
        parameters=parameters,
        repacked=list(answer.get("repacked", ())),
        unchecked=list(map(str, answer["unchecked"])),
        ties_embeddings=answer["ties_embeddings"] is True,
        loader_error=str(answer["loader_error"]),
        refused=texts["refused"],
        untraced=texts["untraced"],
        unfilled=texts["unfilled"],
        spoiled=texts["spoiled"],
    )


def _by_rank(answers: list[Answer], connection: Connection) -> list[RankAnswer]:
    kinds = list(answers[0]["place"])
    sizes = {kind: max(each["place"][kind][1] for each in answers) for kind in kinds}
    sizes["dp"] = max(sizes["dp"], connection.replicas)
    found = {tuple(each["place"][kind][0] for kind in kinds): each for each in answers}

    def coordinates(place: tuple[int, ...]) -> str:
        return " ".join(f"{kind}{index}" for kind, index in zip(kinds, place, strict=True) if sizes[kind] > 1)

    ranks, total = [], math.prod(sizes.values())
    for number, place in enumerate(itertools.product(*map(range, sizes.values()))):
        if place not in found:
            raise StateError(
                f"{connection.label}: {len(found):,} of its {counted(total, 'rank')} answered, and "
                f"{shortened(coordinates(place))} did not, so nothing can match. Give an address that "
                "reaches every rank."
            )
        is_simple = sum(size > 1 for size in sizes.values()) < 2
        ranks.append(
            RankAnswer(number, str(number) if is_simple else f"{number} ({coordinates(place)})", found[place])
        )
    if len(ranks) != len(answers):
        raise ValueError
    return ranks


def ask_every_rank(connection: Connection, listing: list[Listed], on_device: bool) -> list[RankAnswer]:
    request = EngineRequest(secrets.token_hex(16), json_digest(listing), None, on_device)
    answers = _round(connection, request)
    if any(each.get("needs_listing") for each in answers):
        request = request._replace(nonce=secrets.token_hex(16), listing=listing)
        try:
            parse_request(request.text())
        except FormatError as error:
            raise FormatError(
                f"An engine can't be asked about this reference: {error}. Give a model's weights alone."
            ) from None
        answers = _round(connection, request)
    try:
        return _by_rank([_checked(each, listing) for each in answers], connection)
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError):
        raise StateError(
            f"{connection.label}: its answer is not one that this rxhash understands. Install the same "
            "version of rxhash here and on the server."
        ) from None
