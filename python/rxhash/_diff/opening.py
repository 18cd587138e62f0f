"""Opens and digests the two sides of a comparison, under one scheme and one set of options."""

from __future__ import annotations

import copy
from typing import Any

from .._digest import Job
from .._errors import FormatError
from .._manifest import Manifest, by_rank, has_values, stateless_optimizers
from .._sources import is_module
from .sides import Side


def side_pairs(expected: Any, actual: Any, job: Job) -> list[tuple[Side, Side]]:
    """One pair, or one for each rank if a side is a weight checker's reply for ranks that differ."""
    # A manifest sets the scheme, and the scheme decides which tensors a module has.
    early = [
        None if is_module(expected) else job.open(expected, is_expected=True),
        None if is_module(actual) else job.open(actual),
    ]
    job.scheme = next((side.scheme for side in early if isinstance(side, Manifest)), job.scheme)
    sides = []
    for opened, given, options in zip(early, (expected, actual), job.options.sides(), strict=True):
        source, own = opened or job.open(given), copy.copy(job)
        own.options = options
        parts = by_rank(source) if isinstance(source, Manifest) else [source]
        sides.append([Side(part, own.run(part), job.work) for part in parts])
    job.options.check_matched()
    ours, theirs = sides
    if len(ours) != len(theirs) and min(len(ours), len(theirs)) > 1:
        raise FormatError(
            f"One side has {len(ours)} ranks and the other {len(theirs)}, so their shards can't be paired. "
            "Compare servers of one parallel layout."
        )
    count = max(len(ours), len(theirs))
    pairs = [(ours[rank % len(ours)], theirs[rank % len(theirs)]) for rank in range(count)]
    for pair in pairs:
        for side, other in (pair, pair[::-1]):
            # An optimizer that was never restored is a difference to report, and no mistake of the caller's.
            if not (stateless_optimizers(side.manifest) and has_values(other.manifest)):
                job.require_values(side.manifest, side.source)
    return pairs
