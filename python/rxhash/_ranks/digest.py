"""The steps of a digest that all ranks take together: open the source, hash it, and merge the results."""

from __future__ import annotations

import itertools
from collections.abc import Container, Hashable
from typing import NamedTuple, TypeAlias

import torch

from .. import _manifest, _native
from .._base.extras import UNREAD, Extra, extra_of
from .._base.json_digest import json_digest
from .._base.text import listed
from .._errors import FormatError, warn
from .._frameworks.torch.modules import survey_modules
from .._frameworks.torch.stacks.table import is_sharded
from .._hashing.digester import Digested, Digester
from .._hashing.options import DigestOptions
from .._manifest import Manifest
from .._tensor.base import Tensor
from .._tensor.mosaic import Tile
from .._tensor.source import Group, Source
from .._tensor.views import renamed
from .collectives import Ranks
from .opening import (
    GlobalTensor,
    RankReport,
    RankSource,
    ShardAxes,
    global_tensors,
    open_on_all_ranks,
    require_agreement,
    share_listings,
    tiles_of,
)
from .shards import LEAF, ByteRange, Redistribution, RowDigests, byte_ranges, spread

# Collects the digests that each rank computed, and merges them into one manifest.

#: A rank's digest of each part that others may hold too, by the tensor's name and the part's place in it.
_ReplicaDigests: TypeAlias = dict[tuple[str, Hashable], str | bytes]


class _RankDigests(NamedTuple):
    """What one rank contributes to the manifest."""

    rows: list[_native.Row]
    replicas: _ReplicaDigests
    buffers: list[_native.Row]
    extras: dict[str, Extra]


def _finish_reading(opened: RankSource, rows: list[_native.Row], replicas: _ReplicaDigests) -> _RankDigests:
    """Hash the buffers too, and make sure that the source did not change while it was read."""
    buffers = opened.digester.hash(opened.group.buffers).rows()
    opened.source.check_unchanged()
    return _RankDigests(rows, replicas, buffers, opened.group.extras)


def _claims_on_values(
    results: list[_RankDigests], tensors: Container[str]
) -> list[tuple[str, dict[int, Hashable]]]:
    """Each plain value's name, with what the ranks have under it. Some of them may have a tensor there."""
    by_name: dict[str, dict[int, Hashable]] = {}
    for rank, result in enumerate(results):
        for name, extra in result.extras.items():
            by_name.setdefault(name, {})[rank] = extra
    for name, found in by_name.items():
        if name in tensors:
            for rank in range(len(results)):
                found.setdefault(rank, "a tensor")
    return list(by_name.items())


def _merge(
    ranks: Ranks, opened: RankSource, results: list[_RankDigests], aliases: dict[str, str]
) -> Manifest:
    """Build the manifest. Every rank has the same results, so all of them return, warn or raise alike."""
    by_part: dict[tuple[str, Hashable], dict[int, Hashable]] = {}
    for rank, result in enumerate(results):
        for part, digest in result.replicas.items():
            by_part.setdefault(part, {})[rank] = digest
    claims = [(name, found) for (name, _), found in by_part.items()]
    rows = {row[0]: row for result in results for row in result.rows}
    options = opened.digester.options.rules.record()
    if opened.digester.options.whole:
        options["whole"] = True
        claims += _claims_on_values(results, rows)
    require_agreement(claims, ranks.global_ranks)
    buffers: dict[str, _native.Row] = {}
    extras, disputed = dict[str, Extra](), set[str]()
    for result in results:
        disputed.update(row[0] for row in result.buffers if buffers.setdefault(row[0], row) != row)
        disputed.update(
            name for name, extra in result.extras.items() if extras.setdefault(name, extra) != extra
        )
    for name in [name for name, extra in extras.items() if extra == extra_of({})]:
        # A rank that holds no part of any parameter has an optimizer with no state.
        if any(each.startswith(f"{name}.") for each in rows):
            del extras[name]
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
        options,
        opened.source.side_files,
        opened.source.is_model_folder,
    )
    opened.digester.require_tensors(manifest, opened.source.label)
    return manifest


# Shares out the hashing of a checkpoint that every rank can read.


