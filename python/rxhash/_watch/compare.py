"""Describes one watch log, or compares two and lists the steps that only one of them has."""

from __future__ import annotations

import contextlib
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypedDict

from .. import _native
from .._base.parsing import JsonObject
from .._base.text import StrPath, listed
from .._diff.result import Diff
from .._diff.sources import compare_records
from .._errors import FormatError, warn
from .events import Event, Trace
from .log import LogRecord, Notes
from .runs import Log, LoggedRun, RecordSummary

# Finds the first thing that differs between two traces of one step.

#: An event's kind, name and part, and how many such events came before it in the step.
_Key = tuple[str, str, str, int]
#: These follow the exchange of gradients, so on any rank they come after all other events.
_LATE = {"final gradient": 1, "setting": 2, "state": 3}
#: Reentrant checkpointing hides these, and an older log has none, so that their absence says nothing.
_OPTIONAL = "passed gradient"
#: The events into which the training loop can mix noise.
_FROM_OUTSIDE = ("batch", "input", "output gradient", "final gradient")


class _TraceDifference(NamedTuple):
    #: Sorts the differences of all ranks by when they arose.
    when: tuple[int, int]
    rank: int
    #: The event in each log, or None where that log lacks it.
    a: Event | None
    b: Event | None
    #: The generators that differ, and that both runs drew from outside the model before this event.
    likely_rng: Sequence[str] = ()
    #: Whether another optimizer had changed the weights since the last record.
    follows_other_update: bool = False

    @property
    def event(self) -> Event:
        return next(each for each in (self.a, self.b) if each)


class TraceComparison(NamedTuple):
    #: What parts the runs. It is None if they agree, or if nothing before the weights differs.
    first: _TraceDifference | None
    #: The generators whose states differ, whether or not that had an effect.
    generators: list[str]
    unchecked: list[str]


def _keyed(trace: Trace) -> dict[_Key, Event]:
    seen, keyed = Counter[tuple[str, str, str]](), {}
    for event in trace.events:
        what = "rng" if event.stage == "rng" else event.kind, event.name, event.part
        keyed[(*what, seen[what])] = event
        seen[what] += 1
    return keyed


def _first_unequal(
    rank: int, pairs: list[tuple[Event, Event]], weights_differ: bool
) -> _TraceDifference | None:
    """A generator is to blame only if it was drawn from and what it could affect differs too."""
    drawn = None
    for position, (a, b) in enumerate(pairs):
        if a.value is None or b.value is None:
            continue
        if a.value == b.value:
            if a.stage in ("batch", "backward"):  # The pass that drew from it has ended with equal results.
                drawn = None
        elif a.stage != "rng":
            return drawn or _TraceDifference((_LATE.get(a.kind, 0), position), rank, a, b)
        elif "rng" in (a.kind, b.kind) and not drawn:
            in_update = any(each.kind == "setting" for each, _ in pairs[:position])
            drawn = _TraceDifference((_LATE["setting"] if in_update else 0, position), rank, a, b)
    return drawn if weights_differ else None


def _explained(
    found: _TraceDifference, a: Trace, b: Trace, pairs: list[tuple[Event, Event]]
) -> _TraceDifference:
    """Add what may lie behind a difference, although the trace can't prove it."""
    at = found.when[1]
    follows = found.event.kind == "output" and any(each.kind == "other setting" for each, _ in pairs[:at])
    # A draw shows only when the generators are next looked at, which is after the event.
    rest = itertools.dropwhile(lambda pair: pair[0].stage != "rng", pairs[at:])
    looks = pairs[:at] + list(itertools.takewhile(lambda pair: pair[0].stage == "rng", rest))
    drawn = {id(trace.events[position]) for trace in (a, b) for position in trace.drawn_outside}
    likely = {x.name for x, y in looks if x.value != y.value and {id(x), id(y)} <= drawn}
    return found._replace(
        likely_rng=sorted(likely) if found.event.kind in _FROM_OUTSIDE else (), follows_other_update=follows
    )


