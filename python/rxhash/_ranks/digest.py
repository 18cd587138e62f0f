"""The steps of a digest that all ranks take together: open the source, hash it, and merge the results."""

from __future__ import annotations

from .._hashing.digester import Digested, Digester
from .._hashing.options import DigestOptions
from .._manifest import Manifest
from .._tensor.source import Source
from .collectives import Ranks
from .layout import global_tensors
from .live import hash_live
from .opening import RankReport, RankSource, ShardAxes, open_on_all_ranks, share_listings
from .results import merge
from .stored import hash_stored


def _hash(ranks: Ranks, opened: RankSource, reports: list[RankReport]) -> Manifest:
    if opened.is_stored:
        return merge(ranks, opened, hash_stored(ranks, opened), opened.group.aliases or {})
    tensors, aliases = global_tensors([(report.tensors, report.aliases) for report in reports])
    return merge(ranks, opened, hash_live(ranks, opened, tensors), aliases)


def digest_on_all_ranks(ranks: Ranks, given: object, shards: ShardAxes, options: DigestOptions) -> Manifest:
    """The manifest of the whole model or checkpoint. Every rank must call this, as with any collective."""
    with open_on_all_ranks(ranks, given, shards, options) as (opened, reports):
        return _hash(ranks, opened, reports)


def digest_opened(ranks: Ranks, digester: Digester, source: Source, is_stored: bool) -> Digested:
    """The same for one side of a comparison. A checkpoint's tensors can be read again, and shards can't."""
    opened, reports = share_listings(ranks, lambda: (digester, source), is_stored)
    manifest = _hash(ranks, opened, reports)
    return Digested(manifest, lambda: opened.group.tensors if is_stored else ())