def _hash_stored(ranks: Ranks, opened: RankSource) -> list[_RankDigests]:
    """Give each rank an equal range of the checkpoint's bytes, cut at leaves.

    The serial schemes can't hash a tensor in parts, so with them each rank gets whole tensors.
    """
    digester, tensors, size, rank = opened.digester, opened.group.tensors, ranks.size, ranks.rank
    if digester.scheme != "tree":
        own = [tensors[number] for number in spread([tensor.nbytes for tensor in tensors], size)[rank]]
        return ranks.gather(lambda: _finish_reading(opened, digester.hash(own).rows(), {}))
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
    by_rows = RowDigests(ranks, digester.workers, divided, ranges, {})
    by_rows.exchange()
    return ranks.gather(lambda: _finish_reading(opened, digester.hash(own).rows() + by_rows.rows(), {}))


# Hashes a model whose tensors lie in the ranks' memory, and moves as few of its bytes as possible.
#
# A tensor that is not sharded is hashed where it lies. For one that is sharded by rows, `RowDigests` moves only
# digests and the ends of leaves. For any other, a `Redistribution` moves the bytes.


def _local_tiles(rank: int, group: Group, tensors: list[GlobalTensor]) -> dict[tuple[str, Tile], Tensor]:
    """The data that this rank holds, by the tensor's name and the place in the global tensor."""
    by_name = {tensor.name: tiles_of(tensor) for tensor in group.tensors}
    local = {}
    for tensor in tensors:
        tiles = by_name.get(tensor.name, [])
        if (
            len(tiles) == 1
        ):  # A plain shard does not know its own place, which follows from the others' shapes.
            tiles = [(next(tile for tile, holders in tensor.holders.items() if rank in holders), tiles[0][1])]
        local.update({(tensor.name, tile): data for tile, data in tiles})
    return local


def _hash_live(ranks: Ranks, opened: RankSource, tensors: list[GlobalTensor]) -> list[_RankDigests]:
    digester = opened.digester
    local = _local_tiles(ranks.rank, opened.group, tensors)
    unsharded: list[Tensor] = []
    in_rows: list[GlobalTensor] = []
    others: list[GlobalTensor] = []
    ranges: list[list[ByteRange]] = []
    for tensor in tensors:
        name = tensor.name
        if not tensor.holders:  # No rank holds a part of an empty tensor.
            unsharded.append(tensor.outline())
        elif len(tensor.holders) == 1:
            unsharded += [
                renamed(local[name, tile], name) for tile in tensor.holders if (name, tile) in local
            ]
        else:
            own = byte_ranges(tensor, local) if digester.scheme == "tree" else None
            if own is None:
                others.append(tensor)
            else:
                in_rows.append(tensor)
                ranges.append(own)
    moved = Redistribution(ranks, digester.workers, digester.scheme, others, local)
    take_last_move = moved.exchange()
    if digester.scheme == "tree":  # The moved ones come first, so that they keep their numbers.
        in_rows = others + in_rows
        ranges = moved.ranges + ranges
    by_rows = RowDigests(ranks, digester.workers, [each.outline() for each in in_rows], ranges, moved.leaves)
    by_rows.exchange(before=take_last_move)

    def finish() -> _RankDigests:
        take_last_move()
        rows = digester.hash(unsharded).rows()
        replicas: _ReplicaDigests = {(name, None): digest for name, *_, digest in rows}
        for (number, start), digest in by_rows.replicas.items():
            replicas[in_rows[number].name, start] = digest
        # Only the first holder of a tile sends it, so the replicas are compared here.
        copies = []
        for tensor in others:
            for tile, holders in tensor.holders.items():
                if len(holders) > 1 and ranks.rank in holders:
                    copies.append((tensor.name, tile))
        of_copies = digester.hash([local[copy] for copy in copies]).rows()
        replicas.update(zip(copies, (digest for *_, digest in of_copies), strict=True))
        return _finish_reading(opened, rows + by_rows.rows() + moved.rows(), replicas)

    return ranks.gather(finish)


def _hash(ranks: Ranks, opened: RankSource, reports: list[RankReport]) -> Manifest:
    if opened.is_stored:
        return _merge(ranks, opened, _hash_stored(ranks, opened), opened.group.aliases or {})
    tensors, aliases = global_tensors([(report.tensors, report.aliases) for report in reports])
    return _merge(ranks, opened, _hash_live(ranks, opened, tensors), aliases)


