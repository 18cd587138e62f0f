"""What PEFT's own merge would make of a live model, one layer at a time. The model is left as it is.

Each layer's `merge` runs on a shallow copy of it, in which only the weights that it writes are cloned.
"""

from __future__ import annotations

import copy
import functools
import math
import threading
from collections.abc import Callable, Iterable
from typing import Any

import torch

from .._base.libraries import is_instance
from .._base.text import first_line, quoted
from .._errors import FormatError
from .._frameworks.torch.modules import survey_modules
from .._frameworks.torch.stacks.table import is_sharded
from .._frameworks.torch.tensors import TorchTensor, from_torch
from .._tensor.base import Tensor
from .._tensor.views import part_of
from .live import base_of

TAP_THE_SYNC = "Pass what the sync sends through rxhash.tap, and check against that."


def _cannot_merge(cause: str) -> FormatError:
    return FormatError(f"rxhash can't compute the merge of this PEFT model, as {cause}. {TAP_THE_SYNC}")


def _layers(root: Any) -> list[Any]:
    return [
        each for each in root.modules() if is_instance(each, "peft.tuners.tuners_utils", "BaseTunerLayer")
    ]


def _copy_with(module: Any, clones: dict[int, torch.Tensor]) -> Any:
    """A merge also writes to the layer's lists and caches, so the copy has its own."""
    twin = object.__new__(type(module))
    for name, value in vars(module).items():
        vars(twin)[name] = copy.copy(value) if isinstance(value, list | dict | set) else value
    for name, parameter in module._parameters.items():
        twin._parameters[name] = clones.get(id(parameter), parameter)
    for name, child in module._modules.items():
        twin._modules[name] = None if child is None else _copy_with(child, clones)
    return twin


def _weights(layers: Iterable[Any]) -> dict[int, torch.Tensor]:
    return {id(each): each for layer in layers for each in layer.get_base_layer().parameters()}


def _merge(layers: tuple[Any, ...]) -> dict[int, torch.Tensor]:
    """Each of their weights as it would be afterwards, by the identity of the live one."""
    weights = _weights(layers)
    clones: dict[int, torch.Tensor] = {
        key: torch.nn.Parameter(each.detach().clone(), False) for key, each in weights.items()
    }
    twins = [_copy_with(layer, clones) for layer in layers]
    try:
        with torch.no_grad():
            for twin in twins:
                twin.merge()
    except Exception as error:
        raise _cannot_merge(f"PEFT's merge fails ({first_line(error)})") from None
    is_in_place = _weights(twins).keys() == set(map(id, clones.values())) and all(
        (clones[key].dtype, clones[key].stride()) == (each.dtype, each.stride())
        for key, each in weights.items()
    )
    if not is_in_place:
        raise _cannot_merge(f"merging a {type(layers[0]).__name__} replaces its weights")
    return clones


class _MergedTensor(Tensor):
    """The view of a merged weight that `unmerged` is of the live one."""

    __slots__ = ("merged", "unmerged", "weight")

    def __init__(
        self, unmerged: TorchTensor, weight: torch.Tensor, merged: Callable[[], torch.Tensor]
    ) -> None:
        super().__init__(unmerged.name, unmerged.dtype, unmerged.shape, unmerged.nbytes)
        self.unmerged = unmerged
        self.weight = weight
        self.merged = merged

    def identity(self) -> Any:
        return self.unmerged.identity()

    def read(self, start: int, stop: int) -> memoryview:
        like = self.unmerged.tensor
        merged = self.merged().detach()
        offset = merged.storage_offset() + like.storage_offset() - self.weight.storage_offset()
        return from_torch(self.name, merged.as_strided(like.shape, like.stride(), offset)).read(start, stop)


@part_of.register
def _part_of_merged(whole: _MergedTensor, name: str, axis: int, start: int, size: int | None) -> Tensor:
    part = part_of(whole.unmerged, name, axis, start, size)
    assert isinstance(part, TorchTensor)
    return _MergedTensor(part, whole.weight, whole.merged)


class LiveMerge:
    """`module` has the names of the merged model, and `apply` gives its tensors the merged values."""

    def __init__(self, model: Any) -> None:
        root = survey_modules(model).root
        self.module = base_of(root, keeps_saved_modules=True)
        #: For each weight that the merge may write, the layers that do so, in order. Tied layers share one.
        self._writers: dict[int, list[Any]] = {}
        self._live: dict[int, torch.Tensor] = {}
        if not any(layer.merged for layer in _layers(root)):
            self._find_writers(model, root)
        # The experts of a layer come from two weights in turn.
        self._merge = functools.lru_cache(2)(_merge)
        self._lock = threading.Lock()

    @property
    def is_computed(self) -> bool:
        return bool(self._writers)

    def _find_writers(self, model: Any, root: Any) -> None:
        for module in root.modules():
            for config in vars(module).get("peft_config", {}).values():
                if config.peft_type != "LORA":
                    raise _cannot_merge(f"it has a {type(config).__name__} and not only LoRA")
        if is_sharded(model):
            raise _cannot_merge("it is sharded")
        self._live = _weights(_layers(root))
        for weight in self._live.values():
            if (
                type(weight) is not torch.nn.Parameter
                or weight.itemsize < 2
                or not weight.is_floating_point()
            ):
                raise _cannot_merge("its base is quantized")
            if weight.is_meta or not weight.is_contiguous():
                raise _cannot_merge("some of its weights are offloaded or strided")
        for layer in _layers(root):
            for key in _weights([layer]):
                self._writers.setdefault(key, []).append(layer)

    def _merged(self, key: int) -> torch.Tensor:
        with self._lock:
            return self._merge(tuple(self._writers[key]))[key]

    def apply(self, tensors: Iterable[Tensor]) -> list[Tensor]:
        by_storage: dict[int, list[torch.Tensor]] = {}
        for weight in self._live.values():
            by_storage.setdefault(weight.untyped_storage()._cdata, []).append(weight)
        covered = dict.fromkeys(self._live, 0)
        result = []
        for tensor in tensors:
            if isinstance(tensor, TorchTensor):
                weights = by_storage.get(tensor.storage._cdata, [])
                address = tensor.tensor.data_ptr()
                owners = [each for each in weights if 0 <= address - each.data_ptr() < each.nbytes]
                if len(owners) > 1:
                    raise _cannot_merge(
                        f"several of its parameters share the memory of {quoted(tensor.name)}"
                    )
                if owners:
                    (weight,) = owners
                    covered[id(weight)] += math.prod(tensor.shape)
                    tensor = _MergedTensor(tensor, weight, functools.partial(self._merged, id(weight)))
            result.append(tensor)
        # A tensor that a checkpoint's conversion computes from a weight would still have the base's values.
        for name, weight in self.module.named_parameters():
            if covered.get(id(weight), math.inf) < weight.numel():
                raise _cannot_merge(f"a checkpoint holds {quoted(name)} in another form")
        return result
