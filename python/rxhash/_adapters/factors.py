"""Knows an adapter's factors by their names and shapes alone, and finds the weight that each pair adapts."""

from __future__ import annotations

import dataclasses
import enum
import math
import re
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple, TypeAlias

from .._base.extras import extra_of
from .._base.side_file import SideFile
from .._base.text import quoted
from .._errors import FormatError
from .config import AdapterConfig

# Knows a LoRA factor by the name that each tool gives it, and says which of its axes is the rank.


class _Naming(enum.Enum):
    """A way to name factors. Its value is how messages call it."""

    PEFT = "lora_A and lora_B"
    MLX = "MLX's lora_a and lora_b"
    KOHYA = "kohya's lora_down and lora_up"
    DIFFUSERS = "diffusers' lora.down and lora.up"
    TORCHTUNE = "torchtune's lora_a.weight and lora_b.weight"


# PEFT may put the adapter's name after the factor's, and gives embedding factors no ".weight".
_ADAPTER = r"(?:\.(?!(?:bias|weight)$)(?P<adapter>[^.]+))?(?:\.weight)?$"
_PATTERNS = {
    _Naming.PEFT: re.compile(rf"(?:^|\.)lora_(?P<embedding>embedding_)?(?P<side>[AB]){_ADAPTER}"),
    # llama.cpp writes "weight.lora_a", and does not transpose it as MLX does.
    _Naming.MLX: re.compile(r"(?:^|(?<!\.weight)\.)lora_(?P<side>[ab])$"),
    _Naming.KOHYA: re.compile(r"(?:^|\.)lora_(?P<side>down|up)(?:\.weight)?$"),
    _Naming.DIFFUSERS: re.compile(r"(?:^|[._])lora(?:_linear_layer)?\.(?P<side>down|up)\.weight$"),
    _Naming.TORCHTUNE: re.compile(r"(?:^|\.)lora_(?P<side>[ab])\.weight$"),
}


class Factor(NamedTuple):
    """What a factor's name says."""

    module: str
    #: "A" for the factor that takes the module's input, and "B" for the one that gives its output.
    side: str
    naming: _Naming
    adapter: str | None
    is_embedding: bool

    @property
    def name_in_config(self) -> str | None:
        """The name that PEFT looks up in its config. It is None if another tool or config governs the factor."""
        if self.naming is not _Naming.PEFT or self.adapter not in (None, "default"):
            return None
        # PEFT adapts the output of torch's MultiheadAttention along with that module, and by its settings.
        return _unwrapped(self.module.removesuffix(".base_layer.out_proj"))

    def is_transposed(self, shape: tuple[int, ...]) -> bool:
        """Whether it is the transpose of what PEFT would store. MLX stacks experts as PEFT does."""
        return self.naming is _Naming.MLX and len(shape) == 2

    def axes(self, shape: tuple[int, ...]) -> tuple[int, int, int, int]:
        """Its shape as four axes: its experts, what comes before its rank, its rank, and the rest."""
        # Experts stack along a leading axis. A convolution's kernel takes the trailing ones.
        experts, (rows, columns, *kernel) = (shape[0], shape[1:]) if len(shape) == 3 else (1, shape)
        if (self.side == "A") != self.is_transposed(shape):
            return experts, 1, rows, columns * math.prod(kernel)
        return experts, rows, columns, math.prod(kernel)


def factor_named(name: str) -> Factor | None:
    for naming, pattern in _PATTERNS.items():
        if match := pattern.search(name):
            parts, side = match.groupdict(), "A" if match["side"] in ("A", "a", "down") else "B"
            module = name[: match.start()]
            return Factor(module, side, naming, parts.get("adapter"), bool(parts.get("embedding")))
    return None


# Finds the weight of a base model that each pair of factors adapts, by names and shapes alone.

Shapes: TypeAlias = Mapping[str, tuple[int, ...]]

