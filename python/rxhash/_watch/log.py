"""Writes and reads the log of `watch`. It is JSON Lines, with one record on each line.

A whole record is a manifest with its step. Each watch starts with one, so that nothing that an earlier process
left behind can spoil it. The others list only the digests that changed, and their overall digest proves the rest.
"""

from __future__ import annotations

import codecs
import contextlib
import io
import json
import os
import stat
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import IO, BinaryIO, NamedTuple

from .. import _manifest, _native
from .._base.extras import Extra
from .._base.json_digest import json_digest
from .._base.parsing import (
    MAX_TEXT,
    JsonObject,
    check_size,
    check_version,
    encoding_of,
    is_count,
    is_cut_short,
    parse_json,
)
from .._base.text import StrPath, is_url, label_of, refuse_address
from .._errors import FormatError, warn
from .._io.inputs import open_seekable
from .._io.local import open_local
from .._io.opening import open_file
from .._manifest import Manifest, to_json
from . import events

FORMAT = "rxhash-watch-log"
VERSION = 3
_OPENING = f'{{"format": "{FORMAT}"'.encode()
#: How much of a file is read to tell whether it is a log.
_PROBE = 4096


class Notes(NamedTuple):
    """What a record says besides its manifest."""

    #: Whether it is the first record of a `watch(start=)`, which goes on with the run before it.
    resumed: bool = False
    #: The tensors that hold a NaN.
    nan: Sequence[str] = ()
    #: How the step went on each rank.
    traces: Sequence[events.Trace] = ()
    #: The tensors that hold an infinity, and held none when the watch began.
    infinite: Sequence[str] = ()
    #: Whether it was taken as the watch closed. Anything may have changed the model since its step.
    closing: bool = False


class Contents(NamedTuple):
    """What a record says of the model. Making a manifest of each would take most of the time of reading a log."""

    digest: str
    #: An earlier manifest that differs from this one only in digests, and a digest of its JSON.
    base: Manifest
    layout: str
    rows: dict[str, _native.Row]
    #: The digests of the buffers and of the plain values that differ from the base's.
    buffers: dict[str, str]
    extras: dict[str, str]

    @classmethod
    def of(cls, manifest: Manifest) -> Contents:
        layout = json_digest(_layout(to_json(manifest)), canonical=False)
        return cls(manifest.digest, manifest, layout, dict(manifest.tensors), {}, {})

    def manifest(self) -> Manifest:
        base = self.base
        buffers = [
            row._replace(digest=self.buffers.get(name, row.digest)) for name, row in base.buffers.items()
        ]
        extras = _manifest.extras_of(base) | {name: Extra(digest) for name, digest in self.extras.items()}
        return _manifest.build(
            base.scheme,
            self.rows.values(),
            base.aliases,
            buffers,
            extras,
            base.options,
            base._files,
            base._is_model_folder,
        )

    def fingerprint(self) -> str:
        """A digest of the whole manifest, which also covers the buffers and values outside `digest`."""
        buffers = {name: row.digest for name, row in self.base.buffers.items()} | self.buffers
        return json_digest(
            [self.digest, self.layout, buffers, self.base.extras | self.extras], canonical=False
        )


class LogRecord(NamedTuple):
    """One line of a log. Training runs are counted from 1, and a new one starts at each step 0."""

    run: int
    step: int
    contents: Contents
    notes: Notes


def _layout(data: JsonObject) -> list[object]:
    """All that a manifest's JSON says besides digests."""
    entries = [*data["tensors"].items(), *data.get("buffers", {}).items()]
    return [
        len(data["tensors"]),
        [(name, entry["dtype"], entry["shape"], entry.get("nbytes")) for name, entry in entries],
        [(name, digest is None) for name, digest in data.get("extras", {}).items()],
        [data.get(key) for key in ("scheme", "aliases", "options", "files", "folder")],
    ]


def _new_digests(old: JsonObject, new: JsonObject, section: str) -> dict[str, str]:
    """For two manifests' JSON with one layout."""
    if section == "extras":
        return {name: digest for name, digest in new.get(section, {}).items() if digest != old[section][name]}
    digests = ((name, entry["digest"]) for name, entry in new.get(section, {}).items())
    return {name: digest for name, digest in digests if digest != old[section][name]["digest"]}


def _outline(manifest: Manifest) -> list[object]:
    """As `_layout`, without the tensors."""
    return _layout(to_json(manifest, with_tensors=False))


def _changes(whole: Manifest, last: Manifest, new: Manifest) -> JsonObject:
    """No digest proves the buffers and plain values, so those go by the last whole record, and survive a lost line."""
    tables = new._table, last._table
    sections = {
        "tensors": dict(
            zip(_native.Table.unlike(*tables), _native.Table.digests_unlike(*tables), strict=True)
        ),
        "buffers": {name: row.digest for name, row in new.buffers.items() if row != whole.buffers[name]},
        "extras": {name: digest for name, digest in new.extras.items() if digest != whole.extras[name]},
    }
    return {key: digests for key, digests in sections.items() if digests}


