"""Experts that are stacked in one tensor, of which some may be all zeros though the whole is not."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator

from ..._hashing.statistics import survey
from ..._hashing.workers import Workers
from ..._tensor.views import part_of
from ..inventory import CountedTensor, Inventory

_STACK = re.compile(r"((?:.*\.)?experts)\.(?:routed_experts\.)?([^.]+)(?:\.weight)?")


def with_experts_apart(matrices: list[CountedTensor], inventory: Inventory) -> Iterator[CountedTensor]:
    """Each stack gives way to its experts, named as a checkpoint names them: `experts.3.down_proj.weight`.

    That happens only in a block with enough zeros for one expert, so a healthy model is not read again.
    """
    stacks = {
        each.name: found
        for each in matrices
        if len(each.shape) == 3 and (found := _STACK.fullmatch(each.name))
    }
    suspects = {
        stacks[each.name][1]
        for each in matrices
        if each.name in stacks and each.survey.zeros >= math.prod(each.shape[1:])
    }
    for entry in matrices:
        if (found := stacks.get(entry.name)) is None or found[1] not in suspects or entry.data is None:
            yield entry
            continue
        names = (f"{found[1]}.{number}.{found[2]}.weight" for number in range(entry.shape[0]))
        parts = [part_of(entry.data, name, 0, number, None) for number, name in enumerate(names)]
        for part, counts in zip(parts, survey(parts, Workers(inventory.workers.threads)), strict=True):
            yield entry._replace(name=part.name, shape=part.shape, survey=counts, data=part)
