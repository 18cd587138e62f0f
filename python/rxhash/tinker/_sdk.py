"""Opens sessions and clients with the Tinker SDK, and turns its failures into rxhash's errors."""

from __future__ import annotations

import contextlib
import os
import uuid
from collections.abc import Iterator, Mapping
from typing import Literal, TypeAlias, TypeVar

import httpx
import tinker
from tinker import APIFuture, RestClient, ServiceClient, TrainingClient

from .._base.text import first_line
from .._errors import FormatError, RxhashError, warn

T = TypeVar("T")
#: Either kind of client holds the connection that a REST call needs.
ConnectedClient: TypeAlias = ServiceClient | TrainingClient


class ServerError(RxhashError):
    """The server refused a request or could not be reached. `status` is the HTTP status, if any."""

    status: int | None = None


def wait(future: APIFuture[T], doing: str) -> T:
    """The result of a request. The SDK has already retried whatever is worth retrying."""
    try:
        # The SDK's own future logs a stack trace inside an event loop, so wait on the plain one.
        return future.future().result()
    except (tinker.TinkerError, httpx.HTTPError, ValueError) as error:
        failure = ServerError(
            f"Tinker could not {doing}: {first_line(error)}. Check the server and the arguments."
        )
        failure.status = getattr(error, "status_code", None)
        raise failure from None


def tidy_up(future: APIFuture[T], doing: str) -> None:
    """Wait briefly for a request on which no result depends, and only warn if it fails."""
    try:
        future.future().result(30)
    except (tinker.TinkerError, httpx.HTTPError, TimeoutError) as error:
        if getattr(error, "status_code", None) not in (404, 405):  # Some servers have no such call.
            warn(f"Tinker could not {doing}: {first_line(error)}.")


def rest_client(client: ConnectedClient) -> RestClient:
    """A REST client on another client's connection. A new one would lack its proxy headers."""
    return RestClient(client.holder)


def unique_name(purpose: str) -> str:
    """A new name for a checkpoint. A used one gets a 409, which the SDK retries for five minutes."""
    return f"rxhash-{purpose}-{uuid.uuid4().hex[:16]}"


def fresh_client(
    service: ServiceClient, base_model: str, rank: int, seed: int, renderer: str
) -> TrainingClient:
    metadata = {"base_model": base_model, "rank": str(rank), "seed": str(seed), "renderer_name": renderer}
    future = service.create_lora_training_client(base_model, rank=rank, seed=seed, user_metadata=metadata)
    return wait(future, "create a LoRA")


def restored_client(service: ServiceClient, path: str) -> TrainingClient:
    return wait(service.create_training_client_from_state(path), "load the checkpoint")


class Session:
    """A service client made from the environment, and the status with which it will be closed."""

    def __init__(self, service: ServiceClient) -> None:
        self.service = service
        self.status: Literal["success", "errored", "interrupted"] = "errored"


@contextlib.contextmanager
def open_session(headers: Mapping[str, str]) -> Iterator[Session]:
    """Connect as the environment says. The session ends as errored unless the caller sets its status."""
    proxy = {"Modal-Key": "MODAL_PROXY_TOKEN_ID", "Modal-Secret": "MODAL_PROXY_TOKEN_SECRET"}
    found = {name: os.environ[variable] for name, variable in proxy.items() if os.environ.get(variable)}
    if len(found) == 1:
        raise FormatError(f"Modal's proxy needs both {' and '.join(proxy.values())}. Set both, or neither.")
    headers = found | dict(headers)
    for name, value in headers.items():
        if not (value.isascii() and value.isprintable()):  # The HTTP client's error would quote it.
            raise FormatError(
                f"The value of the header {name} has a line break or another odd character. Remove it."
            )
    current = Session(ServiceClient(default_headers_overrides=headers))
    try:
        try:
            current.service.holder  # noqa: B018 - This connects.
        except (tinker.TinkerError, ValueError) as error:
            raise ServerError(
                f"Tinker could not open a session: {first_line(error)}. Check TINKER_BASE_URL and "
                "TINKER_API_KEY."
            ) from None
        yield current
    except KeyboardInterrupt:
        current.status = "interrupted"
        raise
    finally:
        tidy_up(current.service.close(current.status), "close the session")
