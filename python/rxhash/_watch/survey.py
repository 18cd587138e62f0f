"""Finds out for `assert_moved` what digests can't tell: which tensors are buffers, and which are not finite."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple, cast

import torch

from .._frameworks.torch.devices import reading
from .._frameworks.torch.tensors import PLAIN, TorchTensor, is_dtensor
from .._hashing import statistics
from .._hashing.workers import Workers
from .._tensor.base import Tensor
from .._tensor.float_bits import INFINITY, NAN
from .._tensor.numbers import has_numbers
from .._tensor.views import before_cast

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

_HAS_AMINMAX = (torch.float64, torch.float32, torch.float16, torch.bfloat16)


class Survey(NamedTuple):
    """The names of the tensors that are buffers, and of those that hold a value that is not finite."""

    buffers: set[str]
    #: Each name with `NAN` or `INFINITY`. A sharded tensor may come with both.
    flaws: set[tuple[str, str]]


def storages(tensors: Iterable[object]) -> set[int]:
    """An identity for the storage of each plain, dense tensor."""
    plain = (each for each in tensors if isinstance(each, torch.Tensor) and type(each) in PLAIN)
    return {each.untyped_storage()._cdata for each in plain if each.layout is torch.strided}


def _modules(value: object) -> Iterator[torch.nn.Module]:
    """The module itself, or the modules in a mapping or a list."""
    if isinstance(value, torch.nn.Module):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _modules(each)


def _buffer_storages(model: object) -> set[int]:
    def local(tensors: Iterable[torch.Tensor]) -> set[int]:
        return storages(
            cast("DTensor", each.detach()).to_local() if is_dtensor(each) else each for each in tensors
        )

    modules = list(_modules(model))
    buffers = local(buffer for module in modules for buffer in module.buffers())
    # Some trainers keep all parameters as views of one flat buffer.
    return buffers and buffers - local(each for module in modules for each in module.parameters())


def _flaws(tensor: Tensor) -> set[str]:
    if not tensor.nbytes:
        return set()
    if isinstance(tensor, TorchTensor) and not tensor.tensor.is_cpu and tensor.tensor.dtype in _HAS_AMINMAX:
        tensor.check_storage()
        # This runs on the tensor's own device, and a NaN anywhere makes both ends NaN.
        with reading(tensor.tensor.device):
            ends = [end.item() for end in torch.aminmax(tensor.tensor.detach())]
        return {NAN if math.isnan(end) else INFINITY for end in ends if not math.isfinite(end)}
    if not tensor.dtype.startswith(("F", "BF", "C")) or not has_numbers(tensor.dtype):
        return set()
    (found,) = statistics.survey([tensor], Workers())
    return {flaw for flaw, count in ((NAN, found.nan), (INFINITY, found.infinite)) if count}


def survey(
    model: object, parts: Mapping[str, list[Tensor]], aliases: Mapping[str, str], names: Collection[str]
) -> Survey:
    """Look at the tensors of those names. `parts` holds each tensor, or this process's shards of it."""
    found, of_buffers = Survey(set(), set()), _buffer_storages(model)
    for name in names:
        for part in parts.get(aliases.get(name, name), ()):
            tensor = before_cast(part)
            if isinstance(tensor, TorchTensor) and tensor.storage._cdata in of_buffers:
                found.buffers.add(name)
            found.flaws.update((name, flaw) for flaw in _flaws(tensor))
    return found
