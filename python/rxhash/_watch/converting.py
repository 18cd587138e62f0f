"""Runs the conversions by which transformers loads a folder, such as a transpose, as its tensors are read."""

from __future__ import annotations

import copy
import functools
import math
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch

from .._frameworks.torch.loaders.transformers import _routes, _twin_for
from .._frameworks.torch.loaders.view import Listing, _Computed, rehearse
from .._frameworks.torch.tensors import DTYPE_NAMES
from .._tensor.base import Tensor

_DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}


def _in_memory(tensor: Tensor) -> torch.Tensor:
    data = bytearray(tensor.read(0, tensor.nbytes))
    return torch.frombuffer(data, dtype=_DTYPES[tensor.dtype]).view(tensor.shape)


def _convert(model: Any, routes: list[Any], tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    rule = copy.deepcopy(routes[0].converter)
    for route in routes:
        _, pattern = rule.rename_source_key(route.renamed)
        rule.add_tensor(route.target, route.name, pattern, tensors[route.name])
    results = rule.convert(routes[0].target, model=model, config=model.config)
    return {name: each[0] if isinstance(each, list) else each for name, each in results.items()}


class Conversions:
    """It keeps only the last few results."""

    def __init__(self, listing: Listing, stored: Mapping[str, Tensor]) -> None:
        self._stored = stored
        self._routes: dict[str, list[Any]] = {}
        self._lock = threading.Lock()
        self._results: Callable[[str], dict[str, torch.Tensor]] = functools.lru_cache(2)(self._run)
        try:
            self._model = _twin_for(listing.architecture, listing)
            routes = _routes(self._model, self._model.state_dict(), listing.shapes)
        except Exception:  # transformers may not have the class, and the tensors then stay as they are.
            return
        for route in routes:
            if route.converter:
                self._routes.setdefault(route.target, []).append(route)

    def _run(self, target: str) -> dict[str, torch.Tensor]:
        routes = self._routes[target]
        tensors = {route.name: _in_memory(self._stored[route.name]) for route in routes}
        return rehearse(functools.partial(_convert, self._model, routes), tensors)

    def _result(self, target: str, name: str) -> torch.Tensor:
        with self._lock:
            return self._results(target)[name]

    def each(self, taken: Collection[str]) -> Iterator[tuple[list[str], list[Tensor]]]:
        """The stored names that one rule takes, and what it makes of them. It leaves the `taken` names alone."""
        for target, routes in self._routes.items():
            inputs = [self._stored[route.name] for route in routes]
            if any(each.name in taken or each.dtype != inputs[0].dtype or not each.nbytes for each in inputs):
                continue
            try:
                dtype = _DTYPES[inputs[0].dtype]
                stand_ins = {
                    each.name: torch.empty(each.shape, dtype=dtype, device="meta") for each in inputs
                }
                outlines = rehearse(functools.partial(_convert, self._model, routes), stand_ins)
            except Exception:  # The loader would fail too, and the comparison reports these tensors.
                continue
            # Values that a conversion drops would go unchecked.
            if sum(each.numel() for each in outlines.values()) < sum(
                math.prod(each.shape) for each in inputs
            ):
                continue
            outputs: list[Tensor] = []
            for name, outline in outlines.items():
                outputs.append(_Computed(name, outline, functools.partial(self._result, target, name)))
            yield list(stand_ins), outputs
