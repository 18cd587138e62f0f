"""Object stores through fsspec, and the Hugging Face hub."""

from __future__ import annotations

import abc
import contextlib
import errno
import hashlib
import re
import urllib.parse
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from .._errors import FormatError, MissingExtraError, RxhashError, TransferError, require
from .._files import check_size
from .._text import first_line, printable, redacted
from .base import RandomAccess
from .choice import Folder, ListedFolder
from .connections import BUSY, TIMEOUT, Attempts, Connections, Setback
from .http import Url

T = TypeVar("T")

_HUB = re.compile(r"hf://(?:(dataset|space|model)s/)?([^/@]+(?:/[^/@]+)?)(?:@(refs/pr/\d+|[^/]+))?(?:/(.*))?")
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}


@contextlib.contextmanager
def _asking(label: str) -> Iterator[None]:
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


def _ask_hub(label: str, question: Callable[[], T]) -> T:
    """Ask until the hub answers. Its client does not repeat a request for metadata."""
    attempts = Attempts(label)
    while True:
        with _asking(label):
            try:
                return question()
            except Exception as error:
                # The client is built on requests, httpx or httpx2, depending on its version.
                is_from_network = type(error).__module__.startswith(("httpx", "requests"))
                if (response := getattr(error, "response", None)) is None and is_from_network:
                    setback = Setback(first_line(error))
                elif response is not None and response.status_code in BUSY:
                    setback = Setback(f"the hub answered {response.status_code}", response.headers)
                else:
                    raise
        attempts.wait(setback)


class Store(Folder):
    @abc.abstractmethod
    def file(self, path: str) -> tuple[RandomAccess, str | None]:
        """The file, and its SHA-256 if the store gives one."""

    @abc.abstractmethod
    def close(self) -> None:
        """Close the connections that the store opened for its files. A later read connects again."""

    def read(self, path: str) -> bytes:
        file, sha256 = self.file(path)
        check_size(file.size, self.label(path))
        return self._read_whole(path, file, sha256)

    def read_if_small(self, path: str, limit: int) -> bytes | None:
        file, sha256 = self.file(path)
        return self._read_whole(path, file, sha256) if file.size <= limit else None

    def _read_whole(self, path: str, file: RandomAccess, sha256: str | None) -> bytes:
        data = file.read(0, file.size)
        file.check_unchanged()
        if sha256 and hashlib.sha256(data).hexdigest() != sha256:
            raise TransferError(
                f"{self.label(path)}: what arrived does not have the SHA-256 that the hub gives. "
                "Try again, and check any proxy or mirror on the way."
            )
        return data


class _Object:
    def __init__(self, system: Any, path: str, label: str) -> None:
        self._system, self._path, self._label = system, path, label
        self._stamp = self._look()
        self.size = int(self._stamp[0])

    def _look(self) -> list[Any]:
        with _asking(self._label):
            self._system.invalidate_cache()
            info = self._system.info(self._path)
            if info["size"] is None:
                raise FormatError(f"{self._label}: the store does not give its size. Download it first.")
        return [
            info.get(key)
            for key in ("size", "ETag", "etag", "generation", "mtime", "LastModified", "created")
        ]

    def read(self, offset: int, len: int, /) -> bytes:
        with _asking(self._label):
            data: bytes = self._system.cat_file(self._path, start=offset, end=offset + len) if len else b""
        if memoryview(data).nbytes != len:
            self.check_unchanged()
            raise TransferError(f"{self._label}: the store sent a range of the wrong length. Try again.")
        return data

    def check_unchanged(self) -> None:
        if self._look() != self._stamp:
            raise TransferError(
                f"{self._label}: the object changed while it was being read. Wait for its writer."
            )


class _Fsspec(Store):
    def __init__(self, system: Any, root: str, label: str) -> None:
        self._system, self._root, self._label = system, root, label

    def label(self, path: str = "") -> str:
        return f"{self._label}/{printable(path)}" if path else self._label

    def listing(self, path: str) -> tuple[list[str], list[str]]:
        folder = f"{self._root}/{path}".rstrip("/")
        try:
            with _asking(self.label(path)):
                entries = [
                    each
                    for each in self._system.ls(folder, detail=True)
                    if each["name"].rstrip("/") != folder
                ]
        except FileNotFoundError:
            return [], []
        names = [
            (each["name"].rstrip("/").rpartition("/")[2], each["type"] == "directory") for each in entries
        ]
        return [name for name, is_folder in names if not is_folder], [
            name for name, is_folder in names if is_folder
        ]

    def file(self, path: str) -> tuple[RandomAccess, None]:
        return _Object(self._system, f"{self._root}/{path}", self.label(path)), None

    def close(self) -> None:
        """fsspec shares a file system and its connections with the rest of the process, so they stay."""


