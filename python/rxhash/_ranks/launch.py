"""Sets up the process group for `torchrun ... -m rxhash hash --distributed`."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

import torch.distributed as dist

from .._errors import StateError
from .._native import default_threads


@contextlib.contextmanager
def launched_group() -> Iterator[int]:
    """Join the group that the launcher describes, and yield this process's rank."""
    if not all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")):
        raise StateError(
            "--distributed needs a launcher. Run: torchrun --nproc-per-node N -m rxhash hash "
            "--distributed SOURCE"
        )
    if "RXHASH_THREADS" not in os.environ:  # The ranks of one machine share its cores.
        os.environ["RXHASH_THREADS"] = str(
            max(default_threads() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)), 1)
        )
    dist.init_process_group("gloo")
    try:
        yield dist.get_rank()
    finally:
        dist.destroy_process_group()
