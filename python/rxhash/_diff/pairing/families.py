"""Groups tensor names into families, and rates how alike two families are.

A family is the names that differ only in their numbers, such as `layers.*.mlp.up_proj.weight`. Its words
say what the tensors are, and the numbers say which layer or expert each belongs to.
"""

from __future__ import annotations

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeAlias

Numbers: TypeAlias = tuple[str, ...]

_DIGITS = re.compile(r"([0-9]+)")
# Two compounds count as one word each, since `post_attention_layernorm` is no part of the attention,
# and PEFT's `base_layer` is no layer.
_WORD = re.compile(r"post_attention|base_layer|[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[0-9]+|[^\W\d_]+")
_SYNONYMS = (
    "weight kernel gamma scale",
    "bias beta",
    "q query wq",
    "k key wk",
    "v value wv",
    "o out output wo",
    "attn attention",
    "mlp ffn",
    "norm ln layernorm rmsnorm",
    "vision visual image",
    "text language",
    "encoder enc",
    "decoder dec",
)
_MEANING = {word: line.split()[0] for line in _SYNONYMS for word in line.split()}
#: No renaming turns one word of such a set into another.
_OPPOSITES = ({"weight", "bias"}, {"q", "k", "v"}, {"gate", "up", "down"}, {"vision", "text"})


def _with_repeats_marked(words: Iterable[str]) -> list[str]:
    """The words with each repeat marked, so that sets of them count repeats."""
    seen: dict[str, str] = {}
    marked = []
    for word in words:
        seen[word] = f"{seen[word]}'" if word in seen else word
        marked.append(seen[word])
    return marked


def _as_integer(number: str) -> int:
    """A number's value. `int` refuses thousands of digits, so those read as the bytes of their text."""
    return int(number or "0") if len(number) < 100 else int.from_bytes(number.encode())


class Family:
    def __init__(self, text: tuple[str, ...], digits: dict[str, list[str]]) -> None:
        """`text` is what stands between the numbers, and `digits` has the numbers of each name."""
        self._text, self._digits = text, digits
        self._labels = [(_WORD.findall(piece) or [""])[-1].lower() for piece in text[:-1]]

    def _stands_alone(self, at: int, separators: str) -> bool:
        return self._text[at][-1:] in separators and self._text[at + 1][:1] in separators

    def numbers_in_words(self) -> set[tuple[str, str]]:
        """Numbers such as that of `fc1`, each with the word before it."""
        places = [at for at in range(len(self._labels)) if not self._stands_alone(at, "./_")]
        return {(self._labels[at], digits[at]) for at in places for digits in self._digits.values()}

    def read(self, counting: set[str]) -> None:
        """Split the names into words and numbers. A number in a word counts only after one of `counting`."""
        places = [
            at for at, label in enumerate(self._labels) if label in counting or self._stands_alone(at, "./_")
        ]
        self._places = places
        #: The word before each number.
        self.labels = [self._labels[at] for at in places]
        self.names: dict[str, Numbers] = {
            name: tuple([digits[at].lstrip("0") for at in places]) for name, digits in self._digits.items()
        }
        fillers = [*next(iter(self._digits.values())), ""]
        for at in places:
            fillers[at] = "*"
        pattern = "".join(piece + filler for piece, filler in zip(self._text, fillers, strict=True))
        words = [word.lower() for word in _WORD.findall(pattern)]
        self.words = frozenset(_with_repeats_marked(words))
        self.order = _with_repeats_marked(_MEANING.get(word, word) for word in words)
        # How deep a name lies in lists of modules tells a layer's norm from the final norm.
        depth = max(sum(self._stands_alone(at, "./") for at in places), bool(places))
        self.meanings = frozenset(self.order + _with_repeats_marked("*" * depth))
        self.path = f".{pattern}.".replace(".base_layer.", ".")

    def text_before(self, number: int) -> tuple[str, ...]:
        return self._text[: self._places[number] + 1]

    def is_list_index(self, number: int) -> bool:
        return self._stands_alone(self._places[number], "./")

    @cached_property
    def in_order(self) -> list[str]:
        return sorted(self.names, key=lambda name: [_as_integer(number) for number in self.names[name]])

    @cached_property
    def columns(self) -> list[frozenset[str]]:
        """The values that each of its numbers takes."""
        return [frozenset(column) for column in zip(*self.names.values(), strict=True)]


