"""Decides which family of names on one side became which family on the other.

The names decide first: families that resemble each other most are linked first, and a link pairs only
names with equal numbers. Equal content chooses among links that the names rate alike. So content can
confirm a renaming, but can never lead a tensor away from a name that fits it better.

If that leaves tensors unexplained, a second attempt also pairs names by the order of their numbers.
"""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import NamedTuple, TypeAlias, TypeVar

from .families import (
    Family,
    Numbers,
    aligned_numbers,
    are_opposed,
    is_new_numbering,
    pairs_in_order,
    shared_order,
    shared_words,
    unshared_words,
)

T = TypeVar("T")
Candidate: TypeAlias = tuple[Family, Family]
NamePair: TypeAlias = tuple[str, str]

# These limits keep the time linear in the number of names.
#: Up to this many pairs of families are all rated. Beyond it, likely pairs are looked up by their words.
MAX_CANDIDATES = 250_000
#: How many links without equal content are tried for one family, among those that the names rate alike.
MAX_RIVALS = 8
MAX_COMBINATIONS = 64
MAX_ENDING = 16
MAX_ROUNDS = 4


class FamilyLink(NamedTuple):
    """The claim that one family became another, with the pairs of names that follow from it."""

    ours: Family
    theirs: Family
    pairs: list[NamePair]


class ContentClues(NamedTuple):
    """What is known of the tensors' content."""

    #: For each name, a key that equal tensors share.
    our_keys: Mapping[str, Hashable]
    their_keys: Mapping[str, Hashable]
    #: The share of equal tensors in a list of pairs. It is told how many lists are waiting to be judged.
    equal_share: Callable[[list[NamePair], int], float]


class _Unpaired:
    """The names of one side that nothing has taken yet."""

    def __init__(self, families: list[Family], taken: set[str]) -> None:
        self.family_of = {name: family for family in families for name in family.names if name not in taken}
        self.counts = Counter(self.family_of.values())
        self._tables: dict[tuple[Family, tuple[int, ...]], dict[Numbers, dict[Numbers, str]]] = {}

    def take(self, names: Iterable[str]) -> None:
        for name in names:
            if family := self.family_of.pop(name, None):
                self.counts[family] -= 1

    def table(self, family: Family, places: tuple[int, ...]) -> dict[Numbers, dict[Numbers, str]]:
        """A family's names, by their numbers outside `places` and then by those in `places`."""
        if (family, places) not in self._tables:
            table = self._tables[family, places] = {}
            is_plain = places == tuple(range(len(family.labels)))
            for name, numbers in family.names.items():
                if name in self.family_of:
                    rest = () if is_plain else _without(numbers, places)
                    table.setdefault(rest, {})[
                        numbers if is_plain else tuple(numbers[at] for at in places)
                    ] = name
        return self._tables[family, places]

    def by_content(self, keys: Mapping[str, Hashable]) -> dict[Hashable, list[str]]:
        return _grouped((name for name in self.family_of if name in keys), keys.__getitem__)


def _without(numbers: Numbers, places: tuple[int, ...]) -> Numbers:
    return tuple(number for at, number in enumerate(numbers) if at not in places)


def _grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> dict[Hashable, list[T]]:
    groups: dict[Hashable, list[T]] = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def _best_first(items: Iterable[T], rate: Callable[[T], tuple[int, ...]]) -> Iterator[list[T]]:
    groups = _grouped(items, rate).values()
    return iter(sorted(groups, key=lambda group: rate(group[0]), reverse=True))


def _combined(first: list[T], second: list[T]) -> Iterable[tuple[T, T]]:
    """Every pair if they are few, and otherwise enough pairs to use every item."""
    if len(first) * len(second) <= MAX_COMBINATIONS:
        return itertools.product(first, second)
    cycled = zip(itertools.cycle(first), itertools.cycle(second))
    return itertools.islice(cycled, max(len(first), len(second)))