def _first_lone(own: dict[_Key, Event], other: dict[_Key, Event]) -> tuple[tuple[int, int], Event] | None:
    """The first event that the other trace lacks. It counts as earlier than the shared event after it."""
    for position, (key, event) in enumerate(own.items()):
        if key not in other and event.stage != "rng" and event.kind != _OPTIONAL:
            return (_LATE.get(event.kind, 0), position - 1), event
    return None


def _compare_traces(
    a: Sequence[Trace], b: Sequence[Trace], weights_differ: bool, is_replay: bool
) -> TraceComparison:
    """Compare one step's traces, of which each log has one for each rank."""
    unequal, lone = list[_TraceDifference](), list[_TraceDifference]()
    generators, unchecked = list[str](), list[str]()
    for rank, (of_a, of_b) in enumerate(zip(a, b, strict=True)):
        ours, theirs = _keyed(of_a), _keyed(of_b)
        pairs = [(event, theirs[key]) for key, event in ours.items() if key in theirs]
        if found := _first_unequal(rank, pairs, weights_differ):
            unequal.append(_explained(found, of_a, of_b, pairs))
        generators += [x.name for x, y in pairs if x.stage == "rng" and x.value != y.value]
        unchecked += of_a.unseen + of_b.unseen + [str(x) for x, y in pairs if None in (x.value, y.value)]
        # Where one tracer saw less than the other, a missing event says nothing about the run.
        if of_a.unseen == of_b.unseen:
            unchecked += [
                str(each)
                for key, each in (ours | theirs).items()
                if (key in ours) != (key in theirs) and each.kind != _OPTIONAL
            ]
            if only := _first_lone(ours, theirs):
                lone.append(_TraceDifference(only[0], rank, only[1], None))
            if only := _first_lone(theirs, ours):
                lone.append(_TraceDifference(only[0], rank, None, only[1]))
    # An event that only one run has may explain a difference, and is none by itself if the weights vouch for it.
    candidates = unequal + lone if unequal or weights_differ or is_replay else []
    return TraceComparison(min(candidates, key=lambda each: each[:2], default=None), generators, unchecked)


class Uncompared(TypedDict):
    """The steps of one run of one log, "a" or "b", that the other log lacks."""

    log: str
    run: int
    steps: list[int]
    whole_run: bool


class Aligned(TypedDict):
    """A run that was numbered from 0, although its first record equals the other run's at `start`."""

    log: str
    run: int
    start: int


class Resumed(TypedDict):
    """A run that went on in its own log. The records after the resume are compared, and not the `replaced`."""

    log: str
    run: int
    step: int
    replaced: list[int]
    #: The steps that were recorded both before and after the resume, and the first of them that differs.
    repeated: list[int]
    differs_at: int | None
    #: Whether a step differs, with no unbroken run in the other log to show that the last attempt is right.
    is_wrong: bool


class Nan(TypedDict):
    """Where a NaN, or else an infinity, first appears."""

    log: str
    run: int
    step: int
    names: list[str]
    origin: str | None
    #: The first step in which it may have come. That is `step`, unless the steps before have no record.
    earliest: int


class Cause(TypedDict):
    """The first thing that differs in the step at which two runs part."""

    stage: str
    name: str
    description: str
    #: None unless the records cover several ranks.
    rank: int | None
    #: The generators that differ and were drawn from outside the model, and so probably lie behind it.
    likely_rng: list[str]


