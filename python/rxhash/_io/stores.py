"""Object stores, such as S3, through fsspec."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import threading
import weakref
from collections.abc import Iterator
from concurrent.futures import CancelledError, Future
from typing import Any, TypedDict, cast

from .._base.closing import Closing
from .._base.text import first_line, printable
from .._errors import FormatError, MissingExtraError, RxhashError, TransferError, require
from .folders import Folder, Location
from .inputs import Input, StoreInput

_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}


class _Entry(TypedDict):
    name: str
    type: str
    size: int | None


class _Client(Closing):
    """An fsspec file system that is ours alone. Closing it cancels its requests and ends its session."""

    def __init__(self, system: Any) -> None:
        super().__init__()
        self._system, self._lock, self._is_closed = system, threading.Lock(), False
        self._requests: weakref.WeakSet[Future[object]] = weakref.WeakSet()
        self.resources.callback(self._end_session)
        self.resources.callback(self._cancel_requests)

    def _call(self, method: str, path: str, **options: object) -> object:
        if not type(self._system).async_impl:
            return getattr(self._system, method)(path, **options)
        # The blocking methods can't be cancelled, so this runs the coroutine that each one wraps.
        with self._lock:
            if self._is_closed:
                raise CancelledError("the store has been closed")
            coroutine = getattr(self._system, f"_{method}")(path, **options)
            self._requests.add(request := asyncio.run_coroutine_threadsafe(coroutine, self._system.loop))
        return request.result()

    def info(self, path: str) -> _Entry:
        """What the store says now, and not what was cached."""
        self._system.invalidate_cache()
        return cast(_Entry, self._call("info", path))

    def entries(self, folder: str) -> list[_Entry]:
        return cast(list[_Entry], self._call("ls", folder, detail=True))

    def read(self, path: str, start: int, stop: int) -> bytes:
        return cast(bytes, self._call("cat_file", path, start=start, end=stop))

    def _cancel_requests(self) -> None:
        with self._lock:
            self._is_closed = True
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


@contextlib.contextmanager
def asking(label: str) -> Iterator[None]:
    """Each store's client has errors of its own, which may quote a signed URL."""
    try:
        yield
    except RxhashError:
        raise
    except FileNotFoundError:
        raise FileNotFoundError(errno.ENOENT, "No such object", label) from None
    except Exception as error:
        raise TransferError(
            f"{label}: {first_line(error)}. Check the address, your credentials and the network."
        ) from None


class _Object:
    def __init__(self, client: _Client, path: str, label: str) -> None:
        self._client, self._path, self._label = client, path, label
        self.size, self._version = self._look()

    def _look(self) -> tuple[int, list[object]]:
        """The size, and whatever else the store says that would change with the content."""
        with asking(self._label):
            info = self._client.info(self._path)
            if info["size"] is None:
                raise FormatError(f"{self._label}: the store does not give its size. Download it first.")
        keys = ("ETag", "etag", "generation", "mtime", "LastModified", "created")
        return int(info["size"]), [info.get(key) for key in keys]

    def read(self, offset: int, len: int, /) -> bytes:
        with asking(self._label):
            data = self._client.read(self._path, offset, offset + len) if len else b""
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
            with asking(self.label(path)):
                entries = [
                    each for each in self._client.entries(folder) if each["name"].rstrip("/") != folder
                ]
        except FileNotFoundError:
            return [], []
        names = [
            (each["name"].rstrip("/").rpartition("/")[2], each["type"] == "directory") for each in entries
        ]
        return [name for name, is_folder in names if not is_folder], [
            name for name, is_folder in names if is_folder
        ]

    def open(self, path: str) -> Input:
        label = self.label(path)
        return StoreInput(path, label, _Object(self._client, f"{self._root}/{path}", label), self.background)


def locate_in_store(url: str, label: str) -> Location:
    fsspec, protocol = require("fsspec", "remote", "Reading remote sources"), url.partition(":")[0]
    with asking(label), contextlib.ExitStack() as on_failure:
        try:
            # The instance that fsspec caches may be in use by the caller, so it is not ours to close.
            system, path = fsspec.core.url_to_fs(url, skip_instance_cache=True)
        except ImportError as error:
            remedy = (
                f'Run: pip install "rxhash[{_EXTRAS[protocol]}]"'
                if protocol in _EXTRAS
                else first_line(error)
            )
            raise MissingExtraError(
                f"Reading {protocol}:// sources needs another package. {remedy}"
            ) from None
        client = on_failure.enter_context(_Client(system))
        path = path.rstrip("/")
        is_folder = client.info(path)["type"] == "directory"
        on_failure.pop_all()
    if is_folder:
        return Location(_Fsspec(client, path, label), "", True)
    root, _, name = path.rpartition("/")
    return Location(_Fsspec(client, root, label.rpartition("/")[0]), name, False)
