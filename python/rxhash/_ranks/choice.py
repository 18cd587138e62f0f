"""Tells whether a call needs the other ranks. It loads torch only if the program has a process group."""

from __future__ import annotations

import contextlib
import os
import sys

from .._errors import RxhashError
from .._hashing.options import NO_RULES, TensorRules
from .._manifest import Manifest
from .._sources import walk
from .team import ALONE, Team


def has_process_group() -> bool:
    distributed = sys.modules.get("torch.distributed")
    return distributed is not None and distributed.is_available() and distributed.is_initialized()


def needs_ranks(given: object, rules: TensorRules = NO_RULES) -> bool:
    """Whether only all ranks together can read it. With no process group, a shard is refused when it is read."""
    if isinstance(given, str | os.PathLike | Manifest) or not has_process_group():
        return False
    from .._frameworks.torch.stacks.table import is_sharded, needs_all_ranks

    with contextlib.suppress(RxhashError):  # Opening it says what is wrong.
        if not is_sharded(given):
            return False
        if not rules.filters:
            return True
        # The options may keep only whole tensors, and then one rank can do without the others.
        tensors = walk(given, "The model").tensors
        kept = [each for each in tensors if rules.includes(each.name) and not rules.excludes(each.name)]
        return not kept or any(map(needs_all_ranks, kept))
    return False


def team_of(is_sharded: bool) -> Team:
    if not is_sharded:
        return ALONE
    from .serving import AllRanks

    return AllRanks()
