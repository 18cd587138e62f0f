"""The adapter that the user named, and how the adapters that an engine has loaded differ from it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from .._adapters.factors import factor_named
from .._adapters.opening import Adapter
from .._diff.findings import Difference
from .._diff.verdict import Outcome, Sort
from .._errors import FormatError
from .._hashing.digests import hash_tensors
from .._ranks.team import Team
from .._tensor.base import BytesTensor, Tensor
from .._tensor.views import cast_bytes
from .asking import RankAnswer
from .boxes import whole_box
from .judge import adapter_title, on_ranks
from .messages import AdapterAnswer, Listed, is_of_experts
from .reference import Reference, ReferenceBox, in_dtype

_NONE_LOADED = (
    "the engine has no adapter loaded. Load it, or if the engine holds the merged weights, check against those or "
    "against the PEFT model, without adapter= (--adapter)"
)


class _Form(NamedTuple):
    """How an engine holds the factors."""

    dtype: str
    #: Whether it has multiplied the B factors by the scale.
    is_scaled: bool


def _form_of(answer: AdapterAnswer) -> _Form:
    return _Form(answer.dtype, answer.scale is None)


def _times(tensor: Tensor, scale: float) -> Tensor:
    """As torch multiplies in place: in float32, and then rounded to the tensor's dtype."""
    wide = in_dtype(tensor, "F32")
    product = (np.frombuffer(wide.read(0, wide.nbytes), np.float32) * np.float32(scale)).tobytes()
    data = product if tensor.dtype == "F32" else cast_bytes(product, "F32", tensor.dtype)
    return BytesTensor(tensor.name, tensor.dtype, tensor.shape, memoryview(data), False)


