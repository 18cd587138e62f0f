"""Describes the data that a run trains on, by plain values that a resume must have too."""

from __future__ import annotations

import contextlib
import json
import math
import os
import random
import select
import signal
import stat
import time
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import (
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    TensorDataset,
)

from .._base.extras import sha256_hex
from .._base.json_digest import json_digest
from .._base.parsing import JsonObject
from .._digest import digest
from . import _state

#: A dataset's rows are read in ever larger groups, until this many are read or this many seconds have passed.
MOST_ROWS = 4096
SECONDS = 2.0
_FIRST_GROUP = 8
#: A reader that has not answered by then is taken to hang.
_PATIENCE = 30.0
_DESCRIPTORS = "/proc/self/fd"


def _stop_sharing_files(kept: int) -> None:
    """A forked child shares its parent's connections, and the position in each open file."""
    for number in map(int, os.listdir(_DESCRIPTORS)):
        with contextlib.suppress(OSError):  # The listing had a descriptor of its own.
            if number == kept:
                continue
            if stat.S_ISREG(os.fstat(number).st_mode):
                own = os.open(f"{_DESCRIPTORS}/{number}", os.O_RDONLY)
                os.lseek(own, os.lseek(number, 0, os.SEEK_CUR), os.SEEK_SET)
            else:
                own = os.open(os.devnull, os.O_RDWR)
            os.dup2(own, number)
            os.close(own)


def _in_a_child(read: Callable[[], list[str]]) -> list[str]:
    """Reading a row runs the user's code, which may move a cursor or a generator that the run depends on."""
    reader, writer = os.pipe()
    with warnings.catch_warnings(action="ignore"):  # A DataLoader forks a process with threads too.
        child = os.fork()
    if child == 0:
        try:
            _stop_sharing_files(writer)
            torch.set_num_threads(1)
            os.write(writer, json.dumps(read()).encode())
        finally:
            os._exit(0)
    os.close(writer)
    try:
        has_answered = select.select([reader], [], [], _PATIENCE)[0]
        answer = os.read(reader, select.PIPE_BUF) if has_answered else b""
    finally:
        os.close(reader)
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
    digests: list[str] = json.loads(answer or "[]")
    return digests


def digest_of_rows(rows: object) -> str | None:
    try:
        return digest({"rows": rows}, whole=True, threads=1).digest
    except ValueError:
        return None


def _read_group(row: Callable[[int], object], places: Iterable[int]) -> str | None:
    """With fixed seeds, a dataset that augments its rows gives the same ones each time."""
    random.seed(0)
    np.random.seed(0)
    torch.default_generator.manual_seed(0)
    return digest_of_rows([row(place) for place in places])


def _read_groups(row: Callable[[int], object], length: int) -> list[str]:
    # Steps of this size spread evenly over the dataset, and in the end reach every row.
    stride = round(length * 0.618)
    while math.gcd(stride, length) != 1:
        stride += 1
    places = [number * stride % length for number in range(min(length, MOST_ROWS))]
    deadline = time.monotonic() + SECONDS
    first = _read_group(row, places[:_FIRST_GROUP])
    if first is None or first != _read_group(row, places[:_FIRST_GROUP]):
        return []
    digests = [first]
    done = _FIRST_GROUP
    while done < len(places) and time.monotonic() < deadline:
        digests.append(str(_read_group(row, places[done : 2 * done])))
        done *= 2
    return digests


def _read_rows(loader: Any, dataset: Any) -> list[str]:
    """The rows as the model gets them, or else as they are stored, since a collator may need a whole batch."""
    for row in (lambda place: loader.collate_fn([dataset[place]]), dataset.__getitem__):
        with contextlib.suppress(Exception):  # It is the user's code, whose keys need not be numbers.
            digests = _read_groups(row, len(dataset))
            if digests:
                return digests
    return []


def _sample(loader: Any, device: torch.device) -> list[str]:
    """A digest for each group of rows. Where there is none, a resume says that they are unread."""
    dataset = getattr(loader, "dataset", loader)
    if is_stream(dataset):  # Reading it could use it up.
        return []
    digests = _in_a_child(lambda: _read_rows(loader, dataset)) if os.path.isdir(_DESCRIPTORS) else []
    if digests or type(dataset) not in (list, tuple, torch.Tensor, TensorDataset):
        return digests
    # A child can't read a GPU's memory. These kinds run none of the user's code.
    generators = _state.rng_states(device)
    try:
        return _read_groups(dataset.__getitem__, len(dataset))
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


def _shuffles(loader: Any) -> bool | None:
    """None for a sampler of the user's own, which does not say."""
    for sampler in reversed(_samplers(loader)):
        if isinstance(sampler, RandomSampler | SequentialSampler):
            return isinstance(sampler, RandomSampler)
        if isinstance(sampler, DistributedSampler):
            return sampler.shuffle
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
        values["data.shuffle"] = _one_or_all(list(map(_shuffles, loaders)))
        return values, [_sample(each, device) for each in loaders]

    found = _state.on_all_ranks(own)
    samples = [sample for _, of_rank in found for sample in of_rank]
    # A set makes it the same for any number of ranks that share one dataset.
    rows = [json_digest(sorted(set(group))) for group in zip(*samples, strict=False)]
    return found[0][0] | {"data.rows": rows}
