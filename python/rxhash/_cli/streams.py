"""Keeps a closed, full or broken standard stream from changing what the exit code says."""

from __future__ import annotations

import io
import os
import sys
from typing import TextIO


def discard(stream: TextIO) -> None:
    """Drop a stream's output from now on. Python exits with 120 if its last flush fails."""
    null = os.open(os.devnull, os.O_WRONLY)
    os.dup2(null, stream.fileno())
    os.close(null)


class _BestEffort:
    """Stands in for stderr, since a warning that can't be shown must not stop a check."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
        except OSError:
            discard(self._stream)
        return len(text)

    def flush(self) -> None:
        try:
            self._stream.flush()
        except OSError:
            discard(self._stream)

    def __getattr__(self, name: str) -> object:
        return getattr(self._stream, name)


def prepare() -> None:
    # The next file to be opened takes the number of a closed stream, and /dev/stdin or a library's
    # message would then reach that file. So each gap is filled, in the order of the numbers.
    if sys.stdin is None and os.name == "posix":
        os.open("/", os.O_RDONLY)  # A folder can't be read, while /dev/null would pass for empty input.
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, "w", errors="backslashreplace"))  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    sys.stderr = _BestEffort(sys.stderr)