_WRAPPERS = re.compile(r"^base_model\.model\.|(?<![^.])(base_layer|modules_to_save|_orig_mod)(\.|$)")
_BIAS = re.compile(r"(?:^|\.)lora_B(?:\.(?P<adapter>[^.]+))?\.bias$")
#: transformers adds one of these to a checkpoint's names when it loads a bare model into one with a head.
_BODIES = ("model", "transformer", "bert", "roberta", "distilbert", "deberta", "gpt_neox", "vit")
#: transformers renames the checkpoints of vision-language models as it loads them, and an adapter has the new
#: names. By a first word that only such a checkpoint has, these are the model's prefixes and the checkpoint's.
_OLD_PREFIXES = {
    "language_model": (
        ("model.language_model.", "language_model.model."),
        ("model.vision_tower.", "vision_tower.vision_model."),
        ("lm_head.", "language_model.lm_head."),
    ),
    "visual": (("model.language_model.", "model."), ("model.visual.", "visual.")),
}
EMBEDDING = re.compile(r"(^|\.)(embed_tokens|wte|shared|word_embeddings|embeddings)\.weight$")
_CONV1D = re.compile(r"(^|\.)(c_attn|q_attn|c_proj|c_fc)$")
#: MLX names an embedding's factors as it names a linear layer's, so only the module's name tells them apart.
_MAY_BE_EMBEDDING = re.compile(r"(embed[^.]*|wte|wpe)$")
#: Checkpoints keep these for pretraining, and most classes that load them have no such modules.
_SELDOM_LOADED = re.compile(r"(^|\.)(cls|pooler|mtp|lm_head\.dense)(\.|$)")
HEAD = "lm_head.weight"
_MAGNITUDE = re.compile(rf"(?:^|\.)lora_magnitude_vector{_ADAPTER}")
#: transformers gives the first name to what Mixtral's checkpoints, and those like them, call the second.
_MOE_BLOCK = (".mlp.", ".block_sparse_moe.")
_ONE_EXPERT = re.compile(r"(?P<owner>.*\.experts)\.(?P<number>\d{1,9})\.(?P<part>\w+)\.weight")
#: The parameters into which transformers stacks experts, each with the weights of one expert that it may join.
_STACKS = (
    ("gate_up_proj", ("gate_proj", "up_proj")),
    ("gate_up_proj", ("w1", "w3")),
    ("up_proj", ("up_proj",)),
    ("down_proj", ("down_proj",)),
    ("down_proj", ("w2",)),
)
#: The order in which a module of experts declares its parameters. PEFT wraps the module once for each.
_DECLARED = ("gate_up_proj", "gate_up_proj_bias", "gate_proj", "up_proj", "down_proj", "down_proj_bias")


def _unwrapped(name: str) -> str:
    return _WRAPPERS.sub("", name).removesuffix(".")


@dataclasses.dataclass
class Module:
    """One adapted module: its name in the base model, and the names of its tensors in the adapter."""

    name: str
    is_embedding: bool
    #: Whether its factors are the transposes of PEFT's, as MLX stores them.
    is_mlx: bool
    factors: dict[str, str] = dataclasses.field(default_factory=dict)
    bias: str | None = None
    #: DoRA's length for each output.
    magnitude: str | None = None
    #: How many of PEFT's wrappers lie around its own, where several parameters of one module are adapted.
    depth: int = 0

    def shape(self, side: str, adapter: Shapes) -> tuple[int, ...]:
        """A factor's shape as PEFT would store it."""
        shape = adapter.get(self.factors.get(side, ""), ())
        return shape[::-1] if self.is_mlx and len(shape) == 2 else shape


class AdapterLayout(NamedTuple):
    """An adapter's tensors, by what they are for."""

    modules: list[Module]
    #: The names of the tensors that replace the base's own, by their names in the model.
    saved: dict[str, str]
    #: The tensors that neither LoRA nor DoRA has a use for.
    unknown: list[str]


