"""Writes and reads the log of `watch`. It is JSON Lines, and each line is a whole manifest with its step."""

from __future__ import annotations

import codecs
import contextlib
import io
import json
import os
import re
import stat
from collections.abc import Iterator, Sequence
from typing import IO, BinaryIO, NamedTuple

from .. import _manifest
from .._base.parsing import MAX_TEXT, JsonObject, check_size, check_version, encoding_of, is_count, parse_json
from .._base.text import StrPath, is_url, label_of, refuse_address
from .._errors import FormatError, warn
from .._io.files import open_seekable
from .._io.local import open_local
from .._io.opening import open_file
from .._manifest import Manifest
from . import events

FORMAT = "rxhash-watch-log"
VERSION = 2
_OPENING = f'{{"format": "{FORMAT}"'.encode()
#: How much of a file is read to tell whether it is a log.
_PROBE = 4096


class LogRecord(NamedTuple):
    """One line of a log. Training runs are counted from 1, and a new one starts at each step 0."""

    run: int
    step: int
    manifest: Manifest


class Notes(NamedTuple):
    """What a record says besides its manifest."""

    #: Whether it is the first record of a `watch(start=)`, which goes on with the run before it.
    resumed: bool = False
    #: The tensors that hold a NaN.
    nan: Sequence[str] = ()
    #: How the step went on each rank.
    traces: Sequence[events.Trace] = ()


def _is_start_of_record(line: bytes) -> bool:
    return _OPENING.startswith(line[: len(_OPENING)])


def _is_cut_short(line: bytes) -> bool:
    """Whether a line that does not parse is the start of a record, and so not a damaged one."""
    try:
        json.loads(line)
    except json.JSONDecodeError as error:
        rest = error.doc[error.pos :]
        in_a_token = error.msg.startswith("Unterminated") or re.fullmatch(r"[\w\\-]{0,12}", rest)
        return bool(in_a_token) and _is_start_of_record(line)
    except (ValueError, RecursionError):
        pass
    return False


def _require_log(start: bytes, path: StrPath) -> None:
    """A log opens with a record. Before it can stand only the stubs that failed writes left."""
    for line in start.removeprefix(codecs.BOM_UTF8).splitlines():
        if line.strip().startswith(_OPENING):
            return
        # One line is not enough to go by: a safetensors header's length can spell "{" and a line break.
        if not _is_start_of_record(line.strip()):
            raise FormatError(f"{label_of(path)}: this file is not a watch log. Give log= another name.")


def check_appendable(path: StrPath) -> None:
    refuse_address(path)
    if os.path.isfile(path):
        with open(path, "rb") as file:
            _require_log(file.read(_PROBE), path)
    elif os.path.exists(path) and stat.S_ISFIFO(os.stat(path).st_mode):
        raise FormatError(f"{label_of(path)}: a watch log can't be written to a pipe. Give log= a file.")


def append(path: StrPath, step: int, manifest: Manifest, notes: Notes) -> None:
    """Add a whole record. If the write fails, the log is left as it was."""
    head = {"format": FORMAT, "version": VERSION, "step": step}
    said = {key: value for key, value in (("resumed", notes.resumed), ("nan", notes.nan)) if value}
    text = json.dumps(head | said | _manifest.to_json(manifest) | head)
    if notes.traces:  # A trace has thousands of short items, so it is written without spaces.
        traces = json.dumps(list(map(events.to_json, notes.traces)), separators=(",", ":"))
        text = f'{text[:-1]}, "trace": {traces}}}'
    line = text.encode() + b"\n"
    # With a buffer, closing the file would write the rest of a line that had been taken back.
    with open(path, "a+b", buffering=0) as file:
        if size := os.fstat(file.fileno()).st_size:
            file.seek(0)
            _require_log(file.read(_PROBE), path)  # A checkpoint may have been saved over it since.
            file.seek(size - 1)
            if file.read(1) != b"\n":  # A kill cut the last line short.
                line = b"\n" + line
        try:
            while line:
                line = line[file.write(line) :]
        except OSError as error:
            with contextlib.suppress(OSError):
                file.truncate(size)
            raise OSError(error.errno, error.strerror, os.fspath(path)) from None


def _lines(file: IO[bytes], label: str) -> Iterator[bytes]:
    buffered = io.BufferedReader(file)  # type: ignore[type-var]
    with io.TextIOWrapper(buffered, encoding_of(buffered.peek(2)), errors="replace") as text:
        while line := text.readline(MAX_TEXT + 1):
            check_size(len(line), f"{label}, one line")
            yield line.strip().strip("\0").encode()


def _manifest_of(data: object, label: str) -> tuple[int, Manifest]:
    if not isinstance(data, dict) or data.get("format") != FORMAT or not is_count(data.get("step")):
        raise FormatError(
            f"{label}: this is not a record of a watch log. Give a file that watch(log=...) wrote."
        )
    check_version(data, VERSION, label)
    return data["step"], _manifest.from_json(data | {"format": _manifest.FORMAT, "version": 1}, label)


def _notes_of(data: JsonObject, label: str) -> Notes:
    resumed, nan = data.get("resumed", False), data.get("nan", [])
    if not isinstance(resumed, bool) or not events.is_texts(nan):
        raise FormatError(f"{label}: the record is damaged. Restore the log, or delete that line.")
    return Notes(resumed, nan, events.from_json(data.get("trace", []), label))


def noted_records(
    file: IO[bytes], label: str, copy: IO[bytes] | None = None
) -> Iterator[tuple[LogRecord, Notes]]:
    """Parse an open log. Each record is also written to `copy`, so that a pipe can be read a second time."""
    run, last = 0, -1
    for number, line in enumerate(_lines(file, label), 1):
        if not line:
            continue
        where = f"{label}, line {number}"
        try:
            data = parse_json(line, where)
        except FormatError:
            if not _is_cut_short(line):
                raise
            warn(f"{where}: the record is cut short, as by a kill or a full disk, and is ignored.")
            continue
        step, manifest = _manifest_of(data, where)
        notes = _notes_of(data, where)
        if 0 < step <= last and not notes.resumed:
            raise FormatError(f"{where}: step {step} follows step {last}. Give each process its own log.")
        run += step == 0 or last < 0
        last = step
        if copy is not None:
            copy.write(line + b"\n")
        yield LogRecord(run, step, manifest), notes
    if last < 0:
        raise FormatError(f"{label}: the log has no complete record. Give a file that watch(log=...) wrote.")


def records(file: IO[bytes], label: str) -> Iterator[LogRecord]:
    return (record for record, _ in noted_records(file, label))


@contextlib.contextmanager
def opened(path: StrPath) -> Iterator[BinaryIO]:
    """Open a file, a pipe or a URL."""
    with contextlib.ExitStack() as resources:
        if is_url(path):
            file: BinaryIO = open_seekable(resources.enter_context(open_file(os.fspath(path)))[1])
        else:
            file = resources.enter_context(open_local(path))
        yield file


@contextlib.contextmanager
def read(path: StrPath) -> Iterator[Iterator[LogRecord]]:
    """Give a log's `records` for the length of a `with` block."""
    with opened(path) as file:
        yield records(file, label_of(path))
