"""Compares a model with a GGUF file of a known architecture. Importing this module loads gguf and NumPy."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ..._tensor.numbers import elements
from ..comparison import Comparison
from ..findings import Difference, Unchecked, Weight
from ..verdict import Outcome, Sort
from .plan import EMBEDDING, HEAD, ROPE_FACTORS, ConversionPlan, TensorLink
from .proof import ConversionProof, Proof
from .recognition import is_weighted
from .settings import Settings

#: The converter computes these factors in float32, where the last bits depend on the machine.
_ROPE_TOLERANCE = 1e-4


class ConversionJudge:
    """`is_reversed` says that the GGUF file is the expected side. Neither side has been filtered."""

    def __init__(self, comparison: Comparison, config: object, is_reversed: bool) -> None:
        self._model = comparison.actual if is_reversed else comparison.expected
        self._file = comparison.expected if is_reversed else comparison.actual
        self._rules = comparison.request.options.rules
        self._is_reversed = is_reversed
        self._settings = Settings(config, self._file.source.gguf_metadata or {})
        self._plan = ConversionPlan(self._model, self._file, self._settings)

    def _keeps(self, *names: str) -> bool:
        """A pattern may name a tensor as either side does."""
        return any(map(self._rules.includes, names)) and not any(map(self._rules.excludes, names))

    def _is_copy(self, link: TensorLink) -> bool:
        return any(each.source == link.source and each.target == EMBEDDING for each in self._plan.links)

    def _judge(self, link: TensorLink, values: bool) -> Difference:
        verdict, statistics = ConversionProof(None, link.fault), None
        if not link.fault:
            source, target = self._model.data[self._model.names[link.source]], self._file.data[link.target]
            proof = Proof(source, target, is_weighted(self._file))
            verdict = proof.judge(link.recipe)
            statistics = proof.statistics(link.recipe, self._is_reversed) if values else None
        if not verdict.cause and link.target == HEAD and not self._is_reversed and self._is_copy(link):
            verdict = ConversionProof(None, f"as the tied head {HEAD}: {verdict.detail}")
        name, other = (link.target, link.source) if self._is_reversed else (link.source, link.target)
        return Difference(
            "changed", name, other, verdict.detail, statistics, verdict.cause, can_be_measured=not link.fault
        )

    def _unpaired(self, name: str, is_in_gguf: bool, detail: str, cause: str | None = None) -> Difference:
        kind = "missing" if is_in_gguf == self._is_reversed else "unexpected"
        return Difference(kind, name, note=detail, cause=cause)

    def _rope_factors(self) -> Iterator[Difference]:
        """The one tensor that the converter makes from the config alone."""
        if ROPE_FACTORS not in self._file.names:
            if self._settings.rope_type == "llama3":
                yield self._unpaired(ROPE_FACTORS, False, "the config's rope scaling needs it")
            return
        due, tensor = self._settings.rope_factors(), self._file.data[ROPE_FACTORS]
        if due is None:
            yield self._unpaired(ROPE_FACTORS, True, "only a config with Llama 3's rope scaling explains it")
        elif (tensor.dtype, tensor.shape) == ("F32", (len(due),)) and np.allclose(
            elements(tensor, 0, len(due)), due, rtol=_ROPE_TOLERANCE, atol=0
        ):
            yield self._unpaired(ROPE_FACTORS, True, "the config's rope scaling", "converted")
        else:
            yield Difference("changed", ROPE_FACTORS, note="it is not what the config's rope scaling gives")

    def _differences(self, links: list[TensorLink], values: bool) -> Iterator[Difference]:
        plan = self._plan
        for link in links:
            yield self._judge(link, values)
        for name, detail in plan.only_in_model.items():
            if self._keeps(name, plan.targets.get(name, name)):
                yield self._unpaired(name, False, detail)
        unexplained = dict.fromkeys(plan.only_in_gguf, "the model has no source for it") | plan.gaps
        for name, detail in unexplained.items():
            if name != ROPE_FACTORS and self._keeps(name):
                yield self._unpaired(name, True, detail)
        if self._keeps(ROPE_FACTORS):
            yield from self._rope_factors()

    def _outside(self) -> Iterator[Unchecked]:
        plan = self._plan
        for name, reason in plan.left_out.items():
            if self._keeps(name.partition("[")[0]):
                yield Unchecked(name, Weight.SUSPECT, reason)
        is_untied = self._settings.config.get("tie_word_embeddings") is False
        if is_untied and HEAD not in {*plan.targets.values(), *self._file.names} and self._keeps(HEAD):
            detail = (
                "the config has an untied head, but neither side holds one, so llama.cpp uses the embedding"
            )
            yield Unchecked(HEAD, Weight.SUSPECT, detail)

    def __call__(self, comparison: Comparison) -> Iterator[Outcome]:
        plan = self._plan
        links = [link for link in plan.links if self._keeps(link.source, link.target)]
        placed = {*(link.source for link in plan.links), *plan.only_in_model, *plan.left_out, *plan.copies}
        in_model = placed & self._model.names.keys()
        in_file = {*(link.target for link in plan.links), *plan.only_in_gguf}
        ours, theirs = (in_file, in_model) if self._is_reversed else (in_model, in_file)
        differences = list(self._differences(links, comparison.request.values))
        yield Outcome(Sort.TENSOR, ours, theirs, differences, list(self._outside()), len(links), bool(links))
        yield self._settings.compare()
