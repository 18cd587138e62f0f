"""Judges the tensors that an adapter touches: each must be the base's with that adapter merged in."""

from __future__ import annotations

import dataclasses
import math
from typing import NamedTuple

import numpy as np

from .._base.dtypes import BITS
from .._base.text import counted, quoted
from .._diff.comparison import Comparison
from .._diff.contents import same_bytes
from .._diff.findings import Difference, Statistics
from .._diff.pairing.pairs import Pair
from .._diff.sides import Side, SideTensor, are_equal, cast_difference, describe_dtype, value_statistics
from .._diff.verdict import Outcome, Sort
from .._errors import FormatError
from .._hashing.statistics import compare
from .._hashing.workers import Workers
from .._tensor.base import Tensor
from .._tensor.numbers import ROUNDINGS
from .._tensor.views import before_cast
from .bound import ROUNDING, Merge, MergedTensor, Term
from .changes import Changes, says_untied
from .factors import HEAD
from .opening import Adapter

NEEDS_WEIGHTS = "Checking a merge needs the values of both the base and the merged model"
#: The other mistakes that look like a multiple of the right scale.
_RIVALS = ((2, "merged twice"), (-1, "base and result exchanged"))
_NOT_AS_SAVED = "not the tensor that the adapter saved"


def _is_copy(copy: Tensor, original: Tensor) -> bool:
    """Whether a tensor only repeats another, perhaps in another floating dtype."""
    if copy.shape != original.shape:
        return False
    if copy.nbytes and {copy.dtype, original.dtype} <= ROUNDING.keys():
        return not Merge(original, None, copy.dtype).check(copy).outside
    return copy.dtype == original.dtype and same_bytes(copy, original)


def _data(side: Side, name: str) -> Tensor:
    if (data := side.tensor(name).data) is None:
        raise FormatError(
            f"{NEEDS_WEIGHTS}, and {side.source.label} gives only digests, as a manifest, a stream or an "
            "iterator does. Give the weights as a folder, a file, a mapping or a model that is not sharded."
        )
    return data


def _ways(start: Tensor, term: Term | None, dtype: str) -> list[Merge]:
    """The model may have been cast to the actual dtype before the merge or after it, and the factors too."""
    dtypes = list(dict.fromkeys((dtype, start.dtype)))
    factors = set(term.dtypes if term else ())
    narrow = [each for each in dtypes if BITS[each] < 32 and factors - {each}]
    return [Merge(start, term, each) for each in dtypes] + [Merge(start, term, each, True) for each in narrow]


def _has_only_been_rounded(way: Merge, actual: Tensor) -> bool:
    """Whether it is as near the base as a few merges and unmerges leave it."""
    workers = Workers()
    drift = compare(way.start, actual, workers)
    merged = compare(MergedTensor(way, actual.dtype), actual, workers)
    precision = max(ROUNDINGS[each.dtype].relative for each in (way.start, actual))
    is_finite = not (drift.new_nan or drift.new_infinite)
    return is_finite and drift.error_norm <= 4 * precision * max(drift.norm, merged.norm)


def _why_not(ways: list[Merge], actual: Tensor, is_own_base: bool) -> str:
    if ways[0].term is None:
        return _NOT_AS_SAVED
    scale = ways[0].term.scale
    expected = f"{scale:.4g} expected"
    not_merged = f"not merged: scale 0 found, {expected}"
    if _is_copy(actual, ways[0].start):
        return not_merged
    estimate = ways[0].best_scale(actual)
    if estimate is not None and abs(estimate) < abs(scale) / 4 and _has_only_been_rounded(ways[0], actual):
        return f"{not_merged}; it is the base but for rounding, as after an unmerge"
    for way in ways:
        found = None if estimate is None else way.proved_scale(actual, estimate)
        if found is not None and f"{found:.4g}" != f"{scale:.4g}":
            rivals = (
                f"{why} or " for times, why in _RIVALS if math.isclose(found, times * scale, rel_tol=2e-3)
            )
            return f"{next(rivals, '')}wrongly scaled: scale {found:.4g} found, {expected}"
    outside = min(way.check(actual, stops_early=False).outside for way in ways)
    nearest = "" if estimate is None else f"; the nearest scale is {estimate:.3g}, {expected}"
    if is_own_base and BITS[ways[0].start.dtype] < 32:
        nearest += "; a later merge and unmerge may have rounded the base, so check against a tap"
    return f"not base plus adapter in {counted(outside, 'value')}{nearest}"


