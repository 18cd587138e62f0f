"""The steps of a digest that all ranks take together: open the source, hash it, and merge the results."""

from __future__ import annotations

import contextlib
import itertools
import pickle
from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import torch

from .. import _manifest, _native
from .._base.extras import UNREAD, Extra, extra_of, sha256_hex
from .._base.json_digest import json_digest
from .._base.text import listed, shortened
from .._errors import FormatError, warn
from .._frameworks.opening import is_module
from .._frameworks.torch.devices import reading
from .._frameworks.torch.modules import survey_modules
from .._frameworks.torch.stacks.table import is_sharded, needs_all_ranks
from .._hashing.digester import Digested, Digester
from .._hashing.gpu.rows import device_for_kernels
from .._hashing.options import DigestOptions
from .._manifest import Manifest
from .._tensor.mosaic import Tile
from .._tensor.source import Bulk, Source
from .collectives import Ranks
from .hashing import HashedShare, Holdings, LeafJoiner, LiveHashing, Steps, listing_of
from .model import require_agreement
from .opening import (
    RankSource,
    ShardAxes,
    SharedModel,
    columns_of,
    open_on_all_ranks,
    share_listings,
    tiles_of,
)
from .plan import LEAF, HashingPlan, leaves_in, numbered_from, spread

# Collects the digests that each rank computed, and merges them into one manifest.


class _Beside(NamedTuple):
    """What a rank holds outside the tensors' digest."""

    buffers: list[_native.Row]
    extras: dict[str, Extra]


class _Gathered(NamedTuple):
    shares: Sequence[HashedShare]
    #: For each rank, or only for the first if all have the same.
    besides: list[_Beside]


def _gather(ranks: Ranks, opened: RankSource, share: Callable[[], HashedShare]) -> _Gathered:
    """It hashes the buffers too, and makes sure that the source did not change while it was read."""

    def finish() -> tuple[_Beside, tuple[tuple[object, ...], str]]:
        own = share()
        beside = _Beside(opened.digester.hash(opened.group.buffers).rows(), opened.group.extras)
        opened.source.check_unchanged()
        return beside, (tuple(own), sha256_hex(pickle.dumps(beside)))

    beside, found = ranks.keep_and_gather(finish)
    besides = [beside] if len({digest for _, digest in found}) == 1 else ranks.gather(lambda: beside)
    return _Gathered([HashedShare._make(each) for each, _ in found], besides)


def _claims_on_values(
    besides: list[_Beside], tensors: Container[str]
) -> list[tuple[str, dict[int, Hashable]]]:
    """Each plain value's name, with what the ranks have under it. Some of them may have a tensor there."""
    by_name: dict[str, dict[int, Hashable]] = {}
    for rank, beside in enumerate(besides):
        for name, extra in beside.extras.items():
            by_name.setdefault(name, {})[rank] = extra
    for name, found in by_name.items():
        if name in tensors:
            for rank in range(len(besides)):
                found.setdefault(rank, "a tensor")
    return list(by_name.items())


def _over_ranks(found: Mapping[int, Any]) -> Extra:
    """Values on which the ranks disagree count together, so that they equal no single one."""
    first, *others = found.values()
    if all(each == first for each in others):
        return cast("Extra", first)
    if not all(each.digest for each in found.values()):
        return UNREAD
    texts = [f"{each.text} on rank {rank}" for rank, each in found.items() if each.text]
    digests = [[rank, each.digest] for rank, each in found.items()]
    return Extra(sha256_hex(f"<ranks {digests}>".encode()), shortened(", ".join(texts), 100) or None)


