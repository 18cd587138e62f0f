"""Tells a new way of counting, such as `fc1`, `fc2` for a Sequential's `0`, `2`, from layers that moved."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field

from .families import Family, aligned_numbers, as_integer, only_wraps

#: A family is searched for inside one that is at most this many times as large, to keep the time linear.
MAX_SIZE_RATIO = 64


def pairs_in_order(
    ours: Family, theirs: Family, our_keys: Mapping[str, Hashable], their_keys: Mapping[str, Hashable]
) -> list[tuple[str, str]]:
    """The first name with the first, and so on, if the two families may count differently.

    A Sequential's one family may have become several, such as `conv*` and `bn*`. So a smaller family
    pairs if the larger holds all its tensors in the same order.
    """
    if not (ours.labels and theirs.labels) or ours.labels == theirs.labels or only_wraps(ours, theirs):
        return []
    if len(ours.names) == len(theirs.names):
        return list(zip(ours.in_order, theirs.in_order, strict=True))
    if len(ours.names) > len(theirs.names):
        return [(name, other) for other, name in pairs_in_order(theirs, ours, their_keys, our_keys)]
    if len(ours.labels) != len(theirs.labels) or len(theirs.names) > MAX_SIZE_RATIO * len(ours.names):
        return []
    pairs, others = [], iter(theirs.in_order)
    for name in ours.in_order:
        other = next((each for each in others if their_keys.get(each) == our_keys.get(name)), None)
        if other is None:
            return []
        pairs.append((name, other))
    return pairs


@dataclass
class _Numbering:
    """One number, such as the layer's, in all the names that have it and on both sides."""

    has_new_word: bool
    is_list_index: bool
    changes: set[tuple[int, int]] = field(default_factory=set)
    our_values: set[str] = field(default_factory=set)
    their_values: set[str] = field(default_factory=set)

    def keeps_its_layers(self) -> bool:
        """Whether the number is unchanged or only counted another way, so that no layer has moved."""
        offsets = {new - old for old, new in self.changes}
        if offsets == {0}:
            return True
        keeps_order = all(a < c and b < d for (a, b), (c, d) in itertools.pairwise(sorted(self.changes)))
        if not (self.has_new_word and keeps_order):
            return False
        if len(offsets) > 1:
            return True
        # All numbers moved alike, which is a shift unless one side counts from 1. No list does that.
        start = max(min(map(as_integer, values)) for values in (self.our_values, self.their_values))
        return offsets <= {-1, 1} and start <= 1 and not self.is_list_index


def is_new_numbering(links: Iterable[tuple[Family, Family, list[tuple[str, str]]]]) -> bool:
    """Whether every number that changes stands after a new word, keeps its order, and changes alike in all."""
    numberings: dict[tuple[Hashable, Hashable], _Numbering] = {}
    for ours, theirs, pairs in links:
        our_places, their_places = aligned_numbers(ours, theirs)
        # One number may become two, as when layers are grouped into stages. Then only their order tells.
        is_regrouped = len(ours.names) == len(theirs.names) and any(
            len(column) > 1
            for family, places in ((ours, our_places), (theirs, their_places))
            for at, column in enumerate(family.columns)
            if at not in places
        )
        for i, j in zip(our_places, their_places, strict=True):
            has_new_word = ours.labels[i] != theirs.labels[j]
            if is_regrouped and has_new_word and len(ours.columns[i]) != len(theirs.columns[j]):
                continue
            numbering = numberings.setdefault(
                (ours.text_before(i), theirs.text_before(j)),
                _Numbering(has_new_word, ours.is_list_index(i) and theirs.is_list_index(j)),
            )
            numbering.our_values |= ours.columns[i]
            numbering.their_values |= theirs.columns[j]
            numbering.changes |= {
                (as_integer(ours.names[name][i]), as_integer(theirs.names[other][j])) for name, other in pairs
            }
    return all(numbering.keeps_its_layers() for numbering in numberings.values())
