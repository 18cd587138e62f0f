"""Pairs the tensors of two sides: by name, then by the rules that most names follow, then by content."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeVar

from .rules import Rule, between, lookalikes
from .sides import Side

T = TypeVar("T")

# Rules are guessed from samples and limited in number, which keeps the time linear.
MAX_RULES = 24
MAX_CANDIDATES = 12


class Pair(NamedTuple):
    name: str
    other: str
    rule: Rule | None = None


def _sample(items: list[T], most: int) -> list[T]:
    # A stride of a large prime, since a small one could land on the same module of every layer.
    return items if len(items) <= most else [items[n * 1_000_003 % len(items)] for n in range(most)]


def natural(name: str) -> str:
    """A key under which layer 10 sorts after layer 9."""
    return re.sub(r"\d+", lambda number: number[0].zfill(8), name)


class Pairing:
    def __init__(self, expected: Side, actual: Side) -> None:
        self.expected, self.actual = expected, actual
        self.pairs: list[Pair] = []
        self.rules: list[Rule] = []
        # Tied names stand for one tensor, which is accounted for once any of them is paired.
        self._ours, self._theirs = dict(expected.names), dict(actual.names)
        self._our_done: set[str] = set()
        self._their_done: set[str] = set()
        self._joined: set[tuple[str, str]] = set()
        strict = expected.manifest.scheme == "strict"
        # Strict digests cover the name, so without bytes only equal names can be compared.
        self._crosses_names = not strict or bool(expected.data or actual.data)
        for name in [name for name in self._ours if name in self._theirs]:
            if self._crosses_names or self._ours[name] == self._theirs[name]:
                self._add(name, name)
        if (self.missing or self.unexpected) and self._ours and self._theirs and self._crosses_names:
            self._our_keys, self._their_keys = (
                expected.contents(list(self._ours)),
                actual.contents(list(self._theirs)),
            )
            self._pair_by_rules()
            for name, other in list(self._equal_contents()):
                self._add(name, other)

    @property
    def missing(self) -> list[str]:
        return [name for name in self.expected.manifest.tensors if name not in self._our_done]

    @property
    def unexpected(self) -> list[str]:
        return [name for name in self.actual.manifest.tensors if name not in self._their_done]

    def _add(self, name: str, other: str, rule: Rule | None = None) -> None:
        ours, theirs = self._ours.pop(name), self._theirs.pop(other)
        is_needless = name != other and ours in self._our_done and theirs in self._their_done
        if (ours, theirs) not in self._joined and not is_needless:
            self._joined.add((ours, theirs))
            self.pairs.append(Pair(name, other, rule))
        self._our_done.add(ours)
        self._their_done.add(theirs)

    def _equal_contents(self) -> Iterator[tuple[str, str]]:
        """Unaccounted tensors with equal content. Where content repeats, they pair in the order of their names."""
        theirs: dict[Any, list[str]] = defaultdict(list)
        ours: dict[Any, list[str]] = defaultdict(list)
        for classes, names, keys in (
            (ours, self.missing, self._our_keys),
            (theirs, self.unexpected, self._their_keys),
        ):
            for name in names:
                if name in keys:
                    classes[keys[name]].append(name)
        for key, names in ours.items():
            if len(names) == len(theirs.get(key, ())) == 1:
                yield names[0], theirs[key][0]
            elif key in theirs:
                yield from zip(sorted(names, key=natural), sorted(theirs[key], key=natural), strict=False)

    def _followers(self, rule: Rule, names: list[str]) -> list[tuple[str, str]]:
        return [
            (name, other)
            for name in names
            if (other := rule.apply(name)) is not None and other in self._theirs
        ]

    def _is_equal(self, name: str, other: str) -> bool:
        return name in self._our_keys and self._our_keys[name] == self._their_keys.get(other)

    def _is_credible(self, rule: Rule, pairs: list[tuple[str, str]], share: float) -> bool:
        """`pairs` are those of a sample, which is this share of the names that are left."""
        if any(self._is_equal(*pair) for pair in pairs):
            return True
        # With no equal content to vouch for it, a rule must fit the shapes of most of a model.
        fitting = (
            sum(self.expected.row(name).shape == self.actual.row(other).shape for name, other in pairs)
            / share
        )
        smaller = min(len(side.manifest.tensors) for side in (self.expected, self.actual))
        follows_a_known_one = any(set(known.edits) < set(rule.edits) for known in self.rules)
        is_plain = rule.only_wraps or (fitting > 1 and not rule.renumbers)
        return is_plain and (fitting > smaller / 2 or (follows_a_known_one and fitting > 1))

    def _pair_by_rules(self) -> None:
        evidence = list(self._equal_contents())
        similar: list[tuple[str, str]] | None = None
        for _ in range(MAX_RULES):
            if not self._ours or not self._theirs:
                return
            evidence = [
                (name, other) for name, other in evidence if name in self._ours and other in self._theirs
            ]
            if similar is None:
                similar = list(lookalikes(_sample(list(self._ours), 32), self._theirs))
            examples = _sample(evidence, 128) + [pair for pair in similar if pair[0] in self._ours]
            votes = Counter(rule for pair in examples if (rule := between(*pair)))
            sample, best = _sample(list(self._ours), 2000), None
            for rule, _ in votes.most_common(MAX_CANDIDATES):
                pairs = self._followers(rule, sample)
                score = len(pairs), sum(self._is_equal(*pair) for pair in pairs), -len(rule.edits)
                if (best is None or score > best[0]) and self._is_credible(
                    rule, pairs, len(sample) / len(self._ours)
                ):
                    best = score, rule
            if best is None:
                return
            self.rules.append(best[1])
            for name, other in self._followers(best[1], list(self._ours)):
                if other in self._theirs:
                    self._add(name, other, best[1])
