"""An adapter that a scheduler of SGLang has loaded."""

from __future__ import annotations

import copy
import functools
import types
from collections.abc import Iterator
from typing import Any

import torch

from .loaded import LoadedAdapter, Slot, Tensors


def _embedding_factors(adapter: Any) -> Tensors:
    """It also keeps the base's embeddings if the file has them, and never uses those."""
    return {name: each for name, each in adapter.embedding_layers.items() if "lora_" in name}


def _all_factors(adapter: Any) -> Tensors:
    return {k: v for layer in adapter.layers for k, v in layer.weights.items()} | _embedding_factors(adapter)


class SglangAdapter(LoadedAdapter):
    def __init__(self, manager: Any, uid: str) -> None:
        self.name = str(manager.lora_refs[uid].lora_name) if uid in manager.lora_refs else uid
        self._manager = manager
        self._uid = uid

    @property
    def _adapter(self) -> Any:
        return self._manager.loras[self._uid]

    def dtype(self) -> torch.dtype:
        dtype: torch.dtype = self._manager.memory_pool.dtype
        return dtype

    def scale(self) -> float:
        return float(self._adapter.scaling)

    def registered(self) -> Tensors:
        return _all_factors(self._adapter)

    def _copy(self, layers: list[Tensors], embeddings: Tensors) -> Any:
        """The adapter with other factors."""
        twin = copy.copy(self._adapter)
        for name, value in vars(self._adapter).items():
            if "embedding" in name and isinstance(value, dict):
                vars(twin)[name] = {}
        vars(twin)["layers"] = [types.SimpleNamespace(weights=each, pinned_weights={}) for each in layers]
        twin.embedding_layers = embeddings
        return twin

    def register(self, factors: Tensors) -> Tensors:
        twin = self._copy([{} for _ in self._adapter.layers], {})
        twin.initialize_weights_from_tensors(factors)
        return _all_factors(twin)

    def index(self) -> int | None:
        index: int | None = self._manager.memory_pool.uid_to_buffer_id.get(self._uid)
        return index

    def _buffers(self) -> Iterator[tuple[str, str, Any]]:
        """Each kind of buffer, each target in it, and its tensor or else its list of one for each layer."""
        for kind, targets in vars(self._manager.memory_pool).items():
            if kind.endswith("_buffer") and isinstance(targets, dict):
                yield from ((kind, target, value) for target, value in targets.items())

    def _fill(self, layer: int | None, values: Tensors, spare: Tensors) -> None:
        """With a pool that has this one layer, or else only the embeddings."""
        manager = self._manager
        pool = copy.copy(manager.memory_pool)
        pool.num_layer = int(layer is not None)
        vars(pool).update({kind: {} for kind, _, _ in self._buffers()})
        for kind, target, value in self._buffers():
            buffer = spare.get(_buffer_name(kind, target, layer))
            if isinstance(value, list):
                vars(pool)[kind][target] = [buffer]
            else:
                vars(pool)[kind][target] = value.to("meta") if buffer is None else buffer
        adapter = self._copy([], values) if layer is None else self._copy([values], {})
        modules = [] if layer is None else [manager.lora_modules[layer]]
        pool.load_lora_weight_to_buffer(
            self._uid, 0, adapter, modules, manager.embed_tokens_module, manager.lm_head_module
        )

    def slots(self) -> Iterator[Slot]:
        for layer in (*range(len(self._adapter.layers)), None):
            buffers = {}
            for kind, target, value in self._buffers():
                if isinstance(value, list) == (layer is not None):
                    buffer = value if layer is None else value[layer]
                    if buffer is not None:
                        buffers[_buffer_name(kind, target, layer)] = buffer
            factors = (
                _embedding_factors(self._adapter) if layer is None else self._adapter.layers[layer].weights
            )
            yield Slot(list(factors), buffers, functools.partial(self._fill, layer))

    def unread(self) -> list[str]:
        # Such a layer derives further buffers from its slots.
        layers = (each for modules in self._manager.lora_modules for each in modules.items())
        deriving = [name for name, layer in layers if hasattr(layer, "on_lora_slots_updated")]
        return [*self._adapter.added_tokens_embeddings, *deriving]


def _buffer_name(kind: str, target: str, layer: int | None) -> str:
    return f"{target}.{kind}" if layer is None else f"layers.{layer}.{target}.{kind}"
