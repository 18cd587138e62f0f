"""Times rxhash against what people run in its place, and checks every answer."""

from __future__ import annotations

import hashlib
import importlib
import importlib.util
import json
import mmap
import platform
import statistics
import struct
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeAlias, TypedDict

import numpy as np
from numpy.typing import NDArray

from .. import _native
from .._digest import digest
from .._errors import MismatchError
from .._manifest import Manifest

# Times several contenders in turns, and checks the answer of every run.


class Contender(NamedTuple):
    """One way to do the work that is timed."""

    run: Callable[[], object]
    #: Judges the result of each run, off the clock.
    is_right: Callable[[Any], bool]
    #: Runs before each run, off the clock.
    prepare: Callable[[], object] = lambda: None


class Timing(NamedTuple):
    """How long each run of one contender took."""

    seconds: list[float]

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    @property
    def spread(self) -> float:
        """Half the range of the runs, as a share of the median."""
        return (max(self.seconds) - min(self.seconds)) / 2 / self.median


def race(contenders: Mapping[str, Contender], rounds: int, budget: float = float("inf")) -> dict[str, Timing]:
    """Run each contender once in each round, so that a busy spell of the machine hits all alike.

    After three rounds, it stops early when `budget` seconds have passed.
    """
    timings = {name: Timing([]) for name in contenders}
    deadline = time.perf_counter() + budget
    for done in range(rounds):
        if done >= 3 and time.perf_counter() > deadline:
            break
        for name, contender in contenders.items():
            contender.prepare()
            start = time.perf_counter()
            result = contender.run()
            timings[name].seconds.append(time.perf_counter() - start)
            if not contender.is_right(result):
                raise MismatchError(f"{name} gave a wrong digest, so its time means nothing.")
            del result
    return timings


class Machine(TypedDict):
    """What a reader must know to compare timings with their own."""

    cpu: str
    threads: int
    kernel: str
    rxhash: str


def machine() -> Machine:
    cpu = platform.processor() or platform.machine()
    try:
        with open("/proc/cpuinfo") as file:
            fields = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in file)}
        cpu = f"{fields['model name']} (family {fields['cpu family']}, model {fields['model']})"
    except (OSError, KeyError):
        pass  # Only Linux on x86 has these fields.
    return {
        "cpu": cpu,
        "threads": _native.default_threads(),
        "kernel": _native.kernel()[0],
        "rxhash": _native.VERSION,
    }


# What people run in place of rxhash, and the `hashlib` digests that rxhash's must equal.

Arrays: TypeAlias = Mapping[str, NDArray[np.generic]]


def _sha256(data: Any) -> str:
    """Takes bytes or an array. NumPy's type stubs declare an array a buffer only from Python 3.12 on."""
    return hashlib.sha256(data).hexdigest()


def usual(arrays: Arrays) -> dict[str, str]:
    """The usual checker: one thread, and a copy of each tensor."""
    return {name: _sha256(array.tobytes()) for name, array in arrays.items()}


def pool(arrays: Arrays, threads: int) -> dict[str, str]:
    """The best plain Python: a thread pool, no copies, and the largest tensor first."""
    names = sorted(arrays, key=lambda name: -arrays[name].nbytes)
    with ThreadPoolExecutor(threads) as executor:
        return dict(zip(names, executor.map(lambda name: _sha256(arrays[name]), names), strict=True))


def mapped(path: str) -> dict[str, NDArray[np.generic]]:
    """The bytes of each tensor of a safetensors file, without reading them."""
    with open(path, "rb") as file:
        (length,) = struct.unpack("<Q", file.read(8))
        header = json.loads(file.read(length))
        data = np.frombuffer(
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8, offset=8 + length
        )
    header.pop("__metadata__", None)
    return {name: data[slice(*entry["data_offsets"])] for name, entry in header.items()}


def _tree(array: NDArray[np.generic]) -> str:
    data = array.reshape(-1).view(np.uint8).data
    leaves = (hashlib.sha256(data[at : at + 65536]).digest() for at in range(0, len(data), 65536))
    return _sha256(b"".join(leaves) + struct.pack("<Q", len(data)))


def _strict(name: str, array: NDArray[np.generic]) -> str:
    state = hashlib.sha256(f"{name}{array.dtype.name}{array.shape}".encode())
    state.update(array.data)
    return state.hexdigest()


def expected(arrays: Arrays, scheme: str) -> dict[str, str]:
    if scheme == "strict":
        return {name: _strict(name, array) for name, array in arrays.items()}
    return {name: (_tree if scheme == "tree" else _sha256)(array) for name, array in arrays.items()}


def equals(answer: object) -> Callable[[object], bool]:
    return lambda result: bool(result == answer)


def lists(answer: dict[str, str]) -> Callable[[Manifest], bool]:
    """A check that a manifest has these digests."""
    return lambda manifest: {name: tensor.digest for name, tensor in manifest.tensors.items()} == answer


def ours(
    source: object,
    answer: dict[str, str],
    *,
    scheme: str = "tree",
    threads: int | None = None,
    on_device: bool = False,
    cast: str | None = None,
) -> Contender:
    """rxhash as a contender, which must give each tensor the digest in `answer`."""
    return Contender(
        lambda: digest(source, scheme=scheme, threads=threads, on_device=on_device, cast=cast), lists(answer)
    )


def blake3(arrays: Arrays, threads: int) -> dict[str, Contender]:
    """BLAKE3, if it is installed: with its own threads, and on a pool. Either may be the faster."""
    if importlib.util.find_spec("blake3") is None:
        return {}
    new = importlib.import_module("blake3").blake3
    names = sorted(arrays, key=lambda name: -arrays[name].nbytes)
    views = [arrays[name].reshape(-1).view(np.uint8) for name in names]
    hasher = new(max_threads=threads)

    def own_threads() -> list[bytes]:
        digests = []
        for view in views:
            hasher.reset()
            digests.append(hasher.update(view).digest())
        return digests

    def on_a_pool() -> list[bytes]:
        with ThreadPoolExecutor(threads) as executor:
            return list(executor.map(lambda view: new(view).digest(), views))

    is_right = equals([new(view).digest() for view in views])
    return {
        "BLAKE3, its threads": Contender(own_threads, is_right),
        "BLAKE3, pool": Contender(on_a_pool, is_right),
    }
