"""Trees of files: on this machine, in a store, or in an archive."""

from __future__ import annotations

import abc
import bisect
import os
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

from .._base.closing import Closing
from .._base.parsing import parse_json
from .._base.text import printable
from .inputs import REQUESTS, Input, local_input
from .read_ahead import Background

T = TypeVar("T")


class Folder(Closing, abc.ABC):
    """A tree of files, named by relative paths with forward slashes."""

    is_remote = False

    def __init__(self) -> None:
        super().__init__()
        #: It is entered first, so that its threads are waited for after their connections are closed.
        self.background = self.resources.enter_context(Background())

    @abc.abstractmethod
    def label(self, path: str = "") -> str:
        """How messages name a file, or the folder itself."""

    @abc.abstractmethod
    def listing(self, path: str) -> tuple[list[str], list[str]]:
        """The names of the files and of the folders in `path`, which is empty or ends in a slash."""

    @abc.abstractmethod
    def open(self, path: str) -> Input:
        """One of its files, which can be read until the folder is closed."""

    def read(self, path: str) -> bytes:
        with self.open(path) as opened:
            return opened.read_whole()

    def read_if_small(self, path: str, limit: int) -> bytes | None:
        with self.open(path) as opened:
            return opened.read_whole() if (opened.reader.size or 0) <= limit else None

    def json(self, path: str) -> Any:
        return parse_json(self.read(path), self.label(path))

    def for_each(self, job: Callable[[str], T], paths: Iterable[str]) -> dict[str, T]:
        """The job's result for each path. In a store several jobs run at once, since each waits for replies."""
        paths = list(paths)
        results = self.background.map(job, paths, REQUESTS) if self.is_remote else map(job, paths)
        return dict(zip(paths, results, strict=True))


class ListedFolder(Folder):
    """A folder whose paths are all known."""

    def __init__(self, paths: Iterable[str]) -> None:
        super().__init__()
        self._paths = sorted(paths)

    def listing(self, path: str) -> tuple[list[str], list[str]]:
        first, last = (bisect.bisect_left(self._paths, bound) for bound in (path, path + "\U0010ffff"))
        names = [each[len(path) :].partition("/") for each in self._paths[first:last]]
        return [name for name, slash, _ in names if not slash], sorted(
            {name for name, slash, _ in names if slash}
        )

    def only_subfolder(self) -> str:
        """The folder that holds everything, as when a folder was packed by its name."""
        top = os.path.commonprefix(self._paths)
        return top[: top.rfind("/") + 1]


class LocalFolder(Folder):
    def __init__(self, root: str) -> None:
        super().__init__()
        self._root = root

    def _path(self, path: str) -> str:
        return os.path.join(self._root, path) if path else self._root

    def label(self, path: str = "") -> str:
        return printable(self._path(path) or ".")

    def listing(self, path: str) -> tuple[list[str], list[str]]:
        files: list[str] = []
        folders: list[str] = []
        if os.path.isdir(self._path(path) or "."):
            with os.scandir(self._path(path) or ".") as entries:
                for entry in entries:
                    (folders if entry.is_dir() else files).append(entry.name)
        return files, folders

    def open(self, path: str) -> Input:
        return local_input(self._path(path))


class Location(NamedTuple):
    """What a path or a store's address names. Its folder must be closed."""

    folder: Folder
    path: str
    is_folder: bool