def refuse_other_namings(label: str, names: Iterable[str], remedy: str) -> None:
    """Their modules are not named as a checkpoint's weights are, so a sound adapter would seem not to fit."""
    for name in names:
        if (factor := factor_named(name)) and factor.naming not in (_Naming.PEFT, _Naming.MLX):
            raise FormatError(
                f"{label}: its factors are {factor.naming.value}, and rxhash can't tell which weight of a base "
                f"a module such as {quoted(factor.module)} stands for. {remedy}"
            )


def layout_of(shapes: Shapes) -> AdapterLayout:
    modules: dict[tuple[str, str | None, int], Module] = {}
    saved = {}
    unknown = []
    biases = {}
    magnitudes = {}
    for name in shapes:
        factor = factor_named(name)
        bias = _BIAS.search(name)
        magnitude = _MAGNITUDE.search(name)
        if factor:
            depth = factor.module.count(".base_layer") if factor.module.endswith(".base_layer") else 0
            is_mlx = factor.naming is _Naming.MLX
            module = Module(_unwrapped(factor.module), factor.is_embedding, is_mlx, depth=depth)
            module = modules.setdefault((module.name, factor.adapter, depth), module)
            if module.factors.setdefault(factor.side, name) != name:
                unknown.append(name)
        elif bias:
            biases[_unwrapped(name[: bias.start()]), bias["adapter"]] = name
        elif magnitude:
            magnitudes[_unwrapped(name[: magnitude.start()]), magnitude["adapter"]] = name
        elif re.search(r"(^|\.)lora_", name):
            unknown.append(name)
        elif ".original_module." not in name:  # The saved copy of that module takes its place.
            saved[_unwrapped(name)] = name
    for key, module in modules.items():
        module.bias = biases.pop(key[:2], None)
        module.magnitude = magnitudes.pop(key[:2], None)
        if f"{module.name}.alpha" in saved:
            unknown.append(saved.pop(f"{module.name}.alpha"))
    return AdapterLayout(list(modules.values()), saved, [*unknown, *biases.values(), *magnitudes.values()])


def _cannot_fit(module: Module, kind: str) -> FormatError:
    """These factors may well fit their model, so it would be wrong to say that they don't."""
    return FormatError(
        f"The factors of {quoted(module.name)} are those of {kind}, which rxhash can't fit to a base. Merge "
        "the adapter with the library that made it, and compare with that result."
    )


def _refuse_other_products(module: Module, adapter: Shapes) -> None:
    a = module.shape("A", adapter)
    b = module.shape("B", adapter)
    if (module.is_mlx or "experts" in module.name.split(".")) and 3 in (len(a), len(b)):
        raise _cannot_fit(module, "stacked experts in another layout than PEFT's")
    if len(a) == len(b) > 2 and 0 < b[1] < a[0] and a[0] % b[1] == 0:
        raise _cannot_fit(module, "a grouped convolution")


class FittedWeight(NamedTuple):
    weight: str
    #: Whether the weight has a row for each input, as an embedding and GPT-2's Conv1D have.
    is_transposed: bool
    #: The name by which the config gives its rank and its alpha.
    target: str
    #: How many experts the factors hold.
    experts: int = 1
    #: If the weight is one expert's: its number, and the weight's rows among those of the product.
    expert: int | None = None
    rows: range | None = None


def _stacks(names: Collection[str]) -> dict[str, list[list[str]]]:
    """The parameters that transformers stacks from a checkpoint's experts, with the weights of each expert."""
    owners: dict[str, set[int]] = {}
    for name in names:
        match = _ONE_EXPERT.fullmatch(name)
        if match:
            owners.setdefault(match["owner"], set()).add(int(match["number"]))
    stacks = {}
    for owner, numbers in owners.items():
        taken: set[str] = set()
        for parameter, parts in _STACKS:
            experts = [[f"{owner}.{at}.{part}.weight" for part in parts] for at in range(len(numbers))]
            if taken.isdisjoint(parts) and all(name in names for expert in experts for name in expert):
                stacks[f"{owner}.{parameter}"] = experts
                taken.update(parts)
    return stacks


