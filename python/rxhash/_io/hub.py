"""A repository on the Hugging Face hub, as a folder."""

from __future__ import annotations

import contextlib
import errno
import re
import threading
import urllib.parse
from collections.abc import Callable
from typing import Protocol, TypeVar

from .._base.text import first_line, label_of, printable
from .._errors import FormatError, TransferError, require, warn
from .connections import BUSY, TIMEOUT, Attempts, Connections, Setback, refuse_if_closed
from .folders import Folder, ListedFolder, LocalFolder, Location
from .http import Url
from .hub_cache import cached_snapshot
from .inputs import Input, StoreInput
from .stores import asking

_HUB = re.compile(r"hf://(?:(dataset|space|model)s/)?([^/@]+(?:/[^/@]+)?)(?:@(refs/pr/\d+|[^/]+))?(?:/(.*))?")
#: The hub's client has one session for the whole process, which is not ours to close. With this header
#: our questions leave no connection in it.
_HANG_UP = {"Connection": "close"}
T = TypeVar("T")


class _FileMetadata(Protocol):
    location: str
    size: int | None
    etag: str | None


class _Unreachable(TransferError):
    """No answer came from the hub."""


def _ask_hub(
    label: str, closed: threading.Event, question: Callable[[], T], gives_up_offline: bool = False
) -> T:
    """Ask until the hub answers. Its client does not repeat a request for metadata."""
    attempts = Attempts(label, closed)
    while True:
        refuse_if_closed(closed, label)
        with asking(label):
            try:
                return question()
            except Exception as error:
                # The client is built on requests, httpx or httpx2, depending on its version.
                is_from_network = type(error).__module__.startswith(("httpx", "requests"))
                if (response := getattr(error, "response", None)) is None and is_from_network:
                    setback = Setback(first_line(error))
                    if gives_up_offline:
                        raise _Unreachable(str(setback)) from None
                elif response is not None and response.status_code in BUSY:
                    setback = Setback(f"the hub answered {response.status_code}", response.headers)
                else:
                    raise
        attempts.wait(setback)


class _Hub(ListedFolder):
    """One commit of a repository, so that all files belong together however long the reading takes."""

    is_remote = True

    def __init__(
        self, label: str, kind: str | None, repository: str, revision: str | None, is_cached: bool
    ) -> None:
        self._hub, self._label = require("huggingface_hub", "remote", "Reading hf:// sources"), label
        self._connections, api = Connections(), self._hub.HfApi(headers=_HANG_UP)
        info = _ask_hub(
            label,
            self._connections.closed,
            lambda: api.repo_info(repository, repo_type=kind, revision=revision, timeout=TIMEOUT),
            gives_up_offline=is_cached,
        )
        super().__init__(each.rfilename for each in info.siblings or ())
        self.resources.callback(self._connections.close)
        self._place = {"repo_id": repository, "repo_type": kind, "revision": info.sha}

    def label(self, path: str = "") -> str:
        return f"{self._label}/{printable(path)}" if path else self._label

    def open(self, path: str) -> Input:
        address = self._hub.hf_hub_url(filename=path, **self._place)

        def describe() -> _FileMetadata:
            # With no Accept of ours, the client asks for a Xet file's description, which has no address
            # in the storage. Each range would then be one more of the redirects that the hub rations.
            metadata: _FileMetadata = _ask_hub(
                self.label(path),
                self._connections.closed,
                lambda: self._hub.get_hf_file_metadata(
                    address, timeout=TIMEOUT, headers={"Accept": "*/*", **_HANG_UP}
                ),
            )
            return metadata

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
        sign = None if at_hub else lambda: describe().location
        file = Url(
            found.location,
            self.label(path),
            sign=sign,
            headers=headers,
            size=found.size,
            immutable=True,
            connections=self._connections,
        )
        sha256 = found.etag if re.fullmatch("[0-9a-f]{64}", found.etag or "") else None
        return StoreInput(path, self.label(path), file, self.background, sha256)


def _repository(label: str, kind: str | None, repository: str, revision: str | None) -> Folder:
    """The hub's own files. The cache stands in only if the hub can't be asked, since it may be out of date."""
    hub = require("huggingface_hub", "remote", "Reading hf:// sources")
    cached = cached_snapshot(repository, kind, revision)
    if hub.constants.HF_HUB_OFFLINE:
        if cached is None:
            raise TransferError(
                f"{label}: HF_HUB_OFFLINE is set, and the Hugging Face cache has no such revision of this "
                "repository. Unset it, or download the repository first."
            )
        return LocalFolder(cached)
    try:
        return _Hub(label, kind, repository, revision, is_cached=cached is not None)
    except _Unreachable as error:
        warn(
            f"{label}: the hub can't be reached ({error}), so this is the cached copy in {label_of(cached or '')}."
        )
        return LocalFolder(cached or "")


def locate_on_hub(url: str, label: str) -> Location:
    if url.startswith("hf://buckets/"):
        raise FormatError(
            f"{label}: this is a bucket, and on the hub rxhash reads only repositories. Copy its files here with "
            "`hf buckets sync`, and give the folder."
        )
    if not (match := _HUB.fullmatch(url)):
        raise FormatError(f"{label}: this is no address on the hub. Write hf://org/model[@revision][/path].")
    path, revision = (match[4] or "").strip("/"), match[3] and urllib.parse.unquote(match[3])
    with contextlib.ExitStack() as on_failure:
        hub = _repository(label.removesuffix(f"/{path}") if path else label, match[1], match[2], revision)
        on_failure.enter_context(hub)
        parent, _, name = path.rpartition("/")
        files, folders = hub.listing(parent and f"{parent}/")
        if path and name not in (*files, *folders):
            where = "the repository" if hub.is_remote else "the cached copy of the repository"
            raise FileNotFoundError(errno.ENOENT, f"No such file in {where}", label)
        on_failure.pop_all()
    return Location(hub, path, False) if name in files else Location(hub, path and f"{path}/", True)
