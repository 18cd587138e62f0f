"""Reads, digests and sets the global random generators of Python, NumPy and torch."""

from __future__ import annotations

import json
import random
from typing import Any

import numpy as np
import torch

from .._base.parsing import JsonObject
from .._base.text import first_line
from .._digest import digest
from .._errors import FormatError
from .._manifest import Manifest


def _device_module(device: torch.device) -> Any:
    """`torch.cuda` or the like, if the device has a generator of its own."""
    module = getattr(torch, device.type, None)
    return module if device.type != "cpu" and hasattr(module, "get_rng_state") else None


def states(device: torch.device) -> JsonObject:
    """The state of each generator that this rank draws from, as JSON. Reading them draws nothing."""
    found = {
        "python": random.getstate(),
        "numpy": np.random.get_state(legacy=False),
        "torch": torch.get_rng_state().numpy().tobytes().hex(),
    }
    if module := _device_module(device):
        found[device.type] = module.get_rng_state(device).numpy().tobytes().hex()
    plain: JsonObject = json.loads(json.dumps(found, default=np.ndarray.tolist))
    return plain


def manifest(generators: JsonObject) -> Manifest:
    """One entry for each generator, such as `rng.numpy`."""
    texts = {name: json.dumps(state, sort_keys=True).encode() for name, state in generators.items()}
    return digest({f"rng.{name}": np.frombuffer(text, np.uint8) for name, text in texts.items()})


def restore(generators: JsonObject, device: torch.device, label: str) -> None:
    def as_tensor(name: str) -> torch.Tensor:
        return torch.frombuffer(bytearray.fromhex(generators[name]), dtype=torch.uint8)

    try:
        version, words, gaussian = generators["python"]
        random.setstate((version, tuple(words), gaussian))
        np.random.set_state(generators["numpy"])
        torch.set_rng_state(as_tensor("torch"))
        if device.type in generators and (module := _device_module(device)):
            module.set_rng_state(as_tensor(device.type), device)
    except (LookupError, TypeError, ValueError, OverflowError, RuntimeError) as error:
        raise FormatError(
            f"{label}: its RNG state can't be restored ({first_line(error)}). Resume without restore_rng."
        ) from None
