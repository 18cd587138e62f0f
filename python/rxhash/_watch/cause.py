"""Finds the first thing that differs between two traces of one step."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from .events import Event, Trace

#: An event's kind, name and part, and how many such events came before it in the step.
_Key = tuple[str, str, str, int]
#: These follow the exchange of gradients, so on any rank they come after all other events.
_LATE = {"final gradient": 1, "setting": 2, "state": 3}
#: The events into which the training loop can mix noise.
_FROM_OUTSIDE = ("batch", "input", "output gradient", "final gradient")


class TraceDifference(NamedTuple):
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
    first: TraceDifference | None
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
) -> TraceDifference | None:
    """A generator is to blame only if it was drawn from and what it could affect differs too."""
    drawn = None
    for position, (a, b) in enumerate(pairs):
        if a.value is None or b.value is None:
            continue
        if a.value == b.value:
            if a.stage in ("batch", "backward"):  # The pass that drew from it has ended with equal results.
                drawn = None
        elif a.stage != "rng":
            return drawn or TraceDifference((_LATE.get(a.kind, 0), position), rank, a, b)
        elif "rng" in (a.kind, b.kind) and not drawn:
            in_update = any(each.kind == "setting" for each, _ in pairs[:position])
            drawn = TraceDifference((_LATE["setting"] if in_update else 0, position), rank, a, b)
    return drawn if weights_differ else None


def _explained(
    found: TraceDifference, a: Trace, b: Trace, pairs: list[tuple[Event, Event]]
) -> TraceDifference:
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
        if key not in other and event.stage != "rng":
            return (_LATE.get(event.kind, 0), position - 1), event
    return None


def compare_traces(a: Sequence[Trace], b: Sequence[Trace], weights_differ: bool) -> TraceComparison:
    """Compare one step's traces, of which each log has one for each rank."""
    unequal, lone = list[TraceDifference](), list[TraceDifference]()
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
                str(each) for key, each in (ours | theirs).items() if (key in ours) != (key in theirs)
            ]
            if only := _first_lone(ours, theirs):
                lone.append(TraceDifference(only[0], rank, only[1], None))
            if only := _first_lone(theirs, ours):
                lone.append(TraceDifference(only[0], rank, None, only[1]))
    # An event that only one run has may explain a difference, but is none by itself.
    candidates = unequal + lone if unequal or weights_differ else []
    return TraceComparison(min(candidates, key=lambda each: each[:2], default=None), generators, unchecked)
