"""The core against the fastest SHA-256 that we know of, on one thread. It needs Debian's libipsec-mb-dev."""

import ctypes
import hashlib
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from common import ROUNDS, report, title

from rxhash import _native
from rxhash._bench import timing
from rxhash._bench.timing import Contender, race

LEAVES = 8192


def library() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        source = Path(__file__).with_suffix(".c")
        subprocess.run(
            ["cc", "-O2", "-shared", "-fPIC", source, "-lIPSec_MB", "-o", f"{folder}/peer.so"], check=True
        )
        built = ctypes.CDLL(f"{folder}/peer.so")
    built.manager.restype = ctypes.c_void_p
    built.hash_leaves.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_char_p
    return built


def main() -> None:
    data = np.random.default_rng(0).integers(256, size=(LEAVES, _native.LEAF), dtype=np.uint8)
    is_right = timing.equals(b"".join(hashlib.sha256(leaf.data).digest() for leaf in data))
    peer = library()

    def theirs(is_sse: bool) -> Contender:
        manager = peer.manager(is_sse)
        digests = ctypes.create_string_buffer(32 * LEAVES)
        return Contender(
            lambda: peer.hash_leaves(manager, data.ctypes.data, LEAVES, digests),
            lambda _: is_right(digests.raw),
            lambda: ctypes.memset(digests, 0, len(digests)),
        )

    peers = {"ipsec-mb as it dispatches": theirs(False), "ipsec-mb forced to SHA-NI": theirs(True)}
    times = race(peers | {"ours": Contender(lambda: _native.leaves([data], (1, None)), is_right)}, 2 * ROUNDS)
    best = min(peers, key=lambda name: times[name].median)
    goal = 1.0 if _native.kernel()[0] == "avx512" else 1.2
    for name in peers:
        report(
            "Leaves on one core",
            times["ours"],
            times[name],
            name,
            goal if name == best else None,
            data.nbytes,
        )


if __name__ == "__main__":
    title("Intel's multi-buffer SHA-256")
    main()
