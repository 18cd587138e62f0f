"""What a traced step consists of, and the JSON in which a log keeps it."""

from __future__ import annotations

from typing import Any, NamedTuple

from .._base.parsing import JsonObject, is_count
from .._base.text import shortened
from .._errors import FormatError

#: Each kind of event, with the stage that it belongs to and the words for it.
KINDS = {
    "batch": ("batch", "the batch"),
    # Only a generator that was drawn from can explain a difference.
    "rng": ("rng", "the state of the {} random number generator"),
    "idle rng": ("rng", "the state of the {} random number generator"),
    "input": ("forward", "the input of {}"),
    "output": ("forward", "the output of {}"),
    "output gradient": ("backward", "the gradient of the output of {}"),
    "passed gradient": ("backward", "the gradient that the backward pass of {} gives"),
    "gradient": ("backward", "the gradient of {}"),
    "final gradient": ("backward", "the gradient of {} as the optimizer got it"),
    "setting": ("optimizer", "the optimizer's {}"),
    "other setting": ("optimizer", "another optimizer's {}"),
    "state": ("optimizer", "the optimizer's state for {}"),
}


class Event(NamedTuple):
    kind: str
    #: The module, parameter, argument, generator or setting. The model itself has the empty name.
    name: str
    #: Which of its values this is, if it has several.
    part: str
    #: A short digest, or the text of a plain value. None if it could not be read.
    value: str | None

    @property
    def stage(self) -> str:
        return KINDS[self.kind][0]

    def __str__(self) -> str:
        words = KINDS[self.kind][1].format(shortened(self.name) or "the model")
        part = self.name if self.kind == "batch" else self.part
        return f"{words} ({shortened(part)})" if part else words


class Trace(NamedTuple):
    """One rank's step, in the order of execution."""

    events: list[Event]
    #: What the tracer knows that it could not see.
    unseen: list[str]
    #: The positions of the events that hold a NaN.
    nan: list[int]
    #: The positions of the generators that were drawn from outside the model, since their last event.
    drawn_outside: list[int]


def to_json(trace: Trace) -> JsonObject:
    """Most names occur in several events, so the events refer to a table of them."""
    names, kinds = dict[str, int](), dict[tuple[str, str], int]()
    events = [
        [kinds.setdefault((kind, part), len(kinds)), names.setdefault(name, len(names)), value]
        for kind, name, part, value in trace.events
    ]
    return {"kinds": list(kinds), "names": list(names), "events": events} | {
        "unseen": trace.unseen,
        "nan": trace.nan,
        "drawn_outside": trace.drawn_outside,
    }


def is_texts(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(each, str) for each in value)


def _is_index(value: object, items: list[Any]) -> bool:
    return is_count(value) and value < len(items)


def _are_indices(values: object, items: list[Any]) -> bool:
    return isinstance(values, list) and all(_is_index(each, items) for each in values)


def _is_valid(data: Any) -> bool:
    match data:
        case {"kinds": list(kinds), "names": names, "events": list(events), "unseen": unseen, "nan": nan}:
            return (
                is_texts(names)
                and is_texts(unseen)
                and _are_indices(nan, events)
                and _are_indices(data.get("drawn_outside"), events)
                and all(is_texts(each) and len(each) == 2 and each[0] in KINDS for each in kinds)
                and all(
                    isinstance(each, list)
                    and len(each) == 3
                    and _is_index(each[0], kinds)
                    and _is_index(each[1], names)
                    and isinstance(each[2], str | None)
                    for each in events
                )
            )
    return False


def from_json(ranks: Any, label: str) -> list[Trace]:
    if not isinstance(ranks, list) or not all(map(_is_valid, ranks)):
        raise FormatError(f"{label}: the trace is damaged. Restore the log, or delete that line.")
    return [
        Trace(
            [
                Event(data["kinds"][kind][0], data["names"][name], data["kinds"][kind][1], value)
                for kind, name, value in data["events"]
            ],
            data["unseen"],
            data["nan"],
            data["drawn_outside"],
        )
        for data in ranks
    ]
