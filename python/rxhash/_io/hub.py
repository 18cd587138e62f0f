"""A repository on the Hugging Face hub, as a folder."""

from __future__ import annotations

import contextlib
import errno
import re
import urllib.parse
from collections.abc import Iterable
from typing import Any, Protocol

from .._base.text import label_of, printable
from .._errors import FormatError, TransferError, require, warn
from .connections import MAX_WAIT, TIMEOUT, Connections, GaveUpError
from .folders import Folder, ListedFolder, Location
from .http import Url
from .hub_cache import CachedCommit, cached_snapshot
from .inputs import Background, Input, StoreInput
from .stores import ask

#: As in the hub's client, only the refs of pull requests and of conversions may hold a bare slash.
_HUB = re.compile(
    r"hf://(?:(dataset|space|model)s/)?([\w.-]+(?:/[\w.-]+)?)"
    r"(?:@(refs/pr/\d+|refs/convert/[\w.-]+|[^/?]+))?(?:/(.*))?"
)
#: How long a listing may take, in seconds. The client may wait out the hub's rate limit within it.
_LISTING_TIME = 2 * MAX_WAIT
#: The hub's client has one session for the whole process, which is not ours to close. With this header
#: our questions leave no connection in it.
_HANG_UP = {"Connection": "close"}


class _FileMetadata(Protocol):
    location: str
    size: int | None
    etag: str | None


def _files_of(entries: Iterable[Any], label: str) -> list[str]:
    """The client sets no time limit on the pages of a listing, so they are fetched on a thread."""
    file_type = require("huggingface_hub.hf_api", "remote", "Reading hf:// sources").RepoFile
    with Background() as background:
        wait = background.start(lambda: [each.path for each in entries if isinstance(each, file_type)])
        with contextlib.suppress(TimeoutError):
            return wait(_LISTING_TIME)
    raise TransferError(f"{label}: the hub did not list its files in {_LISTING_TIME} s. Try again later.")


class _Hub(ListedFolder):
    """One commit of a repository, so that all files belong together however long the reading takes."""

    is_remote = True

    def __init__(
        self, label: str, kind: str | None, repository: str, revision: str | None, is_cached: bool
    ) -> None:
        self._hub, self._label = require("huggingface_hub", "remote", "Reading hf:// sources"), label
        self._connections = Connections()
        closed = self._connections.closed
        api = self._hub.HfApi(headers=_HANG_UP)
        info = ask(
            lambda: api.repo_info(repository, repo_type=kind, revision=revision, timeout=TIMEOUT),
            label,
            closed,
            has_answered=False,
            needs_reply=is_cached,
        )

        def list_files() -> list[str]:
            # `info.siblings` will not do, since the hub may cut it short or leave it out.
            entries = api.list_repo_tree(repository, repo_type=kind, revision=info.sha, recursive=True)
            return _files_of(entries, label)

        super().__init__(ask(list_files, label, closed))
        self.resources.callback(self._connections.close)
        self._place = {"repo_id": repository, "repo_type": kind, "revision": info.sha}

    def label(self, path: str = "") -> str:
        return f"{self._label}/{printable(path)}" if path else self._label

    def open(self, path: str) -> Input:
        address = self._hub.hf_hub_url(filename=path, **self._place)

        def describe() -> _FileMetadata:
            # With no Accept of ours, the client asks for a Xet file's description, which has no address
            # in the storage. Each range would then be one more of the redirects that the hub rations.
            headers = {"Accept": "*/*", **_HANG_UP}
            metadata: _FileMetadata = ask(
                lambda: self._hub.get_hf_file_metadata(address, timeout=TIMEOUT, headers=headers),
                self.label(path),
                self._connections.closed,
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
        return CachedCommit(cached)
    try:
        return _Hub(label, kind, repository, revision, is_cached=cached is not None)
    except GaveUpError:
        if cached is None:
            raise
    warn(f"{label}: the hub can't be reached, so this is the cached copy in {label_of(cached)}.")
    return CachedCommit(cached)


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
        location = Location(hub, path, False) if name in files else Location(hub, path and f"{path}/", True)
        if location.is_folder and isinstance(hub, CachedCommit):
            hub.prove_side_files(location.path)
        on_failure.pop_all()
    return location
