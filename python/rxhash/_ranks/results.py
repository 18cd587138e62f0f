"""Collects the digests that each rank computed, and merges them into one manifest."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple, TypeAlias

from .. import _manifest, _native
from .._base.extras import UNREAD, Extra
from .._base.text import listed
from .._errors import warn
from .._manifest import Manifest
from .collectives import Ranks
from .layout import require_agreement
from .opening import RankSource

#: A rank's digest of each part that others may hold too, by the tensor's name and the part's place in it.
ReplicaDigests: TypeAlias = dict[tuple[str, Hashable], str | bytes]


class RankDigests(NamedTuple):
    """What one rank contributes to the manifest."""

    rows: list[_native.Row]
    replicas: ReplicaDigests
    buffers: list[_native.Row]
    extras: dict[str, Extra]


def finish_reading(opened: RankSource, rows: list[_native.Row], replicas: ReplicaDigests) -> RankDigests:
    """Hash the buffers too, and make sure that the source did not change while it was read."""
    buffers = opened.digester.hash(opened.group.buffers).rows()
    opened.source.check_unchanged()
    return RankDigests(rows, replicas, buffers, opened.group.extras)


def merge(ranks: Ranks, opened: RankSource, results: list[RankDigests], aliases: dict[str, str]) -> Manifest:
    """Build the manifest. Every rank has the same results, so all of them return, warn or raise alike."""
    by_part: dict[tuple[str, Hashable], dict[int, Hashable]] = {}
    for rank, result in enumerate(results):
        for part, digest in result.replicas.items():
            by_part.setdefault(part, {})[rank] = digest
    require_agreement([(name, found) for (name, _), found in by_part.items()], ranks.global_ranks)
    rows = {row[0]: row for result in results for row in result.rows}
    buffers: dict[str, _native.Row] = {}
    extras, disputed = dict[str, Extra](), set[str]()
    for result in results:
        disputed.update(row[0] for row in result.buffers if buffers.setdefault(row[0], row) != row)
        disputed.update(
            name for name, extra in result.extras.items() if extras.setdefault(name, extra) != extra
        )
    if disputed:
        warn(
            f"The ranks disagree on {listed(sorted(disputed))}, which lie outside the digest and are "
            "recorded as unchecked."
        )
    manifest = _manifest.build(
        opened.digester.scheme,
        rows.values(),
        aliases,
        [row for name, row in buffers.items() if name not in disputed],
        extras | dict.fromkeys(disputed, UNREAD),
        opened.digester.options.rules.record(),
        opened.source.side_files,
    )
    opened.digester.require_tensors(manifest, opened.source.label)
    return manifest