def families(ours: Iterable[str], theirs: Iterable[str]) -> tuple[list[Family], list[Family]]:
    sides: list[list[Family]] = []
    counting: set[str] = set()
    for names in (ours, theirs):
        by_text: dict[tuple[str, ...], dict[str, list[str]]] = defaultdict(dict)
        for name in names:
            parts = _DIGITS.split(name)
            by_text[tuple(parts[::2])][name] = parts[1::2]
        sides.append([Family(*each) for each in by_text.items()])
        # `fc1` beside `fc2` counts something, while the 2 of `gpt2` is only spelling.
        found = {each for family in sides[-1] for each in family.numbers_in_words()}
        counting |= {label for label, count in Counter(label for label, _ in found).items() if count > 1}
    for family in sides[0] + sides[1]:
        family.read(counting)
    return sides[0], sides[1]


def shared_words(ours: Family, theirs: Family) -> tuple[int, int]:
    """How many words two families share: by meaning, and to the letter."""
    return len(ours.meanings & theirs.meanings), len(ours.words & theirs.words)


def shared_order(ours: Family, theirs: Family) -> tuple[bool, bool]:
    """Whether the shared words are in one order, and whether one name stands whole inside the other."""
    first, second = (
        [word for word in own.order if word in other.meanings]
        for own, other in ((ours, theirs), (theirs, ours))
    )
    return first == second, ours.path in theirs.path or theirs.path in ours.path


def unshared_words(ours: Family, theirs: Family) -> frozenset[str]:
    return (ours.meanings ^ theirs.meanings) - {"base_layer"}


def are_opposed(ours: Family, theirs: Family) -> bool:
    lost, gained = ours.meanings - theirs.meanings, theirs.meanings - ours.meanings
    return any(lost & words and gained & words for words in _OPPOSITES)


def only_wraps(ours: Family, theirs: Family) -> bool:
    """Whether one has all components of the other. An adapter's factor does not wrap the weight beside it."""
    first, second = (set(_with_repeats_marked(family.path.split("."))) for family in (ours, theirs))
    return (
        (first <= second or second <= first)
        and len(ours.labels) == len(theirs.labels)
        and "lora" not in unshared_words(ours, theirs)
    )


def aligned_numbers(ours: Family, theirs: Family) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The places of the numbers that must be equal. Only the family with more numbers has some left over.

    Numbers correspond if they follow the same word, or else if they take the same values. The rest
    correspond in their order, first those that follow any word.
    """
    left, right = list(range(len(ours.labels))), list(range(len(theirs.labels)))
    if ours.labels == theirs.labels:
        return tuple(left), tuple(right)
    found: list[tuple[int, int]] = []
    labels = {label for label in ours.labels if ours.labels.count(label) == theirs.labels.count(label)} - {""}
    tests: tuple[Callable[[int, int], object], ...] = (
        lambda i, j: ours.labels[i] == theirs.labels[j] and ours.labels[i] in labels,
        lambda i, j: ours.columns[i] == theirs.columns[j] and len(ours.columns[i]) > 1,
        lambda i, j: ours.labels[i] and theirs.labels[j],
        lambda i, j: True,
    )
    for corresponds in tests:
        for i in list(left):
            if (j := next((j for j in right if corresponds(i, j)), None)) is not None:
                found.append((i, j))
                left.remove(i)
                right.remove(j)
    return tuple(i for i, _ in found), tuple(j for _, j in found)


# Tells a new way of counting, such as `fc1`, `fc2` for a Sequential's `0`, `2`, from layers that moved.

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
        start = max(min(map(_as_integer, values)) for values in (self.our_values, self.their_values))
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
                (_as_integer(ours.names[name][i]), _as_integer(theirs.names[other][j]))
                for name, other in pairs
            }
    return all(numbering.keeps_its_layers() for numbering in numberings.values())