def _lookalikes(ours: list[Family], theirs: list[Family], common: set[str]) -> Iterator[Candidate]:
    """Families that have the same `common` words, or else the longest run of them at the end."""
    words = {family: tuple(word for word in family.order if word in common) for family in ours + theirs}
    longest = min(max(map(len, words.values())), MAX_ENDING)
    for size in (None, *range(longest, 0, -1)):
        keys = {f: words[f][-size:] if size else f.meanings & common for f in ours + theirs}
        first, second = _grouped(ours, keys.__getitem__), _grouped(theirs, keys.__getitem__)
        for each in first:
            if each in second:
                yield from _combined(first[each], second[each])
        ours = [family for each in first if each not in second for family in first[each]]
        theirs = [family for each in second if each not in first for family in second[each]]


class _Round:
    """One pass over the candidates, from the most alike to the least."""

    def __init__(self, ours: _Unpaired, theirs: _Unpaired, evidence: ContentClues, renumbers: bool) -> None:
        self._renumbers = renumbers
        self._ours, self._theirs, self._evidence = ours, theirs, evidence
        self.confirmed: list[FamilyLink] = []
        self.guessed: list[FamilyLink] = []
        #: The candidates that may hold equal content, each with any names that are known to.
        self._hints: dict[Candidate, list[NamePair]] = defaultdict(list)
        for alike in _best_first(self._candidates(), lambda each: shared_words(*each)):
            for equals in _best_first(filter(self._is_open, alike), lambda each: shared_order(*each)):
                candidates = [each for each in equals if self._is_open(each) and not are_opposed(*each)]
                self._confirm([each for each in candidates if each in self._hints])
                self._guess(list(filter(self._is_open, candidates)))

    def _is_open(self, candidate: Candidate) -> bool:
        return bool(self._ours.counts[candidate[0]] and self._theirs.counts[candidate[1]])

    def _candidates(self) -> Iterable[Candidate]:
        ours, theirs = list(self._ours.counts), list(self._theirs.counts)
        rates_all = len(ours) * len(theirs) <= MAX_CANDIDATES
        our_family, their_family = self._ours.family_of, self._theirs.family_of
        holders = self._theirs.by_content(self._evidence.their_keys)
        repeats: set[tuple[frozenset[Family], frozenset[Family]]] = set()
        for key, names in self._ours.by_content(self._evidence.our_keys).items():
            others = holders.get(key, [])
            for name, other in zip(names, others, strict=False):
                self._hints[our_family[name], their_family[other]].append((name, other))
            if rates_all and len(names) * len(others) > 1:
                repeats.add(
                    (frozenset(our_family[n] for n in names), frozenset(their_family[n] for n in others))
                )
        for first, second in repeats:
            for candidate in itertools.product(first, second):
                self._hints.setdefault(candidate, [])
        if rates_all:
            return itertools.product(ours, theirs)
        common = {word for family in ours for word in family.meanings}
        common &= {word for family in theirs for word in family.meanings}
        lookalikes = list(_lookalikes(ours, theirs, common))
        for candidate in lookalikes:
            self._hints.setdefault(candidate, [])
        # A family that trades one common word for another may have a rival that the look-up misses.
        # It waits for a round in which few enough families are left to rate them all.
        for first_family, second_family in list(self._hints):
            our_words, their_words = first_family.meanings & common, second_family.meanings & common
            if not (our_words <= their_words or their_words <= our_words):
                del self._hints[first_family, second_family]
        return dict.fromkeys([*self._hints, *lookalikes])

    def _links(self, ours: Family, theirs: Family) -> Iterator[FamilyLink]:
        """One link, or one for each value of the numbers that only one family has, as in `ln_1` and `ln_2`."""
        our_places, their_places = aligned_numbers(ours, theirs)
        first, second = self._ours.table(ours, our_places), self._theirs.table(theirs, their_places)
        choices: Iterable[tuple[Numbers, Numbers]]
        if len(first) * len(second) > MAX_COMBINATIONS and (hints := self._hints.get((ours, theirs))):
            choices = dict.fromkeys(
                (_without(ours.names[name], our_places), _without(theirs.names[other], their_places))
                for name, other in hints
            )
        else:
            choices = _combined(list(first), list(second))
        for our_rest, their_rest in choices:
            names, others = first.get(our_rest, {}), second.get(their_rest, {})
            shorter = min(names, others, key=len)
            pairs = [(names[each], others[each]) for each in shorter if each in names and each in others]
            if pairs := self._still_free(pairs):
                yield FamilyLink(ours, theirs, pairs)

    def _renumbered(self, ours: Family, theirs: Family) -> Iterator[FamilyLink]:
        if self._renumbers:
            pairs = pairs_in_order(ours, theirs, self._evidence.our_keys, self._evidence.their_keys)
            if pairs and pairs == self._still_free(pairs):
                yield FamilyLink(ours, theirs, pairs)

    def _still_free(self, pairs: list[NamePair]) -> list[NamePair]:
        return [
            (name, other)
            for name, other in pairs
            if name in self._ours.family_of and other in self._theirs.family_of
        ]

    def _take(self, pairs: list[NamePair]) -> None:
        self._ours.take(name for name, _ in pairs)
        self._theirs.take(other for _, other in pairs)

    def _confirm(self, candidates: list[Candidate]) -> None:
        """Accept the links that equal content supports. Each takes all its names, equal or not."""
        supported = []
        for candidate in candidates:
            if not self._is_open(candidate):
                continue
            for link in itertools.chain(self._links(*candidate), self._renumbered(*candidate)):
                share = self._evidence.equal_share(link.pairs, len(candidates))
                if share == 1 and len(link.pairs) == len(link.ours.names) == len(link.theirs.names):
                    self._accept(link)  # No other link could do better for these two families.
                elif share:
                    spare_numbers = abs(len(link.ours.labels) - len(link.theirs.labels))
                    supported.append(((spare_numbers, -share * len(link.pairs), -share), link))
        for _, link in sorted(supported, key=lambda each: each[0]):
            self._accept(link)

    def _accept(self, link: FamilyLink) -> None:
        if pairs := self._still_free(link.pairs):
            self._take(pairs)
            self.confirmed.append(link._replace(pairs=pairs))

    def _guess(self, candidates: list[Candidate]) -> None:
        """Keep these names from links that fit them less well, and note the pairs that have no rival."""
        tried: Counter[Family] = Counter()
        for closest in _best_first(candidates, lambda each: (-len(unshared_words(*each)),)):
            links: list[FamilyLink] = []
            for ours, theirs in filter(self._is_open, closest):
                if min(tried[ours], tried[theirs]) < MAX_RIVALS:
                    tried.update((ours, theirs))
                    links += self._links(ours, theirs)
            names = Counter(name for link in links for name, _ in link.pairs)
            others = Counter(other for link in links for _, other in link.pairs)
            for link in links:
                self._take(link.pairs)
                if pairs := [
                    (name, other) for name, other in link.pairs if names[name] == others[other] == 1
                ]:
                    self.guessed.append(link._replace(pairs=pairs))