def ties_head(files: Mapping[str, SideFile]) -> bool:
    """Whether the config ties the head to the embedding. Digests decide it, as a manifest has nothing else."""
    keys = files.get("config.json", SideFile()).keys
    if keys is None or "" in keys:  # An empty key stands for a whole file that was not read key by key.
        return False
    for key in ("tie_word_embeddings", "text_config.tie_word_embeddings"):
        if key in keys:
            return keys[key].digest == extra_of(True).digest
    return True  # Older configs leave the setting out when it is true.


class Base:
    """The names and shapes of a base model. `files` are the other files of its folder.

    Of the tensors in `left_out`, only the names are known.
    """

    def __init__(self, shapes: Shapes, files: Mapping[str, SideFile], left_out: Collection[str] = ()) -> None:
        self.shapes = dict(shapes)
        self._left_out = set(left_out)
        self.stacks = _stacks({*shapes, *left_out})
        self._config = files.get("config.json", SideFile()).keys or {}
        self._roots = {name.partition(".")[0] for name in shapes}
        self._has_conv1d = any(
            name.endswith("c_fc.weight") and len(shape) == 2 and shape[0] < shape[1]
            for name, shape in shapes.items()
        )
        #: The embedding that is also the output head, in a checkpoint that stores the two as one.
        self.tied_head: str | None = None
        embeddings = [name for name in shapes if EMBEDDING.search(name)]
        if HEAD not in shapes and len(embeddings) == 1 and ties_head(files):
            self.tied_head = embeddings[0]
            self.shapes[HEAD] = shapes[self.tied_head]

    def own_name(self, name: str) -> str:
        """What the base calls a tensor of the model."""
        root, _, rest = name.partition(".")
        candidates = [name, rest] if root in _BODIES and root not in self._roots else [name]
        for word in sorted(self._roots & _OLD_PREFIXES.keys()):
            candidates += [old + name[len(new) :] for new, old in _OLD_PREFIXES[word] if name.startswith(new)]
        candidates += [each.replace(*_MOE_BLOCK) for each in candidates]
        return next(filter(self._has, candidates), name)

    def _has(self, name: str) -> bool:
        return name in self.shapes or name in self.stacks or name in self._left_out

    def name_in_model(self, name: str, roots: set[str]) -> str:
        """The reverse of `own_name`, for a model that renames the base and whose names start with `roots`."""
        candidates = [f"{root}.{name}" for root in sorted(roots - self._roots)]
        for word in sorted(self._roots & _OLD_PREFIXES.keys()):
            renamed = [new + name[len(old) :] for new, old in _OLD_PREFIXES[word] if name.startswith(old)]
            candidates = renamed + candidates
        return next((each for each in candidates if self.own_name(each) == name), name)

    def may_be_unloaded(self, name: str) -> bool:
        """Whether the model may lack it, as it does the layer after its last, which predicts further tokens."""
        layer = re.match(r"model\.layers\.(\d{1,9})\.", name)
        count = self._config.get("num_hidden_layers")
        if layer and count and count.digest == extra_of(int(layer[1])).digest:
            return True
        return bool(_SELDOM_LOADED.search(name))

    def weight_of(self, module: Module) -> str:
        plain, attention = (self.own_name(f"{module.name}.{each}") for each in ("weight", "in_proj_weight"))
        return attention if attention in self.shapes else plain

    def parameters_of(self, module: Module, config: AdapterConfig) -> list[str]:
        """The module's own parameters that `target_parameters` names, from PEFT's outermost wrapper inward."""
        found = []
        for parameter in {target.rpartition(".")[2] for target in config.target_parameters}:
            name = f"{module.name}.{parameter}"
            if config.targets_parameter(name) and self._has(self.own_name(name)):
                found.append(parameter)
        if len(found) > 1:
            if not set(found) <= set(_DECLARED):
                raise _cannot_fit(module, "several parameters in an unknown order")
            found.sort(key=_DECLARED.index, reverse=True)
        return [f"{module.name}.{parameter}" for parameter in found]

    def fit(self, module: Module, adapter: Shapes, config: AdapterConfig) -> list[FittedWeight] | str:
        """Where the module's factors go, or why they go nowhere."""
        _refuse_other_products(module, adapter)
        for side in "AB":
            if side not in module.factors:
                return f"it has no {side} factor"
        a = module.shape("A", adapter)
        b = module.shape("B", adapter)
        if not (len(a) == len(b) > 1 and a[0] == b[1] > 0 and set(b[2:]) <= {1}):
            return f"A is {list(a)} and B is {list(b)}, which have no product"
        if config.use_dora and math.prod(adapter.get(module.magnitude or "", (0,))) != b[0]:
            return "it has no DoRA magnitude for each output"
        parameters = self.parameters_of(module, config)
        if module.depth >= max(len(parameters), 1):
            return "the base has no parameter for it among the config's target_parameters"
        if parameters:
            return self._fit_parameter(module, adapter, parameters[module.depth])
        fit = self._fit_layer(module, adapter, config.fan_in_fan_out)
        return fit if isinstance(fit, str) else [fit]

    def _fit_parameter(self, module: Module, adapter: Shapes, target: str) -> list[FittedWeight] | str:
        name = self.own_name(target)
        rank, *inputs = module.shape("A", adapter)
        product = (module.shape("B", adapter)[0], *inputs)
        fits = []
        if name in self.stacks:
            experts = len(self.stacks[name])
            for expert, weights in enumerate(self.stacks[name]):
                height = product[0] // len(weights)
                for at, weight in enumerate(weights):
                    shape = self.shapes.get(weight)
                    if shape is None:
                        continue
                    if (shape[0] * len(weights), *shape[1:]) != product or rank % experts:
                        return f"its factors don't fit {experts} experts of {list(shape)}"
                    rows = range(at * height, (at + 1) * height)
                    fits.append(FittedWeight(weight, False, target, experts, expert, rows))
        elif name in self.shapes:
            shape = self.shapes[name]
            if shape == product:
                return [FittedWeight(name, False, target)]
            if (
                len(shape) != 3
                or not shape[0]
                or rank % shape[0]
                or shape[1:] not in (product, product[::-1])
            ):
                return f"its factors need experts of {list(product)}, and the base has {list(shape)}"
            is_transposed = shape[1:] != product
            if shape[1] == shape[2]:
                is_transposed = self._has_transposed_experts(module, adapter)
            fits.append(FittedWeight(name, is_transposed, target, shape[0]))
        return fits

    def _has_transposed_experts(self, module: Module, adapter: Shapes) -> bool:
        """For a square parameter. PEFT asks the module's class, which its other parameters give away."""
        first = self.shapes.get(self.own_name(f"{module.name}.gate_up_proj"), ())
        last = self.shapes.get(self.own_name(f"{module.name}.down_proj"), ())
        if len(first) == len(last) == 3:
            stored = first[1:], last[1:]
            own = {name: shape for name, shape in adapter.items() if f"{module.name}." in name}
            for other in layout_of(own).modules:
                product = other.shape("B", adapter)[:1] + other.shape("A", adapter)[1:]
                if (product in stored) != (product[::-1] in stored):
                    return product not in stored
            if first[1:] == (2 * last[2], last[1]):
                return False
            if self._has(self.own_name(f"{module.name}.down_proj_bias")):  # As gpt-oss has.
                return True
        raise _cannot_fit(module, "square experts that may be stored either way round")

    def _fit_layer(self, module: Module, adapter: Shapes, fan_in_fan_out: bool) -> FittedWeight | str:
        weight = self.weight_of(module)
        if weight not in self.shapes:
            return "the base has no weight of that name"
        if module.is_mlx and self.own_name(f"{module.name}.scales") in self.shapes:
            raise FormatError(
                f"The base's {quoted(weight)} is quantised by MLX, so its shape is not the layer's. Give the "
                "base from before it was quantised."
            )
        shape = self.shapes[weight]
        product = (module.shape("B", adapter)[0], *module.shape("A", adapter)[1:])
        # PEFT keeps one fan_in_fan_out for all layers, though it turns each as its own class needs.
        if len(product) > 2:
            ways = [False]
        elif module.is_embedding or (self._has_conv1d and _CONV1D.search(module.name)):
            ways = [True]
        elif module.is_mlx and _MAY_BE_EMBEDDING.search(module.name):
            ways = [True, False]
        else:
            ways = [True, False] if fan_in_fan_out else [False]
        for is_transposed in ways:
            if shape == (product[::-1] if is_transposed else product):
                return self._with_bias(module, adapter, FittedWeight(weight, is_transposed, module.name))
        needed = product[::-1] if ways[0] else product
        return f"its factors need a weight of {list(needed)}, and the base's is {list(shape)}"

    def bias_of(self, module: Module) -> str:
        return self.own_name(f"{module.name}.bias")

    def _with_bias(self, module: Module, adapter: Shapes, fit: FittedWeight) -> FittedWeight | str:
        if module.bias:
            shape = adapter[module.bias]
            if len(shape) != 1 or self.shapes.get(self.bias_of(module)) != shape:
                return f"the base has no {quoted(self.bias_of(module))} that fits the bias of B"
        return fit


