"""Checkpoints in memory and in files, against `hashlib` and BLAKE3."""

import hashlib
import json
import os
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

from common import (
    MODELS,
    ROUNDS,
    RXHASH,
    THREADS,
    model_folder,
    report,
    report_limit,
    run_measured,
    title,
    write_header,
)

import rxhash
from rxhash._bench import timing
from rxhash._bench.timing import Contender, race


def file_digest(path: str) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def model(name: str) -> None:
    title(name)
    path = str(model_folder(name) / "model.safetensors")
    arrays = {key: view.copy() for key, view in timing.mapped(path).items()}
    nbytes = sum(array.nbytes for array in arrays.values())
    answers = {scheme: timing.expected(arrays, scheme) for scheme in ("tree", "flat", "strict")}
    is_flat, is_file = timing.equals(answers["flat"]), timing.equals(file_digest(path))
    rivals = timing.blake3(arrays, THREADS)
    contenders = {
        "pool": Contender(lambda: timing.pool(arrays, THREADS), is_flat),
        **{
            scheme: timing.ours(arrays, answer, scheme=scheme, threads=THREADS)
            for scheme, answer in answers.items()
        },
        **rivals,
        "one thread": timing.ours(arrays, answers["tree"], threads=1),
        "pool, file": Contender(lambda: timing.pool(timing.mapped(path), THREADS), is_flat),
        "tree, file": timing.ours(path, answers["tree"], threads=THREADS),
        "flat, file": timing.ours(path, answers["flat"], scheme="flat", threads=THREADS),
        "file_digest": Contender(lambda: file_digest(path), is_file),
        "sha256_file": Contender(lambda: rxhash.sha256_file(path), is_file),
    }
    times = race(contenders, ROUNDS)
    best_rival = min(rivals, key=lambda rival: times[rival].median)
    for work, ours, peer, goal in (
        ("tree, in memory", "tree", "pool", 2.25),
        ("tree, in memory", "tree", best_rival, None),
        ("tree, in memory", "tree", "one thread", 1.8),
        ("flat, in memory", "flat", "pool", 1.7),
        ("strict, in memory", "strict", "pool", 1.7),
        ("tree, warm file", "tree, file", "pool, file", 1.9),
        ("flat, warm file", "flat, file", "pool, file", None),
        ("sha256_file", "sha256_file", "file_digest", 0.95),
    ):
        report(work, times[ours], times[peer], peer, goal, nbytes)


def plain_loop(path: Path) -> dict[str, str]:
    data = memoryview(path.read_bytes())
    (length,) = struct.unpack("<Q", data[:8])
    header, data = json.loads(bytes(data[8 : 8 + length])), data[8 + length :]
    return {
        name: hashlib.sha256(data[slice(*entry["data_offsets"])]).hexdigest()
        for name, entry in header.items()
    }


def many_tensors(folder: Path) -> None:
    path = folder / "many.safetensors"
    size = write_header(path, {f"layers.{n // 1000}.experts.{n % 1000}.weight": 256 for n in range(200_000)})
    with path.open("ab") as file:
        file.write(os.urandom(size))
    arrays = timing.mapped(str(path))
    loop = Contender(lambda: plain_loop(path), timing.equals(timing.expected(arrays, "flat")))
    ours = timing.ours(path, timing.expected(arrays, "tree"), threads=THREADS)
    del arrays
    times = race({"loop": loop, "ours": ours}, ROUNDS)
    report("200,000 tensors of 256 bytes", times["ours"], times["loop"], "json and hashlib", 3)


def huge_file(folder: Path) -> None:
    path = folder / "huge.safetensors"
    size = write_header(path, {"w": 1 << 34})
    os.truncate(path, path.stat().st_size + size)
    leaves = hashlib.sha256(bytes(65536)).digest() * (size // 65536)
    output, peak = run_measured(
        f"import sys, rxhash._cli; sys.argv[1:] = ['hash', '--tensors', {str(path)!r}]; rxhash._cli.main()"
    )
    assert hashlib.sha256(leaves + struct.pack("<Q", size)).hexdigest() in output
    report_limit("Peak memory, sparse 17 GB file", peak, 150, "MB")


def start_up(folder: Path) -> None:
    path = folder / "tiny.safetensors"
    write_header(path, {"w": 0})
    env = {key: value for key, value in os.environ.items() if key != "PYTHONDONTWRITEBYTECODE"}

    def command(*arguments: str, prints: str = "") -> Contender:
        return Contender(
            lambda: subprocess.check_output(arguments, text=True, env=env), lambda out: prints in out
        )

    contenders = {
        "python": command(sys.executable, "-c", "pass"),
        "import rxhash": command(sys.executable, "-c", "import rxhash"),
        "rxhash hash": command(
            RXHASH, "hash", "--tensors", str(path), prints=hashlib.sha256(bytes(8)).hexdigest()
        ),
    }
    times = race(contenders, 21)
    for name, limit in (("import rxhash", 30), ("rxhash hash", 120)):
        report_limit(
            f"{name}, over bare python", 1000 * (times[name].median - times["python"].median), limit, "ms"
        )


if __name__ == "__main__":
    for name in MODELS:
        model(name)
    title("Extremes")
    with tempfile.TemporaryDirectory() as scratch:
        for part in (many_tensors, start_up, huge_file):
            part(Path(scratch))
