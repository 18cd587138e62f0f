"""Pairs the tensors of two sides: by equal names, and then by what the remaining names say."""

from __future__ import annotations

import difflib
import itertools
import math
from collections import Counter
from collections.abc import Hashable, Mapping
from functools import cached_property
from typing import NamedTuple

from ..._base.text import quoted
from ..sides import Side, are_equal, layout_of
from .families import families, only_wraps, unshared_words
from .links import ContentClues, FamilyLink, NamePair, find_links

# Renaming rules: edits of whole dotted components that turn one side's names into the other's.

# A name is matched between two marks, so that an edit can hold on to its start or its end.
_START, _END = "\x02", "\x03"
_MAX_COMPONENTS = 40
# Rules are limited in number, which keeps the time linear.
_MAX_RULES = 48
_MAX_ATTEMPTS = 1000


class Rule(NamedTuple):
    edits: tuple[tuple[str, str], ...]

    def apply(self, name: str) -> str | None:
        text = f".{_START}.{name}.{_END}."
        for old, new in self.edits:
            if old not in text:
                return None
            text = text.replace(old, new, 1)
        return text[3:-3]

    def beyond(self, other: Rule) -> Rule | None:
        """What this rule does in addition, if it does all that `other` does and more."""
        rest = tuple(edit for edit in self.edits if edit not in other.edits)
        return Rule(rest) if set(other.edits) < set(self.edits) else None

    @property
    def only_adds_base_layer(self) -> bool:
        """Whether it only adds or drops the component under which PEFT keeps a wrapped weight."""
        return all(set(old.split(".")) ^ set(new.split(".")) == {"base_layer"} for old, new in self.edits)

    def __str__(self) -> str:
        def describe(old: str, new: str) -> str:
            if old.startswith(f".{_START}.") and not old.endswith(f"{_END}."):
                old, new, where = old[3:], new[3:], "the prefix "
            elif old.endswith(f".{_END}."):
                old, new, where = (
                    *(each[:-3].removeprefix(f".{_START}.") for each in (old, new)),
                    "the ending ",
                )
            else:
                where = ""
            if old and new:
                return f"{where}{quoted(old)} becomes {quoted(new)}"
            return f"{where}{quoted(old)} is dropped" if old else f"{where}{quoted(new)} is added"

        return ", and ".join(describe(*edit) for edit in self.edits)


def _edit(old: list[str], new: list[str], i: int, j: int, k: int, m: int) -> tuple[str, str]:
    """The edit that replaces `old[i:j]` with `new[k:m]`."""
    # An insertion holds on to a neighbour, but not to a layer's number.
    before = i == 1 or (i == j < len(old) - 1 and old[j].isdigit())
    after = j == len(old) - 1 or (i == j and not before)
    return f".{'.'.join(old[i - before : j + after])}.", f".{'.'.join(new[k - before : m + after])}."


def between(name: str, other: str) -> Rule | None:
    """The rule that turns `name` into `other`, if they have a component in common."""
    old, new = ([_START, *each.split("."), _END] for each in (name, other))
    if max(len(old), len(new)) > _MAX_COMPONENTS or len(set(old) & set(new)) < 3:
        return None
    opcodes = difflib.SequenceMatcher(None, old, new, autojunk=False).get_opcodes()
    spans: list[tuple[int, int, int, int]] = []
    for tag, i, j, k, m in opcodes:
        if tag == "equal":
            continue
        if spans:
            # A component that leaves one place and turns up at the next has moved, which is one edit.
            first, last, other_first, other_last = spans[-1]
            if set(old[first:last]) & set(new[k:m]) or set(new[other_first:other_last]) & set(old[i:j]):
                i, _, k, _ = spans.pop()
        spans.append((i, j, k, m))
    rule = Rule(tuple(_edit(old, new, *span) for span in spans))
    return rule if spans and rule.apply(name) == other else None


class _RuleBook:
    """Describes pairs of names by as few rules as it can."""

    def __init__(self) -> None:
        self._rules: list[Rule] = []
        self._attempts = 0

    def rule_for(self, name: str, other: str) -> Rule | None:
        rule = next((rule for rule in self._rules if rule.apply(name) == other), None)
        if rule is None and len(self._rules) < _MAX_RULES and self._attempts < _MAX_ATTEMPTS:
            self._attempts += 1
            if rule := between(name, other):
                self._rules.append(rule)
        return rule


