"""How the commands print. Results go to stdout, and progress, warnings and errors to stderr."""

from __future__ import annotations

import contextlib
import errno
import io
import itertools
import json
import os
import sys
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, TextIO

from .._base.text import label_of, printable, redacted
from .._hashing.workers import Progress

if TYPE_CHECKING:
    import rich.progress


# Keeps a closed, full or broken standard stream from changing what the exit code says.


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


#: The exit codes.
MISMATCH, ERROR = 1, 2
#: Work that ends sooner than this, in seconds, shows no bar.
PATIENCE = 0.4

_REMEDIES = {
    errno.ENOENT: "Check the path.",
    errno.EACCES: "Check its permissions.",
    errno.EISDIR: "Give the path of a file.",
    errno.EEXIST: "Choose another name, or remove it.",
    errno.ENOSPC: "Free some space.",
}


def print_json(value: object) -> None:
    print(json.dumps(value, allow_nan=False))


def can_print(text: str) -> bool:
    """Whether the encoding of stdout has these characters."""
    try:
        text.encode(sys.stdout.encoding or "utf-8")
    except UnicodeEncodeError:
        return False
    return True


def wants_json() -> bool:
    """Whether --json was given. click can't say, since a wrong flag ends its parsing."""
    return "--json" in itertools.takewhile(lambda argument: argument != "--", sys.argv[1:])


def fit_to_print(message: str) -> str:
    """A message with no secret in it, and nothing that a terminal would act on."""
    return "\n".join(map(printable, redacted(message).split("\n")))


def describe(error: BaseException) -> str:
    if isinstance(error, OSError) and error.filename is not None:
        remedy = _REMEDIES.get(error.errno or 0, "")
        return f"{label_of(str(error.filename))}: {error.strerror}. {remedy}".rstrip()
    if isinstance(error, MemoryError):
        return "There is not enough memory for this input. Free some, or use a larger machine."
    return fit_to_print(str(error))


def print_failure(text: str, cause: str, **facts: object) -> None:
    """Every error goes out through here: `text` for people, and with --json an object that holds `cause`."""
    sys.stderr.write(text)
    if wants_json():
        with contextlib.suppress(OSError):  # The error may be that stdout can't be written to.
            print_json({**facts, "passed": False, "error": cause})


def print_error(error: BaseException, **facts: object) -> None:
    cause = describe(error)
    print_failure(f"rxhash: error: {cause}\n", cause, **facts)


def print_warning(message: str) -> None:
    print(f"rxhash: warning: {fit_to_print(message)}", file=sys.stderr)


def _start_bar() -> rich.progress.Progress:
    from rich import console, progress

    columns = (progress.BarColumn(), progress.DownloadColumn(), progress.TransferSpeedColumn())
    bar = progress.Progress(
        *columns,
        progress.TimeRemainingColumn(),
        console=console.Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    )
    bar.start()
    bar.add_task("")
    return bar


@contextlib.contextmanager
def progress_bar() -> Iterator[Progress | None]:
    """Yield a progress function that draws a bar on a terminal once the work has proved long."""
    started, bar = time.monotonic(), None

    def update(done: int, total: int) -> None:
        nonlocal bar
        if bar is None and time.monotonic() - started > PATIENCE:
            bar = _start_bar()
        if bar is not None:
            bar.update(bar.task_ids[0], completed=done, total=total)

    try:
        yield update if sys.stderr.isatty() else None
    finally:
        if bar is not None:
            bar.stop()
