"""How the commands print. Results go to stdout, and progress, warnings and errors to stderr."""

from __future__ import annotations

import contextlib
import errno
import json
import sys
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from .._base.text import printable, redacted
from .._hashing.workers import Progress

if TYPE_CHECKING:
    import rich.progress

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


def describe(error: BaseException) -> str:
    if isinstance(error, OSError) and error.filename is not None:
        remedy = _REMEDIES.get(error.errno or 0, "")
        return f"{printable(redacted(str(error.filename)))}: {error.strerror}. {remedy}".rstrip()
    if isinstance(error, MemoryError):
        return "There is not enough memory for this input. Free some, or use a larger machine."
    return redacted(str(error))


def print_error(error: BaseException) -> None:
    print(f"rxhash: error: {describe(error)}", file=sys.stderr)


def print_warning(message: str) -> None:
    print(f"rxhash: warning: {redacted(message)}", file=sys.stderr)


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
