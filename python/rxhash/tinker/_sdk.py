"""All that is asked of a Tinker server through its SDK: sessions, clients and an adapter's bytes."""

from __future__ import annotations

import contextlib
import functools
import io
import os
import re
import urllib.parse
import uuid
from collections.abc import Callable, Iterator, Mapping
from typing import Literal, NamedTuple, TypeAlias, TypeVar

import httpx
import tinker
from tinker import APIFuture, RestClient, ServiceClient, TrainingClient
from tinker.lib.client_connection_pool_type import ClientConnectionPoolType

from .._adapters.reading import read_adapter
from .._base.text import first_line, is_http, quoted
from .._errors import FormatError, RxhashError, TransferError, warn
from .._formats.table import is_archive
from .._hashing.workers import Workers
from .._io.connections import BUSY, Attempts, Setback
from .._io.http import Url
from .._io.inputs import Input
from .._io.opening import open_input
from ..lora import AdapterReport, _report

# Opens sessions and clients with the Tinker SDK, and turns its failures into rxhash's errors.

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


def _tidy_up(future: APIFuture[T], doing: str) -> None:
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
        _tidy_up(current.service.close(current.status), "close the session")


# Gets at an adapter's bytes through the server's export, or through its archive if it has no export.

#: The lifetime of an export in seconds, which is the shortest that the service takes.
#: An export with no TTL is kept, and billed, for ever.
TTL = 3600
_NO_SUCH_ROUTE = (404, 405, 422)


class NoAdapterError(ServerError):
    """The server has no export, and gave no archive either."""

    @property
    def has_no_route(self) -> bool:
        """Otherwise the server has a route to archives, and that failed."""
        return self.status in (400, *_NO_SUCH_ROUTE)


class Export(NamedTuple):
    report: AdapterReport
    #: The content of its adapter_config.json, if it has one.
    config: object


class _Checkpoint(NamedTuple):
    run: str
    kind: str
    name: str

    @property
    def path(self) -> str:
        return f"tinker://{self.run}/{self.kind}/{self.name}"


def _parse(path: str) -> _Checkpoint:
    match = re.fullmatch(r"tinker://([^/]+)/(?:(weights|sampler_weights|external_weights)/)?([^/]+)", path)
    if not match:
        raise FormatError(f"{quoted(path)} is not a checkpoint's path. Give tinker://RUN/weights/NAME.")
    # SkyRL leaves the kind out of a sampler checkpoint's path.
    return _Checkpoint(match[1], match[2] or "sampler_weights", match[3])


def _read(source: object) -> Export:
    contents = read_adapter(source, Workers(None, None))
    config = contents.config()
    return Export(_report(contents, config, []), contents.configs.get(config.file or ""))


def _download(label: str, sign: Callable[[], object], address: str) -> Input:
    def checked(found: object) -> str:
        if not is_http(found):
            raise ServerError(
                f"{label}: the server gave a download address that is not HTTP. Check the server."
            )
        return str(found)

    # The download has its own client, so that the API's key and headers can't reach the storage host.
    return Url(checked(address), label, sign=lambda: checked(sign())).opened()


def _read_export(client: ConnectedClient, path: str) -> Export:
    def urls() -> dict[str, str]:
        return dict(wait(rest_client(client).get_external_weights_urls(path), "sign the export's URLs").urls)

    def open_file(name: str) -> Input:
        def sign() -> str:
            current.update(urls())
            return current[name]

        return _download(f"{path}, file {quoted(name)}", sign, current[name])

    current = urls()
    return _read({name: functools.partial(open_file, name) for name in current})


