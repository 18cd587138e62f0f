"""The measurements of `rxhash bench`."""

from __future__ import annotations

import hashlib
import importlib.util
import json
import os
import tempfile
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple, TypedDict

import numpy as np

from .. import _native
from .._compare import diff
from .._digest import digest
from .._errors import FormatError
from .._hashing.digester import Digester
from .._hashing.options import DigestOptions
from .._hashing.small import sha256_many
from .._manifest import SCHEMES
from . import timing
from .timing import Arrays, Contender, Timing, race

if TYPE_CHECKING:
    import torch


# What a training loop asks for, against the plain digest of as many bytes.

_PLAIN = "plain bf16"


def _training_contenders(arrays: Arrays, threads: int) -> tuple[dict[str, Contender], int]:
    """The contenders, and their bytes. Each array must hold a multiple of 64 bytes."""
    # The mask leaves the bits of small, finite bf16 values, which a cast from float32 gives back exactly.
    bits = {name: array.view(np.uint16) & 0xBFFF for name, array in arrays.items()}
    tree = timing.expected({name: each.view(np.uint8) for name, each in bits.items()}, "tree")
    wide = {name: (each.astype(np.uint32) << 16).view(np.float32) for name, each in bits.items()}
    by_column = {
        name: np.asfortranarray(each.reshape(-1, np.gcd(each.size, 512))) for name, each in bits.items()
    }
    old, new = ({name: (each ^ flip).view(np.float16) for name, each in bits.items()} for flip in (0, 1))
    return {
        _PLAIN: timing.ours(bits, tree, threads=threads),
        "float32 as bf16": timing.ours(wide, tree, threads=threads, cast="bf16"),
        "transposed": timing.ours(by_column, tree, threads=threads),
        "one at a time": Contender(lambda: digest(iter(bits.items()), threads=threads), timing.lists(tree)),
        "diff with values": Contender(
            lambda: diff(old, new, values=True, threads=threads),
            lambda found: (
                [each.values and each.values["fraction"] for each in found.findings] == [1] * len(bits)
            ),
        ),
    }, sum(each.nbytes for each in bits.values())


POOL, USUAL, LOOP = "hashlib pool", "usual checker", "hashlib loop"
#: The most of a source that is loaded.
MAX_BYTES = 1 << 30
#: The time allowed is shared among this many sections.
_SECTIONS = 9


class ContenderReport(TypedDict):
    """One row of a table of results."""

    name: str
    gb_per_s: float
    median_s: float
    spread: float
    runs: int
    #: How many times as fast as the baseline the contender is.
    ratio: float


class SectionReport(TypedDict):
    """One table of results, as `--json` prints it."""

    title: str
    bytes: int
    baseline: str
    rows: list[ContenderReport]


class BenchSection(NamedTuple):
    """The timings of several contenders on the same bytes."""

    title: str
    nbytes: int
    timings: dict[str, Timing]

    def to_dict(self) -> SectionReport:
        baseline = next(name for name in (POOL, USUAL, LOOP, _PLAIN) if name in self.timings)
        rows: list[ContenderReport] = [
            {
                "name": name,
                "gb_per_s": self.nbytes / timing.median / 1e9,
                "median_s": timing.median,
                "spread": timing.spread,
                "runs": len(timing.seconds),
                "ratio": self.timings[baseline].median / timing.median,
            }
            for name, timing in self.timings.items()
        ]
        return {"title": self.title, "bytes": self.nbytes, "baseline": baseline, "rows": rows}