class _MergeProof(NamedTuple):
    #: What is wrong with the tensor. It is empty if nothing is.
    fault: str
    #: Whether the tensor would have failed if the factors had not been merged.
    is_telling: bool = False
    merge: Merge | None = None


def _examine(start: Tensor, term: Term | None, actual: Tensor, is_own_base: bool) -> _MergeProof:
    others = [each for each in (start, actual) if each.dtype not in ROUNDING]
    if others and term:
        raise FormatError(
            f"{quoted(others[0].name)} is {describe_dtype(others[0].dtype)}, and a merge into or out of "
            "quantised weights can't be checked. Compare the weights from before they were quantised."
        )
    if start.shape != actual.shape:
        return _MergeProof(f"{list(start.shape)} to {list(actual.shape)}")
    if others or not start.nbytes:
        return _MergeProof("" if _is_copy(actual, start) else _NOT_AS_SAVED)
    ways = _ways(start, term, actual.dtype)
    for way in ways:
        outcome = way.check(actual)
        if not outcome.outside:
            return _MergeProof("", outcome.is_telling, way)
    if is_own_base and term and start.dtype == actual.dtype:
        # A trainer that merges, sends and unmerges is left with the merge less the adapter, rounded again.
        if term.magnitude:
            outcome = dataclasses.replace(ways[0], was_unmerged=True).check(actual)
        else:
            outcome = Merge(actual, term._replace(scale=-term.scale), start.dtype).check(start)
        if outcome.is_telling and not outcome.outside:
            return _MergeProof("", True, ways[0])
    return _MergeProof(_why_not(ways, actual, is_own_base), merge=ways[0])


class MergeJudge:
    """A judge, for an adapter that has passed `require_computable`."""

    def __init__(self, adapter: Adapter, is_own_base: bool = False) -> None:
        """`is_own_base` says that the base is the live model that holds the adapter."""
        self.adapter = adapter
        self.is_own_base = is_own_base

    def __call__(self, comparison: Comparison) -> list[Outcome]:
        for side in (comparison.expected, comparison.actual):
            for name in list(side.manifest.tensors)[:1]:
                _data(side, name)
        with np.errstate(all="ignore"):  # The weights may hold NaN and infinity.
            return _MergeHearing(self, comparison).run()