def _merge(
    ranks: Ranks, opened: RankSource, table: _native.Table, results: list[_Beside], aliases: dict[str, str]
) -> Manifest:
    """Build the manifest. Every rank has the same results, so all of them return, warn or raise alike."""
    options = opened.digester.options.rules.record()
    if opened.digester.options.whole:
        options["whole"] = True
        require_agreement(_claims_on_values(results, table), ranks.global_ranks)
    buffers: dict[str, _native.Row] = {}
    disputed: set[str] = set()
    for result in results:
        disputed.update(row[0] for row in result.buffers if buffers.setdefault(row[0], row) != row)
    extras = {name: _over_ranks(found) for name, found in _claims_on_values(results, ())}
    for name in [name for name, extra in extras.items() if extra == extra_of({})]:
        # A rank that holds no part of any parameter has an optimizer with no state.
        if any(each.startswith(f"{name}.") for each in table.names()):
            del extras[name]
    if disputed:
        warn(
            f"The ranks disagree on {listed(sorted(disputed))}. Such buffers lie outside the digest, and are "
            "recorded as unchecked."
        )
    manifest = _manifest.build(
        opened.digester.scheme,
        table,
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


def _table(listing: _native.Table, shares: Sequence[HashedShare], has_clues: bool) -> _native.Table:
    suspects = [number for each in shares for number in each.suspects] if has_clues else None
    return listing.with_digests(b"".join([each.digests for each in shares]), suspects)


def _hash_stored(ranks: Ranks, opened: RankSource) -> tuple[_native.Table, list[_Beside]]:
    """Give each rank an equal range of the checkpoint's leaves. The serial schemes give it whole tensors."""
    digester = opened.digester
    tensors = opened.group.tensors
    if digester.scheme != "tree":
        shares = spread([tensor.nbytes for tensor in tensors], ranks.size)
        own = [tensors[number] for number in shares[ranks.rank]]
        tensors = [tensors[number] for share in shares for number in share]

        def finish() -> bytes:
            return digester.hash(own).digests()
    else:
        sizes = np.array([tensor.nbytes for tensor in tensors], np.int64)
        counts = leaves_in(sizes)
        # Each tensor's leaves are cut where this rank's bytes of the whole checkpoint start and stop.
        ends = np.array([[ranks.rank], [ranks.rank + 1]]) * int(sizes.sum()) // ranks.size
        firsts, lasts = np.clip(leaves_in(ends - (sizes.cumsum() - sizes)), 0, counts)
        numbers = np.flatnonzero(firsts < lasts)
        ranges = np.stack([np.zeros_like(sizes), firsts * LEAF, np.minimum(lasts * LEAF, sizes)], axis=1)[
            numbers
        ]
        ranges[:, 0] = np.arange(len(numbers))
        steps = Steps()
        own = [tensors[number] for number in numbers]
        digests = steps(lambda: Holdings(_native.Columns(), own, digester.workers).leaves(ranges))
        leaves = numbered_from((counts.cumsum() - counts + firsts)[numbers], (lasts - firsts)[numbers])
        join = LeafJoiner(ranks, tensors).exchange(
            ranks, None if digests is None else (leaves, digests), digester.workers
        )

        def finish() -> bytes:
            steps.raise_error()
            return join()

    found = _gather(ranks, opened, lambda: HashedShare(finish(), {}, []))
    return _table(listing_of(digester.scheme, tensors), found.shares, False), found.besides


# Hashes a model whose tensors lie in the ranks' memory, and moves as few of its bytes as possible.


class _Kept(NamedTuple):
    plan: HashingPlan
    joiner: LeafJoiner
    #: The tensors in the order in which the ranks' digests arrive.
    listing: _native.Table


def _planned(ranks: Ranks, opened: RankSource, model: SharedModel) -> _Kept:
    scheme = opened.digester.scheme
    rows: dict[str, Mapping[Tile | None, int]] = {
        name: {None: row} for row, name in enumerate(columns_of(opened).names())
    }
    numbers = itertools.count(len(rows))
    for tensor in opened.group.tensors:
        rows[tensor.name] = {tile: next(numbers) for tile, _ in tiles_of(tensor)}
    plan = HashingPlan(model.tensors, rows, ranks.rank, ranks.size, scheme == "tree", model.on_devices)
    in_order = [model.tensors[number] for share in plan.shares for number in share] or model.tensors
    return _Kept(plan, LeafJoiner(ranks, model.tensors), listing_of(scheme, in_order))


def _compare_replicas(ranks: Ranks, hashing: LiveHashing, shares: Sequence[HashedShare]) -> None:
    """The digest of each tile is sent only if some replicas differ."""
    claims = {claim for each in shares for claim in each.replicas.items()}
    if len(claims) == len(dict(claims)):
        return
    by_part: dict[Any, dict[int, Hashable]] = {}
    for rank, parts in enumerate(ranks.gather(hashing.parts)):
        for part, digest in parts.items():
            by_part.setdefault(part, {})[rank] = digest
    require_agreement([(name, found) for (name, _), found in by_part.items()], ranks.global_ranks)
    raise AssertionError("The replicas differ in some tile.")


def _hash_live(ranks: Ranks, opened: RankSource, model: SharedModel) -> tuple[_native.Table, list[_Beside]]:
    digester = opened.digester
    if model.plan is None:
        model.plan = _planned(ranks, opened, model)
    plan, joiner, listing = model.plan
    tiles = [data for tensor in opened.group.tensors for _, data in tiles_of(tensor)]
    device = device_for_kernels(columns_of(opened), tiles) if model.on_devices else None
    hashing = LiveHashing(ranks, plan, digester.workers)
    with contextlib.nullcontext() if device is None else reading(device):
        holdings = hashing.hold(columns_of(opened), tiles)
        if digester.scheme == "tree":
            finish = hashing.by_leaves(holdings, joiner, device)
        else:
            finish = hashing.serially(holdings, digester.scheme, model.tensors)
    found = _gather(ranks, opened, lambda: hashing.share(holdings, finish))
    _compare_replicas(ranks, hashing, found.shares)
    return _table(
        listing, found.shares, digester.workers.takes_clues and digester.scheme == "tree"
    ), found.besides


def _hash(ranks: Ranks, opened: RankSource, model: SharedModel) -> Manifest:
    table, besides = _hash_stored(ranks, opened) if opened.is_stored else _hash_live(ranks, opened, model)
    return _merge(ranks, opened, table, besides, model.aliases)


def digest_on_all_ranks(
    ranks: Ranks, given: object, shards: ShardAxes, options: DigestOptions, takes_clues: bool = False
) -> Manifest:
    """The manifest of the whole model or checkpoint. Every rank must call this, as with any collective."""
    with open_on_all_ranks(ranks, given, shards, options, in_bulk=True) as (opened, model):
        opened.digester.workers.takes_clues = takes_clues
        return _hash(ranks, opened, model)


def digest_opened(ranks: Ranks, digester: Digester, source: Source, is_stored: bool) -> Digested:
    """The same for one side of a comparison. A checkpoint's tensors can be read again, and shards can't."""
    opened, model = share_listings(ranks, lambda: (digester, source), is_stored, in_bulk=True)
    manifest = _hash(ranks, opened, model)
    return Digested(manifest, lambda: opened.group.tensors if is_stored else ())


# Checks that every rank holds the same model.


def _unread(manifest: Manifest) -> list[str]:
    return [name for name, digest in manifest.extras.items() if digest is None]


def _passed(manifest: Manifest, unread: set[str]) -> Manifest:
    """Refuse a check of nothing, and warn of what went unread. All ranks raise or warn alike."""
    if not _manifest.has_values(manifest):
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
    with open_on_all_ranks(ranks, model, None, options, in_bulk=True) as (opened, shared):
        # No stack shards a buffer, and their agreement says nothing of the weights.
        buffers = survey_modules(model).buffers if isinstance(model, torch.nn.Module) else {}
        weights = [tensor for tensor in shared.tensors if tensor.name not in buffers] or shared.tensors
        layouts = {id(tensor.holders): tensor.holders for tensor in weights}
        counts = [len(holders) for each in layouts.values() for holders in each.values()]
        if max(counts, default=0) == 1:
            raise _no_replicas("Each rank holds another part of the model")
        table, results = _hash_live(ranks, opened, shared)
        beside: dict[str, dict[int, Hashable]] = {}
        for rank, result in enumerate(results):
            for row in result.buffers:
                beside.setdefault(row[0], {})[rank] = row
            for name, extra in result.extras.items():
                beside.setdefault(name, {})[rank] = extra
        require_agreement(list(beside.items()), ranks.global_ranks)
        manifest = _merge(ranks, opened, table, results, shared.aliases)
    return _passed(manifest, set(_unread(manifest)))


def _unless_sharded(model: object, options: DigestOptions) -> Manifest | None:
    """This rank's own manifest. A module is walked only once."""
    digester = Digester(options)
    if not is_module(model) or digester.bulk is not Bulk.LIVE:
        return None if is_sharded(model) else digester.digest(model)
    with digester.open(model) as source:
        (group,) = source.groups(Bulk.SHARDS)
        if any(map(needs_all_ranks, group.tensors)) or (group.columns and any(group.columns.tags())):
            return None
        return digester.checked(digester.read(source, [group]).manifest, source)


def _contents(manifest: Manifest) -> dict[str, Hashable]:
    contents: dict[str, Hashable] = {
        name: row[1:] for name, row in (*manifest.tensors.items(), *manifest.buffers.items())
    }
    contents |= {alias: contents[name] for alias, name in manifest.aliases.items()}
    return contents | {name: digest for name, digest in manifest.extras.items() if digest}


def check(ranks: Ranks, model: object, options: DigestOptions) -> Manifest:
    """Compare one digest from each rank, and send the digest of every tensor only if those differ."""
    if ranks.size == 1:
        raise _no_replicas("The group has one rank")
    found: list[Manifest] = []

    def summary() -> tuple[str, list[str]] | None:
        manifest = _unless_sharded(model, options)
        if manifest is None:
            return None
        found.append(manifest)
        return json_digest([manifest.digest, manifest.aliases, manifest.buffers, manifest.extras]), _unread(
            manifest
        )

    summaries = [each for each in ranks.gather(summary) if each]
    if len(summaries) < ranks.size:
        return _check_sharded(ranks, model, options)
    if len({digest for digest, _ in summaries}) > 1:
        held = ranks.gather(lambda: [*found[0].tensors, *found[0].aliases])
        if len(set(itertools.chain(*held))) == sum(map(len, held)):
            raise _no_replicas("No two ranks have a tensor of the same name")
        everyone = ranks.gather(lambda: _contents(found[0]))
        names = {name for each in everyone for name in each}
        claims = [
            (name, {rank: each.get(name, "absent") for rank, each in enumerate(everyone)}) for name in names
        ]
        require_agreement(claims, ranks.global_ranks)
    return _passed(found[0], {name for _, unread in summaries for name in unread})