class _Hub(ListedFolder, Store):
    """One commit of a repository, so that all files belong together however long the reading takes."""

    def __init__(self, label: str, kind: str | None, repository: str, revision: str | None) -> None:
        self._hub, self._label = require("huggingface_hub", "remote", "Reading hf:// sources"), label
        self._connections, api = Connections(), self._hub.HfApi()
        info = _ask_hub(
            label, lambda: api.repo_info(repository, repo_type=kind, revision=revision, timeout=TIMEOUT)
        )
        super().__init__(each.rfilename for each in info.siblings or ())
        self._place = {"repo_id": repository, "repo_type": kind, "revision": info.sha}

    def label(self, path: str = "") -> str:
        return f"{self._label}/{printable(path)}" if path else self._label

    def file(self, path: str) -> tuple[RandomAccess, str | None]:
        address = self._hub.hf_hub_url(filename=path, **self._place)

        def describe() -> Any:
            # With no Accept of ours, the client asks for a Xet file's description, which has no address
            # in the storage. Each range would then be one more of the redirects that the hub rations.
            return _ask_hub(
                self.label(path),
                lambda: self._hub.get_hf_file_metadata(address, timeout=TIMEOUT, headers={"Accept": "*/*"}),
            )

        found = describe()
        # The token is for the hub itself, and not for the storage that it sends us to.
        at_hub = urllib.parse.urlsplit(found.location)[:2] == urllib.parse.urlsplit(address)[:2]
        headers = {
            key: value
            for key, value in self._hub.utils.build_hf_headers().items()
            if at_hub and key == "authorization"
        }
        if found.size is None:
            raise TransferError(f"{self.label(path)}: the hub does not give its size. Try again.")
        sign = None if at_hub else lambda: str(describe().location)
        file = Url(
            found.location,
            self.label(path),
            sign=sign,
            headers=headers,
            size=found.size,
            immutable=True,
            connections=self._connections,
        )
        return file, found.etag if re.fullmatch("[0-9a-f]{64}", found.etag or "") else None

    def close(self) -> None:
        self._connections.close()


def open_store(url: str) -> tuple[Store, str, bool]:
    """The store, the path in it that the URL names, and whether that is a folder."""
    label = printable(redacted(url)).rstrip("/")
    if url.startswith("hf://"):
        if not (match := _HUB.fullmatch(url)):
            raise FormatError(
                f"{label}: this is no address on the hub. Write hf://org/model[@revision][/path]."
            )
        path, revision = (match[4] or "").strip("/"), match[3] and urllib.parse.unquote(match[3])
        hub = _Hub(label.removesuffix(f"/{path}") if path else label, match[1], match[2], revision)
        parent, _, name = path.rpartition("/")
        files, folders = hub.listing(parent and f"{parent}/")
        if path and name not in (*files, *folders):
            raise FileNotFoundError(errno.ENOENT, "No such file in the repository", label)
        return (hub, path, False) if name in files else (hub, path and f"{path}/", True)
    fsspec, protocol = require("fsspec", "remote", "Reading remote sources"), url.partition(":")[0]
    with _asking(label):
        try:
            system, path = fsspec.core.url_to_fs(url)
        except ImportError as error:
            remedy = (
                f'Run: pip install "rxhash[{_EXTRAS[protocol]}]"'
                if protocol in _EXTRAS
                else first_line(error)
            )
            raise MissingExtraError(
                f"Reading {protocol}:// sources needs another package. {remedy}"
            ) from None
        system.invalidate_cache()
        path = path.rstrip("/")
        if system.info(path)["type"] == "directory":
            return _Fsspec(system, path, label), "", True
    root, _, name = path.rpartition("/")
    return _Fsspec(system, root, label.rpartition("/")[0]), name, False
