"""The log that `watch` writes: JSON Lines, each line a whole manifest with its step."""

from __future__ import annotations

import codecs
import io
import json
import os
import re
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

from . import _manifest
from ._diff import diff
from ._diff.result import Diff
from ._errors import FormatError, warn
from ._files import MAX_TEXT, StrPath, check_size, check_version, encoding_of, is_count, is_url, parse_json
from ._manifest import Manifest
from ._sources import open_file
from ._sources.seekable import open_seekable
from ._text import label_of

FORMAT = "rxhash-watch-log"
VERSION = 1
_OPENING = f'{{"format": "{FORMAT}"'.encode()


def _is_start_of_record(line: bytes) -> bool:
    return _OPENING.startswith(line.removeprefix(codecs.BOM_UTF8).strip().split(b"\n")[0][: len(_OPENING)])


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


def check_appendable(path: StrPath) -> None:
    if os.path.isfile(path):
        with open(path, "rb") as file:
            if not _is_start_of_record(file.read(256)):
                raise FormatError(f"{label_of(path)}: this file is not a watch log. Give log= another name.")


def append(path: StrPath, step: int, manifest: Manifest) -> None:
    head = {"format": FORMAT, "version": VERSION, "step": step}
    line = json.dumps(head | _manifest.to_json(manifest) | head).encode() + b"\n"
    with open(path, "a+b") as file:
        if file.tell():
            file.seek(-1, os.SEEK_END)
            if file.read(1) != b"\n":  # A kill cut the last line short.
                line = b"\n" + line
        file.write(line)


def _lines(file: BinaryIO, label: str) -> Iterator[bytes]:
    encoding = encoding_of(file.read(2))
    file.seek(0)
    with io.TextIOWrapper(file, encoding, errors="replace") as text:
        while line := text.readline(MAX_TEXT + 1):
            check_size(len(line), f"{label}, one line")
            yield line.strip().strip("\0").encode()


def _manifest_of(data: Any, label: str) -> tuple[int, Manifest]:
    if not isinstance(data, dict) or data.get("format") != FORMAT or not is_count(data.get("step")):
        raise FormatError(
            f"{label}: this is not a record of a watch log. Give a file that watch(log=...) wrote."
        )
    check_version(data, VERSION, label)
    return data["step"], _manifest.from_json(data | {"format": _manifest.FORMAT, "version": 1}, label)


def read(path: StrPath) -> Iterator[tuple[int, int, Manifest]]:
    """Each record's run, step and manifest. A new run starts at each step 0."""
    label, run, last = label_of(path), 0, -1
    torn: FormatError | None = None
    with open_seekable(open_file(os.fspath(path))[0]) if is_url(path) else open(path, "rb") as file:
        for number, line in enumerate(_lines(file, label), 1):
            if not line:
                continue
            where = f"{label}, line {number}"
            try:
                data = parse_json(line, where)
            except FormatError as error:
                if not _is_cut_short(line):
                    raise
                warn(f"{where}: the record is cut short, as by a kill, and is ignored.")
                torn = error
                continue
            step, manifest = _manifest_of(data, where)
            if torn and step:  # A kill ends a run, so this line was damaged later.
                raise torn
            if 0 < step <= last:
                raise FormatError(f"{where}: step {step} follows step {last}. Give each process its own log.")
            run += step == 0 or last < 0
            torn, last = None, step
            yield run, step, manifest
    if last < 0:
        raise FormatError(f"{label}: the log has no complete record. Give a file that watch(log=...) wrote.")


class Parting(NamedTuple):
    """How two logs compare. `step` and `diff` are None if they agree at every step that both have."""

    run: int
    step: int | None
    diff: Diff | None
    compared: int
    last_equal: int | None
    last_steps: tuple[int, int]


def compare(first: StrPath, second: StrPath) -> Parting:
    """Logs with equally many runs are compared run by run. Otherwise their last runs are."""
    ends = [max((run, step) for run, step, _ in read(path)) for path in (first, second)]
    by_run = ends[0][0] == ends[1][0]
    if not by_run:
        warn(f"The logs hold {ends[0][0]} and {ends[1][0]} runs, so only the last of each is compared.")

    def records(path: StrPath, last_run: int) -> Iterator[tuple[tuple[int, int], Manifest]]:
        return (
            ((run if by_run else 1, step), each)
            for run, step, each in read(path)
            if by_run or run == last_run
        )

    theirs = records(second, ends[1][0])
    other, compared, last_equal = next(theirs, None), 0, None
    last_steps = ends[0][1], ends[1][1]
    for place, manifest in records(first, ends[0][0]):
        while other and other[0] < place:
            other = next(theirs, None)
        if other and other[0] == place:
            compared += 1
            result = diff(manifest, other[1])
            if not result.identical:
                return Parting(*place, result, compared, last_equal if place[1] else None, last_steps)
            last_equal = place[1]
    if not compared:
        raise FormatError("The two logs have no step in common. Record both runs with the same every=.")
    return Parting(ends[0][0] if by_run else 1, None, None, compared, last_equal, last_steps)
