"""Object stores, such as S3, through fsspec."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import threading
import weakref
from collections.abc import Callable, Mapping
from concurrent.futures import CancelledError, Future
from typing import Any, TypedDict, TypeVar, cast

from .._base.closing import Closing
from .._base.text import first_line, printable, without_secrets
from .._errors import FormatError, MissingExtraError, RxhashError, TransferError, require
from .connections import BUSY, Attempts, GaveUpError, Setback, refuse_if_closed
from .folders import Folder, Location
from .inputs import Input, StoreInput

_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}
T = TypeVar("T")


class _StoreEntry(TypedDict):
    name: str
    type: str
    size: int | None


def _causes(error: BaseException | None) -> list[BaseException]:
    found: list[BaseException] = []
    while error is not None and error not in found:
        found.append(error)
        error = error.__cause__ or error.__context__
    return found


def _reply_in(error: BaseException) -> tuple[int, Mapping[str, str]] | None:
    """The HTTP status and headers that a client's error carries."""
    reply = getattr(error, "response", None)
    if isinstance(reply, dict):  # botocore
        status = reply.get("ResponseMetadata", {}).get("HTTPStatusCode")
    elif reply is not None:  # requests, httpx and Azure's client
        status = getattr(reply, "status_code", None)
    else:  # aiohttp and gcsfs
        status = getattr(error, "status", None) or getattr(error, "code", None)
    return (status, getattr(reply, "headers", {})) if isinstance(status, int) else None


def _setback_in(error: Exception, cause: str) -> Setback | None:
    """The error as a setback, if the server was busy or the network failed."""
    for each in _causes(error):
        reply = _reply_in(each)
        if reply:
            status, headers = reply
            return Setback(f"the server answered {status}", headers) if status in BUSY else None
        is_from_transport = type(each).__module__.startswith(("httpx", "requests", "aiohttp"))
        if is_from_transport or isinstance(each, ConnectionError | TimeoutError):
            return Setback(cause)
    return None


def ask(
    question: Callable[[], T],
    label: str,
    closed: threading.Event,
    *,
    has_answered: bool = True,
    needs_reply: bool = False,
    describe: Callable[[Exception], str] = first_line,
) -> T:
    """Call a store's client until it answers. Its errors become ours, since they may quote a signed URL.

    With `needs_reply`, a failure of the network is not tried again.
    """
    attempts = Attempts(label, closed, has_answered)
    while True:
        refuse_if_closed(closed, label)
        try:
            return question()
        except RxhashError:
            raise
        except FileNotFoundError:
            raise FileNotFoundError(errno.ENOENT, "No such object", label) from None
        except Exception as error:
            cause = describe(error)
            setback = _setback_in(error, cause)
        message = f"{label}: {cause}. Check the address, your credentials and the network."
        if setback is None:
            raise TransferError(message)
        if needs_reply and setback.headers is None:
            raise GaveUpError(message)
        attempts.wait(setback)


def _file_system(url: str) -> tuple[Any, str]:
    fsspec = require("fsspec", "remote", "Reading remote sources")
    try:
        # The instance that fsspec caches may be in use by the caller, so it is not ours to close.
        system, path = fsspec.core.url_to_fs(url, skip_instance_cache=True)
    except ImportError as error:
        protocol = url.partition(":")[0]
        remedy = first_line(error)
        if protocol in _EXTRAS:
            remedy = f'Run: pip install "rxhash[{_EXTRAS[protocol]}]"'
        raise MissingExtraError(f"Reading {protocol}:// sources needs another package. {remedy}") from None
    return system, path.rstrip("/")


