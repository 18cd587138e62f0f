"""Hashes the rows of columns on their GPUs. No line here runs once for each tensor."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from ... import _native
from ..._frameworks.torch.devices import CallersQueue, is_nvidia, is_unmapped, reading
from ..._tensor.base import Tensor
from ..._tensor.numbers import Array
from ..workers import Workers
from .leaves import kernels_for, launch_leaves

#: The kernel for each kind of cast that one can do as it reads, with the bytes that it reads for each that it hashes.
_FUNCTIONS = (("hash_leaves", 1), ("hash_leaves_as_bf16", 2))
#: CUDA maps memory in multiples of this.
_PAGE = 2 << 20
HAS_A_NORM = (torch.float64, torch.float32, torch.float16, torch.bfloat16)


def largest_magnitudes(tensors: Sequence[torch.Tensor]) -> list[float]:
    """For tensors of one device, in a few launches. A NaN anywhere gives NaN, as does a dtype that has no norm."""
    found = [math.nan if each.is_floating_point() or each.is_complex() else 0.0 for each in tensors]
    for dtype in HAS_A_NORM:
        chosen = [at for at, each in enumerate(tensors) if each.dtype is dtype and each.numel()]
        if chosen:
            with reading(tensors[0].device), torch.no_grad():
                norms = torch.stack(torch._foreach_norm([tensors[at] for at in chosen], math.inf)).tolist()
            for at, norm in zip(chosen, norms, strict=True):
                found[at] = norm
    return found


class DeviceRows:
    """Where the rows of some columns lie, at least one of which is on a device."""

    def __init__(self, found: tuple[list[Any], bytes]) -> None:
        self.devices: list[torch.device] = found[0]
        table = np.frombuffer(found[1], np.int64).reshape(-1, 5).T
        self.numbers, self._addresses, self._stored, self.lengths, self._casts = table

    def _is_mapped(self, device: torch.device, rows: Array) -> bool:
        starts = self._addresses[rows]
        ends = np.concatenate([starts, starts + self._stored[rows] - 1])
        _, firsts = np.unique(ends // _PAGE, return_index=True)
        return not (is_nvidia(device) and any(is_unmapped(device, each) for each in ends[firsts].tolist()))

    def launch(self, ranges: Array) -> list[tuple[Array, Callable[[], Array]]]:
        """Queue the hashing of those ranges that a kernel can read in place. Each is a row, a start and a stop.

        Each result says which of them it has taken, and has a function that waits for their leaves' digests.
        """
        rows, starts, stops = ranges.T
        launches = []
        for (number, device), (cast, (function, growth)) in itertools.product(
            enumerate(self.devices), enumerate(_FUNCTIONS)
        ):
            is_taken = (self.numbers[rows] == number) & (self._casts[rows] == cast)
            if not is_taken.any():
                continue
            # Whatever is left here meets the same trouble as a tensor, and is then pulled or named in an error.
            with reading(device), contextlib.suppress(torch.OutOfMemoryError):
                kernels = kernels_for(device)
                if kernels and self._is_mapped(device, rows[is_taken]):
                    spans = np.stack([self._addresses[rows] + growth * starts, stops - starts], axis=1)
                    digests = launch_leaves(kernels, function, spans[is_taken])
                    launches.append((is_taken, _fetcher(digests, CallersQueue.now(device))))
        return launches

    def suspects(self, values: Sequence[torch.Tensor], is_wanted: Array) -> list[int]:
        """Those of the wanted rows whose values, before any cast, are not proved to be finite."""
        found = []
        for number in range(len(self.devices)):
            rows = np.flatnonzero(is_wanted & (self.numbers == number)).tolist()
            largest = largest_magnitudes([values[row] for row in rows])
            found += [row for row, each in zip(rows, largest, strict=True) if not each < _FITS_BF16]
        return found


#: A larger float32 may round to infinity.
_FITS_BF16 = torch.finfo(torch.bfloat16).max


def _fetcher(digests: torch.Tensor, queue: CallersQueue) -> Callable[[], Array]:
    def fetch() -> Array:
        with queue.entered():
            return digests.cpu().numpy()

    return fetch


def _promise(
    listing: _native.Table, fetch: Callable[[], Array], suspects: list[int] | None, run: _native.Run
) -> Callable[[], _native.Table]:
    return lambda: listing.with_digests(_native.join_leaves(listing, fetch(), run).digests(), suspects)


def begin_rows(
    columns: _native.Columns, workers: Workers
) -> tuple[list[Callable[[], _native.Table]], _native.Columns]:
    """Take every row that is on a device out of the columns. Return those that must be read as tensors."""
    found = columns.on_devices()
    assert found is not None
    rows = DeviceRows(found)
    ranges = np.stack([np.arange(len(columns)), np.zeros_like(rows.lengths), rows.lengths], axis=1)
    values = columns.values() if workers.takes_clues else []
    is_left = np.ones(len(columns), bool)
    promises = []
    for is_taken, fetch in rows.launch(ranges) if workers.on_device else ():
        taken = columns.split_off_each(is_taken[is_left].tolist())
        is_left &= ~is_taken
        suspects = (is_taken.cumsum() - 1)[rows.suspects(values, is_taken)].tolist() if values else None
        promises.append(_promise(taken.listing(), fetch, suspects, (workers.threads, None)))
        workers.advance(taken.nbytes)
    return promises, columns.split_off_each((rows.numbers[is_left] >= 0).tolist())


def device_for_kernels(columns: _native.Columns, tensors: Sequence[Tensor]) -> torch.device | None:
    """The one GPU that some of them are on, if the kernels work there."""
    devices = {torch.device(name) for each in tensors if (name := each.access().device)}
    devices.update((columns.on_devices() or [()])[0])
    if len(devices) != 1:
        return None
    (device,) = devices
    with reading(device):
        return device if kernels_for(device) else None
