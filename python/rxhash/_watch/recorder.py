"""Turns the values of a traced step into events, and hashes their tensors in batches."""

from __future__ import annotations

import array
import contextlib
import dataclasses
import enum
import hashlib
import math
import numbers
import random
import threading
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from .._base.extras import extra_of
from .._base.libraries import is_instance
from .._base.text import MASK
from .._errors import RxhashError
from .._frameworks.torch.devices import has_streams
from .._frameworks.torch.tensors import TorchTensor, from_torch, is_dtensor
from .._hashing.digests import hash_tensors
from .._hashing.workers import Workers
from .._tensor.numbers import NAN
from .capture import flaws_of
from .events import Event, Trace

#: One small tensor can't fill the lanes, and it may be changed or freed before the next one comes. So
#: tensors are copied to a buffer of this size, and hashed together when that is full.
BUFFER = 16 << 20
#: How many levels of containers are searched for values. The limit also ends a cycle.
_DEPTH = 8
_LONGEST_TEXT = 40


def _short_digest(data: bytes) -> str:
    """64 bits are enough to tell where two runs part by accident, and keep the log small."""
    return hashlib.sha256(data).hexdigest()[:16]


def leaves(value: object, path: str = "", depth: int = 0) -> Iterator[tuple[str, object]]:
    """Each value inside mappings, sequences and dataclasses, with its dotted path."""
    items: list[tuple[object, object]]
    if isinstance(value, torch.Tensor) or depth == _DEPTH or _text(value) is not None:
        yield path, value
        return
    if isinstance(value, Mapping):
        items = list(value.items())
    elif isinstance(value, list | tuple):
        items = list(enumerate(value))
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        items = [(field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    else:
        yield path, value
        return
    for key, item in items:
        yield from leaves(item, f"{path}.{key}" if path else str(key), depth + 1)


def _text(value: object) -> str | None:
    """The spelling of a plain value or a list of them. Equal numbers are spelled alike whatever their types."""
    if value is None or isinstance(value, bool | str | bytes | enum.Enum | torch.dtype):
        return repr(value)
    if isinstance(value, numbers.Integral):
        return str(int(value))
    if isinstance(value, numbers.Real):
        return repr(float(value)).removesuffix(".0")
    if isinstance(value, list | tuple) and all(isinstance(each, numbers.Real | str) for each in value):
        return f"({', '.join(str(_text(each)) for each in value)})"
    return None


def _plain_value(value: object) -> str | None:
    if isinstance(value, np.ndarray | np.bool_) and not value.dtype.hasobject:
        return _short_digest(f"{value.dtype}{value.shape}".encode() + value.tobytes())
    text = _text(value)
    return text if text is None or len(text) <= _LONGEST_TEXT else _short_digest(text.encode())


@contextlib.contextmanager
def _unobserved() -> Iterator[None]:
    """Hide our copies from autograd and from dispatch modes, by which selective checkpointing counts operations."""
    with torch.inference_mode(False), torch.no_grad(), torch._C._DisableTorchDispatch():
        yield


def _dense_parts(tensor: Any) -> list[torch.Tensor]:
    """The tensors that hold this rank's share of the values."""
    if is_dtensor(tensor):
        tensor = tensor._local_tensor
    if is_instance(tensor, "torch.distributed._functional_collectives", "AsyncCollectiveTensor"):
        tensor = tensor.trigger_wait()
    return [tensor._indices(), tensor._values()] if tensor.layout is torch.sparse_coo else [tensor]


def _is_capturing(device: torch.device) -> bool:
    is_capturing = has_streams(device) and getattr(
        torch.get_device_module(device), "is_current_stream_capturing", None
    )
    return bool(is_capturing and is_capturing())


def _may_hold_nan(tensor: torch.Tensor) -> bool:
    """On the host, a sum rules NaN out more quickly than a count does."""
    is_summed = tensor.is_cpu and tensor.dtype in (torch.float32, torch.bfloat16)
    return not is_summed or math.isnan(tensor.sum().item())


@dataclasses.dataclass
class PendingEvent:
    """An event whose value may still wait to be hashed."""

    kind: str
    name: str
    part: str
    value: str | None = None
    has_nan: bool = False
    is_drawn_outside: bool = False


class Recorder:
    """The entries of one step. Autograd may add to it from a thread for each device."""

    def __init__(self, workers: Workers) -> None:
        self._workers, self._lock = workers, threading.RLock()
        self.entries: list[PendingEvent] = []
        self._waiting: list[tuple[PendingEvent, TorchTensor]] = []
        self._buffers: dict[torch.device, torch.Tensor] = {}
        self._used = 0

    def add(
        self, kind: str, name: str, part: str, value: object, *, is_steady: bool = False
    ) -> list[PendingEvent]:
        """Record a value. A steady tensor is read in place, so it must stay as it is until `flush`."""
        if isinstance(value, str) and extra_of(value, name).secret_digest:
            value = MASK
        parts = _dense_parts(value) if isinstance(value, torch.Tensor) else []
        added = [PendingEvent(kind, name, part) for _ in parts] or [
            PendingEvent(kind, name, part, _plain_value(value))
        ]
        with self._lock, _unobserved():
            self.entries += added
            for entry, tensor in zip(added, parts, strict=False):
                # What can't be read keeps None as its value, which a comparison reports as unchecked.
                if isinstance(read := from_torch("", tensor), TorchTensor) and not _is_capturing(
                    tensor.device
                ):
                    with contextlib.suppress(RxhashError):
                        self._queue(entry, read, is_steady)
        return added

    def _queue(self, entry: PendingEvent, read: TorchTensor, is_steady: bool) -> None:
        if read.nbytes:
            read.check_storage()
        if is_steady or not read.nbytes:
            self._waiting.append((entry, read))
        elif read.nbytes > BUFFER // 2:
            self._waiting.append((entry, read))
            self.flush()
        else:
            if self._used + read.nbytes > BUFFER:
                self.flush()
            tensor = read.tensor
            if tensor.device not in self._buffers:
                self._buffers[tensor.device] = torch.empty(BUFFER, dtype=torch.uint8, device=tensor.device)
            room = self._buffers[tensor.device][self._used : self._used + read.nbytes]
            copy = room.view(tensor.dtype).view(tensor.shape).copy_(tensor)
            self._used += -(-read.nbytes // 64) * 64  # Every dtype is aligned at a multiple of 64.
            self._waiting.append((entry, TorchTensor("", copy, read.dtype)))

    def flush(self) -> None:
        """Hash all tensors that wait, and let go of them."""
        with self._lock, _unobserved():
            waiting, self._waiting, self._used = self._waiting, [], 0
            if not waiting:
                return
            for number, (_, tensor) in enumerate(waiting):
                tensor.name = str(number)
            table = hash_tensors("tree", [tensor for _, tensor in waiting], self._workers)
            for name, dtype, shape, _, digest in table.rows():
                waiting[int(name)][0].value = _short_digest(f"{dtype}{shape}{digest}".encode())
            # A NaN is born in a pass, so the optimizer's tensors, which are most of the bytes, are spared.
            of_passes = [
                each for each in waiting if each[0].kind not in ("final gradient", "setting", "state")
            ]
            of_passes = [each for each in of_passes if _may_hold_nan(each[1].tensor)]
            flaws = flaws_of([tensor for _, tensor in of_passes], self._workers)
            for (entry, _), found in zip(of_passes, flaws, strict=True):
                entry.has_nan = NAN in found

    def drop(self, entries: list[PendingEvent]) -> None:
        dropped = set(map(id, entries))
        with self._lock:
            self.entries = [each for each in self.entries if id(each) not in dropped]

    def finish(self, unseen: list[str]) -> Trace:
        self.flush()
        entries, self.entries = self.entries, []
        return Trace(
            [Event(each.kind, each.name, each.part, each.value) for each in entries],
            unseen,
            [at for at, each in enumerate(entries) if each.has_nan],
            [at for at, each in enumerate(entries) if each.is_drawn_outside],
        )


# The states of the global random number generators. Reading them draws nothing.


def _of_numpy() -> str:
    state: Any = np.random.get_state(legacy=False)
    parts = (
        each.tobytes() if isinstance(each, np.ndarray) else repr(each).encode() for _, each in leaves(state)
    )
    return _short_digest(b",".join(parts))


def _of_torch(states: Iterable[torch.Tensor]) -> str:
    with torch._C._DisableTorchDispatch():
        return _short_digest(b"".join(state.numpy().tobytes() for state in states))


def states(devices: Iterable[torch.device]) -> dict[str, str]:
    """A digest for each generator. Devices go by their type, since a run may come back on another GPU."""
    _, words, gaussian = random.getstate()
    found = {"torch": _of_torch([torch.get_rng_state()])}
    by_type: dict[str, list[torch.device]] = {}
    for device in devices:
        if device.type not in ("cpu", "meta"):
            by_type.setdefault(device.type, []).append(device)
    for kind, own in by_type.items():
        if read := getattr(getattr(torch, kind, None), "get_rng_state", None):
            found[kind] = _of_torch([read(device) for device in own])
    python = _short_digest(array.array("Q", words).tobytes() + repr(gaussian).encode())
    return found | {"numpy": _of_numpy(), "python": python}