def _cut(sizes: list[int]) -> Arrays:
    data = np.random.default_rng(0).integers(1 << 63, size=sum(sizes) // 8 + 1).view(np.uint8)
    return {f"w{number}": part for number, part in enumerate(np.split(data, np.cumsum(sizes))[:-1])}


def _generated(nbytes: int) -> Arrays:
    """Proportioned as a small language model is, with a fifth of its bytes in one embedding."""
    shares = [9216, *[108, 36, 36, 108, 288, 288, 288, 1] * 32]
    return _cut([nbytes * share // sum(shares) // 64 * 64 + 64 for share in shares])


def _loaded(source: str) -> Arrays:
    digester, arrays, room = Digester(DigestOptions()), {}, MAX_BYTES
    with digester.open(source) as opened:
        if not opened.rereadable:
            raise FormatError(
                "A manifest or a stream can't be benchmarked. Give a weights file or its folder."
            )
        for tensor in digester.whole(opened).tensors:
            if count := min(tensor.nbytes, room // 16 * 16):
                arrays[tensor.name] = np.frombuffer(tensor.read(0, count), np.uint8).copy()
                room -= count
    if not arrays:
        raise FormatError(f"There are no bytes to hash in {opened.label}. Give another source.")
    return arrays


def write_safetensors(path: str, arrays: Arrays) -> None:
    header, end = {}, 0
    for name, array in arrays.items():
        header[name] = {
            "dtype": "U8",
            "shape": [array.nbytes],
            "data_offsets": [end, end := end + array.nbytes],
        }
    text = json.dumps(header, separators=(",", ":")).encode()
    with open(path, "wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.writelines(array.data for array in arrays.values())


def _with_kernel(kernel: str, contender: Contender) -> Contender:
    def run() -> object:
        before = os.environ.get("RXHASH_KERNEL", "")
        os.environ["RXHASH_KERNEL"] = kernel
        try:
            return contender.run()
        finally:
            os.environ["RXHASH_KERNEL"] = before

    return contender._replace(run=run)


def _buffers(count: int) -> tuple[dict[str, Contender], int]:
    buffers = [array.tobytes() for array in _cut([4096] * count).values()]

    def loop() -> list[str]:
        return [hashlib.sha256(each).hexdigest() for each in buffers]

    is_right = timing.equals(loop())
    many = Contender(lambda: sha256_many(buffers), is_right)
    return {"sha256_many": many, LOOP: Contender(loop, is_right)}, 4096 * count


def _gpu() -> torch.device | None:
    """A GPU, if there is one. torch is slow to import, so it is asked only if a driver is present."""
    has_driver = (
        os.name == "nt"
        or os.uname().sysname == "Darwin"
        or any(map(os.path.exists, ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg", "/dev/dri")))
    )
    if not has_driver or importlib.util.find_spec("torch") is None:
        return None
    import torch

    return torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None


def measure(source: str | None, threads: int, seconds: float) -> Iterator[BenchSection]:
    # A short run gets less data, since every contender runs at least three times.
    size = int(min(seconds / 30, 1) * (256 << 20)) + (1 << 20)
    arrays = _generated(size) if source is None else _loaded(source)
    nbytes = sum(array.nbytes for array in arrays.values())
    answers = {scheme: timing.expected(arrays, scheme) for scheme in SCHEMES}

    def section(title: str, contenders: Mapping[str, Contender], count: int = nbytes) -> BenchSection:
        return BenchSection(title, count, race(contenders, 15, seconds / _SECTIONS * 0.8))

    def pool(own: Arrays, answer: dict[str, str]) -> Contender:
        return Contender(lambda: timing.pool(own, threads), timing.equals(answer))

    def schemes(given: object, names: tuple[str, ...]) -> dict[str, Contender]:
        return {
            f"rxhash {name}": timing.ours(given, answers[name], scheme=name, threads=threads)
            for name in names
        }

    baseline, usual = (
        {POOL: pool(arrays, answers["flat"])},
        Contender(lambda: timing.usual(arrays), timing.equals(answers["flat"])),
    )
    yield section(
        "In memory", schemes(arrays, SCHEMES) | timing.blake3(arrays, threads) | baseline | {USUAL: usual}
    )
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        write_safetensors(path := os.path.join(folder, "model.safetensors"), arrays)
        mapped = Contender(lambda: timing.pool(timing.mapped(path), threads), timing.equals(answers["flat"]))
        yield section("From a warm file", schemes(path, ("tree", "flat")) | {POOL: mapped})
    tree = timing.ours(arrays, answers["tree"], threads=threads)
    yield section(
        "tree, by kernel", {name: _with_kernel(name, tree) for name in _native.kernels()} | baseline
    )
    counts = sorted({*(1 << power for power in range(threads.bit_length())), threads})
    by_threads = {f"threads={count}": timing.ours(arrays, answers["tree"], threads=count) for count in counts}
    yield section("tree, by thread count", by_threads | baseline)
    for title, each, count in (
        ("Tensors of 4 KiB", 4 << 10, size >> 15),
        ("Tensors of 1 MiB", 1 << 20, size >> 21 or 1),
        ("One tensor", size // 2, 1),
    ):
        own = _cut([each] * count)
        contenders = {
            "rxhash tree": timing.ours(own, timing.expected(own, "tree"), threads=threads),
            POOL: pool(own, timing.expected(own, "flat")),
        }
        yield section(title, contenders, each * count)
    yield section("In a training loop", *_training_contenders(_generated(size // 2), threads))
    yield section("Buffers of 4 KiB", *_buffers(size >> 15))
    if (device := _gpu()) is not None:
        from . import gpu

        yield section(f"On the GPU ({device})", *gpu.contenders(4 * size, device))
