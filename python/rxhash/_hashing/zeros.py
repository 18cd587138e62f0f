"""The digest of a tensor of zeros, which is known without reading one."""

from __future__ import annotations

import functools
import hashlib

from .. import _native


@functools.lru_cache(4096)
def tree_of_zeros(nbytes: int) -> str:
    """The `tree` digest of that many zero bytes."""
    full, rest = divmod(nbytes, _native.LEAF)
    leaf, state = hashlib.sha256(bytes(_native.LEAF)).digest(), hashlib.sha256()
    for done in range(0, full, 4096):
        state.update(leaf * min(4096, full - done))
    state.update(hashlib.sha256(bytes(rest)).digest() if rest else b"")
    state.update(nbytes.to_bytes(8, "little"))
    return state.hexdigest()
