"""The one place that makes a verdict, for files, modules, engines and signatures alike.

A check lists the items of both sides in a `Ledger`, and its judges give them `Outcome`s. `conclude` then fails
unless each item has exactly one outcome, `allow` accepts each difference, and some value was compared. So a
case that every judge forgets is a failure, and not a pass.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from .._base.parsing import Globs, glob, strings
from .._base.text import nearest, quoted
from .._errors import FormatError
from .findings import CAUSE_NAMES, KINDS, Difference, Unchecked, by_kind, in_report_order
from .summary import Context, Summary

#: The one rule that accepts a new NaN or infinity.
NAN = "nan"
#: The caller asked for these, by giving an adapter or a GGUF file, so they need no `allow`.
_ASKED_FOR = ("merged", "converted")


class AllowRule(NamedTuple):
    #: A kind, a cause, or `NAN`.
    kind: str
    matches_name: Callable[[str], object]


class Allow(NamedTuple):
    """The `allow` option. Each rule accepts one kind of difference, and nothing that comes with it."""

    rules: tuple[AllowRule, ...] = ()

    @classmethod
    def parse(cls, allow: Globs) -> Allow:
        rules = []
        for rule in strings(allow, "allow"):
            kind, colon, pattern = rule.strip().partition(":")
            if kind not in (*KINDS, *CAUSE_NAMES, NAN):
                raise FormatError(
                    f"allow= (--allow): {quoted(kind)} is not a kind of finding."
                    f"{nearest(kind, (*KINDS, *CAUSE_NAMES, NAN))} The kinds are "
                    f"{', '.join(KINDS)}, and the causes {', '.join(CAUSE_NAMES)} and {NAN}."
                )
            if kind == "unchecked" and not pattern.strip("*?"):
                raise FormatError(
                    "allow= (--allow): what is unchecked can be allowed only by name, not all at once. Write "
                    "unchecked:NAME, where NAME is a name from the report or a glob such as 'lm_head.*'."
                )
            rules.append(AllowRule(kind, glob(pattern if colon else "*")))
        return cls(tuple(rules))

    def _has(self, kinds: tuple[str | None, ...], name: str) -> bool:
        return any(rule.kind in kinds and rule.matches_name(name) for rule in self.rules)

    def may_accept(self, difference: Difference) -> bool:
        """Whether the verdict on it depends on the NaN and infinities that it holds."""
        return self._has((difference.kind, difference.cause, NAN), difference.name)

    def decide(self, difference: Difference) -> Difference:
        if difference.cause in _ASKED_FOR:
            return difference._replace(is_accepted=True)
        if not self.rules:
            return difference
        flaw = difference.flaw
        needed = list(difference.comes_with)
        if difference.has_new_values if flaw is None else flaw.is_found:
            needed.append(NAN)
        is_only_flawed = flaw is not None and flaw.is_found and flaw.is_all
        own = difference.kind, difference.cause, NAN if is_only_flawed else None
        if not self._has(own, difference.name):
            return difference
        lacks = tuple(kind for kind in needed if not self._has((kind,), difference.name))
        return difference._replace(is_accepted=not lacks, lacks=lacks)


class Sort(enum.Enum):
    """What an item is. Two items of different sorts may have one name."""

    TENSOR = "tensor"
    BUFFER = "buffer"
    VALUE = "value"
    FILE = "file"


#: One item that stands for all tensors of a side, where a digest of them all settles it.
ALL_TENSORS = ("all tensors",)


class Outcome(NamedTuple):
    """A judge's word on some items. Those with no difference and no entry in `outside` are equal."""

    sort: Sort
    #: The items that it settles, on the expected and on the actual side.
    ours: Collection[str] = ()
    theirs: Collection[str] = ()
    #: What can't be proved is among these, with the kind `unchecked`.
    differences: Sequence[Difference] = ()
    outside: Sequence[Unchecked] = ()
    #: How many pairs it compared, and whether any of them has an element.
    compared: int = 0
    has_values: bool = False


class Ledger(NamedTuple):
    """Two sides' items, and the outcomes that they got."""

    #: For each sort, the expected and the actual side's names.
    items: Mapping[Sort, tuple[Collection[str], Collection[str]]]
    outcomes: Sequence[Outcome]
    #: The rank or the server that it is about, if the check has several.
    place: str = ""

    @property
    def differences(self) -> list[Difference]:
        return [difference for outcome in self.outcomes for difference in outcome.differences]

    @property
    def has_values(self) -> bool:
        return any(outcome.has_values for outcome in self.outcomes)


class Evidence(NamedTuple):
    """All that a check has found, before the verdict."""

    ledgers: Sequence[Ledger]
    context: Context


def _unjudged(ledger: Ledger) -> Iterator[Difference]:
    """The items that have no outcome. To have two, or an outcome for no item, is a bug in a judge."""
    waiting = {sort: (set(ours), set(theirs)) for sort, (ours, theirs) in ledger.items.items()}
    for outcome in ledger.outcomes:
        for names, settled in zip(waiting[outcome.sort], (outcome.ours, outcome.theirs), strict=True):
            count = len(names)
            names.difference_update(settled)
            if count - len(names) != len(settled):
                raise RuntimeError(f"rxhash judged one of {sorted(settled)[:8]} twice, or no side has it.")
    for sort, (ours, theirs) in waiting.items():
        for name in ours | theirs:
            yield Difference("unchecked", name, note=f"rxhash has no way to compare this {sort.value}")


def _compared_values(ledgers: Sequence[Ledger]) -> bool:
    """A check of nothing never passes, and neither does one in which some rank's tensors went uncompared."""
    for ledger in ledgers:
        if Sort.TENSOR in ledger.items and not ledger.has_values:
            return False
    return any(ledger.has_values for ledger in ledgers)


def conclude(evidence: Evidence, allow: Allow) -> Summary:
    differences: list[Difference] = []
    outside: list[Unchecked] = []
    compared = 0
    for ledger in evidence.ledgers:
        for difference in (*ledger.differences, *_unjudged(ledger)):
            if ledger.place:
                difference = difference._replace(place=f"{ledger.place} {difference.place}".rstrip())
            differences.append(allow.decide(difference))
        for outcome in ledger.outcomes:
            outside += outcome.outside
            compared += outcome.compared
    compared_values = _compared_values(evidence.ledgers)
    passes = compared_values and all(each.is_accepted for each in differences)
    listed = in_report_order(outside)
    return Summary(
        passes, by_kind(differences), compared, compared_values, listed, len(listed), evidence.context
    )
