"""Opens local files, pipes and devices, without ever waiting for good."""

from __future__ import annotations

import contextlib
import errno
import io
import os
import stat
import time
from typing import TYPE_CHECKING, BinaryIO

from .._base.places import StrPath, refuse_address
from .._base.text import label_of, quoted
from .._errors import FormatError

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

_WRITER_WAIT_SECONDS = 2


class _StartedPipe(io.RawIOBase):
    """A pipe whose first byte was taken to see if it has a writer, with that byte put back."""

    def __init__(self, pipe: io.FileIO, start: bytes) -> None:
        self._pipe, self._start = pipe, start

    def readable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._pipe.fileno()

    def readinto(self, buffer: WriteableBuffer) -> int | None:
        view = memoryview(buffer).cast("B")
        if not self._start or not view.nbytes:
            return self._pipe.readinto(view)
        view[:1], self._start = self._start, b""
        return 1

    def close(self) -> None:
        self._pipe.close()
        super().close()


def refuse_broken_link(path: StrPath) -> None:
    """The system calls such a link missing, though the user can see it in its folder."""
    if os.path.islink(path) and not os.path.exists(path):
        raise FileNotFoundError(
            errno.ENOENT,
            f"No such file or directory: it is a link to {quoted(os.readlink(path))}, which leads nowhere. "
            "If its folder was copied or moved, copy the original with `cp -rL`",
            os.fspath(path),
        )


def open_local(path: StrPath) -> BinaryIO:
    """Open a local file, device or pipe. A plain `open` would wait for ever on a pipe with no writer."""
    refuse_address(path)
    refuse_broken_link(path)
    if os.name != "posix" or not stat.S_ISFIFO(os.stat(path).st_mode):
        return open(path, "rb")
    with contextlib.ExitStack() as cleanup:
        pipe = io.FileIO(path, opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK))
        cleanup.callback(pipe.close)
        deadline = time.monotonic() + _WRITER_WAIT_SECONDS
        while (start := pipe.read(1)) == b"":  # With a writer that has sent nothing yet, it is None.
            if time.monotonic() > deadline:
                raise FormatError(
                    f"{label_of(path)}: this pipe is empty and has no writer. Start the writer first."
                )
            time.sleep(0.02)
        os.set_blocking(pipe.fileno(), True)
        cleanup.pop_all()
    return io.BufferedReader(_StartedPipe(pipe, start or b""))


class LazyFile:
    """A local file that is opened by its first read, so that a checkpoint's many shards hold no descriptors."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._file: io.FileIO | None = None

    def readinto(self, out: memoryview) -> int:
        self._file = self._file or io.FileIO(self._path)
        return self._file.readinto(out)

    def close(self) -> None:
        if self._file:
            self._file.close()