class _MergeHearing:
    """One check of two sides. A live model may be tried under several sets of names, each by a new one."""

    def __init__(self, check: MergeJudge, comparison: Comparison) -> None:
        self._comparison = comparison
        self._expected = comparison.expected
        self._actual = comparison.actual
        self._is_own_base = check.is_own_base
        self._changes = Changes(check.adapter, comparison)
        self._faults = self._changes.faults
        #: How many tensors would have failed without the merge, and how many pass with it or without.
        self._proofs = 0
        self._undecided = 0

    def _tied_to(self, name: str) -> list[str]:
        """All names that the base has for a tensor. An adapter may set them apart, so each is judged."""
        return self._changes.ties.get(self._changes.listed.get(name, ""), [name])

    def run(self) -> list[Outcome]:
        pairing = self._comparison.pairing
        changed = self._changes.saved.keys() | self._changes.terms.keys()
        touched = {twin for name in changed for twin in self._tied_to(name)}
        others = {pair.name: pair.other for pair in (*pairing.pairs, *pairing.repeats)}
        added = [Pair(name, name) for name in pairing.unexpected if name in touched and name not in others]
        #: The actual tensor for each name. A loader fills in a tied name that its checkpoint leaves out.
        held = {name: self._actual.names.get(others.get(name, name)) for name in touched}
        for group in self._changes.ties.values():
            if len(group) > 1 and group[0] in touched:
                self._follow_tie(group, held)
        covered: set[str] = set()
        outcomes = []
        for pair in (*pairing.pairs, *added):
            if pair.name not in touched:
                continue
            names = [
                name for name in self._tied_to(pair.name) if held[name] == self._actual.names[pair.other]
            ]
            covered.update(names)
            differences = self._judge(pair, names)
            if pair.name in others:
                outcomes.append(self._comparison.of_pairs([pair], differences))
            else:
                outcomes.append(Outcome(Sort.TENSOR, (), [pair.other], differences))
        for name in sorted(touched - covered):
            is_lost = name in changed or held[name] is None
            if is_lost and self._changes.listed.get(name) not in pairing.missing:
                note = "the adapter changes or adds it" if name in changed else "the adapter unties it"
                self._faults.append(Difference("missing", name, note=note))
        self._weigh_the_proof([each for outcome in outcomes for each in outcome.differences])
        return [*outcomes, Outcome(Sort.TENSOR, differences=self._faults)]

    def _follow_tie(self, group: list[str], held: dict[str, str | None]) -> None:
        stored = [tensor for tensor in dict.fromkeys(map(held.get, group)) if tensor]
        is_untied = says_untied(self._actual)
        digests = {self._actual.entry(tensor).digest for tensor in stored}
        for name in group:
            if stored and held[name] is None and not (is_untied and name.endswith(HEAD)):
                held[name] = stored[0]
        is_split = len({held[name] for name in group}) > 1
        if is_split and (is_untied or len(digests) > 1):
            self._comparison.revised_config["tie_word_embeddings"] = False

    def _weigh_the_proof(self, differences: list[Difference]) -> None:
        has_failed = self._faults or any(each.label == "changed" for each in differences)
        if not self._proofs and not has_failed:
            note = "it changes no compared weight beyond rounding, so nothing shows that it was merged"
            self._faults.append(Difference("unchecked", "adapter", note=note))
        elif self._undecided:
            self._comparison.notes.append(
                f"The adapter changes {counted(self._undecided, 'tensor')} by no more than rounding, so a "
                "merge can't be told from none there."
            )

    def _judge(self, pair: Pair, names: list[str]) -> list[Difference]:
        """`names` are those of the model that the pair's tensor stands for."""
        name = pair.name
        other = None if pair.other == name else pair.other
        changes = self._changes
        actual = _data(self._actual, pair.other)
        base = _data(self._expected, changes.listed[name]) if name in changes.listed else None
        verdicts = {}
        for each in names:
            start = changes.saved.get(each) or (base and before_cast(base))
            assert start is not None, "a tensor that the base lacks is one that the adapter saved"
            verdicts[each] = _examine(start, changes.terms.get(each), actual, self._is_own_base)
        statistics = self._statistics(pair, verdicts[name])
        if any(verdict.fault for verdict in verdicts.values()):
            return self._failures(pair, verdicts, statistics)
        saved = [changes.saved[each] for each in names if each in changes.saved]
        terms = [changes.terms[each] for each in names if each in changes.terms]
        is_telling = any(verdict.is_telling for verdict in verdicts.values())
        is_replaced = base is None or not all(_is_copy(each, before_cast(base)) for each in saved)
        self._proofs += is_telling or is_replaced
        self._undecided += bool(terms) and not is_telling
        differences = []
        is_paired = name in self._expected.names
        if not (is_paired and are_equal(self._expected, name, self._actual, pair.other)):
            kind = "changed" if is_paired else "unexpected"
            note = "as the adapter saved it" if saved else "as the base has it"
            if terms:
                note = f"base plus adapter, at scale {terms[0].scale:.4g}"
            differences.append(Difference(kind, name, other, note, statistics, "merged"))
        # A merge does not excuse another dtype, which is allowed as it is for any other tensor.
        is_cast = base and all(each.dtype != actual.dtype for each in (base, *saved))
        if base and is_cast and not self._comparison.is_kept_wide(name):
            differences.append(cast_difference(name, other, base.dtype, actual.dtype))
        return differences

    def _failures(
        self, pair: Pair, verdicts: dict[str, _MergeProof], statistics: Statistics | None
    ) -> list[Difference]:
        """One for each name of the pair's tensor that it is wrong for."""
        right = [name for name, verdict in verdicts.items() if not verdict.fault]
        differences = []
        for name, verdict in verdicts.items():
            if not verdict.fault:
                continue
            note = verdict.fault
            if name not in self._changes.saved and name not in self._changes.terms:
                note = "the adapter leaves it as the base has it"
            if right:
                note += f", but the result ties it to {quoted(right[0])}. Untie the two before the merge"
            difference = Difference("changed", name, note=note)
            if name == pair.name:
                other = None if pair.other == name else pair.other
                is_measurable = verdict.merge is not None
                difference = Difference(
                    "changed", name, other, note, statistics, can_be_measured=is_measurable
                )
            differences.append(difference)
        return differences

    def _statistics(self, pair: Pair, verdict: _MergeProof) -> Statistics | None:
        if not (self._comparison.request.values and verdict.merge):
            return None
        theirs = self._actual.tensor(pair.other)
        ours = SideTensor(theirs.entry, MergedTensor(verdict.merge, theirs.entry.dtype))
        return value_statistics(ours, theirs, self._expected.workers)
