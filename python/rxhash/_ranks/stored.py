"""Shares out the hashing of a checkpoint that every rank can read."""

from __future__ import annotations

import itertools

from .collectives import Ranks
from .opening import RankSource
from .redistribute import spread
from .results import RankDigests, finish_reading
from .rows import LEAF, ByteRange, RowDigests


def hash_stored(ranks: Ranks, opened: RankSource) -> list[RankDigests]:
    """Give each rank an equal range of the checkpoint's bytes, cut at leaves.

    The serial schemes can't hash a tensor in parts, so with them each rank gets whole tensors.
    """
    digester, tensors, size, rank = opened.digester, opened.group.tensors, ranks.size, ranks.rank
    if digester.scheme != "tree":
        own = [tensors[number] for number in spread([tensor.nbytes for tensor in tensors], size)[rank]]
        return ranks.gather(lambda: finish_reading(opened, digester.hash(own).rows(), {}))
    total, done = sum(tensor.nbytes for tensor in tensors) or 1, 0
    own, divided, ranges = [], [], []
    for tensor in tensors:
        first, last = (min(at * size // total, size - 1) for at in (done, done + tensor.nbytes))
        cuts = [max(total * each // size - done, 0) // LEAF * LEAF for each in range(first + 1, last + 1)]
        parts = [
            ByteRange(start, stop, [holder], tensor if holder == rank else None, start)
            for holder, (start, stop) in enumerate(itertools.pairwise([0, *cuts, tensor.nbytes]), first)
            if start < stop
        ]
        if len(parts) > 1:
            divided.append(tensor)
            ranges.append(parts)
        elif (parts[0].ranks[0] if parts else first) == rank:
            own.append(tensor)
        done += tensor.nbytes
    by_rows = RowDigests(ranks, digester.workers, divided, ranges)
    by_rows.exchange()
    return ranks.gather(lambda: finish_reading(opened, digester.hash(own).rows() + by_rows.rows(), {}))
