"""Compares a model with a GGUF file of a known architecture. Importing this module loads gguf and NumPy."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

import gguf
import numpy as np

from ..._base.text import quoted
from ..._formats.gguf import METADATA
from ..._tensor.numbers import elements
from ..comparison import Comparison
from ..findings import Difference, Unchecked, Weight
from ..sides import Side, are_equal
from ..verdict import Outcome, Sort
from .metadata import wants_settings
from .proof import ConversionProof, Proof, RowRecipe, RowRun, Shape, row_count, squeezed
from .recognition import is_weighted, note_loose_bounds
from .settings import Settings
from .tokenizer import TokenizerCheck

# Says which tensor of a model becomes which rows of a GGUF file, and what is left over on each side.

_EMBEDDING, _HEAD, _ROPE_FACTORS = "token_embd.weight", "output.weight", "rope_freqs.weight"
#: The gguf package lists every name of every layer, so a stray large number must not count as a layer.
_MAX_LAYERS = 1024
_LAYER = re.compile(r"\blayers\.(\d{1,9})\.")
_EXPERT = re.compile(r"(.*\.experts)\.(0|[1-9]\d{0,8})(\..*)")
_LEFT_OUT = {
    re.compile(r"\.rotary_emb\.inv_freq$"): "the converter drops it, and llama.cpp computes its own",
    re.compile(r"^(model\.)?(vision_tower|multi_modal_projector)\."): "it belongs in a separate mmproj file",
}


class _TensorLink(NamedTuple):
    """A tensor of the model, and the GGUF tensor that it should fill, or fill a part of."""

    source: str
    target: str
    recipe: RowRecipe
    #: Why there is no need to look at the values.
    fault: str = ""


class _ConversionPlan:
    """Every name of both sides ends up in `links`, `left_out`, `copies`, `only_in_model` or `only_in_gguf`."""

    def __init__(self, model: Side, file: Side, settings: Settings) -> None:
        self._model, self._file, self._settings = model, file, settings
        layers = (int(found[1]) for name in model.names if (found := _LAYER.search(name)))
        architecture = next(k for k, name in gguf.MODEL_ARCH_NAMES.items() if name == settings.architecture)
        self._names = gguf.get_tensor_name_map(architecture, min(max(layers, default=0) + 1, _MAX_LAYERS))
        self.links: list[_TensorLink] = []
        #: What the converter has no use for, with the reason.
        self.left_out: dict[str, str] = {}
        #: A head that only repeats the embedding, which llama.cpp uses in its place.
        self.copies: list[str] = []
        #: The names with no counterpart, each with a detail.
        self.only_in_model: dict[str, str] = {}
        #: The GGUF name of each tensor of the model, whether or not the file has it.
        self.targets: dict[str, str] = {}
        for name in model.names:
            self._place(name)
        self._tie_head()
        filled = {link.target for link in self.links}
        self.only_in_gguf = [name for name in file.names if name not in filled]
        self.gaps = dict(self._gaps())

    def _target(self, name: str) -> str | None:
        name = name.replace("language_model.", "", 1)
        if name == "lm_head.weight":  # The package has no name for it where llama.cpp always ties it.
            return _HEAD
        # The package knows Mixtral's experts only by the names that Mistral's own checkpoints have.
        name = re.sub(r"^(?:model\.)?(.*)block_sparse_moe(\.experts\.)", r"\1feed_forward\2", name)
        # A checkpoint of the model without its head lacks the prefix.
        found = (self._names.get_name(each, (".weight", ".bias")) for each in (f"model.{name}", name))
        return next(filter(None, found), None)

    def _place(self, name: str) -> None:
        shape = self._model.entry(name).shape
        if reason := next((text for pattern, text in _LEFT_OUT.items() if pattern.search(name)), None):
            self.left_out[name] = reason
        elif expert := _EXPERT.fullmatch(name):
            count, at = self._settings.count("expert_count") or 0, int(expert[2])
            run = RowRun(0, at * row_count(shape), row_count(shape))
            self._link(name, expert[1] + expert[3] if at < count else "", (count, *shape), (run,))
        elif name.endswith(".experts.gate_up_proj") and len(shape) == 3 and shape[1] % 2 == 0:
            count, rows = shape[0], shape[1] // 2
            for half, part in enumerate(("gate_proj.weight", "up_proj.weight")):
                runs = tuple(
                    RowRun((2 * at + half) * rows, at * rows, rows) for at in range(count * all(shape))
                )
                self._link(name, name.removesuffix("gate_up_proj") + part, (count, rows, shape[2]), runs)
        else:
            spelled = f"{name}.weight" if name.endswith(".experts.down_proj") else name
            self._link(name, spelled, shape, (RowRun(0, 0, row_count(shape)),))

    def _link(self, name: str, spelled: str, shape: Shape, runs: tuple[RowRun, ...]) -> None:
        if (target := self._target(spelled)) is None:
            self.only_in_model[name] = f"a {self._settings.architecture} file has no place for it"
            return
        self.targets[name] = target
        if target not in self._file.names:
            self.only_in_model[name] = "the GGUF file has nothing that was made from it"
            return
        found, family = self._file.entry(target), self._settings.family
        if target in (_EMBEDDING, _HEAD) and self._is_cut(shape, found.shape):
            reason = f"the converter drops the rows from {found.shape[0]:,} on, which no token has"
            self.left_out[f"{name}[{found.shape[0]}:]"] = reason
            shape, runs = found.shape, (RowRun(0, 0, found.shape[0]),)
        recipe, fault = RowRecipe(runs, ones=int(family.adds_one and name.endswith("norm.weight"))), ""
        if projection := re.search(r"\.attn_([qk])\.", target):
            heads = self._settings.count("attention.head_count_kv") if projection[1] == "k" else None
            heads = heads or self._settings.count("attention.head_count")
            if heads and len(shape) in (1, 2) and shape[0] % (2 * heads) == 0:
                recipe = recipe._replace(head=shape[0] // heads, permutations=int(family.permutes))
            elif family.permutes:
                fault = "the number of attention heads is unknown or does not fit its rows"
        if squeezed(shape) != squeezed(found.shape):
            fault = f"the GGUF tensor has the shape {list(found.shape)}, and should have {list(shape)}"
        elif not all(shape):
            fault = "it has no elements"
        elif len(shape) == 1 and found.dtype != "F32":
            fault = "the converter stores a vector as f32, and the GGUF file does not"
        self.links.append(_TensorLink(name, target, recipe, fault))

    def _is_cut(self, shape: Shape, found: Shape) -> bool:
        """Whether the embedding lost rows, and only such as lie beyond the vocabulary."""
        tokens = self._settings.family.tokens
        if not tokens or len(shape) != 2 or shape[1:] != found[1:] or found[0] != self._settings.tokens:
            return False
        stated = self._settings.config.get("vocab_size")
        return min(tokens, stated if isinstance(stated, int) else tokens) <= found[0] < shape[0]

    def _tie_head(self) -> None:
        """llama.cpp uses the embedding where a file has no head, as transformers does for a tied one."""
        sources = {target: name for name, target in self.targets.items()}
        embedding, head = sources.get(_EMBEDDING), sources.get(_HEAD)
        links = [link for link in self.links if link.source == embedding]
        if not embedding or not links:
            return
        if head and _HEAD not in self._file.names:
            if are_equal(self._model, embedding, self._model, head):
                del self.only_in_model[head]
                self.copies.append(head)
            else:
                self.only_in_model[head] = f"llama.cpp will use {quoted(embedding)} for it, which differs"
        is_tied = self._settings.config.get("tie_word_embeddings", self._settings.family.ties_head)
        if not head and _HEAD in self._file.names and is_tied:
            shape = self._model.entry(embedding).shape
            self._link(embedding, "lm_head.weight", shape, (RowRun(0, 0, row_count(shape)),))

    def _gaps(self) -> Iterator[tuple[str, str]]:
        """The stacked tensors that hold an expert which the model lacks."""
        starts: dict[str, dict[int, int]] = {}
        for link in self.links:
            if not link.fault:
                starts.setdefault(link.target, {}).update(
                    (r.target_start, r.length) for r in link.recipe.runs
                )
        for target, runs in starts.items():
            if sum(runs.values()) < row_count(self._file.entry(target).shape):
                yield target, "it holds an expert that the model lacks"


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
        self._plan = _ConversionPlan(self._model, self._file, self._settings)

    def _keeps(self, *names: str) -> bool:
        """A pattern may name a tensor as either side does."""
        return any(map(self._rules.includes, names)) and not any(map(self._rules.excludes, names))

    def _is_copy(self, link: _TensorLink) -> bool:
        return any(each.source == link.source and each.target == _EMBEDDING for each in self._plan.links)

    def _judge(self, link: _TensorLink, values: bool) -> Difference:
        verdict, statistics = ConversionProof(None, link.fault), None
        if not link.fault:
            source, target = self._model.data[self._model.names[link.source]], self._file.data[link.target]
            proof = Proof(source, target, is_weighted(self._file))
            verdict = proof.judge(link.recipe)
            statistics = proof.statistics(link.recipe, self._is_reversed) if values else None
        if not verdict.cause and link.target == _HEAD and not self._is_reversed and self._is_copy(link):
            verdict = ConversionProof(None, f"as the tied head {_HEAD}: {verdict.detail}")
        name, other = (link.target, link.source) if self._is_reversed else (link.source, link.target)
        return Difference(
            "changed", name, other, verdict.detail, statistics, verdict.cause, can_be_measured=not link.fault
        )

    def _unpaired(self, name: str, is_in_gguf: bool, detail: str, cause: str | None = None) -> Difference:
        kind = "missing" if is_in_gguf == self._is_reversed else "unexpected"
        return Difference(kind, name, note=detail, cause=cause)

    def _rope_factors(self) -> Iterator[Difference]:
        """The one tensor that the converter makes from the config alone."""
        if _ROPE_FACTORS not in self._file.names:
            if self._settings.rope_type == "llama3":
                yield self._unpaired(_ROPE_FACTORS, False, "the config's rope scaling needs it")
            return
        due, tensor = self._settings.rope_factors(), self._file.data[_ROPE_FACTORS]
        if due is None:
            yield self._unpaired(_ROPE_FACTORS, True, "only a config with Llama 3's rope scaling explains it")
        elif (tensor.dtype, tensor.shape) == ("F32", (len(due),)) and np.allclose(
            elements(tensor, 0, len(due)), due, rtol=_ROPE_TOLERANCE, atol=0
        ):
            yield self._unpaired(_ROPE_FACTORS, True, "the config's rope scaling", "converted")
        else:
            yield Difference("changed", _ROPE_FACTORS, note="it is not what the config's rope scaling gives")

    def _differences(self, links: list[_TensorLink], values: bool) -> Iterator[Difference]:
        plan = self._plan
        for link in links:
            yield self._judge(link, values)
        for name, detail in plan.only_in_model.items():
            if self._keeps(name, plan.targets.get(name, name)):
                yield self._unpaired(name, False, detail)
        unexplained = dict.fromkeys(plan.only_in_gguf, "the model has no source for it") | plan.gaps
        for name, detail in unexplained.items():
            if name != _ROPE_FACTORS and self._keeps(name):
                yield self._unpaired(name, True, detail)
        if self._keeps(_ROPE_FACTORS):
            yield from self._rope_factors()

    def _outside(self) -> Iterator[Unchecked]:
        plan = self._plan
        for name, reason in plan.left_out.items():
            if self._keeps(name.partition("[")[0]):
                yield Unchecked(name, Weight.SUSPECT, reason)
        is_untied = self._settings.config.get("tie_word_embeddings") is False
        if is_untied and _HEAD not in {*plan.targets.values(), *self._file.names} and self._keeps(_HEAD):
            detail = (
                "the config has an untied head, but neither side holds one, so llama.cpp uses the embedding"
            )
            yield Unchecked(_HEAD, Weight.SUSPECT, detail)

    def __call__(self, comparison: Comparison) -> Iterator[Outcome]:
        plan = self._plan
        links = [link for link in plan.links if self._keeps(link.source, link.target)]
        placed = {*(link.source for link in plan.links), *plan.only_in_model, *plan.left_out, *plan.copies}
        in_model = placed & self._model.names.keys()
        in_file = {*(link.target for link in plan.links), *plan.only_in_gguf}
        ours, theirs = (in_file, in_model) if self._is_reversed else (in_model, in_file)
        differences = list(self._differences(links, comparison.request.values))
        yield Outcome(Sort.TENSOR, ours, theirs, differences, list(self._outside()), len(links), bool(links))
        if any(each.cause == "quantized" for each in differences):
            note_loose_bounds(comparison, self._file)
        yield self._judge_settings(comparison)

    def _judge_settings(self, comparison: Comparison) -> Outcome:
        settings = self._settings
        in_full = wants_settings(comparison.request)
        found = list(settings.compare(in_full, self._is_reversed))
        covered: set[str] = set()
        # Trainers set a live model's special ids, and a lone file of weights has no tokenizer.
        if in_full and self._model.manifest._is_model_folder:
            metadata = self._file.source.gguf_metadata or {}
            files = self._model.manifest._files
            check = TokenizerCheck(files, settings.config, metadata, settings.rows, self._is_reversed)
            found += check.findings()
            covered = check.covered
        if in_full and settings.has_config:
            comparison.compared_settings = True
            covered |= {METADATA, "config.json"}
        differences = [each for each in found if isinstance(each, Difference)]
        outside = [each for each in found if isinstance(each, Unchecked)]
        ours, theirs = comparison.waiting[Sort.FILE]
        return Outcome(Sort.FILE, ours & covered, theirs & covered, differences, outside)
