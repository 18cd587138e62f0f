"""Judges the tensors that an adapter touches: each must be the base's with that adapter merged in."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from .._base.dtypes import BITS
from .._base.text import counted, listed, quoted
from .._diff.findings import Finding, Statistics
from .._diff.measure import describe_cast, describe_dtype, value_statistics
from .._diff.pairing.pairs import Pair, Pairing
from .._diff.revision import Revision
from .._diff.sides import Side, SideTensor, are_equal
from .._errors import FormatError
from .._tensor.base import PIECE, Tensor
from .._tensor.float_bits import summarize
from .._tensor.views import Permuted, before_cast
from .bound import ROUNDING, Merge, MergedTensor, Term
from .config import cannot_compute
from .fitting import HEAD, Base, layout_of
from .opening import Adapter

NEEDS_WEIGHTS = "Checking a merge needs the values of both the base and the merged model"
#: The other mistakes that look like a multiple of the right scale.
_RIVALS = ((2, "merged twice"), (-1, "base and result exchanged"))
_NOT_AS_SAVED = "not the tensor that the adapter saved"


def _pieces(tensor: Tensor) -> Iterator[memoryview]:
    return (tensor.read(at, min(at + PIECE, tensor.nbytes)) for at in range(0, tensor.nbytes, PIECE))


def _is_copy(copy: Tensor, original: Tensor) -> bool:
    """Whether a tensor only repeats another, perhaps in another floating dtype."""
    if copy.shape != original.shape:
        return False
    if copy.nbytes and {copy.dtype, original.dtype} <= ROUNDING.keys():
        return not Merge(original, (), copy.dtype).check(copy).outside
    return copy.dtype == original.dtype and all(
        bytes(ours) == bytes(theirs) for ours, theirs in zip(_pieces(copy), _pieces(original), strict=True)
    )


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


class _Verdict(NamedTuple):
    #: What is wrong with the tensor. It is empty if nothing is.
    fault: str
    #: Whether the tensor would have failed if the factors had not been merged.
    is_telling: bool = False
    merge: Merge | None = None


def _examine(start: Tensor, terms: tuple[Term, ...], actual: Tensor) -> _Verdict:
    others = [each for each in (start, actual) if each.dtype not in ROUNDING]
    if others and terms:
        raise FormatError(
            f"{quoted(others[0].name)} is {describe_dtype(others[0].dtype)}, and a merge into or out of "
            "quantised weights can't be checked. Compare the weights from before they were quantised."
        )
    if start.shape != actual.shape:
        return _Verdict(f"{list(start.shape)} to {list(actual.shape)}")
    if others or not start.nbytes:
        return _Verdict("" if _is_copy(actual, start) else _NOT_AS_SAVED)
    ways = _ways(start, terms, actual.dtype)
    for way in ways:
        if not (outcome := way.check(actual)).outside:
            return _Verdict("", outcome.is_telling, way)
    return _Verdict(_why_not(ways, actual), merge=ways[0])


class MergeCheck:
    """A `Reviser`. `keeps` says whether the caller's `include` and `exclude` leave a name in."""

    def __init__(self, adapter: Adapter, keeps: Callable[[str], bool]) -> None:
        self.adapter, self.keeps = adapter, keeps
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
            for piece in _pieces(adapter.tensors[name]):
                if flaw := summarize(dtype, piece).flaw:
                    raise FormatError(
                        f"{label}: {quoted(name)} holds {flaw}, so no merge of it is right. Give an adapter "
                        "from before training diverged."
                    )

    def __call__(self, expected: Side, actual: Side, pairing: Pairing, values: bool) -> Revision:
        for side in (expected, actual):
            for name in list(side.manifest.tensors)[:1]:
                _data(side, name)
        with np.errstate(all="ignore"):  # The weights may hold NaN and infinity.
            return _Comparison(self, expected, actual, values).run(pairing)