def _find_archive(client: ConnectedClient, checkpoint: _Checkpoint) -> str | bytes:
    """The address of a sampler checkpoint's archive, or the reply's body if the server sends one at once."""
    run = urllib.parse.quote(checkpoint.run, safe=":")
    name = urllib.parse.quote(checkpoint.name, safe=":")
    holder = client.holder

    async def request() -> httpx.Response:
        # The SDK has no call for this route. Its transport follows redirects whatever it is told,
        # which would carry the API's headers to the download, so a plain client asks instead.
        with holder.aclient(ClientConnectionPoolType.TRAIN) as api:
            address = f"{str(api.base_url).rstrip('/')}/api/v1/training_runs/{run}/checkpoints/{name}/archive"
            headers = {key: value for key, value in api.default_headers.items() if isinstance(value, str)}
            async with httpx.AsyncClient(auth=api.custom_auth, headers=headers, timeout=300) as plain:
                return await plain.get(address)

    attempts = Attempts(quoted(checkpoint.path))
    while True:
        response = wait(holder.run_coroutine_threadsafe(request()), "find the checkpoint's archive")
        if response.status_code not in BUSY:
            break
        try:
            attempts.wait(Setback("Tinker is busy", response.headers))
        except TransferError:
            break  # The error below tells the caller the status.
    if response.has_redirect_location:
        return str(response.url.join(response.headers["location"]))
    if response.status_code != 200:
        error = ServerError(f"It answered {response.status_code}.")
        error.status = response.status_code
        raise error
    return bytes(response.content)


def _read_archive(client: ConnectedClient, checkpoint: _Checkpoint) -> Export:
    find = functools.partial(_find_archive, client, checkpoint)

    def open_archive() -> Input:
        found = find()
        with contextlib.ExitStack() as cleanup:
            if isinstance(found, bytes):
                opened = cleanup.enter_context(open_input(io.BytesIO(found)))
            else:
                opened = cleanup.enter_context(_download(checkpoint.path, find, found))
            if not is_archive(opened):
                raise ServerError("Its answer is no archive.")
            cleanup.pop_all()
        return opened

    try:
        return _read(open_archive)
    except (ServerError, FormatError) as error:
        failure = NoAdapterError(
            f"The server can't export the adapter, and its /archive route failed. {error} Copy the adapter's "
            "folder from the server, and run `rxhash lora` on that."
        )
        if isinstance(error, ServerError):
            failure.status = error.status
        raise failure from None


def _delete(client: TrainingClient, path: str) -> None:
    deletion = rest_client(client).delete_checkpoint_from_tinker_path(path)
    _tidy_up(deletion, f"delete the export {quoted(path)}, which expires in an hour")


def export_of(client: TrainingClient) -> Export:
    """Read a client's adapter, and delete the copy that was saved for that."""
    name = unique_name("export")
    try:
        path = wait(client.save_weights_external(name, ttl_seconds=TTL), "export the adapter").path
    except ServerError as error:
        if error.status not in _NO_SUCH_ROUTE:
            raise
    else:
        try:
            return _read_export(client, path)
        finally:
            _delete(client, path)
    saved = _parse(wait(client.save_weights_for_sampler(name, ttl_seconds=TTL), "save the adapter").path)
    try:
        return _read_archive(client, saved)
    finally:
        _delete(client, saved.path)


def adapter_hash(source: TrainingClient | str, *, service: ServiceClient | None = None) -> AdapterReport:
    """The `lora.inspect` report for a training client, or for a `tinker://` path on `service`.

    It exports the adapter, or reads its archive on a server with no export, and then deletes that copy. A
    checkpoint is first loaded into a new training run. An `external_weights/` path is only read.
    """
    if not isinstance(source, str):
        return export_of(source).report
    checkpoint = _parse(source)
    if service is None:
        raise FormatError("A tinker:// path needs a connection. Pass service=, your ServiceClient.")
    if checkpoint.kind == "external_weights":
        return _read_export(service, source).report
    try:
        client = restored_client(service, source)
    except ServerError as refusal:
        if checkpoint.kind != "sampler_weights":
            raise
        # SkyRL can't load a sampler checkpoint for training, but serves its archive.
        try:
            return _read_archive(service, checkpoint).report
        except NoAdapterError as error:
            raise ServerError(f"{refusal} {error}") from None
    return export_of(client).report
