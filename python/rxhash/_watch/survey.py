"""Finds out for `watch` what digests can't tell: which tensors are buffers, and which are not finite."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, cast

import torch

from .._frameworks.torch.devices import reading
from .._frameworks.torch.tensors import PLAIN, TorchTensor, is_dtensor
from .._hashing import statistics
from .._hashing.workers import Workers
from .._tensor.base import Tensor
from .._tensor.numbers import INFINITY, NAN, has_numbers
from .._tensor.views import before_cast

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

_HAS_AMINMAX = (torch.float64, torch.float32, torch.float16, torch.bfloat16)


class TensorSurvey(NamedTuple):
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


def flaws_of(tensors: Sequence[Tensor], workers: Workers) -> list[set[str]]:
    """Which of `NAN` and `INFINITY` each tensor holds."""
    flaws: list[set[str]] = [set() for _ in tensors]
    on_devices, on_host = dict[torch.device, dict[int, torch.Tensor]](), dict[int, Tensor]()
    for at, each in enumerate(tensors):
        if not each.nbytes:
            continue
        if isinstance(each, TorchTensor) and not each.tensor.is_cpu and each.tensor.dtype in _HAS_AMINMAX:
            each.check_storage()
            on_devices.setdefault(each.tensor.device, {})[at] = each.tensor
        elif each.dtype.startswith(("F", "BF", "C")) and has_numbers(each.dtype):
            on_host[at] = each
    for device, own in on_devices.items():
        # This runs on the tensors' own device, and a NaN anywhere makes both ends NaN.
        with reading(device):
            ends = (
                torch.stack([end for each in own.values() for end in torch.aminmax(each)])
                .view(-1, 2)
                .tolist()
            )
        for at, pair in zip(own, ends, strict=True):
            flaws[at] = {NAN if math.isnan(end) else INFINITY for end in pair if not math.isfinite(end)}
    for at, found in zip(on_host, statistics.survey(list(on_host.values()), workers), strict=True):
        flaws[at] = {flaw for flaw, count in ((NAN, found.nan), (INFINITY, found.infinite)) if count}
    return flaws


def named_flaws(tensors: Sequence[tuple[str, Tensor]], workers: Workers) -> set[tuple[str, str]]:
    """As `Survey.flaws`. A tensor that comes under several names is read once."""
    distinct = {id(tensor): before_cast(tensor) for _, tensor in tensors}
    flaws = dict(zip(distinct, flaws_of(list(distinct.values()), workers), strict=True))
    return {(name, flaw) for name, tensor in tensors for flaw in flaws[id(tensor)]}


def survey(
    model: object,
    parts: Mapping[str, list[Tensor]],
    aliases: Mapping[str, str],
    names: Collection[str],
    workers: Workers,
) -> TensorSurvey:
    """Look at the tensors of those names. `parts` holds each tensor, or this process's shards of it."""
    tensors = [(name, part) for name in names for part in parts.get(aliases.get(name, name), ())]
    of_buffers = _buffer_storages(model)
    buffers = {
        name
        for name, part in tensors
        if isinstance(own := before_cast(part), TorchTensor) and own.storage._cdata in of_buffers
    }
    return TensorSurvey(buffers, named_flaws(tensors, workers))
