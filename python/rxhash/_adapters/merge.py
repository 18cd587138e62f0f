"""Judges the tensors that an adapter touches: each must be the base's with that adapter merged in."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from .._base.dtypes import BITS
from .._base.text import counted, listed, quoted
from .._diff.comparison import Comparison
from .._diff.contents import same_bytes
from .._diff.findings import Difference, Statistics
from .._diff.pairing.pairs import Pair
from .._diff.sides import Side, SideTensor, are_equal, cast_difference, describe_dtype, value_statistics
from .._diff.verdict import Outcome, Sort
from .._errors import FormatError
from .._tensor.base import Tensor
from .._tensor.numbers import pieces_of, summarize
from .._tensor.views import Permuted, before_cast
from .bound import ROUNDING, Merge, MergedTensor, Term
from .config import cannot_compute
from .factors import HEAD, Base, layout_of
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
        return not Merge(original, (), copy.dtype).check(copy).outside
    return copy.dtype == original.dtype and same_bytes(copy, original)


def _data(side: Side, name: str) -> Tensor:
    if (data := side.tensor(name).data) is None:
        raise FormatError(
            f"{NEEDS_WEIGHTS}, and {side.source.label} gives only digests, as a manifest, a stream or an "
            "iterator does. Give the weights as a folder, a file, a mapping or a model that is not sharded."
        )
    return data


def _ways(start: Tensor, terms: tuple[Term, ...], dtype: str) -> list[Merge]:
    """The model may have been cast to the actual dtype before the merge or after it, and the factors too."""
    dtypes = list(dict.fromkeys((dtype, start.dtype)))
    factors = {each for term in terms for each in term.dtypes}
    narrow = [each for each in dtypes if BITS[each] < 32 and factors - {each}]
    return [Merge(start, terms, each) for each in dtypes] + [
        Merge(start, terms, each, True) for each in narrow
    ]


def _why_not(ways: list[Merge], actual: Tensor) -> str:
    if not ways[0].terms:
        return _NOT_AS_SAVED
    scale = ways[0].terms[0].scale
    expected = f"{scale:.4g} expected"
    if _is_copy(actual, ways[0].start):
        return f"not merged: scale 0 found, {expected}"
    estimate = ways[0].best_scale(actual)
    for way in ways:
        found = None if estimate is None else way.proved_scale(actual, estimate)
        if found is not None and f"{found:.4g}" != f"{scale:.4g}":
            rivals = (
                f"{why} or " for times, why in _RIVALS if math.isclose(found, times * scale, rel_tol=2e-3)
            )
            return f"{next(rivals, '')}wrongly scaled: scale {found:.4g} found, {expected}"
    outside = min(way.check(actual, stops_early=False).outside for way in ways)
    nearest = "" if estimate is None else f"; the nearest scale is {estimate:.3g}, {expected}"
    return f"not base plus adapter in {counted(outside, 'value')}{nearest}"


class _MergeProof(NamedTuple):
    #: What is wrong with the tensor. It is empty if nothing is.
    fault: str
    #: Whether the tensor would have failed if the factors had not been merged.
    is_telling: bool = False
    merge: Merge | None = None


def _examine(start: Tensor, terms: tuple[Term, ...], actual: Tensor) -> _MergeProof:
    others = [each for each in (start, actual) if each.dtype not in ROUNDING]
    if others and terms:
        raise FormatError(
            f"{quoted(others[0].name)} is {describe_dtype(others[0].dtype)}, and a merge into or out of "
            "quantised weights can't be checked. Compare the weights from before they were quantised."
        )
    if start.shape != actual.shape:
        return _MergeProof(f"{list(start.shape)} to {list(actual.shape)}")
    if others or not start.nbytes:
        return _MergeProof("" if _is_copy(actual, start) else _NOT_AS_SAVED)
    ways = _ways(start, terms, actual.dtype)
    for way in ways:
        if not (outcome := way.check(actual)).outside:
            return _MergeProof("", outcome.is_telling, way)
    return _MergeProof(_why_not(ways, actual), merge=ways[0])


class MergeJudge:
    """A judge. It refuses an adapter whose merge can't be computed as soon as it is made."""

    def __init__(self, adapter: Adapter) -> None:
        self.adapter = adapter
        self.shapes = {name: tensor.shape for name, tensor in adapter.tensors.items()}
        self.layout = layout = layout_of(self.shapes)
        label, modules = adapter.label, layout.modules
        if layout.unknown:
            raise cannot_compute(label, f"it holds {listed(layout.unknown, 2)}, which plain LoRA does not")
        if not modules:
            raise FormatError(f"{label}: it has no lora_A or lora_B factors. Give a LoRA adapter.")
        if any(module.is_mlx != adapter.settings.is_mlx for module in modules):
            raise cannot_compute(
                label, "its factors are not named as the tool that wrote its config names them"
            )
        if len({module.name for module in modules}) < len(modules):
            raise FormatError(f"{label}: it holds several adapters. Save each by itself, and give one.")
        for name in (name for each in modules for name in (*each.factors.values(), each.bias) if name):
            if (dtype := adapter.tensors[name].dtype) not in ROUNDING:
                raise cannot_compute(label, f"the factor {quoted(name)} is {describe_dtype(dtype)}")
            if adapter.settings.is_mlx and BITS[dtype] < 32:
                cause = f"MLX scales the {describe_dtype(dtype)} factor {quoted(name)} before the product"
                raise cannot_compute(label, f"{cause}, which rounds it")
            for _, piece in pieces_of(adapter.tensors[name]):
                if flaw := summarize(dtype, piece).flaw:
                    raise FormatError(
                        f"{label}: {quoted(name)} holds {flaw}, so no merge of it is right. Give an adapter "
                        "from before training diverged."
                    )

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
        self._expected = expected = comparison.expected
        self._actual = comparison.actual
        #: What is wrong with the adapter itself, or with what it adds to the model.
        self._faults: list[Difference] = []
        #: What the adapter puts in the place of the base's tensors, and what it adds to them, by their names.
        self._saved: dict[str, Tensor] = {}
        self._terms: dict[str, list[Term]] = {}
        #: How many tensors would have failed without the merge, and how many pass with it or without.
        self._proofs = self._undecided = 0
        base = Base({name: expected.entry(name).shape for name in expected.names}, expected.manifest._files)
        #: Each name of the base, with the name that its tensor is listed under.
        self._listed = dict(expected.names)
        if base.tied_head and self._keeps(HEAD):
            self._listed[HEAD] = expected.names[base.tied_head]
        self._place_tensors(check, base)

    def _keeps(self, name: str) -> bool:
        rules = self._comparison.request.options.rules
        return rules.includes(name) and not rules.excludes(name)

    def _place_tensors(self, check: MergeJudge, base: Base) -> None:
        tensors, settings = check.adapter.tensors, check.adapter.settings
        for name, own in check.layout.saved.items():
            if self._keeps(name := base.own_name(name)):
                self._saved[name], base.shapes[name] = tensors[own], tensors[own].shape
        for module in check.layout.modules:
            if not self._keeps(base.weight_of(module)):
                continue
            fit = base.fit(module, check.shapes, settings.fan_in_fan_out)
            if isinstance(fit, str):
                for name in module.factors.values():
                    self._faults.append(Difference("missing", name, note=f"fits no weight: {fit}"))
                continue
            a, b = (tensors[module.factors[side]] for side in "AB")
            if module.is_mlx:
                a, b = Permuted(a, (1, 0)), Permuted(b, (1, 0))
            scale = settings.scale(module.name, a.shape[0])
            self._terms.setdefault(fit.weight, []).append(Term(a, b, scale, fit.is_transposed))
            if module.bias:
                self._terms.setdefault(base.bias_of(module), []).append(
                    Term(None, tensors[module.bias], scale)
                )

    def run(self) -> list[Outcome]:
        pairing = self._comparison.pairing
        touched, theirs = self._saved.keys() | self._terms.keys(), self._actual.names
        ties: dict[str, list[str]] = {}
        for name, listed_name in self._listed.items():
            ties.setdefault(listed_name, []).append(name)
        others = {pair.name: pair.other for pair in pairing.pairs}
        added = [Pair(name, name) for name in pairing.unexpected if name in touched and name not in others]

        def is_tied(name: str, pair: Pair) -> bool:
            """Whether the actual side still ties it to the pair. Checkpoints leave a tied name out."""
            held = theirs.get(others.get(name, name))
            return name in touched if held is None else held == theirs[pair.other]

        covered: set[str] = set()
        outcomes = []
        for pair in (*pairing.pairs, *added):
            group = ties.get(self._listed.get(pair.name, ""), [pair.name])
            names = [name for name in group if is_tied(name, pair)]
            if touched.isdisjoint(names):
                continue
            covered.update(names)
            differences = self._judge(pair, names)
            if pair.name in others:
                outcomes.append(self._comparison.of_pairs([pair], differences))
            else:
                outcomes.append(Outcome(Sort.TENSOR, (), [pair.other], differences))
        for name in sorted(touched - covered):
            if self._listed.get(name) not in pairing.missing:
                self._faults.append(Difference("missing", name, note="the adapter changes or adds it"))
        self._weigh_the_proof([each for outcome in outcomes for each in outcome.differences])
        return [*outcomes, Outcome(Sort.TENSOR, differences=self._faults)]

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
        actual = _data(self._actual, pair.other)
        base = _data(self._expected, self._listed[name]) if name in self._listed else None
        terms = tuple(term for each in names for term in self._terms.get(each, ()))
        saved = [self._saved[each] for each in names if each in self._saved]
        # One tensor under tied names must be right for each of them.
        starts = saved if base is None or len(saved) == len(names) else [*saved, before_cast(base)]
        verdict = max((_examine(start, terms, actual) for start in starts), key=lambda each: bool(each.fault))
        statistics = self._statistics(pair, verdict)
        if verdict.fault:
            can_be_measured = verdict.merge is not None
            return [
                Difference("changed", name, other, verdict.fault, statistics, can_be_measured=can_be_measured)
            ]
        is_replaced = base is None or not all(_is_copy(each, before_cast(base)) for each in saved)
        self._proofs += verdict.is_telling or is_replaced
        self._undecided += bool(terms) and not verdict.is_telling
        differences = []
        is_paired = name in self._expected.names
        if not (is_paired and are_equal(self._expected, name, self._actual, pair.other)):
            kind = "changed" if is_paired else "unexpected"
            note = f"base plus adapter, at scale {terms[0].scale:.4g}" if terms else "as the adapter saved it"
            differences.append(Difference(kind, name, other, note, statistics, "merged"))
        # A merge does not excuse another dtype, which is allowed as it is for any other tensor.
        is_cast = base and all(each.dtype != actual.dtype for each in (base, *saved))
        if base and is_cast and not self._comparison.is_kept_wide(name):
            differences.append(cast_difference(name, other, base.dtype, actual.dtype))
        return differences

    def _statistics(self, pair: Pair, verdict: _MergeProof) -> Statistics | None:
        if not (self._comparison.request.values and verdict.merge):
            return None
        theirs = self._actual.tensor(pair.other)
        ours = SideTensor(theirs.entry, MergedTensor(verdict.merge, theirs.entry.dtype))
        return value_statistics(ours, theirs, self._expected.workers)
