"""Gets at an adapter's bytes through the server's export."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable

from tinker import ServiceClient, TrainingClient

from .._base.places import is_http
from .._base.text import quoted
from .._errors import FormatError
from .._io.http import Url
from .._io.inputs import Input
from ..lora import AdapterReport, inspect
from ._sdk import ConnectedClient, ServerError, rest_client, restored_client, tidy_up, unique_name, wait

#: The lifetime of an export in seconds, which is the shortest that the service takes.
#: An export with no TTL is kept, and billed, for ever.
TTL = 3600
_NO_SUCH_ROUTE = (404, 405, 422)


class NoExportError(ServerError):
    """The server has no route to an adapter's bytes."""


def _is_export(path: str) -> bool:
    # SkyRL leaves the kind out of a sampler checkpoint's path.
    match = re.fullmatch(r"tinker://[^/]+/(?:(weights|sampler_weights|external_weights)/)?[^/]+", path)
    if not match:
        raise FormatError(f"{quoted(path)} is not a checkpoint's path. Give tinker://RUN/weights/NAME.")
    return match[1] == "external_weights"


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


def _inspect_client(client: TrainingClient) -> AdapterReport:
    try:
        exported = wait(
            client.save_weights_external(unique_name("export"), ttl_seconds=TTL), "export the adapter"
        )
    except ServerError as error:
        if error.status not in _NO_SUCH_ROUTE:
            raise
        raise NoExportError(
            "This server can't export an adapter. Copy the adapter's folder from the server, and run "
            "`rxhash lora` on that."
        ) from None
    try:
        return _inspect_export(client, exported.path)
    finally:
        deletion = rest_client(client).delete_checkpoint_from_tinker_path(exported.path)
        tidy_up(deletion, f"delete the export {quoted(exported.path)}, which expires in an hour")


def adapter_hash(source: TrainingClient | str, *, service: ServiceClient | None = None) -> AdapterReport:
    """The `lora.inspect` report for a training client, or for a `tinker://` path on `service`.

    It exports the adapter, and deletes that export once it is read. A checkpoint is first loaded into a new
    training run. An `external_weights/` path is an export already, and is only read.
    """
    if not isinstance(source, str):
        return _inspect_client(source)
    is_export = _is_export(source)
    if service is None:
        raise FormatError("A tinker:// path needs a connection. Pass service=, your ServiceClient.")
    if is_export:
        return _inspect_export(service, source)
    return _inspect_client(restored_client(service, source))