class _Comparison:
    """One check of two sides. A live model may be tried under several sets of names, each by a new one."""

    def __init__(self, check: MergeCheck, expected: Side, actual: Side, values: bool) -> None:
        self._expected, self._actual, self._values = expected, actual, values
        self._revision = Revision()
        #: What the adapter puts in the place of the base's tensors, and what it adds to them, by their names.
        self._saved: dict[str, Tensor] = {}
        self._terms: dict[str, list[Term]] = {}
        #: How many tensors would have failed without the merge, and how many pass with it or without.
        self._proofs = self._undecided = 0
        base = Base({name: expected.entry(name).shape for name in expected.names}, expected.manifest._files)
        #: Each name of the base, with the name that its tensor is listed under.
        self._listed = dict(expected.names)
        if base.tied_head and check.keeps(HEAD):
            self._listed[HEAD] = expected.names[base.tied_head]
        self._place_tensors(check, base)

    def _add(self, finding: Finding) -> None:
        self._revision.findings.append(finding)
        if finding.cause:
            self._revision.allowed.add(finding)

    def _place_tensors(self, check: MergeCheck, base: Base) -> None:
        tensors, settings = check.adapter.tensors, check.adapter.settings
        for name, own in check.layout.saved.items():
            if check.keeps(name := base.own_name(name)):
                self._saved[name], base.shapes[name] = tensors[own], tensors[own].shape
        for module in check.layout.modules:
            if not check.keeps(base.weight_of(module)):
                continue
            fit = base.fit(module, check.shapes, settings.fan_in_fan_out)
            if isinstance(fit, str):
                for name in module.factors.values():
                    self._add(Finding("missing", name, detail=f"fits no weight: {fit}"))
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

    def run(self, pairing: Pairing) -> Revision:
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
        for pair in (*pairing.pairs, *added):
            group = ties.get(self._listed.get(pair.name, ""), [pair.name])
            if not touched.isdisjoint(names := [name for name in group if is_tied(name, pair)]):
                covered.update(names)
                self._judge(pair, names)
        for name in sorted(touched - covered):
            if self._listed.get(name) not in pairing.missing:
                self._add(Finding("missing", name, detail="the adapter changes or adds it"))
        self._conclude()
        return self._revision

    def _conclude(self) -> None:
        revision = self._revision
        if not self._proofs and all(
            f.cause or f.kind not in ("changed", "missing") for f in revision.findings
        ):
            detail = "it changes no compared weight beyond rounding, so nothing shows that it was merged"
            self._add(Finding("unchecked", "adapter", detail=detail))
        elif self._undecided:
            revision.notes = (
                f"The adapter changes {counted(self._undecided, 'tensor')} by no more than rounding, so a "
                "merge can't be told from none there.",
            )

    def _judge(self, pair: Pair, names: list[str]) -> None:
        """`names` are those of the model that the pair's tensor stands for."""
        self._revision.judged.add(name := pair.name)
        if other := None if pair.other == name else pair.other:
            self._add(Finding("renamed", name, other, str(pair.rule or "")))
        actual = _data(self._actual, pair.other)
        base = _data(self._expected, self._listed[name]) if name in self._listed else None
        terms = tuple(term for each in names for term in self._terms.get(each, ()))
        saved = [self._saved[each] for each in names if each in self._saved]
        # One tensor under tied names must be right for each of them.
        starts = saved if base is None or len(saved) == len(names) else [*saved, before_cast(base)]
        verdict = max((_examine(start, terms, actual) for start in starts), key=lambda each: bool(each.fault))
        if verdict.fault:
            self._add(Finding("changed", name, other, verdict.fault, self._statistics(pair, verdict)))
            return
        is_replaced = base is None or not all(_is_copy(each, before_cast(base)) for each in saved)
        self._proofs += verdict.is_telling or is_replaced
        self._undecided += bool(terms) and not verdict.is_telling
        is_paired = name in self._expected.names
        if not (is_paired and are_equal(self._expected, name, self._actual, pair.other)):
            kind = "changed" if is_paired else "unexpected"
            detail = (
                f"base plus adapter, at scale {terms[0].scale:.4g}" if terms else "as the adapter saved it"
            )
            self._add(Finding(kind, name, other, detail, self._statistics(pair, verdict), "merged"))
        if base and actual.dtype not in (each.dtype for each in (base, *saved)):
            # A merge does not excuse another dtype, which is allowed as it is for any other tensor.
            kind = "widened" if BITS[actual.dtype] > BITS[base.dtype] else "rounded"
            self._add(Finding(kind, name, other, describe_cast(base.dtype, actual.dtype)))

    def _statistics(self, pair: Pair, verdict: _Verdict) -> Statistics | None:
        if not (self._values and verdict.merge):
            return None
        theirs = self._actual.tensor(pair.other)
        ours = SideTensor(theirs.entry, MergedTensor(verdict.merge, theirs.entry.dtype))
        return value_statistics(ours, theirs, self._expected.workers)
