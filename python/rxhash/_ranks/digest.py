"""The steps of a digest that all ranks take together: open the source, hash it, and merge the results."""

from __future__ import annotations

from .._hashing.options import DigestOptions
from .._manifest import Manifest
from .collectives import Ranks
from .layout import global_tensors
from .live import hash_live
from .opening import ShardAxes, open_on_all_ranks
from .results import merge
from .stored import hash_stored


def digest_on_all_ranks(ranks: Ranks, given: object, shards: ShardAxes, options: DigestOptions) -> Manifest:
    """The manifest of the whole model or checkpoint. Every rank must call this, as with any collective."""
    with open_on_all_ranks(ranks, given, shards, options) as (opened, reports):
        if opened.is_stored:
            return merge(ranks, opened, hash_stored(ranks, opened), opened.group.aliases or {})
        tensors, aliases = global_tensors([(report.tensors, report.aliases) for report in reports])
        return merge(ranks, opened, hash_live(ranks, opened, tensors), aliases)
