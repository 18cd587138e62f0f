"""Compares two watch logs, and lists the steps that only one of them has."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Generator, Iterator
from typing import NamedTuple, TypedDict

from .._base.places import StrPath, is_url
from .._base.text import label_of
from .._diff.api import diff
from .._diff.result import Diff
from .._errors import FormatError, warn
from .._manifest import Manifest
from .log import read, records


class Uncompared(TypedDict):
    """The steps of one run of one log, "a" or "b", that the other log lacks."""

    log: str
    run: int
    steps: list[int]
    whole_run: bool


class LogComparison(NamedTuple):
    """How two logs compare. `step` and `diff` are None if they agree at every step that both have."""

    run: int
    step: int | None
    diff: Diff | None
    compared: int
    last_equal: int | None
    last_steps: tuple[int, int]
    uncompared: list[Uncompared]
    #: What the compared records name but have no digest of.
    unchecked: list[str]


class _Log:
    """A log that has been read once for its runs and steps, and can be read again for its manifests."""

    def __init__(self, path: StrPath, cleanup: contextlib.ExitStack) -> None:
        self._path, self._cleanup, self._copy = path, cleanup, None
        if not (is_url(path) or os.path.isfile(path)):  # A pipe gives its lines only once.
            self._copy = cleanup.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        self.runs: dict[int, list[int]] = {}
        with read(path, self._copy) as found:
            for run, step, _ in found:
                self.runs.setdefault(run, []).append(step)

    def manifests(self, places: list[tuple[int, int]]) -> Iterator[Manifest]:
        """The manifest of each of those runs and steps. The log is closed even if the caller stops early."""
        return self._cleanup.enter_context(contextlib.closing(self._read_again(set(places))))

    def _read_again(self, wanted: set[tuple[int, int]]) -> Generator[Manifest, None, None]:
        with contextlib.ExitStack() as resources:
            if self._copy is None:
                found = resources.enter_context(read(self._path))
            else:
                self._copy.seek(0)
                found = records(self._copy, label_of(self._path))
            for run, step, manifest in found:
                if (run, step) in wanted:
                    wanted.remove((run, step))
                    yield manifest
        if wanted:
            raise FormatError(f"{label_of(self._path)}: the log changed while it was read. Run this again.")


def _uncompared(name: str, log: _Log, shared: dict[int, list[int]]) -> Iterator[Uncompared]:
    for run, steps in log.runs.items():
        if rest := sorted(set(steps).difference(shared.get(run, ()))):
            yield {"log": name, "run": run, "steps": rest, "whole_run": len(rest) == len(steps)}


def _require_later_steps(a: _Log, b: _Log, shared: dict[tuple[int, int], list[int]]) -> None:
    """Refuse logs that share only step 0, since equal starts say nothing about the training that followed."""
    has_later_steps = any(step for steps in shared.values() for step in steps)
    for (ours, theirs), steps in shared.items():
        # A run that ended at step 0 in both logs hides nothing, provided that another run went on.
        if any(steps) or (has_later_steps and a.runs[ours] == b.runs[theirs]):
            continue
        run = f" in run {ours}" if len(shared) > 1 else ""
        cause = (
            f"share only step 0{run}, which says nothing about the training"
            if steps
            else f"have no step in common{run}"
        )
        raise FormatError(
            f"The two logs {cause}. Record both runs with the same every=, and for at least that many steps."
        )


def _compare(a: _Log, b: _Log) -> LogComparison:
    by_run = len(a.runs) == len(b.runs)
    if not by_run:
        warn(f"The logs hold {len(a.runs)} and {len(b.runs)} runs, so only the last of each is compared.")
    runs = [(run, run) for run in a.runs] if by_run else [(len(a.runs), len(b.runs))]
    shared = {(ours, theirs): sorted({*a.runs[ours]} & {*b.runs[theirs]}) for ours, theirs in runs}
    of_a, of_b = ({pair[side]: steps for pair, steps in shared.items()} for side in (0, 1))
    a_places, b_places = ([(run, step) for run in each for step in each[run]] for each in (of_a, of_b))
    last_steps = a.runs[len(a.runs)][-1], b.runs[len(b.runs)][-1]
    uncompared = [*_uncompared("a", a, of_a), *_uncompared("b", b, of_b)]
    compared, last_equal, unchecked = 0, None, dict[str, None]()
    for (run, step), ours, theirs in zip(a_places, a.manifests(a_places), b.manifests(b_places), strict=True):
        result = diff(ours, theirs)
        compared += 1
        unchecked |= dict.fromkeys(result.unchecked)
        if not result.identical:
            before = last_equal if step != of_a[run][0] else None
            return LogComparison(
                run if by_run else 1, step, result, compared, before, last_steps, uncompared, list(unchecked)
            )
        last_equal = step
    _require_later_steps(a, b, shared)
    return LogComparison(len(runs), None, None, compared, last_equal, last_steps, uncompared, list(unchecked))


def compare(first: StrPath, second: StrPath) -> LogComparison:
    """Find where two logs part: run by run if they have equally many runs, and else in their last runs."""
    with contextlib.ExitStack() as cleanup:
        return _compare(_Log(first, cleanup), _Log(second, cleanup))
