"""Trees of files: on this machine, in a store, or in an archive."""

from __future__ import annotations

import abc
import bisect
import enum
import os
import stat
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

from .._base.closing import Closing
from .._base.parsing import parse_json
from .._base.text import printable
from .._errors import FormatError, RxhashError
from .inputs import REQUESTS, Background, Input, local_input

T = TypeVar("T")

#: How many files and folders a walk lists, unless its caller has another bound.
MAX_PATHS = 100_000


class PathKind(enum.Enum):
    """What a name in a listing is. A store or an archive has only the first."""

    PLAIN = "a file or a folder"
    LINK_TO_FILE = "a link to a file"
    LINK_TO_FOLDER = "a link to a folder"
    BROKEN_LINK = "a broken link"
    SPECIAL = "not a regular file"


class WalkedFolder(NamedTuple):
    """One folder of a walk, with the sorted names of what it holds."""

    #: It is empty or ends in a slash.
    path: str
    files: list[str]
    #: The walk goes on into those that its caller leaves in this list.
    folders: list[str]
    #: Why the folder is not listed, in which case it has no names.
    error: RxhashError | OSError | None = None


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

    def kind_of(self, path: str) -> PathKind:
        return PathKind.PLAIN

    def walk(
        self, base: str, most_paths: int = MAX_PATHS, most_folders: int = MAX_PATHS
    ) -> Iterator[WalkedFolder]:
        """`base` and every folder under it, nearest first. A subfolder that is past a bound has an error."""
        waiting = deque([base])
        path_count = 0
        folder_count = 0
        while waiting:
            path = waiting.popleft()
            folder_count += 1
            try:
                if folder_count > most_folders:
                    raise self._too_large(base, f"{most_folders:,} folders")
                files, folders = self.listing(path)
                if path != base and path_count + len(files) + len(folders) > most_paths:
                    raise self._too_large(base, f"{most_paths:,} files and folders")
            except (RxhashError, OSError) as error:
                yield WalkedFolder(path, [], [], error)
                continue
            path_count += len(files) + len(folders)
            found = WalkedFolder(path, sorted(files), sorted(folders))
            yield found
            waiting.extend(f"{path}{name}/" for name in found.folders)

    def _too_large(self, base: str, bound: str) -> FormatError:
        return FormatError(
            f"{self.label(base)}: it has more than {bound}. Look for a link that leads in a circle, or give a "
            "subfolder."
        )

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
                    # An entry's own test raises for a link that leads to itself.
                    is_folder = os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()
                    (folders if is_folder else files).append(entry.name)
        return files, folders

    def kind_of(self, path: str) -> PathKind:
        place = self._path(path)
        try:
            mode = os.lstat(place).st_mode
        except FileNotFoundError:  # It has gone since it was listed, and whoever opens it is told so.
            return PathKind.PLAIN
        if stat.S_ISREG(mode) or stat.S_ISDIR(mode):
            return PathKind.PLAIN
        if os.path.isfile(place):
            return PathKind.LINK_TO_FILE
        if os.path.isdir(place):
            return PathKind.LINK_TO_FOLDER
        return PathKind.SPECIAL if os.path.exists(place) else PathKind.BROKEN_LINK

    def open(self, path: str) -> Input:
        return local_input(self._path(path))


class Location(NamedTuple):
    """What a path or a store's address names. Its folder must be closed."""

    folder: Folder
    path: str
    is_folder: bool
