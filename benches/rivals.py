"""Whole commands on a warm file, and a cold file against the disk's own rate."""

import hashlib
import mmap
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

from common import MODELS, ROUNDS, RXHASH, THREADS, model_folder, report, title
from model_signing import hashing

from rxhash._bench import timing
from rxhash._bench.timing import Contender, race


def command(*arguments: str, prints: str) -> Contender:
    return Contender(
        lambda: subprocess.run(arguments, capture_output=True, text=True),
        lambda done: prints in done.stdout + done.stderr,
    )


def evict(path: str) -> None:
    """A virtual machine is slow to get back pages that were free for long, so each run starts with fresh ones."""
    with open(path, "rb") as file:
        while file.read(1 << 24):
            pass
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def read_directly(path: str, step: int = 4 << 20) -> int:
    """Past the page cache, with eight reads in flight. Some disks give their rate only so."""
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECT)
    offsets = iter(range(0, os.path.getsize(path), step))

    def read(_: int) -> int:
        buffer = mmap.mmap(-1, step)
        return sum(os.preadv(descriptor, [buffer], offset) for offset in offsets)

    with open(descriptor, "rb"), ThreadPoolExecutor(8) as pool:
        return sum(pool.map(read, range(8)))


def model(name: str) -> None:
    title(name)
    path = str((model_folder(name) / "model.safetensors").resolve())
    size, tree = os.path.getsize(path), timing.expected(timing.mapped(path), "tree")
    with open(path, "rb") as file:
        whole = hashlib.file_digest(file, "sha256").hexdigest()
        file.seek(0)
        shards = sorted(hashlib.sha256(piece).hexdigest() for piece in iter(lambda: file.read(1 << 26), b""))
    signing = hashing.Config().use_shard_serialization(shard_size=1 << 26, max_workers=THREADS)
    warm = {
        "rxhash hash": command(
            RXHASH, "hash", f"--threads={THREADS}", "--tensors", path, prints=max(tree.values())
        ),
        "rxhash sum": command(RXHASH, "sum", path, prints=whole),
        "sha256sum": command("sha256sum", path, prints=whole),
        "openssl dgst": command("openssl", "dgst", "-sha256", path, prints=whole),
        # It runs inside this process, so it is spared the start-up that the commands pay.
        "model-signing": Contender(
            lambda: signing.hash(path),
            lambda manifest: (
                sorted(each.digest.digest_hex for each in manifest.resource_descriptors()) == shards
            ),
        ),
    }
    times = race(warm, 3)
    for ours, peer in (*(("rxhash hash", peer) for peer in list(warm)[2:]), ("rxhash sum", "openssl dgst")):
        report(ours, times[ours], times[peer], peer, None, size)
    cold = {
        "dd": command("dd", f"if={path}", "of=/dev/null", "bs=1M", prints=f"{size} bytes"),
        "direct reads": Contender(lambda: read_directly(path), timing.equals(size)),
        "tree": timing.ours(path, tree, threads=THREADS),
    }
    times = race({key: each._replace(prepare=lambda: evict(path)) for key, each in cold.items()}, ROUNDS)
    for peer in "dd", "direct reads":
        report("tree, cold file", times["tree"], times[peer], peer, 0.8, size)


if __name__ == "__main__":
    for name in MODELS:
        model(name)