class LogComparison(NamedTuple):
    """How two logs compare. `step` and `diff` are None if they agree at every step that both have."""

    run: int
    step: int | None
    #: Of the weights at that step. They may still be equal, if the traces differ.
    diff: Diff | None
    compared: int
    last_equal: int | None
    last_steps: tuple[int, int]
    uncompared: list[Uncompared]
    #: What the compared records name but have no digest of.
    unchecked: list[str]
    #: None if the runs agree, or if a log has no trace of the step at which they part.
    cause: Cause | None
    #: How many of the compared steps had their traces compared too.
    traced: int
    #: For each random number generator whose states differ, the first step at which they do.
    rng_differs: dict[str, int]
    aligned: list[Aligned]
    #: Other starts that would fit a run which parts from the other as it is numbered.
    could_align: list[Aligned]
    resumed: list[Resumed]
    nan: list[Nan]
    infinite: list[Nan]

    @property
    def has_wrong_resume(self) -> bool:
        return any(each["is_wrong"] for each in self.resumed)

    @property
    def passed(self) -> bool:
        """The verdict. Two logs can agree and still both be of a run that went wrong."""
        return self.diff is None and not (self.nan or self.infinite or self.has_wrong_resume)

    def to_dict(self) -> JsonObject:
        verdict = {"passed": self.passed, "identical": self.diff is None}
        details = None if self.diff is None else self.diff.to_dict()
        return verdict | self._asdict() | {"diff": details}


class _Pair(NamedTuple):
    """A run of each log, with their numbers."""

    numbers: tuple[int, int]
    a: LoggedRun
    b: LoggedRun

    def records(self) -> list[tuple[int, RecordSummary, RecordSummary]]:
        """The records to compare, after their step. The last step may come again, for the model at closing."""
        steps = sorted(self.a.steps.keys() & self.b.steps.keys())
        found = [(step, self.a.steps[step], self.b.steps[step]) for step in steps]
        last = min(self.a.end[0], self.b.end[0])
        have_both_ended = self.a.end[0] == self.b.end[0]
        if have_both_ended and (self.a.closing or self.b.closing):
            found.append((last, self.a.end[1], self.b.end[1]))
        elif last not in steps and last > max(self.a.first, self.b.first):
            # A closing record stands in for a step that has no other.
            ours, theirs = (
                run.end[1] if run.end[0] == last else run.steps.get(last) for run in (self.a, self.b)
            )
            if ours and theirs:
                found.append((last, ours, theirs))
        return found

    @property
    def are_replays(self) -> bool:
        """Whether both traced some passes from one start, and took no step."""
        return self.a.first == self.b.first and all(
            run.closing and run.closing[0] == run.first and run.closing[1].is_traced
            for run in (self.a, self.b)
        )

    def shared(self) -> list[int]:
        return sorted({step for step, _, _ in self.records()})


def _starts(pair: _Pair) -> Iterator[Aligned]:
    """Each later step of one run whose weights the other run has at its step 0."""
    for log, number, own, other in zip("ab", pair.numbers, (pair.a, pair.b), (pair.b, pair.a), strict=True):
        for step, summary in other.steps.items() if own.first == 0 else ():
            if step and summary.digest == own.steps[0].digest:
                yield {"log": log, "run": number, "start": step}


def _align(pair: _Pair, logs: dict[str, Log]) -> Aligned | None:
    """Renumber a run that resumed the other without `start`."""
    # Runs that start alike stay as they are, since a shift could hide an extra step that changed nothing.
    if pair.a.first == pair.b.first == 0 and pair.a.steps[0].digest == pair.b.steps[0].digest:
        return None
    if not (starts := list(_starts(pair))):
        return None
    if len(starts) > 1:
        raise FormatError(
            f"{logs[starts[0]['log']].label}: the run seems to resume the other, but the step is unclear: a "
            f"first record equals steps {starts[0]['start']} and {starts[1]['start']} of the other log. "
            "Record the resumed run with watch(start=)."
        )
    (pair.a if starts[0]["log"] == "a" else pair.b).renumber(starts[0]["start"])
    return starts[0]


def _uncompared(name: str, log: Log, shared: dict[int, list[int]]) -> Iterator[Uncompared]:
    for number, run in log.runs.items():
        steps = {*run.steps, run.end[0]}
        rest = sorted(steps.difference(shared.get(number, ())))
        if rest:
            yield {"log": name, "run": number, "steps": rest, "whole_run": len(rest) == len(steps)}