def _is_start_of_record(line: bytes) -> bool:
    return _OPENING.startswith(line[: len(_OPENING)])


def _is_cut_short(line: bytes) -> bool:
    """Whether a line that does not parse is the start of a record, and so not a damaged one."""
    try:
        json.loads(line)
    except json.JSONDecodeError as error:
        return is_cut_short(error) and _is_start_of_record(line)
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


class LogWriter:
    """Appends the records of one watch."""

    def __init__(self, path: StrPath) -> None:
        refuse_address(path)
        self.path = os.path.abspath(path)
        if os.path.isfile(path):
            with open(path, "rb") as file:
                _require_log(file.read(_PROBE), self.path)
        elif os.path.exists(path) and stat.S_ISFIFO(os.stat(path).st_mode):
            raise FormatError(f"{label_of(path)}: a watch log can't be written to a pipe. Give log= a file.")
        #: The last manifest that was written whole, and the last of all.
        self._written: tuple[Manifest, Manifest] | None = None
        #: The file and its size after the last record. If either differs, that record may not be there to build on.
        self._end: tuple[int, int] | None = None

    def append(self, step: int, manifest: Manifest, notes: Notes) -> None:
        """If the write fails, the log is left as it was."""
        whole, last = self._written or (manifest, manifest)
        is_alike = manifest._table.has_layout_of(whole._table) and _outline(manifest) == _outline(whole)
        # With a buffer, closing the file would write the rest of a line that had been taken back.
        with open(self.path, "a+b", buffering=0) as file:
            status = os.fstat(file.fileno())
            size = status.st_size
            if (status.st_ino, size) == self._end and is_alike:
                body = {"digest": manifest.digest, "changed": _changes(whole, last, manifest)}
            else:
                body = to_json(manifest)
                whole = manifest
            line = _line(step, body, notes)
            if size:
                file.seek(0)
                _require_log(file.read(_PROBE), self.path)  # A checkpoint may have been saved over it since.
                file.seek(size - 1)
                if file.read(1) != b"\n":  # A kill cut the last line short.
                    line = b"\n" + line
            end = status.st_ino, size + len(line)
            try:
                while line:
                    line = line[file.write(line) :]
            except OSError as error:
                with contextlib.suppress(OSError):
                    file.truncate(size)
                raise OSError(error.errno, error.strerror, self.path) from None
        self._end = end
        self._written = whole, manifest


def _line(step: int, body: JsonObject, notes: Notes) -> bytes:
    head = {"format": FORMAT, "version": VERSION, "step": step}
    said = {key: value for key, value in notes._asdict().items() if value and key != "traces"}
    text = json.dumps(head | said | body | head)
    if notes.traces:  # A trace has thousands of short items, so it is written without spaces.
        traces = json.dumps(list(map(events.to_json, notes.traces)), separators=(",", ":"))
        text = f'{text[:-1]}, "trace": {traces}}}'
    return text.encode() + b"\n"


def is_log(given: StrPath) -> bool:
    """A local file is known by its start. What can be read only once, or at a cost, is known by its name."""
    if not os.path.isfile(given):
        return os.fspath(given).partition("?")[0].endswith(".jsonl")
    with open(given, "rb") as file:
        start = file.read(_PROBE)
    lines = start.decode(encoding_of(start), errors="replace").encode().splitlines()
    for line in lines:
        if line.strip().startswith(_OPENING):
            return True
        if not _is_start_of_record(line.strip()):
            break
    return False


def lines_of(file: IO[bytes], label: str) -> Generator[bytes, None, None]:
    buffered = io.BufferedReader(file)  # type: ignore[type-var]
    with io.TextIOWrapper(buffered, encoding_of(buffered.peek(2)), errors="replace") as text:
        while line := text.readline(MAX_TEXT + 1):
            check_size(len(line), f"{label}, one line")
            yield line.strip().strip("\0").encode()


def _damaged(label: str) -> FormatError:
    return FormatError(
        f"{label}: the record is damaged, or one before it is lost. Restore the log, or cut it there."
    )


