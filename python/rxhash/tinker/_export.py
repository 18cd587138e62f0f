"""Gets at an adapter's bytes, by whichever route the server has."""

from __future__ import annotations

import functools
import io
import re
import urllib.parse
from collections.abc import Callable

import httpx
from tinker import ServiceClient, TrainingClient
from tinker.lib.client_connection_pool_type import ClientConnectionPoolType

from .._base.places import is_http
from .._base.text import quoted
from .._errors import FormatError, TransferError
from .._io.connections import BUSY, Attempts, Setback
from .._io.http import Url
from .._io.inputs import Input
from ..lora import AdapterReport, inspect
from ._sdk import ConnectedClient, ServerError, rest_client, restored_client, unique_name, wait

#: The lifetime of an export in seconds, which is the shortest that the service takes.
#: An export with no TTL is kept, and billed, for ever.
TTL = 3600
_NO_SUCH_ROUTE = (404, 405, 422)


class NoExportError(ServerError):
    """The server has no route to an adapter's bytes."""


def _parse(path: str) -> tuple[str, str, str]:
    """The run, the kind and the name. SkyRL leaves the kind out of a sampler checkpoint's path."""
    match = re.fullmatch(r"tinker://([^/]+)/(?:(weights|sampler_weights|external_weights)/)?([^/]+)", path)
    if not match:
        raise FormatError(f"{quoted(path)} is not a checkpoint's path. Give tinker://RUN/weights/NAME.")
    return match[1], match[2] or "sampler_weights", match[3]


def _download(label: str, sign: Callable[[], object], address: str) -> Input:
    def checked(found: object) -> str:
        if not is_http(found):
            raise ServerError(
                f"{label}: the server gave a download address that is not HTTP. Check the server."
            )
        return str(found)

    # The download has its own client, so that the API's key and headers can't reach the storage host.
    return Url(checked(address), label, sign=lambda: checked(sign())).opened()


def _inspect_export(client: ConnectedClient, path: str) -> AdapterReport:
    def urls() -> dict[str, str]:
        return dict(wait(rest_client(client).get_external_weights_urls(path), "sign the export's URLs").urls)

    def open_file(name: str) -> Input:
        def sign() -> str:
            current.update(urls())
            return current[name]

        return _download(f"{path}, file {quoted(name)}", sign, current[name])

    current = urls()
    return inspect({name: functools.partial(open_file, name) for name in current})


def _archive(client: ConnectedClient, path: str) -> str | bytes:
    """The address of a sampler checkpoint's archive, or the archive if the server sends that at once."""
    run, _, name = (urllib.parse.quote(part, safe=":") for part in _parse(path))
    holder = client.holder

    async def request() -> httpx.Response:
        # The SDK has no call for this route. Its transport follows redirects whatever it is told,
        # which would carry the API's headers to the download, so a plain client asks instead.
        with holder.aclient(ClientConnectionPoolType.TRAIN) as api:
            address = f"{str(api.base_url).rstrip('/')}/api/v1/training_runs/{run}/checkpoints/{name}/archive"
            headers = {key: value for key, value in api.default_headers.items() if isinstance(value, str)}
            async with httpx.AsyncClient(auth=api.custom_auth, headers=headers, timeout=300) as plain:
                return await plain.get(address)

    attempts = Attempts(quoted(path))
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
        error = ServerError(
            f"Tinker answered {response.status_code} when asked for the archive of {quoted(path)}. Try again."
        )
        error.status = response.status_code
        raise error
    return bytes(response.content)


def _inspect_archive(client: ConnectedClient, path: str) -> AdapterReport | None:
    try:
        found = _archive(client, path)
    except ServerError as error:
        if error.status in (400, *_NO_SUCH_ROUTE):
            return None
        raise
    if isinstance(found, bytes):
        return inspect(io.BytesIO(found))
    return inspect(lambda: _download(path, lambda: _archive(client, path), found))


def _inspect_client(client: TrainingClient) -> AdapterReport:
    try:
        exported = wait(
            client.save_weights_external(unique_name("export"), ttl_seconds=TTL), "export the adapter"
        )
    except ServerError as error:
        if error.status not in _NO_SUCH_ROUTE:
            raise
    else:
        return _inspect_export(client, exported.path)
    saved = wait(client.save_weights_for_sampler(unique_name("export"), ttl_seconds=TTL), "save the adapter")
    if report := _inspect_archive(client, saved.path):
        return report
    raise NoExportError(
        "This server can neither export an adapter nor serve its archive. "
        "Copy the adapter's folder from the server, and run `rxhash lora` on that."
    )


def adapter_hash(source: TrainingClient | str, *, service: ServiceClient | None = None) -> AdapterReport:
    """The `lora.inspect` report for a training client, or for a `tinker://` path on `service`.

    It exports the adapter with a TTL of an hour. A `weights/` path is first loaded into a new
    training run, as is a `sampler_weights/` path whose archive the server does not serve.
    """
    if not isinstance(source, str):
        return _inspect_client(source)
    kind = _parse(source)[1]
    if service is None:
        raise FormatError("A tinker:// path needs a connection. Pass service=, your ServiceClient.")
    if kind == "external_weights":
        return _inspect_export(service, source)
    report = _inspect_archive(service, source) if kind == "sampler_weights" else None
    return report or _inspect_client(restored_client(service, source))
