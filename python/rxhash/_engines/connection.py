"""Carries a request to the ranks of an engine. Each engine's own file has its kinds of connection."""

from __future__ import annotations

import abc
import ipaddress
import json
import os
import secrets
import urllib.parse
from collections.abc import Iterable
from typing import Any

import urllib3

from .._base.libraries import ADDRESS
from .._base.text import label_of
from .._errors import FormatError, StateError, TransferError
from .._io.connections import Connections, cause_of
from .messages import EngineRequest

#: A first check builds a plan, and a large model takes a while to hash.
PATIENCE = 900
_TIMEOUT = urllib3.Timeout(connect=10, read=PATIENCE)
MAX_REPLY = 1 << 30
#: This key guards only rxhash's answers. An engine's own also guards routes that RL frameworks call with no key.
OWN_KEY = "RXHASH_API_KEY"


def own_key() -> str:
    return os.environ.get(OWN_KEY, "").strip()


def bears_a_key(authorization: str, keys: Iterable[str]) -> bool:
    scheme, _, given = authorization.partition(" ")
    is_known = any(secrets.compare_digest(given.encode(), key.encode()) for key in keys)
    return is_known and scheme.lower() == "bearer"


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:  # No host means every interface, and a name may stand for any.
        return False


class Connection(abc.ABC):
    label: str
    #: How many data-parallel replicas the engine's front has, if it says.
    replicas = 1
    #: Several processes may share one engine, and each then gets all of its answers.
    is_first_caller = True

    @abc.abstractmethod
    def ask(self, request: EngineRequest) -> list[Any]:
        """Every rank's answer as it came, which is not yet checked."""


class HttpRoute:
    """One path of a server, and the key for it, which is rxhash's own or else in the environment's `variable`."""

    def __init__(self, address: str, path: str, variable: str) -> None:
        engine, scheme, rest = ADDRESS.fullmatch(address.strip()).groups()  # type: ignore[union-attr]
        self.label = label_of(address.strip())
        self._engine = engine.lower()
        self._engines_own = variable
        variable = OWN_KEY if own_key() else variable
        self._variable = variable
        try:
            parts = urllib.parse.urlsplit(f"{(scheme or 'http').lower()}://{rest}")
            is_valid = parts.hostname and parts.port != 0 and not (parts.query or "@" in rest)
        except ValueError:
            is_valid = False
        if not is_valid:
            shown = f"{self._engine}://..." if "@" in rest else self.label
            raise FormatError(
                f"{shown}: write the address as {self._engine}://HOST:PORT, and put the key in {variable}."
            )
        # Clients of the OpenAI API are given an address that ends in /v1.
        self._url = f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/').removesuffix('/v1')}{path}"
        self._key = os.environ.get(variable, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise FormatError(
                f"{variable} holds a character that no header can carry. Set it to the key alone."
            )

    def post(self, body: str) -> tuple[int, Any]:
        """The status, and the reply's JSON, which is None if it has none. An error's text never shows the key."""
        headers = {"Content-Type": "application/json"}
        if self._key:
            headers["Authorization"] = f"Bearer {self._key}"
        connections = Connections()
        try:
            reply = connections.post(self._url, self.label, headers, body.encode(), _TIMEOUT)
            data = reply.read(MAX_REPLY)
        except (urllib3.exceptions.HTTPError, OSError) as error:
            raise TransferError(
                f"{self.label}: no answer came ({cause_of(error)}). Check the address, and that the server has started."
            ) from None
        finally:
            connections.close()
        if self._key and reply.status != 200:
            data = data.replace(self._key.encode(), b"***")
        try:
            return reply.status, json.loads(data)
        except (ValueError, RecursionError):
            return reply.status, None

    def refusal(self) -> StateError:
        cause = f"it refused the key in {self._variable}" if self._key else "it asks for a key"
        return StateError(
            f"{self.label}: {cause}. Put the key that it was started with in {self._engines_own}, or in "
            f"{OWN_KEY}, which is sent instead if it is set."
        )

    def strange_reply(self, status: int, engine: str) -> TransferError:
        return TransferError(
            f"{self.label}: its reply, with status {status}, is not that of {engine} with the rxhash plugin. "
            "Check the address and the engine's name in it."
        )
