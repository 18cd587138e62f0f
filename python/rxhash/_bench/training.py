"""What a training loop asks for, against the plain digest of as many bytes."""

from __future__ import annotations

import numpy as np

from .._compare import diff
from .._digest import digest
from . import peers
from .peers import Arrays
from .timing import Contender

PLAIN = "plain bf16"


def contenders(arrays: Arrays, threads: int) -> tuple[dict[str, Contender], int]:
    """The contenders, and their bytes. Each array must hold a multiple of 64 bytes."""
    # The mask leaves the bits of small, finite bf16 values, which a cast from float32 gives back exactly.
    bits = {name: array.view(np.uint16) & 0xBFFF for name, array in arrays.items()}
    tree = peers.expected({name: each.view(np.uint8) for name, each in bits.items()}, "tree")
    wide = {name: (each.astype(np.uint32) << 16).view(np.float32) for name, each in bits.items()}
    by_column = {
        name: np.asfortranarray(each.reshape(-1, np.gcd(each.size, 512))) for name, each in bits.items()
    }
    old, new = ({name: (each ^ flip).view(np.float16) for name, each in bits.items()} for flip in (0, 1))
    return {
        PLAIN: peers.ours(bits, tree, threads=threads),
        "float32 as bf16": peers.ours(wide, tree, threads=threads, cast="bf16"),
        "transposed": peers.ours(by_column, tree, threads=threads),
        "one at a time": Contender(lambda: digest(iter(bits.items()), threads=threads), peers.lists(tree)),
        "diff with values": Contender(
            lambda: diff(old, new, values=True, threads=threads),
            lambda found: (
                [each.values and each.values["fraction"] for each in found.findings] == [1] * len(bits)
            ),
        ),
    }, sum(each.nbytes for each in bits.values())