def _is_borne_out(run: LoggedRun, other: LoggedRun | None, resumed_at: int, step: int) -> bool:
    """Whether a run that went straight through the checkpoint has the weights that this one kept at `step`."""
    if other is None or other.resumes or other.first >= resumed_at:
        return False
    return step in run.steps and step in other.steps and run.steps[step].digest == other.steps[step].digest


def _resumed(name: str, log: Log, pairs: list[_Pair]) -> Iterator[Resumed]:
    partners = {}
    for pair in pairs:
        partners[pair.a] = pair.b
        partners[pair.b] = pair.a
    for number, run in log.runs.items():
        for step, before, after in run.resumes:
            repeated = [at for at in before if at in after]
            differs_at = next((at for at in repeated if before[at].digest != after[at].digest), None)
            is_wrong = differs_at is not None and not _is_borne_out(run, partners.get(run), step, differs_at)
            yield {
                "log": name,
                "run": number,
                "step": step,
                "replaced": [at for at in before if run.steps.get(at) != before[at]],
                "repeated": repeated,
                "differs_at": differs_at,
                "is_wrong": is_wrong,
            }


def _flaws(name: str, log: Log, *, are_nans: bool) -> Iterator[Nan]:
    for number, run in log.runs.items():
        for step, names, origin, unrecorded in run.nans if are_nans else run.infinities:
            yield Nan(log=name, run=number, step=step, names=names, origin=origin, earliest=step - unrecorded)


def _require_later_steps(pairs: list[_Pair]) -> None:
    """Refuse runs that share only a first record, since equal starts say nothing about what followed."""
    went_on = [
        pair.are_replays or any(step > max(pair.a.first, pair.b.first) for step in pair.shared())
        for pair in pairs
    ]
    for pair, is_checked in zip(pairs, went_on, strict=True):
        # A run that ended at its start in both logs hides nothing, provided that another run went on.
        if is_checked or (any(went_on) and pair.a.steps.keys() == pair.b.steps.keys()):
            continue
        run, steps = f" in run {pair.numbers[0]}" if len(pairs) > 1 else "", pair.shared()
        cause = (
            f"share only step {steps[0]}{run}, which says nothing about the training"
            if steps
            else f"have no step in common{run}"
        )
        remedy = (
            "Compare a resumed run with a run that went on past the checkpoint, and record both with the "
            "same every=."
            if pair.a.first or pair.b.first
            else "Record both runs with the same every=, and for at least that many steps. To compare "
            "passes with no step, give both trace=True."
        )
        raise FormatError(f"The two logs {cause}. {remedy}")


def _cause(found: _TraceDifference | None, weights: Diff, ranks: int) -> Cause:
    if found is None:
        names = [finding.name for finding in weights.findings]
        words = f"the weights after the update ({listed(names, 2)})"
        return Cause(stage="weights", name=next(iter(names), ""), description=words, rank=None, likely_rng=[])
    event, words = found.event, str(found.event)
    if not (found.a and found.b):
        words += f", which only the {'first' if found.a else 'second'} run has"
    elif event.kind in ("setting", "other setting"):
        words += f", {listed([str(found.a.value)])} against {listed([str(found.b.value)])}"
    rank = found.rank if ranks > 1 else None
    words += "" if rank is None else f", on rank {rank}"
    if found.follows_other_update:
        words += ", after a step of another optimizer, whose state is not traced"
    likely = list(found.likely_rng)
    return Cause(stage=event.stage, name=event.name, description=words, rank=rank, likely_rng=likely)


