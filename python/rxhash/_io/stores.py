"""Object stores, such as S3, through fsspec."""

from __future__ import annotations

import contextlib
import errno
from collections.abc import Iterator
from typing import Any

from .._base.text import first_line, printable
from .._errors import FormatError, MissingExtraError, RxhashError, TransferError, require
from .folders import Folder, Location
from .inputs import Input, StoreInput

_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}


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
    def __init__(self, system: Any, path: str, label: str) -> None:
        self._system, self._path, self._label = system, path, label
        self._stamp = self._look()
        self.size = int(self._stamp[0])

    def _look(self) -> list[Any]:
        with asking(self._label):
            self._system.invalidate_cache()
            info = self._system.info(self._path)
            if info["size"] is None:
                raise FormatError(f"{self._label}: the store does not give its size. Download it first.")
        return [
            info.get(key)
            for key in ("size", "ETag", "etag", "generation", "mtime", "LastModified", "created")
        ]

    def read(self, offset: int, len: int, /) -> bytes:
        with asking(self._label):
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


class _Fsspec(Folder):
    is_remote = True

    def __init__(self, system: Any, root: str, label: str) -> None:
        super().__init__()
        self._system, self._root, self._label = system, root, label

    def label(self, path: str = "") -> str:
        return f"{self._label}/{printable(path)}" if path else self._label

    def listing(self, path: str) -> tuple[list[str], list[str]]:
        folder = f"{self._root}/{path}".rstrip("/")
        try:
            with asking(self.label(path)):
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

    def open(self, path: str) -> Input:
        label = self.label(path)
        return StoreInput(path, label, _Object(self._system, f"{self._root}/{path}", label), self.background)


def locate_in_store(url: str, label: str) -> Location:
    fsspec, protocol = require("fsspec", "remote", "Reading remote sources"), url.partition(":")[0]
    with asking(label):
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
            return Location(_Fsspec(system, path, label), "", True)
    root, _, name = path.rpartition("/")
    return Location(_Fsspec(system, root, label.rpartition("/")[0]), name, False)
