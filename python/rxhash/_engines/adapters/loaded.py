"""Reads an adapter inside one rank of an engine, with no code for any layer's layout.

An engine keeps a registered copy of the adapter, and fills a slot from it for the kernels. Its own loader runs on
factors that hold only their own number, which shows where each lies in the registered copy. Its own code then fills
a spare slot from that copy, which the live slot must equal.
"""

from __future__ import annotations

import abc
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from ..._base.text import first_line
from ..._frameworks.torch.tensors import DTYPE_NAMES, INTEGER_OF_WIDTH
from ..._hashing.workers import Workers
from ..messages import AdapterAnswer, Listed, is_of_experts
from ..plan import digests_of

Tensors = dict[str, torch.Tensor]


class Slot(NamedTuple):
    """The buffers that the kernels of one layer read."""

    #: The tensors of the registered copy that may go into it.
    keys: Sequence[str]
    #: Each has an entry for every slot along its first axis.
    buffers: Tensors
    #: Given values for the keys, and buffers of one entry, it runs the engine's code that fills that entry.
    fill: Callable[[Tensors, Tensors], None]


class LoadedAdapter(abc.ABC):
    """Each method may use its engine's internals. None may write to what the engine serves with."""

    name: str

    @abc.abstractmethod
    def dtype(self) -> torch.dtype:
        """That of the slots."""

    @abc.abstractmethod
    def scale(self) -> float | None:
        """What the kernels multiply by. None if the engine has multiplied the B factors by it instead."""

    @abc.abstractmethod
    def registered(self) -> Tensors:
        """Its registered copy, by keys of the engine's own."""

    @abc.abstractmethod
    def register(self, factors: Tensors) -> Tensors:
        """The registered copy that the engine would make of these factors at scale 1, in their own dtype."""

    @abc.abstractmethod
    def index(self) -> int | None:
        """Its entry in the buffers. None if it is not active, so that its next request fills a slot anew."""

    @abc.abstractmethod
    def slots(self) -> Iterator[Slot]:
        """One for each layer that can take an adapter, whether this one has factors for it or not."""

    @abc.abstractmethod
    def unread(self) -> list[str]:
        """What it holds besides factors."""


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(INTEGER_OF_WIDTH[tensor.itemsize])


class _AdapterReading:
    def __init__(self, adapter: LoadedAdapter, listing: Sequence[Listed]) -> None:
        self._adapter = adapter
        self._listing = listing
        self._registered = adapter.registered()
        self._changed: dict[str, str] = {}
        self._unexpected: list[str] = []
        self._unread = adapter.unread()
        dtype = torch.int16 if len(listing) < 2**15 else torch.int32
        numbered = {
            each.name: torch.full(each.shape, number, dtype=dtype) for number, each in enumerate(listing, 1)
        }
        #: For each element of the registered copy, the number of the factor that it should come from, or else 0.
        self._numbers = adapter.register(numbered) if numbered else {}

    def _factors_in(self, key: str) -> list[tuple[int, Listed]]:
        if key not in self._numbers:
            return []
        counts = self._numbers[key].flatten().bincount().tolist()
        return [
            (number, self._listing[number - 1]) for number, count in enumerate(counts) if number and count
        ]

    def _fits(self, key: str) -> bool:
        return key in self._numbers and self._numbers[key].shape == self._registered[key].shape

    def _unpack(self, key: str) -> Iterator[tuple[str, torch.Tensor]]:
        """The factors in one tensor of the registered copy, as they go into a slot."""
        held = self._registered[key].to("cpu", self._adapter.dtype())
        if key not in self._numbers:
            (self._unread if is_of_experts(key) else self._unexpected).append(key)
            return
        if not self._fits(key):
            why = f"{key} has the shape {list(held.shape)} there, and not {list(self._numbers[key].shape)}"
            self._changed |= {factor.name: why for _, factor in self._factors_in(key)}
            return
        numbers = self._numbers[key]
        if held[numbers == 0].any():  # An engine puts zeros in the place of a fused layer's absent factors.
            self._unexpected.append(key)
        for number, factor in self._factors_in(key):
            # It may also repeat one factor for each part of such a layer.
            first, *others = held[numbers == number].view(-1, math.prod(factor.shape))
            if not all(torch.equal(_bits(first), _bits(each)) for each in others):
                self._changed[factor.name] = f"its copies in {key} differ"
            yield factor.name, first

    def _places(self, slot: Slot, key: str, number: int | None = None) -> Tensors:
        """Where the slot has the values of a registered tensor, or of one factor in that."""
        dtype = self._adapter.dtype()
        values = {each: torch.zeros_like(self._registered[each], dtype=dtype) for each in slot.keys}
        values[key].masked_fill_(torch.tensor(True) if number is None else self._numbers[key] == number, 1)
        spare = {name: torch.zeros_like(each[:1]) for name, each in slot.buffers.items()}
        slot.fill(values, spare)
        return {name: each != 0 for name, each in spare.items()}

    def _check_slot(self, slot: Slot, index: int) -> None:
        live = {name: each[index : index + 1] for name, each in slot.buffers.items()}
        # What the engine does not write, as beyond the adapter's rank, its kernels do not read.
        spare = {name: each.clone() for name, each in live.items()}
        slot.fill({key: self._registered[key] for key in slot.keys}, spare)
        wrong = {name: _bits(live[name]) != _bits(each) for name, each in spare.items()}
        wrong = {name: each for name, each in wrong.items() if each.any()}
        for key in filter(self._fits, slot.keys if wrong else ()):
            for number, factor in self._factors_in(key):
                places = self._places(slot, key, number)
                if any((each & places[name]).any() for name, each in wrong.items()):
                    self._changed[factor.name] = "the slot that the kernels read differs from the loaded copy"
                wrong = {name: each & ~places[name] for name, each in wrong.items()}
        for name, each in wrong.items():
            if each.any():
                self._changed[name] = "the slot that the kernels read has values that are not the adapter's"

    def answer(self, workers: Workers) -> AdapterAnswer:
        index = self._adapter.index()
        served = set()
        for slot in self._adapter.slots():
            for key in filter(self._fits, slot.keys):
                if any(each.any() for each in self._places(slot, key).values()):
                    served.add(key)
            if index is not None:
                self._check_slot(slot, index)
        digests: dict[str, str] = {}
        unserved: list[str] = []
        for key in self._registered:
            factors = dict(self._unpack(key))
            digests |= zip(factors, digests_of(factors.values(), workers), strict=True)
            unserved += () if key in served else factors
        dtype = DTYPE_NAMES[self._adapter.dtype()]
        return AdapterAnswer(
            "", dtype, self._adapter.scale(), digests, self._changed, self._unexpected, self._unread, unserved
        )


def read_adapters(
    adapters: Sequence[LoadedAdapter], listing: Sequence[Listed] | None, workers: Workers
) -> Mapping[str, AdapterAnswer]:
    if listing is None:
        return {each.name: AdapterAnswer("it was not asked about") for each in adapters}
    answers = {}
    for adapter in adapters:
        try:
            with torch.inference_mode():
                answers[adapter.name] = _AdapterReading(adapter, listing).answer(workers)
        except Exception as error:  # Another version of an internal interface can raise anything.
            cause = f"{type(error).__name__}: {first_line(error)}"
            answers[adapter.name] = AdapterAnswer(f"rxhash can't read it in this engine ({cause})")
    return answers
