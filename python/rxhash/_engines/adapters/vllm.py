"""An adapter that a worker of vLLM has loaded."""

from __future__ import annotations

import copy
import functools
from collections.abc import Iterator
from typing import Any

import torch

from .loaded import LoadedAdapter, Slot, Tensors

_SIDES = ("lora_a", "lora_b")


def _numbered(name: str, value: Any) -> Tensors:
    """A fused layer has a tensor for each of its parts, or None for a part that the adapter leaves alone."""
    if isinstance(value, torch.Tensor):
        return {name: value}
    return {f"{name}[{part}]": each for part, each in enumerate(value) if each is not None}


def _replaced(name: str, value: Any, by: Tensors) -> Any:
    """The reverse of `_numbered`."""
    if isinstance(value, torch.Tensor):
        return by[name]
    return type(value)(by.get(f"{name}[{part}]") for part in range(len(value)))


def _factors(name: str, weights: Any) -> Tensors:
    return {k: v for side in _SIDES for k, v in _numbered(f"{name}.{side}", getattr(weights, side)).items()}


def _all_factors(adapter: Any) -> Tensors:
    return {k: v for name, weights in adapter.loras.items() for k, v in _factors(name, weights).items()}


def _stacks(layer: Any) -> dict[str, Any]:
    """A layer of experts also has lists of views of its buffers, which are left out."""
    return {
        name: value
        for name, value in vars(layer).items()
        if "lora" in name and name.endswith("_stacked") and isinstance(value, torch.Tensor | tuple)
    }


def _fill(path: str, layer: Any, name: str, weights: Any, values: Tensors, spare: Tensors) -> None:
    twin = copy.copy(layer)
    # Whatever else it writes, such as a flag for the slot, must not reach the live layer.
    for attribute, value in vars(layer).items():
        if isinstance(value, torch.Tensor):
            vars(twin)[attribute] = value.to("meta")
    for attribute, value in _stacks(layer).items():
        vars(twin)[attribute] = _replaced(f"{path}.{attribute}", value, spare)
    if weights is None:
        twin.reset_lora(0)
    else:
        twin.set_lora(0, *(_replaced(f"{name}.{side}", getattr(weights, side), values) for side in _SIDES))


class VllmAdapter(LoadedAdapter):
    def __init__(self, worker: Any, number: int) -> None:
        self.name = str(number)  # A worker knows an adapter only by its id.
        self._worker = worker
        self._number = number

    @property
    def _manager(self) -> Any:
        return self._worker.model_runner.lora_manager._adapter_manager

    @property
    def _adapter(self) -> Any:
        # Asking for this one alone would count as a use, and change which is evicted next.
        return self._manager.list_adapters()[self._number]

    def dtype(self) -> torch.dtype:
        dtype: torch.dtype = self._manager.lora_config.lora_dtype
        return dtype

    def scale(self) -> None:
        return None

    def registered(self) -> Tensors:
        return _all_factors(self._adapter)

    def register(self, factors: Tensors) -> Tensors:
        from vllm.lora.peft_helper import PEFTHelper

        model = self._manager.model
        mapper: Any = getattr(model, "hf_to_vllm_mapper", None)
        adapter = type(self._adapter).from_lora_tensors(
            self._number,
            factors,
            PEFTHelper.from_dict({"r": 1, "lora_alpha": 1, "target_modules": []}),
            device="cpu",
            weights_mapper=mapper.get_rename_mapper() if hasattr(mapper, "get_rename_mapper") else mapper,
            skip_prefixes=getattr(model, "lora_skip_prefixes", None),
        )
        if adapter.loras:
            self._manager._create_merged_loras_inplace(adapter)
        return _all_factors(adapter)

    def index(self) -> int | None:
        ids: list[int | None] = self._manager.lora_index_to_id
        return ids.index(self._number) if self._number in ids else None

    def slots(self) -> Iterator[Slot]:
        adapter = self._adapter
        names = {id(weights): name for name, weights in adapter.loras.items()}
        for path, layer in self._manager.modules.items():
            weights = self._manager._get_lora_layer_weights(adapter, path)
            name = names.get(id(weights), "")
            buffers: Tensors = {}
            for attribute, value in _stacks(layer).items():
                buffers |= _numbered(f"{path}.{attribute}", value)
            if not buffers:  # Filling a slot of such a layer might write to the live one.
                raise LookupError(f"a {type(layer).__name__} has no buffers that rxhash knows")
            keys = list(_factors(name, weights)) if name else []
            yield Slot(keys, buffers, functools.partial(_fill, path, layer, name, weights))

    def unread(self) -> list[str]:
        return list(getattr(self._adapter, "modules_to_save", ()))