class _Walk:
    """Goes through the shared steps, and gathers what they show."""

    def __init__(self) -> None:
        self.traced = 0
        self.unchecked: dict[str, None] = {}
        self.rng_differs: dict[str, int] = {}

    def cause(self, step: int, weights: Diff, a: Notes, b: Notes, is_replay: bool) -> Cause | None:
        self.unchecked |= dict.fromkeys(weights.unchecked)
        if not (a.traces and b.traces):
            return None
        if len(a.traces) != len(b.traces):
            self.unchecked[f"the traces, which are of {len(a.traces)} and {len(b.traces)} ranks"] = None
            return None
        self.traced += 1
        first, generators, unchecked = _compare_traces(a.traces, b.traces, not weights.identical, is_replay)
        if first is None or (first.a and first.b):  # Otherwise they are the cause, or follow from it.
            self.unchecked |= dict.fromkeys(unchecked)
        for name in generators:
            self.rng_differs.setdefault(name, step)
        return _cause(first, weights, len(a.traces)) if first or not weights.identical else None


_Summaries = tuple[RecordSummary, RecordSummary]


def _worth_reading(places: list[_Summaries]) -> dict[int, _Summaries]:
    """Two equal records without traces give the same result as the first two that had their layout."""
    needed = {}
    layouts = set()
    for number, (ours, theirs) in enumerate(places):
        if (
            ours.contents != theirs.contents
            or (ours.is_traced and theirs.is_traced)
            or ours.layout not in layouts
        ):
            needed[number] = ours, theirs
        if ours.contents == theirs.contents:
            layouts.add(ours.layout)
    return needed


def _compare(a: Log, b: Log) -> LogComparison:
    logs, by_run = {"a": a, "b": b}, len(a.runs) == len(b.runs)
    if not by_run:
        warn(f"The logs hold {len(a.runs)} and {len(b.runs)} runs, so only the last of each is compared.")
    numbers = [(run, run) for run in a.runs] if by_run else [(len(a.runs), len(b.runs))]
    pairs = [_Pair(each, a.runs[each[0]], b.runs[each[1]]) for each in numbers]
    aligned = [found for pair in pairs if (found := _align(pair, logs))]
    places = [(pair, *each) for pair in pairs for each in pair.records()]
    needed = _worth_reading([(ours, theirs) for _, _, ours, theirs in places])
    of_a = a.records([ours for ours, _ in needed.values()])
    of_b = b.records([theirs for _, theirs in needed.values()])
    walk, run, parted, last_equal = _Walk(), len(pairs), None, None
    compared = set()
    weights, cause, could_align = None, None, list[Aligned]()
    for number, (pair, step, ours, theirs) in enumerate(places):
        compared.add((pair.numbers, step))
        is_start = step in (pair.a.first, pair.b.first)
        if ours.is_traced != theirs.is_traced and not (
            is_start or ours.is_untraceable or theirs.is_untraceable
        ):
            walk.unchecked["the trace that only one log has"] = None
        if number not in needed:
            last_equal = step
            continue
        our_record = next(of_a)
        their_record = next(of_b)
        result = compare_records(our_record.contents.manifest(), their_record.contents.manifest())
        # At a run's first step, a closing trace is of what came after that step, and any other of the step itself.
        notes = our_record.notes
        if is_start and notes.closing != their_record.notes.closing:
            notes = notes._replace(traces=())
        cause = walk.cause(step, result, notes, their_record.notes, pair.are_replays)
        if cause or not result.identical:
            run, parted, weights = pair.numbers[0] if by_run else 1, step, result
            last_equal = max((each for each in pair.shared() if each < step), default=None)
            if pair.a.first == pair.b.first == 0:
                could_align = [each for each in _starts(pair) if _fits(pair, each)][:1]
            could_align = could_align or list(_better_starts(pair, step))[:1]
            break
        last_equal = step
    else:
        _require_later_steps(pairs)
    shared = {name: {pair.numbers[side]: pair.shared() for pair in pairs} for side, name in enumerate(logs)}
    return LogComparison(
        run,
        parted,
        weights,
        len(compared),
        last_equal,
        (pairs[-1].a.end[0], pairs[-1].b.end[0]),
        [each for name, log in logs.items() for each in _uncompared(name, log, shared[name])],
        list(walk.unchecked),
        cause,
        walk.traced,
        walk.rng_differs,
        aligned,
        could_align,
        [each for name, log in logs.items() for each in _resumed(name, log, pairs)],
        [each for name, log in logs.items() for each in _flaws(name, log, are_nans=True)],
        [each for name, log in logs.items() for each in _flaws(name, log, are_nans=False)],
    )


