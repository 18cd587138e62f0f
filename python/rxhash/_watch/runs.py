"""Reads a log as training runs, each of which may have been resumed."""

from __future__ import annotations

import contextlib
import copy
import os
import tempfile
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import NamedTuple

from .._base.text import StrPath, is_url, label_of
from .._errors import FormatError
from .log import LogRecord, Notes, Parser, lines_of, opened

#: Each holds the digests of one record.
_MAX_MARKS = 64


class RecordSummary(NamedTuple):
    """What is kept in memory of one record."""

    #: Counts the log's records from 0.
    position: int
    digest: str
    #: As `Contents.fingerprint` and `Contents.layout`.
    contents: str
    layout: str
    is_traced: bool
    #: Whether it is a resume's first record or a closing one, which need no trace.
    is_untraceable: bool


class FirstFlaw(NamedTuple):
    """Where a NaN or an infinity first appears."""

    step: int
    names: list[str]
    #: The first value of that step's trace that holds a NaN and held none in a healthy step, in words.
    origin: str | None
    #: How many steps before this one have no record. The NaN may have come in any of them.
    unrecorded: int


class Resume(NamedTuple):
    step: int
    #: The records from that step on which the run had written before it was resumed.
    replaced: dict[int, RecordSummary]
    #: The records that it wrote after it was resumed.
    written: dict[int, RecordSummary]


class LoggedRun:
    """The history that led to a run's last record. A resume replaces the steps that it goes back over."""

    def __init__(self) -> None:
        self.steps: dict[int, RecordSummary] = {}
        self.resumes: list[Resume] = []
        #: Where NaN first appears and, if that is in the first record, where more first does.
        self.nans: list[FirstFlaw] = []
        #: Where an infinity first appears, if one does.
        self.infinities: list[FirstFlaw] = []
        #: The record that was taken as the watch closed, after its step. It is none of the `steps`.
        self.closing: tuple[int, RecordSummary] | None = None
        self._flaws_before_closing: tuple[list[FirstFlaw], list[FirstFlaw]] = [], []
        #: What has held a NaN without harm to the weights, as labels do that mark a missing value with it.
        self._harmless: set[tuple[str, str, str]] = set()

    @property
    def first(self) -> int:
        return next(iter(self.steps))

    @property
    def end(self) -> tuple[int, RecordSummary]:
        """The last that is known of the model, after its step."""
        return self.closing or next(reversed(self.steps.items()))

    def add(self, step: int, summary: RecordSummary, notes: Notes) -> None:
        if (
            self.closing
        ):  # The run goes on from a checkpoint, which need not be the model that it closed with.
            self.closing = None
            self.nans, self.infinities = self._flaws_before_closing
        if notes.resumed and self.steps:
            self._resume(step, summary)
        unrecorded = max(step - 1 - next(reversed(self.steps), step), 0)
        if notes.closing:
            self.closing = step, summary
            self._flaws_before_closing = self.nans.copy(), self.infinities.copy()
        else:
            self.steps.setdefault(step, summary)
            if self.resumes:
                self.resumes[-1].written[step] = summary
        if all(each.step == self.first for each in self.nans):
            self._look_for_nan(step, unrecorded, notes)
        if notes.infinite and not self.infinities:
            self.infinities.append(FirstFlaw(step, list(notes.infinite), None, unrecorded))

    def _look_for_nan(self, step: int, unrecorded: int, notes: Notes) -> None:
        known = {name for each in self.nans for name in each.names}
        holders = [(at, trace.events[at]) for trace in notes.traces for at in trace.nan]
        if new := [name for name in notes.nan if name not in known]:
            origins = [(at, str(event)) for at, event in holders if event[:3] not in self._harmless]
            # After a step without a record, the trace may show only what an earlier NaN has spoilt.
            origin = min(origins)[1] if origins and not unrecorded else None
            self.nans.append(FirstFlaw(step, new, origin, unrecorded))
        else:
            self._harmless.update(event[:3] for _, event in holders)

    def _resume(self, step: int, summary: RecordSummary) -> None:
        replaced = {at: self.steps.pop(at) for at in list(self.steps) if at >= step}
        self.resumes.append(Resume(step, replaced, {}))
        # Of two equal records the earlier is kept, since only that one can have the step's trace.
        if step in replaced and replaced[step].contents == summary.contents:
            self.steps[step] = replaced[step]
        self.nans = [each for each in self.nans if each.step in self.steps]
        self.infinities = [each for each in self.infinities if each.step in self.steps]

    def renumber(self, offset: int) -> None:
        def shifted(steps: dict[int, RecordSummary]) -> dict[int, RecordSummary]:
            return {step + offset: summary for step, summary in steps.items()}

        self.steps = shifted(self.steps)
        self.nans = [each._replace(step=each.step + offset) for each in self.nans]
        self.infinities = [each._replace(step=each.step + offset) for each in self.infinities]
        if self.closing:
            self.closing = self.closing[0] + offset, self.closing[1]
        self.resumes = [Resume(step + offset, shifted(old), shifted(new)) for step, old, new in self.resumes]


