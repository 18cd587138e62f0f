"""Reads a log as training runs, each of which may have been resumed."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Generator, Iterator
from typing import NamedTuple

from .._base.json_digest import json_digest
from .._base.text import StrPath, is_url, label_of
from .._errors import FormatError
from .._manifest import Manifest, to_json
from .log import LogRecord, Notes, noted_records, opened


class RecordSummary(NamedTuple):
    """What is kept in memory of one record."""

    #: Counts the log's records from 0.
    position: int
    digest: str
    #: A digest of the whole manifest, which also covers the buffers and values outside `digest`.
    contents: str


class FirstNan(NamedTuple):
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
        self.nans: list[FirstNan] = []
        #: What has held a NaN without harm to the weights, as labels do that mark a missing value with it.
        self._harmless: set[tuple[str, str, str]] = set()

    @property
    def first(self) -> int:
        return next(iter(self.steps))

    def add(self, step: int, summary: RecordSummary, notes: Notes) -> None:
        if notes.resumed and self.steps:
            self._resume(step, summary)
        if self.resumes:
            self.resumes[-1].written[step] = summary
        unrecorded = max(step - 1 - next(reversed(self.steps), step), 0)
        self.steps.setdefault(step, summary)
        if all(each.step == self.first for each in self.nans):
            self._look_for_nan(step, unrecorded, notes)

    def _look_for_nan(self, step: int, unrecorded: int, notes: Notes) -> None:
        known = {name for each in self.nans for name in each.names}
        holders = [(at, trace.events[at]) for trace in notes.traces for at in trace.nan]
        if new := [name for name in notes.nan if name not in known]:
            origins = [(at, str(event)) for at, event in holders if event[:3] not in self._harmless]
            # After a step without a record, the trace may show only what an earlier NaN has spoilt.
            origin = min(origins)[1] if origins and not unrecorded else None
            self.nans.append(FirstNan(step, new, origin, unrecorded))
        else:
            self._harmless.update(event[:3] for _, event in holders)

    def _resume(self, step: int, summary: RecordSummary) -> None:
        replaced = {at: self.steps.pop(at) for at in list(self.steps) if at >= step}
        self.resumes.append(Resume(step, replaced, {}))
        # Of two equal records the earlier is kept, since only that one can have the step's trace.
        if step in replaced and replaced[step].contents == summary.contents:
            self.steps[step] = replaced[step]
        self.nans = [each for each in self.nans if each.step in self.steps]

    def renumber(self, offset: int) -> None:
        def shifted(steps: dict[int, RecordSummary]) -> dict[int, RecordSummary]:
            return {step + offset: summary for step, summary in steps.items()}

        self.steps = shifted(self.steps)
        self.nans = [each._replace(step=each.step + offset) for each in self.nans]
        self.resumes = [Resume(step + offset, shifted(old), shifted(new)) for step, old, new in self.resumes]


class Log:
    """A log that has been read once for its runs and steps, and can be read again for its records."""

    def __init__(self, path: StrPath, cleanup: contextlib.ExitStack) -> None:
        self._path, self._cleanup, self._copy = path, cleanup, None
        self.label = label_of(path)
        if not (is_url(path) or os.path.isfile(path)):  # A pipe gives its lines only once.
            self._copy = cleanup.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        self.runs: dict[int, LoggedRun] = {}
        with opened(path) as file:
            for position, (record, notes) in enumerate(noted_records(file, self.label, self._copy)):
                contents = json_digest(to_json(record.manifest), canonical=False)
                summary = RecordSummary(position, record.manifest.digest, contents)
                self.runs.setdefault(record.run, LoggedRun()).add(record.step, summary, notes)

    def records(self, wanted: list[RecordSummary]) -> Iterator[tuple[Manifest, Notes]]:
        """Those records, in the order of the file. The log is closed even if the caller stops early."""
        found = self._cleanup.enter_context(contextlib.closing(self._read_again(wanted)))
        return ((record.manifest, notes) for record, notes in found)

    def _read_again(self, wanted: list[RecordSummary]) -> Generator[tuple[LogRecord, Notes], None, None]:
        digests = {each.position: each.digest for each in wanted}
        with contextlib.ExitStack() as resources:
            if self._copy is not None:
                self._copy.seek(0)
            file = self._copy or resources.enter_context(opened(self._path))
            for position, (record, notes) in enumerate(noted_records(file, self.label)):
                if position in digests:
                    if digests[position] != record.manifest.digest:
                        break
                    del digests[position]
                    yield record, notes
        if digests:
            raise FormatError(f"{self.label}: the log changed while it was read. Run this again.")
