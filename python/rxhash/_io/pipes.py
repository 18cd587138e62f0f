"""Reads a pipe at the speed of its writer, on systems that have the means."""

from __future__ import annotations

import contextlib
import io
import os
import stat
import sys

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
