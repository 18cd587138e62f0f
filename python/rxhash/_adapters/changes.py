"""Works out what an adapter makes of each tensor of a base, and of its settings. No weight is read here."""

from __future__ import annotations

from .._base.dtypes import BITS
from .._base.side_file import Role, SideFile, role_of
from .._base.text import listed, quoted
from .._diff.comparison import Comparison
from .._diff.findings import Difference
from .._diff.sides import Side, describe_dtype
from .._errors import FormatError
from .._tensor.base import Tensor
from .._tensor.numbers import pieces_of, summarize
from .._tensor.views import Permuted
from .bound import ROUNDING, Term
from .config import cannot_compute
from .factors import EMBEDDING, HEAD, Base, Module, factor_named, layout_of, ties_head, unadapted_weights
from .opening import Adapter

_CONFIG = Role.CONFIG.value
#: The ends of the names of transformers' classes that have no head to tie.
_HEADLESS = ("Model", "Classification", "QuestionAnswering", "MultipleChoice")


def require_computable(adapter: Adapter) -> None:
    layout = layout_of({name: tensor.shape for name, tensor in adapter.tensors.items()})
    label = adapter.label
    modules = layout.modules
    unknown = layout.unknown
    if not adapter.settings.use_dora:
        unknown += [module.magnitude for module in modules if module.magnitude]
    if unknown:
        raise cannot_compute(label, f"it holds {listed(unknown, 2)}, which its config has no use for")
    if not modules:
        raise FormatError(f"{label}: it has no lora_A or lora_B factors. Give a LoRA adapter.")
    if any(module.is_mlx != adapter.settings.is_mlx for module in modules):
        raise cannot_compute(label, "its factors are not named as the tool that wrote its config names them")
    if len({(module.name, module.depth) for module in modules}) < len(modules):
        raise FormatError(f"{label}: it holds several adapters. Save each by itself, and give one.")
    for name in (
        name for each in modules for name in (*each.factors.values(), each.bias, each.magnitude) if name
    ):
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


def _setting(side: Side, key: str) -> object:
    """A value of the config of a folder or of a live model."""
    if side.module is not None:
        return getattr(getattr(side.module, "config", None), key, None)
    config = side.manifest._files.get(_CONFIG, SideFile()).content
    return config.get(key) if isinstance(config, dict) else None


def says_untied(side: Side) -> bool:
    """Whether its config keeps a loader from making the head out of the embedding."""
    if side.module is not None:
        return _setting(side, "tie_word_embeddings") is False
    return _CONFIG in side.manifest._files and not ties_head(side.manifest._files)


def _is_headless(side: Side) -> bool:
    if side.module is not None:
        return hasattr(side.module, "get_output_embeddings") and side.module.get_output_embeddings() is None
    classes = _setting(side, "architectures")
    name = str(classes[0]) if isinstance(classes, list) and classes else ""
    return name.endswith(_HEADLESS) and "Head" not in name