class Links(NamedTuple):
    #: Equal content supports these.
    confirmed: list[FamilyLink]
    #: Only the names suggest these.
    guessed: list[FamilyLink]


def _attempt(ours: list[Family], theirs: list[Family], evidence: ContentClues, renumbers: bool) -> Links:
    confirmed: list[FamilyLink] = []
    for _ in range(MAX_ROUNDS):
        names = {name for link in confirmed for name, _ in link.pairs}
        others = {other for link in confirmed for _, other in link.pairs}
        found = _Round(_Unpaired(ours, names), _Unpaired(theirs, others), evidence, renumbers)
        confirmed += found.confirmed
        if not found.confirmed:
            break
    return Links(confirmed, found.guessed)


def find_links(ours: list[Family], theirs: list[Family], evidence: ContentClues) -> Links:
    """The links that equal content confirms, and those that only the names suggest."""

    def equal_pairs(links: list[FamilyLink]) -> float:
        return sum(evidence.equal_share(link.pairs, len(links)) * len(link.pairs) for link in links)

    plain = _attempt(ours, theirs, evidence, renumbers=False)
    our_labels, their_labels = ({tuple(f.labels) for f in side if f.labels} for side in (ours, theirs))
    if not (our_labels and their_labels) or len(our_labels | their_labels) == 1:
        return plain
    explained = equal_pairs(plain.confirmed)
    if explained == min(sum(len(family.names) for family in side) for side in (ours, theirs)):
        return plain
    renumbered = _attempt(ours, theirs, evidence, renumbers=True)
    return (
        renumbered
        if is_new_numbering(renumbered.confirmed) and equal_pairs(renumbered.confirmed) > explained
        else plain
    )