def unfit_factors(adapter: Shapes, base: Base, config: AdapterConfig) -> dict[str, str]:
    """Each factor that fits no weight of the base, with the reason."""
    layout = layout_of(adapter)
    # An adapter brings its own embedding if the vocabulary was resized.
    saved = {base.own_name(name): adapter[own] for name, own in layout.saved.items()}
    base.shapes |= {name: shape for name, shape in saved.items() if name in base.shapes}
    fits = ((module, base.fit(module, adapter, config)) for module in layout.modules)
    return {name: fit for module, fit in fits if isinstance(fit, str) for name in module.factors.values()}


def _in_any_layer(module: str) -> str:
    return re.sub(r"\.\d+(?=\.|$)", ".*", module)


def unadapted_weights(adapter: Shapes, base: Base, config: AdapterConfig) -> list[str]:
    """The base's weights that the config targets and that have no factors. PEFT loads those untrained."""
    if config.file is None or config.is_mlx:
        return []
    modules = []
    parameters: set[str] = set()
    for module in layout_of(adapter).modules:
        own = base.parameters_of(module, config)
        parameters.update(map(base.own_name, own[module.depth : module.depth + 1]))
        if not own:
            modules.append(module)
    adapted = {base.weight_of(module) for module in modules} | parameters
    kinds = {_in_any_layer(module.name) for module in modules}
    roots = {module.name.partition(".")[0] for module in modules}
    is_renamed = any(not base.weight_of(module).startswith(module.name) for module in modules)
    has_experts = any(".experts." in module.name for module in modules)
    found = []
    for name, shape in base.shapes.items():
        if name in adapted or len(shape) < 2 or not name.endswith(".weight"):
            continue
        path = (base.name_in_model(name, roots) if is_renamed else name).removesuffix(".weight")
        has_kin = _in_any_layer(path) in kinds
        is_targeted = config.targets(path)
        if is_targeted is None:  # PEFT then goes by the module's class, which is the same in each layer.
            is_targeted = has_kin
        # transformers joins a checkpoint's experts into one parameter, which is then no module.
        is_joined = ".experts." in name and not has_experts
        if is_targeted and not is_joined and not base.may_be_unloaded(name):
            found.append(name)
    for name in (base.shapes.keys() | base.stacks.keys()) - adapted if config.target_parameters else ():
        is_targeted = any(map(config.targets_parameter, (name, name.replace(*_MOE_BLOCK[::-1]))))
        if is_targeted and not base.may_be_unloaded(name):
            found += [weight for expert in base.stacks.get(name, [[name]]) for weight in expert]
    return sorted(set(found))