# Between a `strict` manifest and tensors, each test of equality hashes a tensor again. So a link is
# judged by a sample, within these limits for one link and for all links that compete.
SAMPLE_BYTES = 16 << 20
MAX_PROBES = 20_000


class Pair(NamedTuple):
    """An expected tensor's name, the actual side's name for it, and the rule that renames it, if any."""

    name: str
    other: str
    rule: Rule | None = None


def _unsettled(side: Side, other: Side, tied: set[str]) -> dict[str, str]:
    """The names that need a look, each with the name that its tensor is listed under."""
    table = side.manifest._table
    listed = {*table.unlike(other.manifest._table), *filter(table.__contains__, tied)}
    return {name: name for name in sorted(listed)} | side.manifest.aliases


class Pairing:
    """`find` pairs two sides, and leaves the result in `pairs`, `repeats`, `rules`, `missing` and `unexpected`."""

    def __init__(self, expected: Side, actual: Side) -> None:
        self.expected = expected
        self.actual = actual
        #: The untied tensors that both sides have under one name with one content. The core has paired them.
        self.same: list[str] = []
        self.other_pairs: list[Pair] = []
        #: Further names of tied tensors, which need no comparison of their own.
        self.repeats: list[Pair] = []
        self.rules: list[Rule] = []
        self.missing: list[str] = []
        self.unexpected: list[str] = []

    @cached_property
    def pairs(self) -> list[Pair]:
        return [*map(Pair, self.same, self.same), *self.other_pairs]

    def find(self) -> None:
        expected = self.expected
        actual = self.actual
        # Tied names stand for one tensor, which is accounted for once any of them is paired.
        tied = {name for side in (expected, actual) for tie in side.manifest.aliases.items() for name in tie}
        self._ours, self._theirs = _unsettled(expected, actual, tied), _unsettled(actual, expected, tied)
        self.same = list(itertools.filterfalse(self._ours.__contains__, expected.listed))
        our_rest, their_rest = (
            [name for name, listed in names.items() if name == listed] for names in (self._ours, self._theirs)
        )
        self._our_done: set[str] = set()
        self._their_done: set[str] = set()
        self._joined: set[tuple[str, str]] = set()
        # Strict digests cover the name, so without bytes only tensors listed under one name compare.
        strict = expected.manifest.scheme == "strict"
        crosses_names = not strict or bool(expected.data or actual.data)
        shared = [name for name in self._ours if name in self._theirs]
        for name in shared:
            if crosses_names or self._ours[name] == self._theirs[name]:
                self._add(name, name)
        for name in shared:
            if self._ours.get(name) in self._our_done and self._theirs[name] in self._their_done:
                self._add(name, name)  # Each side ties this name to another tensor.
        if self._ours and self._theirs and crosses_names:
            self._knows_contents = not strict or bool(expected.data and actual.data)
            self._our_keys = self._keys(expected, list(self._ours))
            self._their_keys = self._keys(actual, list(self._theirs))
            self._pair_renamed()
        our_ties, their_ties = self._unmatched_ties()
        self.missing = [name for name in our_rest if name not in self._our_done] + our_ties
        self.unexpected = [name for name in their_rest if name not in self._their_done] + their_ties

    def _add(self, name: str, other: str, rule: Rule | None = None) -> None:
        ours, theirs = self._ours.pop(name), self._theirs.pop(other)
        is_needless = (ours, theirs) in self._joined or (
            name != other
            and ours in self._our_done
            and theirs in self._their_done
            and are_equal(self.expected, name, self.actual, other)
        )
        if is_needless:
            self.repeats.append(Pair(name, other, rule))
        else:
            self._joined.add((ours, theirs))
            self.other_pairs.append(Pair(name, other, rule))
        self._our_done.add(ours)
        self._their_done.add(theirs)

    def _unmatched_ties(self) -> tuple[list[str], list[str]]:
        """Spare names of paired tensors, if both sides have some and tie them to different tensors.

        A spare name on one side alone may be no difference, since checkpoints leave tied names out.
        """
        ours = {name: listed for name, listed in self._ours.items() if listed in self._our_done}
        theirs = {name: listed for name, listed in self._theirs.items() if listed in self._their_done}
        our_tied, their_tied = set(ours.values()), set(theirs.values())
        agreed = [pair for pair in self._joined if pair[0] in our_tied and pair[1] in their_tied]
        our_tied -= {listed for listed, _ in agreed}
        their_tied -= {listed for _, listed in agreed}
        if not (our_tied and their_tied):
            return [], []
        return [n for n in ours if ours[n] in our_tied], [n for n in theirs if theirs[n] in their_tied]

    def _keys(self, side: Side, names: list[str]) -> Mapping[str, Hashable]:
        """For each name, a key that equal tensors share: the content if it is known, or else the layout."""
        return (
            side.contents(names)
            if self._knows_contents
            else {name: layout_of(side.entry(name)) for name in names}
        )

    def _equal_share(self, pairs: list[NamePair], waiting: int) -> float:
        ours, theirs = self._our_keys, self._their_keys
        alike = [(name, other) for name, other in pairs if name in ours and ours[name] == theirs.get(other)]
        if self._knows_contents or not alike:
            return len(alike) / len(pairs)
        size = self.expected.entry(alike[0][0]).nbytes
        most = max(min(SAMPLE_BYTES // (size + 1), MAX_PROBES // waiting), 2)
        sample = alike[:: math.ceil(len(alike) / most)]
        equal = sum(bool(are_equal(self.expected, name, self.actual, other)) for name, other in sample)
        return equal * len(alike) / (len(sample) * len(pairs))

    def _pair_renamed(self) -> None:
        evidence = ContentClues(self._our_keys, self._their_keys, self._equal_share)
        confirmed, guessed = find_links(*families(self._ours, self._theirs), evidence)
        book = _RuleBook()
        # The largest links come first, so that the book's limited room goes to their rules.
        certain, uncertain = (
            [(link, book.rule_for(*link.pairs[0])) for link in sorted(links, key=lambda k: -len(k.pairs))]
            for links in (confirmed, guessed)
        )
        pairs = [
            Pair(name, other, rule if rule and rule.apply(name) == other else None)
            for link, rule in certain + self._credible(uncertain, {rule for _, rule in certain if rule})
            for name, other in link.pairs
        ]
        self.rules = list(dict.fromkeys(pair.rule for pair in pairs if pair.rule))
        # A tied tensor is reported under the name that it is listed by.
        for pair in sorted(pairs, key=lambda pair: pair.name in self.expected.manifest.aliases):
            self._add(*pair)

    def _credible(
        self, guessed: list[tuple[FamilyLink, Rule | None]], known: set[Rule]
    ) -> list[tuple[FamilyLink, Rule | None]]:
        """The links that are worth reporting as pairs, though no equal content supports them."""
        fits = [
            sum(
                sorted(self.expected.entry(name).shape) == sorted(self.actual.entry(other).shape)
                for name, other in link.pairs
            )
            for link, _ in guessed
        ]
        by_rule: Counter[Rule | None] = Counter()
        for (_, rule), fitting in zip(guessed, fits, strict=True):
            by_rule[rule] += fitting
        smaller = min(len(side.listed) for side in (self.expected, self.actual))
        fits_most = sum(fits) > smaller / 2
        our_contents, their_contents = set(self._our_keys.values()), set(self._their_keys.values())

        def is_credible(link: FamilyLink, rule: Rule | None, fitting: int) -> bool:
            if rule in known or not unshared_words(link.ours, link.theirs):
                return True
            if not fitting or not link.ours.meanings & link.theirs.meanings:
                return False
            additions = [rest for each in known if rule and (rest := rule.beyond(each))]
            is_shuffled = self._knows_contents and any(
                self._our_keys.get(name) in their_contents and self._their_keys.get(other) in our_contents
                for name, other in link.pairs
            )
            return (
                is_shuffled
                or only_wraps(link.ours, link.theirs)
                or any(rest.only_adds_base_layer for rest in additions)
                or ((fits_most or bool(additions)) and (by_rule[rule] if rule else fitting) > 1)
            )

        return [each for each, fitting in zip(guessed, fits, strict=True) if is_credible(*each, fitting)]