def digest_on_all_ranks(ranks: Ranks, given: object, shards: ShardAxes, options: DigestOptions) -> Manifest:
    """The manifest of the whole model or checkpoint. Every rank must call this, as with any collective."""
    with open_on_all_ranks(ranks, given, shards, options) as (opened, reports):
        return _hash(ranks, opened, reports)


def digest_opened(ranks: Ranks, digester: Digester, source: Source, is_stored: bool) -> Digested:
    """The same for one side of a comparison. A checkpoint's tensors can be read again, and shards can't."""
    opened, reports = share_listings(ranks, lambda: (digester, source), is_stored)
    manifest = _hash(ranks, opened, reports)
    return Digested(manifest, lambda: opened.group.tensors if is_stored else ())


# Checks that every rank holds the same model.


def _unread(manifest: Manifest) -> list[str]:
    return [name for name, digest in manifest.extras.items() if digest is None]


def _passed(manifest: Manifest, unread: set[str]) -> Manifest:
    """Refuse a check of nothing, and warn of what went unread. All ranks raise or warn alike."""
    if not any(tensor.nbytes for tensor in manifest.tensors.values()):
        raise FormatError(
            "Every tensor of the model is empty, and a check of nothing never passes. Load or gather its "
            "weights first."
        )
    if unread:
        warn(f"check_replicas has no digest of {listed(sorted(unread), 8)}, so the ranks may differ there.")
    return manifest


def _no_replicas(cause: str) -> FormatError:
    return FormatError(
        f"{cause}, so nothing has a replica, and a check of nothing never passes. For the model's digest, "
        "call rxhash.distributed.digest."
    )


def _check_sharded(ranks: Ranks, model: object, options: DigestOptions) -> Manifest:
    """The replicas of a sharded model are among its shards, and its digest compares them."""
    with open_on_all_ranks(ranks, model, None, options) as (opened, reports):
        tensors, aliases = global_tensors([(report.tensors, report.aliases) for report in reports])
        # No stack shards a buffer, and their agreement says nothing of the weights.
        buffers = survey_modules(model).buffers if isinstance(model, torch.nn.Module) else {}
        weights = [tensor for tensor in tensors if tensor.name not in buffers] or tensors
        counts = [len(holders) for tensor in weights for holders in tensor.holders.values()]
        if max(counts, default=0) == 1:
            raise _no_replicas("Each rank holds another part of the model")
        results = _hash_live(ranks, opened, tensors)
        beside: dict[str, dict[int, Hashable]] = {}
        for rank, result in enumerate(results):
            for row in result.buffers:
                beside.setdefault(row[0], {})[rank] = row
            for name, extra in result.extras.items():
                beside.setdefault(name, {})[rank] = extra
        require_agreement(list(beside.items()), ranks.global_ranks)
        manifest = _merge(ranks, opened, results, aliases)
    return _passed(manifest, set(_unread(manifest)))


def check(ranks: Ranks, model: object, options: DigestOptions) -> Manifest:
    """Compare one digest from each rank, and send the digest of every tensor only if those differ."""
    if ranks.size == 1:
        raise _no_replicas("The group has one rank")
    found: list[Manifest] = []
    contents: dict[str, Hashable] = {}

    def summary() -> tuple[str, list[str]] | None:
        if is_sharded(model):
            return None
        found.append(manifest := Digester(options).digest(model))
        contents.update(
            {name: row[1:] for name, row in (*manifest.tensors.items(), *manifest.buffers.items())}
        )
        contents.update({alias: contents[name] for alias, name in manifest.aliases.items()})
        contents.update({name: digest for name, digest in manifest.extras.items() if digest})
        return json_digest(contents), _unread(manifest)

    summaries = [each for each in ranks.gather(summary) if each]
    if len(summaries) < ranks.size:
        return _check_sharded(ranks, model, options)
    if len({digest for digest, _ in summaries}) > 1:
        held = ranks.gather(lambda: [*found[0].tensors, *found[0].aliases])
        if len(set(itertools.chain(*held))) == sum(map(len, held)):
            raise _no_replicas("No two ranks have a tensor of the same name")
        everyone = ranks.gather(lambda: contents)
        names = {name for each in everyone for name in each}
        claims = [
            (name, {rank: each.get(name, "absent") for rank, each in enumerate(everyone)}) for name in names
        ]
        require_agreement(claims, ranks.global_ranks)
    return _passed(found[0], {name for _, unread in summaries for name in unread})
