"""Hashes a model whose tensors lie in the ranks' memory, and moves as few of its bytes as possible.

A tensor that is not sharded is hashed where it lies. One that is sharded by rows goes to `rows`, which
moves only digests and the ends of leaves. Any other goes to `redistribute`, which moves all of its bytes.
"""

from __future__ import annotations

from .._tensor.base import Tensor
from .._tensor.mosaic import ByteGrid, Tile
from .._tensor.source import Group
from .._tensor.views import renamed
from .collectives import Ranks
from .layout import GlobalTensor
from .opening import RankSource, tiles_of
from .redistribute import redistribute
from .results import RankDigests, ReplicaDigests, finish_reading
from .rows import ByteRange, RowDigests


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


def hash_live(ranks: Ranks, opened: RankSource, tensors: list[GlobalTensor]) -> list[RankDigests]:
    digester, local = opened.digester, _local_tiles(ranks.rank, opened.group, tensors)
    unsharded, row_sharded, others = list[Tensor](), list[Tensor](), list[GlobalTensor]()
    ranges: list[list[ByteRange]] = []
    for tensor in tensors:
        name, holders, grid = tensor.name, tensor.holders, ByteGrid(tensor.shape, tensor.nbytes)
        places = {tile: place for tile in holders if (place := grid.byte_range(tile))}
        if not holders:  # No rank holds a part of an empty tensor.
            unsharded.append(tensor.outline())
        elif len(holders) == 1:
            unsharded += [renamed(local[name, tile], name) for tile in holders if (name, tile) in local]
        elif digester.scheme == "tree" and len(places) == len(holders):
            row_sharded.append(tensor.outline())
            in_order = sorted(places, key=places.__getitem__)
            ranges.append(
                [ByteRange(*places[tile], holders[tile], local.get((name, tile))) for tile in in_order]
            )
        else:
            others.append(tensor)
    by_rows = RowDigests(ranks, digester.workers, row_sharded, ranges)
    by_rows.exchange()
    redistributed = redistribute(ranks, digester.workers, digester.scheme, others, local)

    def finish() -> RankDigests:
        rows = digester.hash(unsharded).rows()
        replicas: ReplicaDigests = {(name, None): digest for name, *_, digest in rows}
        for (number, start), digest in by_rows.replicas.items():
            replicas[row_sharded[number].name, start] = digest
        # `redistribute` reads only the first holder of a tile, so the replicas are compared here.
        copies = [
            (tensor.name, tile)
            for tensor in others
            for tile, holders in tensor.holders.items()
            if len(holders) > 1 and ranks.rank in holders
        ]
        of_copies = digester.hash([local[copy] for copy in copies]).rows()
        replicas.update(zip(copies, (digest for *_, digest in of_copies), strict=True))
        return finish_reading(opened, rows + by_rows.rows() + redistributed(), replicas)

    return ranks.gather(finish)
