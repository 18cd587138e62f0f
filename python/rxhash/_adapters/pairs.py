"""Pairs each A factor with its B, and says whether the pair can change a model's output."""

from __future__ import annotations

import re
from collections.abc import Mapping

from .._base.text import quoted
from .._errors import FormatError
from .._hashing.zeros import tree_of_zeros
from .._manifest import TensorDigest
from .config import AdapterConfig
from .factors import Factor, factor_named
from .reading import WEIGHTS, AdapterContents, Numbers


def is_zero_bytes(tensor: TensorDigest) -> bool:
    return tensor.digest == tree_of_zeros(tensor.nbytes)


class FactorPair:
    """The factors of one module, by side. A side may be absent, or an empty placeholder."""

    def __init__(self, factor: Factor, numbers: Mapping[str, Numbers]) -> None:
        """`factor` is either of the two."""
        self._factor = factor
        self.module, self.adapter, self.is_embedding = factor.module, factor.adapter, factor.is_embedding
        self.factors: dict[str, TensorDigest] = {}
        self.placeholders: set[str] = set()
        self._numbers = numbers
        # kohya's tools keep a module's alpha in a tensor, and AdaLoRA keeps a scale for each component.
        prefix, suffix = (
            (f"{self.module}." if self.module else ""),
            (f".{self.adapter}" if self.adapter else ""),
        )
        # LyCORIS may put a convolution's kernel between the factors, which mixes their components.
        self._middle = f"{prefix}lora_mid.weight"
        self._scale_kinds = {
            f"{prefix}alpha": "alpha",
            f"{prefix}lora_E{suffix}": "lora_E",
            self._middle: "lora_mid",
        }
        self.scales = [name for name in self._scale_kinds if name in numbers]
        # With PEFT's lora_bias, B has a bias, which changes the output whatever the factors are.
        self._bias = numbers.get(f"{prefix}lora_B{suffix}.bias") or numbers.get(f"{prefix}lora_up.bias")

    @property
    def name(self) -> str:
        """The name of its B factor, or else of its A."""
        return self.factors[max(self.factors)].name

    @property
    def owner(self) -> tuple[str | None, bool]:
        """A key that the pairs of one adapter share. PEFT loads only its own file, so other files count apart."""
        return self.adapter, self._numbers[self.name].file.rpartition("/")[2] == WEIGHTS

    def _axes(self) -> list[tuple[int, int, int, int]]:
        return [
            self._factor._replace(side=side).axes(each.shape) for side, each in sorted(self.factors.items())
        ]

    def _convolution_rank(self) -> int | None:
        """The rank, if the shapes fit as a 1-D or a grouped convolution's do, and not in the usual way."""
        if len(self.factors) < 2 or self._fits_as_matrices():
            return None
        a, b = self.factors["A"].shape, self.factors["B"].shape
        groups, rest = divmod(a[0], b[1])
        fits = len(a) == len(b) > 2 and set(b[2:]) == {1} and not rest and b[0] % groups == 0
        return a[0] if fits else None

    def _fits_as_matrices(self) -> bool:
        (a_experts, _, a_rank, _), (b_experts, _, b_rank, _) = self._axes()
        return a_rank == b_rank and (a_experts == b_experts or 1 in (a_experts, b_experts))

    def ranks(self, config: AdapterConfig) -> set[int]:
        if rank := self._convolution_rank():
            return {rank}
        ranks = {axes[2] for axes in self._axes()}
        if config.stacked_parameters(self.module):
            # For target_parameters, PEFT joins the factors of all experts along the rank.
            return {next((each for each in config.ranks if rank % each == 0), rank) for rank in ranks}
        return ranks

    def _name_in(self, config: AdapterConfig) -> str | None:
        if config.is_mlx or config.peft_type != "LORA" or config.stacked_parameters(self.module):
            return None
        return self._factor.name_in_config

    def other_declared_rank(self, config: AdapterConfig) -> int | None:
        """The rank that the config gives its module, if its factors have another."""
        if config.rank is None:
            return None
        name = self._name_in(config)
        allowed = config.ranks if name is None else [config.rank_of(name) or config.rank]
        return None if self.ranks(config) <= set(allowed) else allowed[0]

    def is_untargeted(self, config: AdapterConfig) -> bool:
        """Whether PEFT would make no layer for these factors, and so leave them out as it loads the rest."""
        name = self._name_in(config)
        return name is not None and config.targets(name) is False

    def defect(self) -> str | None:
        """Why a loader could not use the pair."""
        if absent := {"A", "B"} - self.factors.keys() - self.placeholders:
            return f"it has no {absent.pop()} factor"
        if len(self.factors) == 2 and not (self._fits_as_matrices() or self._convolution_rank()):
            return "the shapes of its A and B factors don't fit each other"
        return None

    def why_untrained(self, config: AdapterConfig) -> str | None:
        """Why the pair can't change a model's output with finite numbers, or None if it can."""
        if defect := self.defect():
            return defect
        if self.placeholders:
            return f"{min(self.placeholders)} is an empty placeholder"
        a, b = (self._numbers[self.factors[side].name] for side in "AB")
        if (
            flaw := a.flaw
            or b.flaw
            or next((f for name in self.scales if (f := self._numbers[name].flaw)), None)
        ):
            return f"it holds {flaw}"
        for side, numbers in (("B", b), ("A", a)):
            if not numbers.nonzero:
                return f"{side} is all {'zero' if is_zero_bytes(self.factors[side]) else 'zero or -0.0'}"
        rows, columns = a.components, b.components
        if (
            rows is not None
            and columns is not None
            and self._fits_as_matrices()
            and self._middle not in self.scales
            and not (rows & columns).any()
        ):
            return "B is zero wherever A is not, so their product is zero"
        for name in self.scales:
            if not self._numbers[name].nonzero:
                return f"its {self._scale_kinds[name]} tensor is 0"
        setting = config.zero_alpha(self.module)
        return setting and f"{setting} is 0"

    def lone_shard(self) -> tuple[int, int] | None:
        """Which of how many equal runs of B's rows has all of its values, if one has."""
        b = self.factors.get("B")
        if b is None or len(b.shape) != 2 or self.is_embedding or self._factor.is_transposed(b.shape):
            return None
        rows, rank = b.shape
        first, end = self._numbers[b.name].extent
        first, size = first // rank, -(-end // rank) - first // rank
        count = -(-rows // size) if size > 0 and end - first * rank > rank else 0
        return (
            (first // size, count) if count > 1 and first % size == 0 and -(-rows // count) == size else None
        )

    @property
    def may_be_fused(self) -> bool:
        """Of a fused weight, an adapter may cover only one part."""
        return bool(
            re.search(r"(?i)qkv|kv|c_attn|query_key|gate_up|in_proj|linear1|w_pack|expert", self.module)
        )

    def why_not_fresh(self) -> str | None:
        def starts_at_zero(zero: str, other: str) -> bool:
            return (zero not in self.factors or is_zero_bytes(self.factors[zero])) and (
                other not in self.factors or self._numbers[self.factors[other].name].nonzero
            )

        # PEFT starts an embedding's A at zero, where a linear layer's B is.
        if starts_at_zero("B", "A") or (
            self.is_embedding and len(self.factors) == 2 and starts_at_zero("A", "B")
        ):
            return "the bias of a B factor is not zero" if self._bias and self._bias.nonzero else None
        if "B" not in self.factors or is_zero_bytes(self.factors["B"]):
            return "an A factor is zero"
        return f"a B factor {'is not zero' if self._numbers[self.name].nonzero else 'holds -0.0'}"


def other_changes(numbers: Mapping[str, Numbers]) -> set[str]:
    """Why LyCORIS' other kinds of tensor, beside the factors, keep an adapter from being fresh."""
    reasons, products = set(), dict[str, bool]()
    for name, each in numbers.items():
        module, _, last = name.rpartition(".")
        if last in ("diff", "diff_b") and each.nonzero:
            reasons.add(f"a {last} tensor, which is added to the base, is not zero")
        elif last.startswith(("hada_", "lokr_")):
            # Such a module is a product, which starts with one of its parts at zero.
            products[module] = products.get(module, True) and bool(each.nonzero)
    if any(products.values()):
        reasons.add("a LoHa or LoKr module has no part that is zero")
    return reasons


def pair_up(contents: AdapterContents, tensors: Mapping[str, TensorDigest]) -> list[FactorPair]:
    """Every pair that has a factor. One made of two placeholders is left out."""
    pairs: dict[Factor, FactorPair] = {}
    for name, tensor in tensors.items():
        if not (factor := factor_named(name)):
            continue
        pair = pairs.setdefault(factor._replace(side=""), FactorPair(factor, contents.numbers))
        side = factor.side
        if side in pair.factors or side in pair.placeholders:
            raise FormatError(
                f"{contents.label}: {quoted(name)} is the second {side} factor of its module. "
                "Export the adapter again."
            )
        if not tensor.nbytes:
            pair.placeholders.add(side)
        elif len(tensor.shape) < 2:
            raise FormatError(
                f"{contents.label}: the factor {quoted(name)} is not a matrix. Export the adapter again."
            )
        else:
            pair.factors[side] = tensor
    return [pair for pair in pairs.values() if pair.factors]