class NamedAdapter:
    """If the trainer is sharded, every rank of it takes each step."""

    def __init__(self, adapter: Adapter, reference: Reference, team: Team) -> None:
        self._tensors = adapter.tensors
        self._reference = reference
        self._team = team
        self._digests: dict[_Form, dict[str, str]] = {}
        #: The factors that the engine is asked about, and the scale of each B among them.
        self.listing: list[Listed] = []
        self._scales: dict[str, float] = {}
        #: What is found whatever the engine holds.
        self._faults: list[Difference] = []
        others = []
        for name, tensor in sorted(adapter.tensors.items()):
            factor = factor_named(name)
            module = factor and factor.name_in_config
            if not (factor and module):
                others.append(name)
            elif is_of_experts(name) or len(tensor.shape) != 2 or not tensor.nbytes:
                note = "rxhash proves the factors of linear layers and embeddings, and not those of experts"
                self._faults.append(Difference("unchecked", name, note=note))
            else:
                self.listing.append(Listed(name, tensor.dtype, tensor.shape))
                self._check_fit(tensor, module, tensor.shape[factor.side == "A"])
                if adapter.settings.targets(module) is False:
                    note = (
                        "the adapter's config leaves this layer out, so PEFT ignores what an engine applies"
                    )
                    self._faults.append(Difference("unexpected", name, note=note))
                if factor.side == "B":
                    self._scales[name] = adapter.settings.scale(module, tensor.shape[1])
        if len(others) == len(adapter.tensors):
            raise FormatError(
                f"{adapter.label}: it has no lora_A or lora_B factors. Give a LoRA adapter of PEFT."
            )
        if adapter.settings.use_dora:
            self._faults.append(Difference("unchecked", "use_dora", note="no engine's DoRA can be proved"))
        self._check_others(others)

    def _check_fit(self, factor: Tensor, module: str, size: int) -> None:
        """An engine pads or cuts a factor of another model's adapter without a word."""
        weight = self._reference.tensors.get(f"{module}.weight")
        if weight and weight.dtype in ("F32", "BF16", "F16") and size not in weight.shape:
            note = f"its shape {list(factor.shape)} does not fit {weight.name}, which is {list(weight.shape)}"
            self._faults.append(Difference("changed", factor.name, note=note))

    def _check_others(self, names: list[str]) -> None:
        """PEFT saves the embeddings beside their factors. The engine serves the base's, so they must be equal."""
        reference = self._reference
        boxes = {}
        for name in names:
            own = reference.names.get(name.removeprefix("base_model.model.").replace(".base_layer.", "."))
            if own and reference.tensors[own].shape == self._tensors[name].shape:
                boxes[name] = ReferenceBox(own, whole_box(reference.tensors[own].shape))
        expected = reference.digests(boxes.values())
        found = self._digest(
            in_dtype(self._tensors[name], reference.tensors[box.name].dtype) for name, box in boxes.items()
        )
        for name in names:
            if name not in boxes or found[name] != expected[boxes[name]]:
                note = "it is neither a LoRA factor nor a tensor of the base, and the engine may not use it"
                self._faults.append(Difference("unchecked", name, note=note))

    def _digest(self, tensors: Iterator[Tensor]) -> dict[str, str]:
        def digest() -> dict[str, str]:
            return {
                each.name: hash_tensors("tree", [each], self._reference.workers).rows()[0][4]
                for each in tensors
            }

        return self._team.on_rank(0, digest)

    def _as_held(self, form: _Form) -> Iterator[Tensor]:
        for name, _, _ in self.listing:
            tensor = in_dtype(self._tensors[name], form.dtype)
            yield _times(tensor, self._scales[name]) if form.is_scaled and name in self._scales else tensor

    def _faults_in(self, answer: AdapterAnswer) -> Iterator[tuple[str, str, str]]:
        """The kind, name and note of each finding about what one rank holds."""
        form = _form_of(answer)
        if form not in self._digests:
            self._digests[form] = self._digest(self._as_held(form))
        for name, digest in answer.digests.items():
            scale = self._scales.get(name)
            if digest != self._digests[form].get(name):
                yield (
                    "changed",
                    name,
                    "its values or its scale" if form.is_scaled and scale is not None else "",
                )
            elif not (
                scale is None or answer.scale is None or math.isclose(scale, answer.scale, rel_tol=1e-12)
            ):
                yield "changed", name, f"the engine scales it by {answer.scale:.9g}, and not by {scale:.9g}"
        yield from (("changed", name, why) for name, why in answer.changed.items())
        yield from (
            ("unexpected", name, "the engine's adapter has more factors") for name in answer.unexpected
        )
        yield from (
            ("unchecked", name, "rxhash can't read this part of an adapter") for name in answer.unread
        )

    def _differences(self, loaded: str, ranks: Sequence[RankAnswer]) -> list[Difference]:
        found: dict[tuple[str, str], tuple[str, list[RankAnswer]]] = {}
        # The stages of a pipeline share out the layers, so that one of each line of ranks must serve a factor.
        lines: dict[tuple[int, ...], list[RankAnswer]] = {}

        def add(kind: str, name: str, note: str, where: list[RankAnswer]) -> None:
            found.setdefault((kind, name), (note, []))[1].extend(where)

        def answers_of(some: list[RankAnswer]) -> list[AdapterAnswer]:
            return [rank.answer["factors"][loaded] for rank in some if loaded in rank.answer["factors"]]

        for rank in ranks:
            place = tuple(index for kind, (index, _) in rank.answer["place"].items() if kind != "pp")
            lines.setdefault(place, []).append(rank)
            answer = rank.answer["factors"].get(loaded)
            if answer is None:
                add("missing", adapter_title(loaded), "it is not loaded there", [rank])
            elif answer.error:
                add(
                    "unchecked",
                    adapter_title(loaded),
                    answer.error,
                    [rank],
                )
            else:
                for fault in self._faults_in(answer):
                    add(*fault, [rank])
        for (replica, *_), line in lines.items():
            answers = answers_of(line)
            if len(answers) < len(line) or any(each.error for each in answers):
                continue
            # A rank's share of a sharded factor may be empty, so one rank of the replica with a slot is enough.
            peers = answers_of([rank for rank in ranks if rank.answer["place"]["dp"][0] == replica])
            served = {name for each in peers for name in each.digests.keys() - each.unserved}
            for name, _, _ in self.listing:
                is_held = name in served and any(name in each.digests for each in answers)
                if not (is_held or any(name in each.changed for each in answers)):
                    add("missing", name, "the engine did not load it, or has no slot for its layer", line)
        return [on_ranks(kind, name, note, where) for (kind, name), (note, where) in found.items()]

    def judge(self, ranks: Sequence[RankAnswer]) -> tuple[list[str], Outcome]:
        """The loaded adapters that are taken for this one: each that equals it, or else the nearest."""
        names = sorted({name for rank in ranks for name in rank.answer["factors"]})
        if not names:
            return [], Outcome(Sort.TENSOR, differences=[Difference("missing", "adapter", note=_NONE_LOADED)])
        found = {name: self._differences(name, ranks) for name in names}

        def distance(name: str) -> tuple[bool, int]:
            return any(each.name == adapter_title(name) for each in found[name]), len(found[name])

        nearest = min(names, key=distance)
        taken = [name for name in names if name == nearest or not found[name]]
        return taken, Outcome(Sort.TENSOR, (), (), [*self._faults, *found[nearest]], (), len(self.listing))