class _Client(Closing):
    """An fsspec file system that is ours alone. Closing it cancels its requests and ends its session."""

    def __init__(self, url: str, label: str) -> None:
        super().__init__()
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._has_answered = False
        self._has_secrets = without_secrets(url) != url
        self._requests: weakref.WeakSet[Future[object]] = weakref.WeakSet()
        self._system, self.path = self._ask(lambda: _file_system(url), label)
        self.resources.callback(self._end_session)
        self.resources.callback(self._cancel_requests)

    def _describe(self, error: Exception) -> str:
        # A client may quote any piece of the address, with nothing to show that it is a password.
        return type(error).__name__ if self._has_secrets else first_line(error)

    def _ask(self, question: Callable[[], T], label: str) -> T:
        # The clients try a failed connection again themselves, which is enough for what may be a wrong address.
        needs_reply = not self._has_answered
        return ask(question, label, self._closed, needs_reply=needs_reply, describe=self._describe)

    def _call_once(self, method: str, path: str, **options: object) -> object:
        if not type(self._system).async_impl:
            return getattr(self._system, method)(path, **options)
        # The blocking methods can't be cancelled, so this runs the coroutine that each one wraps.
        with self._lock:
            if self._closed.is_set():
                raise CancelledError("the store has been closed")
            coroutine = getattr(self._system, f"_{method}")(path, **options)
            request = asyncio.run_coroutine_threadsafe(coroutine, self._system.loop)
            self._requests.add(request)
        return request.result()

    def _call(self, method: str, path: str, label: str, **options: object) -> object:
        answer = self._ask(lambda: self._call_once(method, path, **options), label)
        self._has_answered = True
        return answer

    def info(self, path: str, label: str) -> _StoreEntry:
        """What the store says now, and not what was cached."""
        self._system.invalidate_cache()
        return cast(_StoreEntry, self._call("info", path, label))

    def entries(self, folder: str, label: str) -> list[_StoreEntry]:
        return cast(list[_StoreEntry], self._call("ls", folder, label, detail=True))

    def read(self, path: str, label: str, start: int, stop: int) -> bytes:
        return cast(bytes, self._call("cat_file", path, label, start=start, end=stop))

    def _cancel_requests(self) -> None:
        with self._lock:
            self._closed.set()
            for request in self._requests:
                request.cancel()

    def _end_session(self) -> None:
        """fsspec has no `close`. Its clients end their sessions in finalizers, so those are run early.

        A finalizer runs only once. Closing the session directly would make it fail when it runs later.
        """
        for reference in weakref.getweakrefs(self._system):
            if isinstance(finalizer := getattr(reference, "__callback__", None), weakref.finalize):
                # A session that ends badly takes nothing away from what has been read.
                with contextlib.suppress(Exception):
                    finalizer()


class _Object:
    def __init__(self, client: _Client, path: str, label: str) -> None:
        self._client, self._path, self._label = client, path, label
        self.size, self._version = self._look()

    def _look(self) -> tuple[int, list[object]]:
        """The size, and whatever else the store says that would change with the content."""
        info = self._client.info(self._path, self._label)
        if info["size"] is None:
            raise FormatError(f"{self._label}: the store does not give its size. Download it first.")
        keys = ("ETag", "etag", "generation", "mtime", "LastModified", "created")
        return int(info["size"]), [info.get(key) for key in keys]

    def read(self, offset: int, len: int, /) -> bytes:
        data = self._client.read(self._path, self._label, offset, offset + len) if len else b""
        if memoryview(data).nbytes != len:
            self.check_unchanged()
            raise TransferError(f"{self._label}: the store sent a range of the wrong length. Try again.")
        return data

    def check_unchanged(self) -> None:
        if self._look() != (self.size, self._version):
            raise TransferError(
                f"{self._label}: the object changed while it was being read. Wait until the program that "
                "writes it has finished, and try again."
            )


class _Fsspec(Folder):
    is_remote = True

    def __init__(self, client: _Client, root: str, label: str) -> None:
        super().__init__()
        self._client, self._root, self._label = client, root, label
        self.resources.enter_context(client)

    def label(self, path: str = "") -> str:
        return f"{self._label}/{printable(path)}" if path else self._label

    def listing(self, path: str) -> tuple[list[str], list[str]]:
        folder = f"{self._root}/{path}".rstrip("/")
        try:
            entries = self._client.entries(folder, self.label(path))
        except FileNotFoundError:
            return [], []
        files: list[str] = []
        folders: list[str] = []
        for entry in entries:
            place = entry["name"].rstrip("/")
            if place != folder:
                names = folders if entry["type"] == "directory" else files
                names.append(place.rpartition("/")[2])
        return files, folders

    def open(self, path: str) -> Input:
        label = self.label(path)
        return StoreInput(path, label, _Object(self._client, f"{self._root}/{path}", label), self.background)


def locate_in_store(url: str, label: str) -> Location:
    with contextlib.ExitStack() as on_failure:
        client = on_failure.enter_context(_Client(url, label))
        path = client.path
        is_folder = client.info(path, label)["type"] == "directory"
        on_failure.pop_all()
    if is_folder:
        return Location(_Fsspec(client, path, label), "", True)
    root, _, name = path.rpartition("/")
    return Location(_Fsspec(client, root, label.rpartition("/")[0]), name, False)