def _fits(pair: _Pair, start: Aligned) -> bool:
    """Whether the runs would agree from that start on, over steps in which the weights move."""
    own, other = (pair.a, pair.b) if start["log"] == "a" else (pair.b, pair.a)
    digests = set()
    for step, summary in own.steps.items():
        if theirs := other.steps.get(step + start["start"]):
            if theirs.digest != summary.digest:
                return False
            digests.add(summary.digest)
    return len(digests) > 1


def _better_starts(pair: _Pair, parted: int) -> Iterator[Aligned]:
    """The values of `start` with which a resumed run would have the other's weights at every shared step."""
    for log, number, own, other in zip("ab", pair.numbers, (pair.a, pair.b), (pair.b, pair.a), strict=True):
        steps = next((each.written for each in reversed(own.resumes) if each.step <= parted), own.steps)
        given = next(iter(steps))
        starts = [at for at, each in other.steps.items() if each.digest == steps[given].digest]
        for start in starts if given and given not in starts else ():
            shifted = ((each, other.steps.get(at + start - given)) for at, each in steps.items())
            if all(theirs is None or theirs.digest == ours.digest for ours, theirs in shifted):
                yield {"log": log, "run": number, "start": start}


class RunFacts(TypedDict):
    """What one run of a log did. Its steps are those that led to its last record."""

    run: int
    first_step: int
    last_step: int
    records: int
    traced: int
    #: The tensors that ever differed from the first record, and those that never did.
    moved: list[str]
    unmoved: list[str]


class LogDescription(NamedTuple):
    runs: list[RunFacts]
    resumed: list[Resumed]
    nan: list[Nan]
    infinite: list[Nan]

    @property
    def has_wrong_resume(self) -> bool:
        return any(each["is_wrong"] for each in self.resumed)

    @property
    def passed(self) -> bool:
        return not (self.nan or self.infinite or self.has_wrong_resume)

    def to_dict(self) -> JsonObject:
        return {"passed": self.passed} | self._asdict()


def describe(path: StrPath) -> LogDescription:
    names: dict[int, set[str]] = {}
    # For each run, the rows that all its records so far have.
    steady: dict[int, set[_native.Row]] = {}

    def see(record: LogRecord) -> None:
        rows = record.contents.rows
        names.setdefault(record.run, set()).update(rows)
        before = steady.get(record.run, rows.values())
        steady[record.run] = {row for row in before if rows.get(row[0]) == row}

    with contextlib.ExitStack() as cleanup:
        log = Log(path, cleanup, see)
    runs = []
    for number, run in log.runs.items():
        unmoved = {row[0] for row in steady[number]}
        runs.append(
            RunFacts(
                run=number,
                first_step=run.first,
                last_step=run.end[0],
                records=len(run.steps) + bool(run.closing),
                traced=sum(each.is_traced for each in run.steps.values()),
                moved=sorted(names[number] - unmoved),
                unmoved=sorted(unmoved),
            )
        )
    nan = list(_flaws("a", log, are_nans=True))
    infinite = list(_flaws("a", log, are_nans=False))
    return LogDescription(runs, list(_resumed("a", log, [])), nan, infinite)


def compare(first: StrPath, second: StrPath) -> LogComparison:
    """Find where two logs part: run by run if they have equally many runs, and else in their last runs."""
    with contextlib.ExitStack() as cleanup:
        return _compare(Log(first, cleanup), Log(second, cleanup))
