"""Carries a request to every rank of an engine, over HTTP or within this process, and brings their answers."""

from __future__ import annotations

import abc
import json
import os
import urllib.parse
from typing import Any, ClassVar

import urllib3

from .._base.libraries import ADDRESS, is_async_vllm, is_vllm_object
from .._base.parsing import parse_json
from .._base.text import first_line, label_of, shortened
from .._errors import FormatError, StateError, TransferError
from .._io.connections import Connections, cause_of
from .messages import SGLANG_ACTION, VLLM_PATH

#: A first check builds a plan, and a large model takes a while to hash.
PATIENCE = 900
_TIMEOUT = urllib3.Timeout(connect=10, read=PATIENCE)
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
        """The answers as they came, for `asking.py` to check."""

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