class Changes:
    """What the base computes with when the adapter is loaded, by the base's names."""

    def __init__(self, adapter: Adapter, comparison: Comparison) -> None:
        self._adapter = adapter
        self._comparison = comparison
        self._shapes = {name: tensor.shape for name, tensor in adapter.tensors.items()}
        #: What is wrong with the adapter itself.
        self.faults: list[Difference] = []
        #: What the adapter puts in the place of the base's tensors, and what it adds to them.
        self.saved: dict[str, Tensor] = {}
        self.terms: dict[str, Term] = {}
        expected = comparison.expected
        configured = expected if _CONFIG in expected.manifest._files else comparison.actual
        shapes = {name: expected.entry(name).shape for name in expected.names}
        self._base = Base(shapes, configured.manifest._files, expected.left_out)
        #: Each name of the base, with the name that its tensor is listed under, and the reverse.
        self.listed = dict(expected.names)
        self.ties: dict[str, list[str]] = {}
        self._find_ties()
        layout = layout_of(self._shapes)
        for name, own in layout.saved.items():
            self._replace(self._base.own_name(name), adapter.tensors[own])
        self._follow_ties()
        for module in layout.modules:
            self._add(module)
        for name in filter(self._keeps, unadapted_weights(self._shapes, self._base, adapter.settings)):
            note = "the adapter's config targets it, but the adapter has no factors for it"
            self.faults.append(Difference("missing", name, note=note))
        for name, file in adapter.files.items():
            if role_of(name) is Role.TOKENIZER and "/" not in name:
                comparison.revised_files[name] = file

    def _keeps(self, name: str) -> bool:
        rules = self._comparison.request.options.rules
        return rules.includes(name) and not rules.excludes(name)

    def _find_ties(self) -> None:
        """A checkpoint leaves tied names out, so its config or the other side has to tell of them."""
        actual = self._comparison.actual
        if self._base.tied_head and self._keeps(HEAD) and not _is_headless(actual):
            self.listed[HEAD] = self.listed[self._base.tied_head]
        for alias, name in actual.manifest.aliases.items():
            if name in self.listed:
                self.listed.setdefault(alias, self.listed[name])
        for name, listed_name in self.listed.items():
            self.ties.setdefault(listed_name, []).append(name)

    def _replace(self, name: str, tensor: Tensor) -> None:
        if not self._keeps(name):
            return
        old = self._base.shapes.get(name, tensor.shape)
        if EMBEDDING.search(name) and len(tensor.shape) == 2 and old[:1] != tensor.shape[:1]:
            is_nested = _setting(self._comparison.expected, "text_config") is not None
            key = "text_config.vocab_size" if is_nested else "vocab_size"
            self._comparison.revised_config[key] = tensor.shape[0]
        self.saved[name] = tensor
        self._base.shapes[name] = tensor.shape

    def _follow_ties(self) -> None:
        """PEFT loads a saved tensor into the base's own, and so into each of its names, unless it is a copy."""
        for name, tensor in list(self.saved.items()):
            if name in self.listed and not self._adapter.settings.saves_a_copy(name):
                for twin in self.ties[self.listed[name]]:
                    if twin not in self.saved:
                        self._replace(twin, tensor)

    def _add(self, module: Module) -> None:
        tensors = self._adapter.tensors
        settings = self._adapter.settings
        is_layer = not self._base.parameters_of(module, settings)
        if is_layer and not self._keeps(self._base.weight_of(module)):
            return
        fits = self._base.fit(module, self._shapes, settings)
        if isinstance(fits, str):
            for name in module.factors.values():
                self.faults.append(Difference("missing", name, note=f"fits no weight: {fits}"))
            return
        factor = factor_named(module.factors["A"])
        in_config = factor.name_in_config if factor and is_layer else None
        if in_config and settings.targets(in_config) is False:
            note = "the adapter's config does not target its module, so PEFT does not load it"
            self.faults += [Difference("unexpected", name, note=note) for name in module.factors.values()]
            return
        a = tensors[module.factors["A"]]
        b = tensors[module.factors["B"]]
        if module.is_mlx:
            a = Permuted(a, (1, 0))
            b = Permuted(b, (1, 0))
        magnitude = tensors[module.magnitude] if module.magnitude else None
        for fit in fits:
            scale = settings.scale(fit.target, a.shape[0] // fit.experts)
            is_stacked = fit.expert is not None or len(self._base.shapes[fit.weight]) > len(a.shape)
            term = Term(a, b, scale, fit.is_transposed, magnitude, fit.experts if is_stacked else None)
            self._set_term(fit.weight, term if fit.expert is None else term.of_expert(fit.expert, fit.rows))
            if module.bias:
                self._set_term(self._base.bias_of(module), Term(None, tensors[module.bias], scale))

    def _set_term(self, name: str, term: Term) -> None:
        if name in self.terms:
            raise cannot_compute(self._adapter.label, f"two of its modules adapt {quoted(name)}")
        self.terms[name] = term
