"""Describes the data that a run trains on, by plain values that a resume must have too."""

from __future__ import annotations

import copy
import math
import random
import time
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset

from .._base.extras import sha256_hex
from .._base.json_digest import json_digest
from .._base.parsing import JsonObject
from .._digest import digest
from . import _state

#: A dataset's rows are read in ever larger groups, until this many are read or this many seconds have passed.
MOST_ROWS = 4096
SECONDS = 2.0
_FIRST_GROUP = 8
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)


def _detached(dataset: Any) -> Any:
    """A copy that shares the rows, so that reading it advances no generator and opens no file for the run."""
    if not hasattr(dataset, "__dict__"):
        return dataset
    twin = copy.copy(dataset)
    kind = type(twin)
    if hasattr(kind, "__del__"):  # The copy would close the files that it shares.
        twin.__class__ = type(kind.__name__, (kind,), {"__del__": lambda _: None})
    for name, value in list(vars(twin).items()):
        if isinstance(value, _GENERATORS):
            vars(twin)[name] = copy.deepcopy(value)
        elif isinstance(value, Dataset):
            vars(twin)[name] = _detached(value)
        elif isinstance(value, list) and value and isinstance(value[0], Dataset):
            vars(twin)[name] = list(map(_detached, value))
    return twin


def digest_of_rows(rows: object) -> str | None:
    try:
        return digest({"rows": rows}, whole=True).digest
    except ValueError:
        return None


def _read_group(dataset: Any, places: Iterable[int]) -> str | None:
    """With fixed seeds, a dataset that augments its rows gives the same ones each time."""
    random.seed(0)
    np.random.seed(0)
    torch.default_generator.manual_seed(0)
    return digest_of_rows([dataset[place] for place in places])


def _read_groups(dataset: Any) -> list[str]:
    length = len(dataset)
    # Steps of this size spread evenly over the dataset, and in the end reach every row.
    stride = round(length * 0.618)
    while math.gcd(stride, length) != 1:
        stride += 1
    places = [number * stride % length for number in range(min(length, MOST_ROWS))]
    deadline = time.monotonic() + SECONDS
    first = _read_group(dataset, places[:_FIRST_GROUP])
    if first is None or first != _read_group(dataset, places[:_FIRST_GROUP]):
        return []
    digests = [first]
    done = _FIRST_GROUP
    while done < len(places) and time.monotonic() < deadline:
        digests.append(str(_read_group(dataset, places[done : 2 * done])))
        done *= 2
    return digests


def _sample(dataset: Any, device: torch.device) -> list[str]:
    """A digest for each group of rows. There is none for a stream, whose reading could use it up."""
    if is_stream(dataset):
        return []
    generators = _state.rng_states(device)
    try:
        return _read_groups(_detached(dataset))
    except (
        Exception
    ):  # It is the user's code, whose keys need not be numbers. A resume says that it is unread.
        return []
    finally:
        _state.restore_rng(generators, device, "The run")


def is_stream(dataset: object) -> bool:
    return isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__")


def _samplers(loader: Any) -> list[Any]:
    """The samplers that a loader takes its batches from, the outermost first."""
    found: list[Any] = []
    inner = getattr(loader, "batch_sampler", None)
    if inner is None:
        inner = getattr(loader, "sampler", None)
    while inner is not None and len(found) < 8:
        found.append(inner)
        inner = getattr(inner, "batch_sampler", getattr(inner, "sampler", None))
    return found


def _seed(loader: Any) -> int | None:
    """The seed from which the sampler makes each epoch's order anew, if it has one."""
    for sampler in _samplers(loader):
        seed = getattr(sampler, "initial_seed", getattr(sampler, "seed", None))
        if isinstance(seed, int) and getattr(sampler, "shuffle", True):
            return seed
    return None


def order_generator(loader: Any) -> torch.Generator | None:
    """The generator that shuffles each epoch, if the order depends on what was drawn before."""
    if _seed(loader) is not None:
        return None
    for sampler in _samplers(loader):
        if hasattr(sampler, "generator") and isinstance(sampler.generator, torch.Generator | None):
            return sampler.generator or torch.default_generator
    return None


def digest_of_generator(generator: torch.Generator) -> str:
    return sha256_hex(generator.get_state().numpy().tobytes())


def _one_or_all(values: Sequence[object]) -> object:
    return values[0] if len(values) == 1 else list(values)


def describe(loaders: Sequence[Any], device: torch.device) -> JsonObject:
    """Every rank must call it, and all get the same. Ranks may each have a dataset of their own."""
    datasets = [getattr(loader, "dataset", loader) for loader in loaders]

    def own() -> tuple[JsonObject, list[list[str]]]:
        lengths = [len(each) if hasattr(type(each), "__len__") else None for each in datasets]
        values = {"data.length": _one_or_all(lengths), "data.seed": _one_or_all(list(map(_seed, loaders)))}
        return values, [_sample(each, device) for each in datasets]

    found = _state.on_all_ranks(own)
    samples = [sample for _, of_rank in found for sample in of_rank]
    # A set makes it the same for any number of ranks that share one dataset.
    rows = [json_digest(sorted(set(group))) for group in zip(*samples, strict=False)]
    return found[0][0] | {"data.rows": rows}