class Parser:
    """Gives each line's record, from the lines before it. A shallow copy can go on from where it was made."""

    def __init__(self, label: str) -> None:
        self._label = label
        #: How many lines it has read, and how many of them were records.
        self.lines = 0
        self.records = 0
        self._run = 0
        self._step = -1
        self._has_lost_a_record = False
        self._last: Contents | None = None
        #: The JSON and the layout of the manifest that the records build on.
        self._base: JsonObject = {}
        self._layout: list[object] = []

    def parse(self, line: bytes) -> LogRecord | None:
        self.lines += 1
        if not line:
            return None
        where = f"{self._label}, line {self.lines}"
        try:
            data = json.loads(
                line
            )  # The digest vouches for it, so it can do without the slower `parse_json`.
        except (ValueError, RecursionError):
            if not _is_cut_short(line):
                parse_json(line, where)  # It words the error.
                raise _damaged(where) from None
            warn(f"{where}: the record is cut short, as by a kill or a full disk, and is ignored.")
            self._has_lost_a_record = True
            return None
        if not isinstance(data, dict) or data.get("format") != FORMAT or not is_count(data.get("step")):
            raise FormatError(
                f"{where}: this is not a record of a watch log. Give a file that watch(log=...) wrote."
            )
        check_version(data, VERSION, where)
        contents = self._contents(data, where)
        if contents is None and not self._has_lost_a_record:
            raise _damaged(where)
        if contents is None:
            warn(f"{self._label}: the records that build on one that is cut short are ignored too.")
            return None
        self._has_lost_a_record = False
        return self._numbered(data["step"], contents, _notes_of(data, where), where)

    def _numbered(self, step: int, contents: Contents, notes: Notes, where: str) -> LogRecord:
        last = self._step
        is_out_of_order = step < last if notes.closing else 0 < step <= last
        if is_out_of_order and not notes.resumed:
            raise FormatError(f"{where}: step {step} follows step {last}. Give each process its own log.")
        if last < 0:  # The log may have been moved away during the run, and this is then its first record.
            notes = notes._replace(closing=False)
        if last < 0 or (step == 0 and not notes.closing):
            self._run += 1
        self._step = step
        self.records += 1
        return LogRecord(self._run, step, contents, notes)

    def read(self, lines: Iterable[bytes]) -> Iterator[LogRecord]:
        yield from filter(None, map(self.parse, lines))
        if not self.records:
            raise FormatError(
                f"{self._label}: the log has no complete record. Give a file that watch(log=...) wrote."
            )

    def _contents(self, data: JsonObject, label: str) -> Contents | None:
        """None if the record's digest is not that of its tensors, which is so once a record is lost."""
        if "changed" in data:
            try:
                return self._changed(data)
            except (AttributeError, LookupError, TypeError, ValueError):
                raise _damaged(label) from None
        # Older logs have only whole records. Nearly all of those differ from the first in their digests alone.
        with contextlib.suppress(AttributeError, LookupError, TypeError, ValueError):
            if data["version"] < 3 and _layout(data) == self._layout:
                changed = {key: _new_digests(self._base, data, key) for key in ("buffers", "extras")}
                changed["tensors"] = {name: entry["digest"] for name, entry in data["tensors"].items()}
                contents = self._changed({"digest": data["digest"], "changed": changed})
                if contents:
                    return contents
        manifest = _manifest.from_json(data | {"format": _manifest.FORMAT, "version": 1}, label)
        self._base = to_json(manifest)
        self._layout = _layout(self._base)
        self._last = Contents.of(manifest)
        return self._last

    def _changed(self, data: JsonObject) -> Contents | None:
        last = self._last
        if last is None:
            return None
        changed = data["changed"]
        tensors = changed.get("tensors", {})
        buffers = changed.get("buffers", {})
        extras = changed.get("extras", {})
        digests = [data["digest"], *tensors.values(), *buffers.values(), *extras.values()]
        if set(map(len, digests)) != {64} or "".join(digests).encode().translate(None, b"0123456789abcdef"):
            raise ValueError
        base = last.base
        if not (buffers.keys() <= base.buffers.keys() and extras.keys() <= base.extras.keys()):
            return None
        rows = last.rows.copy()
        for name, digest in tensors.items():
            if name not in rows:
                return None
            _, dtype, shape, nbytes, _ = rows[name]
            rows[name] = name, dtype, shape, nbytes, digest
        self._last = Contents(data["digest"], base, last.layout, rows, buffers, extras)
        if _native.Table(base.scheme, list(rows.values())).aggregate() != data["digest"]:
            return None
        return self._last


def _notes_of(data: JsonObject, label: str) -> Notes:
    resumed = data.get("resumed", False)
    closing = data.get("closing", False)
    nan = data.get("nan", [])
    infinite = data.get("infinite", [])
    are_flags = isinstance(resumed, bool) and isinstance(closing, bool)
    if not (are_flags and events.is_texts(nan) and events.is_texts(infinite)):
        raise _damaged(label)
    return Notes(resumed, nan, events.from_json(data.get("trace", []), label), infinite, closing)


def records(file: IO[bytes], label: str) -> Iterator[LogRecord]:
    return Parser(label).read(lines_of(file, label))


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


def logged_at(path: StrPath, step: int) -> Manifest | None:
    """The last record that the log's last run wrote at that step. A closing record does not count."""
    found = None
    with read(path) as logged:
        for record in logged:
            if record.notes.closing:
                continue
            if record.step == step:
                found = record
            elif record.step == 0:
                found = None
    return found.contents.manifest() if found else None
