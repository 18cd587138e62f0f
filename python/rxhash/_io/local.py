"""Opens local files, pipes and devices, without ever waiting for good."""

from __future__ import annotations

import contextlib
import errno
import io
import os
import stat
import sys
import time
from typing import TYPE_CHECKING, BinaryIO

from .._base.text import StrPath, label_of, quoted, refuse_address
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


# Reads a pipe at the speed of its writer, on systems that have the means.

#: The most that Linux lets any user ask for. A pipe starts with 64 KiB, which wakes both ends too often.
_CAPACITY = 1 << 20


def _enlarge(descriptor: int) -> bool:
    """Whether the pipe now holds at least `_CAPACITY` bytes."""
    if sys.platform == "linux":
        import fcntl  # Windows has no such module.

        with contextlib.suppress(OSError):  # The user's quota may be spent.
            if fcntl.fcntl(descriptor, fcntl.F_GETPIPE_SZ) < _CAPACITY:
                fcntl.fcntl(descriptor, fcntl.F_SETPIPE_SZ, _CAPACITY)
            return True
    return False


class _Relay:
    """Reads a pipe through a second one.

    A pipe is locked while bytes are copied in or out, so its writer and its reader take turns. Moving
    its pages to another pipe copies nothing, and the writer can go on while they are read from there.
    """

    def __init__(self, source: io.BufferedReader, outlet: io.FileIO, inlet: io.FileIO) -> None:
        self._source, self._outlet, self._inlet = source, outlet, inlet
        #: How many bytes wait in the source's own buffer, once that is known. They come first.
        self._buffered: int | None = None

    def readinto(self, out: memoryview) -> int:
        if self._buffered is None:
            self._buffered = len(self._source.peek())
        if self._buffered:
            count = self._source.readinto(out[: self._buffered])
            self._buffered -= count
            return count
        if sys.platform == "linux":
            try:
                count = os.splice(self._source.fileno(), self._inlet.fileno(), len(out))
            except OSError:  # A sandbox may forbid it. A plain read reports any real fault.
                pass
            else:
                filled = 0
                while filled < count:
                    filled += self._outlet.readinto(out[filled:count]) or 0
                return count
        return self._source.readinto(out)


def sped_up(stream: object, resources: contextlib.ExitStack) -> object:
    """A faster way to read the stream if it is a pipe, or else the stream itself."""
    if sys.platform != "linux" or type(stream) is not io.BufferedReader:
        return stream
    with contextlib.suppress(OSError):
        descriptor = stream.fileno()
        is_pipe = stat.S_ISFIFO(os.fstat(descriptor).st_mode) and os.get_blocking(descriptor)
        # With another kind of raw stream, bytes could wait in a place that the relay does not see.
        if is_pipe and _enlarge(descriptor) and type(stream.raw) is io.FileIO:
            outlet, inlet = map(resources.enter_context, map(io.FileIO, os.pipe(), "rw"))
            if _enlarge(inlet.fileno()):
                return _Relay(stream, outlet, inlet)
    return stream
