"""The states of the global random number generators. Reading them draws nothing."""

from __future__ import annotations

import array
import random
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from .recorder import leaves, short_digest


def _of_numpy() -> str:
    state: Any = np.random.get_state(legacy=False)
    parts = (
        each.tobytes() if isinstance(each, np.ndarray) else repr(each).encode() for _, each in leaves(state)
    )
    return short_digest(b",".join(parts))


def _of_torch(states: Iterable[torch.Tensor]) -> str:
    with torch._C._DisableTorchDispatch():
        return short_digest(b"".join(state.numpy().tobytes() for state in states))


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
    python = short_digest(array.array("Q", words).tobytes() + repr(gaussian).encode())
    return found | {"numpy": _of_numpy(), "python": python}
