"""One collective digest: what this rank brings to it, and the steps that all ranks take."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from .. import _manifest, _native
from .._base.extras import UNREAD, Extra
from .._base.globs import glob
from .._base.json_digest import json_digest
from .._base.text import listed, quoted, shown
from .._errors import FormatError, WrongTypeError, warn
from .._frameworks.torch.tensors import is_dtensor
from .._hashing.digester import Digester
from .._hashing.options import DigestOptions
from .._manifest import Manifest
from .._tensor.base import Refused, Tensor
from .._tensor.mosaic import Grid, Tile
from .._tensor.source import Group, Source
from .._tensor.views import Outline, renamed
from .collectives import Ranks
from .dtensor import Sharded, from_dtensor
from .layout import Holding, Whole, require_agreement, survey
from .redistribute import redistribute, spread
from .rows import LEAF, RowDigests, Run


class Account(NamedTuple):
    """What a rank tells the others at the start."""

    #: Must be equal on all ranks.
    request: Any
    matched: set[tuple[str, str]]
    holdings: dict[str, Holding]
    aliases: dict[str, str]


class Results(NamedTuple):
    rows: list[_native.Row]
    #: For each part that has replicas, by its tensor's name and its place: this rank's digest of it.
    checks: dict[tuple[str, Any], Any]
    buffers: list[_native.Row]
    extras: dict[str, Extra]


def _described(whole: Whole) -> Tensor:
    return Outline(whole.name, whole.dtype, whole.shape, whole.nbytes, whole.from_numpy)


@contextlib.contextmanager
def collective_digest(
    team: Ranks, given: object, shards: Any, options: DigestOptions
) -> Iterator[CollectiveDigest]:
    """Open the source on every rank, and agree on what each holds."""
    with contextlib.ExitStack() as resources:
        yield CollectiveDigest(team, given, shards, options, resources)


class CollectiveDigest:
    job: Digester
    source: Source
    plan: Group

    def __init__(
        self, team: Ranks, given: Any, shards: Any, options: DigestOptions, resources: contextlib.ExitStack
    ) -> None:
        self.resources = resources
        self.team, self.is_stored = team, isinstance(given, str | os.PathLike)
        self.local: dict[str, list[tuple[Tile, Tensor]]] = {}
        self.accounts = team.gather(lambda: self._open(given, shards, options))
        if any(account.request != self.accounts[0].request for account in self.accounts):
            raise FormatError(
                "The ranks were given different options, or see different files. Make the same call "
                "on each, on storage that all share."
            )
        self.job.transforms.matched.update(*(account.matched for account in self.accounts))
        self.job.transforms.check_matched()
        for pattern in shards or ():
            if ("shards", pattern) not in self.job.transforms.matched:
                raise FormatError(
                    f"The shards pattern {quoted(pattern)} matches no plain tensor. It applies to the "
                    "names after split."
                )

    def _open(self, given: Any, shards: Any, options: DigestOptions) -> Account:
        if shards is not None and (self.is_stored or not isinstance(shards, Mapping)):
            raise WrongTypeError(
                f"shards is {shown(shards)}. Give {{glob: axis}}, and only for tensors that the ranks hold."
            )
        self.job = job = Digester(options)
        job.transforms.shards = self.team.size if shards else 1
        self.source = source = self.resources.enter_context(job.open(given))
        if not source.rereadable:
            raise FormatError(
                "A manifest, a stream or an iterable can't be shared out among ranks. Give a model, "
                "a mapping, or a checkpoint."
            )
        self.plan, layouts = Group(), dict[Any, Any]()
        for group in source.groups():
            tensors = [
                from_dtensor(each.name, each.value, layouts)
                if isinstance(each, Refused) and is_dtensor(each.value)
                else each
                for each in group.tensors
            ]
            self.plan.extend(job.transforms.apply(dataclasses.replace(group, tensors=tensors)))
        self.aliases = self.plan.aliases or {}
        request = job.scheme, job.transforms.record(), dict(shards or {})
        if self.is_stored:
            listing = json_digest([(tensor.name, tensor.dtype, tensor.shape) for tensor in self.plan.tensors])
            return Account((request, listing), job.transforms.matched, {}, self.aliases)
        axes = [(pattern, glob(pattern), axis) for pattern, axis in (shards or {}).items()]
        holdings = {tensor.name: self._holding(tensor, axes) for tensor in self.plan.tensors}
        return Account(request, job.transforms.matched, holdings, self.aliases)

    def _holding(self, tensor: Tensor, axes: list[tuple[str, Any, Any]]) -> Holding:
        axis, rank = None, len(tensor.shape)
        if isinstance(tensor, Sharded):
            tiles = tensor.tiles
        else:
            tiles = [(Tile((0,) * rank, tensor.shape), tensor)] if tensor.nbytes else []
            names = [
                tensor.name,
                *(alias for alias, name in self.aliases.items() if name == tensor.name),
            ]
            hits = [(pattern, each) for pattern, matches, each in axes if any(map(matches, names))]
            self.job.transforms.matched.update(("shards", pattern) for pattern, _ in hits)
            if hits and (axis := hits[0][1]) is not None and not (type(axis) is int and -rank <= axis < rank):
                raise FormatError(
                    f"shards gives {quoted(tensor.name)} the axis {shown(axis)}, but its shape is "
                    f"{list(tensor.shape)}. Check shards=."
                )
        self.local[tensor.name] = tiles
        return Holding(
            tensor.dtype,
            tensor.shape,
            tensor.nbytes,
            tensor.from_numpy,
            [tile for tile, _ in tiles],
            axis and axis % rank,
        )

    def run(self) -> Manifest:
        if self.is_stored:
            return self._manifest(self._digest_stored(), self.aliases)
        wholes, aliases = survey([(account.holdings, account.aliases) for account in self.accounts])
        return self._manifest(self._digest_held(wholes), aliases)

    def _results(self, rows: list[_native.Row], checks: dict[tuple[str, Any], Any]) -> Results:
        buffers = self.job.hash(self.plan.buffers).rows()
        self.source.check_unchanged()
        return Results(rows, checks, buffers, self.plan.extras)

    def _digest_stored(self) -> list[Results]:
        """Each rank takes an equal run of the bytes, cut at leaves. A serial scheme deals out whole tensors."""
        tensors, size, rank = self.plan.tensors, self.team.size, self.team.rank
        if self.job.scheme != "tree":
            own = [tensors[number] for number in spread([tensor.nbytes for tensor in tensors], size)[rank]]
            return self.team.gather(lambda: self._results(self.job.hash(own).rows(), {}))
        total, done = sum(tensor.nbytes for tensor in tensors) or 1, 0
        own, divided, runs = [], [], []
        for tensor in tensors:
            first, last = (min(at * size // total, size - 1) for at in (done, done + tensor.nbytes))
            cuts = [
                0,
                *(max(total * each // size - done, 0) // LEAF * LEAF for each in range(first + 1, last + 1)),
                tensor.nbytes,
            ]
            parts = [
                Run(start, stop, [holder], tensor if holder == rank else None, start)
                for holder, (start, stop) in enumerate(zip(cuts, cuts[1:], strict=False), first)  # noqa: RUF007
                if start < stop
            ]
            if len(parts) > 1:
                divided.append(tensor)
                runs.append(parts)
            elif (parts[0].ranks[0] if parts else first) == rank:
                own.append(tensor)
            done += tensor.nbytes
        by_rows = RowDigests(self.team, self.job.workers, divided, runs)
        by_rows.exchange()
        return self.team.gather(lambda: self._results(self.job.hash(own).rows() + by_rows.rows(), {}))

    def _own_tiles(self, whole: Whole) -> dict[Tile, Tensor]:
        mine = [tile for tile, ranks in whole.holders.items() if self.team.rank in ranks]
        held = self.local.get(whole.name, [])
        # A plain shard learns its place only from the others' shapes.
        return {mine[0]: held[0][1]} if len(held) == 1 else dict(held)

    def _digest_held(self, wholes: list[Whole]) -> list[Results]:
        rank, scheme, work = self.team.rank, self.job.scheme, self.job.workers
        local = {
            (whole.name, tile): tensor for whole in wholes for tile, tensor in self._own_tiles(whole).items()
        }
        undivided, row_wholes, runs, others = list[Tensor](), list[Whole](), list[list[Run]](), list[Whole]()
        for whole in wholes:
            grid = Grid(whole.shape, whole.nbytes)
            ranges = {tile: place for tile in whole.holders if (place := grid.byte_range(tile))}
            if len(whole.holders) < 2:
                if not whole.holders or (whole.name, *whole.holders) in local:
                    tensor = next((local[whole.name, tile] for tile in whole.holders), None) or _described(
                        whole
                    )
                    undivided.append(renamed(tensor, whole.name))
            elif scheme == "tree" and len(ranges) == len(whole.holders):
                row_wholes.append(whole)
                in_order = sorted(ranges, key=ranges.__getitem__)
                runs.append(
                    [
                        Run(*ranges[tile], whole.holders[tile], local.get((whole.name, tile)))
                        for tile in in_order
                    ]
                )
            else:
                others.append(whole)
        by_rows = RowDigests(self.team, work, list(map(_described, row_wholes)), runs)
        by_rows.exchange()
        redistributed = redistribute(self.team, work, scheme, others, list(map(_described, others)), local)

        def finish() -> Results:
            rows = self.job.hash(undivided).rows()
            checks: dict[tuple[str, Any], Any] = {(row[0], None): row[4] for row in rows}
            checks |= {
                (row_wholes[number].name, start): check for (number, start), check in by_rows.checks.items()
            }
            copies = [
                (whole.name, tile)
                for whole in others
                for tile, ranks in whole.holders.items()
                if len(ranks) > 1 and rank in ranks
            ]
            checks |= zip(
                copies,
                (row[4] for row in self.job.hash([local[copy] for copy in copies]).rows()),
                strict=True,
            )
            return self._results(rows + by_rows.rows() + redistributed(), checks)

        return self.team.gather(finish)

    def _manifest(self, results: list[Results], aliases: dict[str, str]) -> Manifest:
        claims: dict[tuple[str, Any], dict[int, Any]] = {}
        for rank, result in enumerate(results):
            for part, check in result.checks.items():
                claims.setdefault(part, {})[rank] = check
        require_agreement([(name, found) for (name, _), found in claims.items()], self.team.global_ranks)
        rows = {row[0]: row for result in results for row in result.rows}
        buffers: dict[str, _native.Row] = {}
        extras, odd = dict[str, Any](), set[str]()
        for result in results:
            odd.update(row[0] for row in result.buffers if buffers.setdefault(row[0], row) != row)
            odd.update(
                name for name, extra in result.extras.items() if extras.setdefault(name, extra) != extra
            )
        if odd:
            warn(
                f"The ranks disagree on {listed(sorted(odd))}, which lie outside the digest and are "
                "recorded as unchecked."
            )
        kept = [row for name, row in buffers.items() if name not in odd]
        manifest = _manifest.build(
            self.job.scheme,
            rows.values(),
            aliases,
            kept,
            extras | dict.fromkeys(odd, UNREAD),
            self.job.transforms.record(),
            self.source.side_files,
        )
        self.job.require_tensors(manifest, self.source.label)
        return manifest
