"""Says which tensor of a model becomes which rows of a GGUF file, and what is left over on each side."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

import gguf

from ..._base.text import quoted
from ..sides import Side, are_equal
from .rows import RowRecipe, RowRun, Shape, row_count, squeezed
from .settings import Settings

EMBEDDING, HEAD, ROPE_FACTORS = "token_embd.weight", "output.weight", "rope_freqs.weight"
#: The gguf package lists every name of every layer, so a stray large number must not count as a layer.
_MAX_LAYERS = 1024
_LAYER = re.compile(r"\blayers\.(\d{1,9})\.")
_EXPERT = re.compile(r"(.*\.experts)\.(0|[1-9]\d{0,8})(\..*)")
_LEFT_OUT = {
    re.compile(r"\.rotary_emb\.inv_freq$"): "the converter drops it, and llama.cpp computes its own",
    re.compile(r"^(model\.)?(vision_tower|multi_modal_projector)\."): "it belongs in a separate mmproj file",
}


class TensorLink(NamedTuple):
    """A tensor of the model, and the GGUF tensor that it should fill, or fill a part of."""

    source: str
    target: str
    recipe: RowRecipe
    #: Why there is no need to look at the values.
    fault: str = ""


class ConversionPlan:
    """Every name of both sides ends up in `links`, `left_out`, `copies`, `only_in_model` or `only_in_gguf`."""

    def __init__(self, model: Side, file: Side, settings: Settings) -> None:
        self._model, self._file, self._settings = model, file, settings
        layers = (int(found[1]) for name in model.names if (found := _LAYER.search(name)))
        architecture = next(k for k, name in gguf.MODEL_ARCH_NAMES.items() if name == settings.architecture)
        self._names = gguf.get_tensor_name_map(architecture, min(max(layers, default=0) + 1, _MAX_LAYERS))
        self.links: list[TensorLink] = []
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
            return HEAD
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
        if target in (EMBEDDING, HEAD) and self._is_cut(shape, found.shape):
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
        self.links.append(TensorLink(name, target, recipe, fault))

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
        embedding, head = sources.get(EMBEDDING), sources.get(HEAD)
        links = [link for link in self.links if link.source == embedding]
        if not embedding or not links:
            return
        if head and HEAD not in self._file.names:
            if are_equal(self._model, embedding, self._model, head):
                del self.only_in_model[head]
                self.copies.append(head)
            else:
                self.only_in_model[head] = f"llama.cpp will use {quoted(embedding)} for it, which differs"
        is_tied = self._settings.config.get("tie_word_embeddings", self._settings.family.ties_head)
        if not head and HEAD in self._file.names and is_tied:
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