class Log:
    """A log that has been read once for its runs and steps, and can be read again for its records."""

    def __init__(
        self, path: StrPath, cleanup: contextlib.ExitStack, see: Callable[[LogRecord], None] | None = None
    ) -> None:
        """`see` is called with each record as it is first read."""
        self._path = path
        self._cleanup = cleanup
        self._copy = None
        self.label = label_of(path)
        if not (is_url(path) or os.path.isfile(path)):  # A pipe gives its lines only once.
            self._copy = cleanup.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        self.runs: dict[int, LoggedRun] = {}
        parser = Parser(self.label)
        #: Copies of the parser, from which a second reading can go on without parsing the lines before.
        self._marks = [copy.copy(parser)]
        stride = 1
        with opened(path) as file:
            for position, record in enumerate(parser.read(self._kept(lines_of(file, self.label)))):
                if parser.records % stride == 0:
                    self._marks.append(copy.copy(parser))
                if len(self._marks) > _MAX_MARKS:
                    self._marks = self._marks[::2]
                    stride *= 2
                contents = record.contents
                notes = record.notes
                summary = RecordSummary(
                    position,
                    contents.digest,
                    contents.fingerprint(),
                    contents.layout,
                    bool(notes.traces),
                    notes.resumed or notes.closing,
                )
                if record.run not in self.runs:
                    self.runs[record.run] = LoggedRun()
                self.runs[record.run].add(record.step, summary, notes)
                if see:
                    see(record)

    def _kept(self, lines: Iterable[bytes]) -> Iterator[bytes]:
        for line in lines:
            if self._copy is not None:
                self._copy.write(line + b"\n")
            yield line

    def records(self, wanted: list[RecordSummary]) -> Iterator[LogRecord]:
        """Those records, in the order of the file. The log is closed even if the caller stops early."""
        return self._cleanup.enter_context(contextlib.closing(self._read_again(wanted)))

    def _read_again(self, wanted: list[RecordSummary]) -> Generator[LogRecord, None, None]:
        with contextlib.ExitStack() as resources:
            if self._copy is not None:
                self._copy.seek(0)
            file = self._copy or resources.enter_context(opened(self._path))
            lines = resources.enter_context(contextlib.closing(lines_of(file, self.label)))
            parser = Parser(self.label)
            record = None
            for summary in sorted(wanted):
                mark = next(each for each in reversed(self._marks) if each.records <= summary.position)
                if mark.lines > parser.lines:
                    for _ in range(mark.lines - parser.lines):
                        next(lines, None)
                    parser = copy.copy(mark)
                for line in lines if parser.records <= summary.position else ():
                    record = parser.parse(line)
                    if parser.records > summary.position:
                        break
                if (
                    record is None
                    or parser.records <= summary.position
                    or record.contents.digest != summary.digest
                ):
                    raise FormatError(f"{self.label}: the log changed while it was read. Run this again.")
                yield record
