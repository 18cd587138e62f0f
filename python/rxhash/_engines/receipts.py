"""Ties the slices that a rank holds to the digests of whole tensors, which are all that a manifest has.

A receipt says that the tensor with one digest has another digest in some box. That is a fact about SHA-256 and
not about the engine, so it never goes stale, and it may come from wherever the whole tensor was at hand: from the
ranks joining their slices, from a tensor on its way into the loader, or from the engine's own checkpoint.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from .._base.dtypes import BITS, LIBRARY_NAME
from .._frameworks.torch.stacks.stack import Piece, shard_of
from .._frameworks.torch.tensors import from_torch
from .._hashing.digester import Digester
from .._hashing.options import DigestOptions
from .._hashing.workers import Workers
from .._ranks.collectives import Ranks
from .._ranks.digest import digest_opened
from .._ranks.opening import with_shards
from .._tensor.base import Tensor
from .._tensor.mosaic import Tile, tiles_exactly
from .._tensor.source import Group, Source
from .boxes import Box, overlap, whole_box
from .messages import Listed, Receipt
from .plan import digests_of
from .reference import box_of, in_dtype

#: The older ones tell which rank has moved away from a tensor that was checked before.
_KEPT = 4


class Holding(NamedTuple):
    """A box of a tensor, and the dtype in which the engine holds it."""

    tensor: Listed
    box: Box
    dtype: str

    @property
    def needs_receipt(self) -> bool:
        """A whole tensor has its own digest. Nothing can vouch for the bits that a narrower dtype has lost."""
        if self.dtype == self.tensor.dtype:
            return self.box != whole_box(self.tensor.shape)
        return BITS[self.dtype] > BITS[self.tensor.dtype]


class HeldSlice(NamedTuple):
    holding: Holding
    digest: str
    #: None for a layer that has been reworked since its slices were digested.
    view: torch.Tensor | None


class Receipts:
    def __init__(self) -> None:
        self._known: dict[Holding, list[Receipt]] = {}

    def of(self, holding: Holding) -> list[Receipt]:
        return self._known.get(holding, [])

    def wholes(self, held: HeldSlice) -> set[str]:
        return {each.whole for each in self.of(held.holding) if each.part == held.digest}

    def _add(self, holding: Holding, receipt: Receipt) -> None:
        others = [each for each in self.of(holding) if each != receipt]
        self._known[holding] = [*others, receipt][-_KEPT:]

    def take(self, tensor: Tensor, boxes: Iterable[tuple[Box, str]], workers: Workers) -> None:
        """Of a whole tensor, for these boxes and the dtypes that the engine holds them in."""
        by_dtype: dict[str, list[Holding]] = {}
        for box, dtype in boxes:
            # A sender whose tensors the engine narrows makes its manifest with that cast.
            narrower = tensor.dtype if BITS[tensor.dtype] < BITS[dtype] else dtype
            holding = Holding(Listed(tensor.name, narrower, tensor.shape), box, dtype)
            if holding.needs_receipt:
                by_dtype.setdefault(narrower, []).append(holding)
        for dtype, holdings in by_dtype.items():
            parts = [in_dtype(box_of(tensor, each.box), each.dtype) for each in holdings]
            whole, *digests = digests_of([in_dtype(tensor, dtype), *parts], workers)
            for holding, digest in zip(holdings, digests, strict=True):
                self._add(holding, Receipt(whole, digest))

    def join(self, ranks: Ranks, slices: Sequence[HeldSlice], workers: Workers) -> None:
        """Every rank of the group calls it. Together they digest each tensor whose slices have no receipt yet."""
        own: dict[Listed, list[HeldSlice]] = {}
        for each in slices:
            if each.view is not None and each.holding.needs_receipt:
                own.setdefault(each.holding.tensor, []).append(each)
        offer = {
            tensor: _Offer(_outermost(held), set.intersection(*map(self.wholes, held)))
            for tensor, held in own.items()
        }
        offers = ranks.gather(lambda: offer)
        for tensor, held in own.items():  # The receipts that are in use are kept longest.
            for whole in set.intersection(*(each[tensor].wholes for each in offers if tensor in each)):
                for each in held:
                    self._add(each.holding, Receipt(whole, each.digest))
        shares = _shares(offers, ranks.rank)
        if not shares:
            return
        tensors = [
            _shard(tensor, dtype, boxes, own.get(tensor, [])) for tensor, (dtype, boxes) in shares.items()
        ]
        source = Source("the engine", Group(tensors, aliases={}))
        found = digest_opened(
            ranks, Digester(DigestOptions(), workers), source, is_stored=False
        ).manifest.tensors
        for tensor, (_, boxes) in shares.items():
            for each in own.get(tensor, ()):
                part = _part_of_share(
                    each, [held for held in own[tensor] if held.holding.box in boxes], workers
                )
                if part:
                    self._add(each.holding, Receipt(found[tensor.name].digest, part))


class _Offer(NamedTuple):
    """What one rank holds of a tensor."""

    #: Each box, with its dtype.
    boxes: dict[Box, str]
    #: The whole digests for which all its slices have a receipt.
    wholes: set[str]


def _outermost(held: Sequence[HeldSlice]) -> dict[Box, str]:
    """A loader may keep a second copy of a part of its slice."""
    boxes = {each.holding.box: each.holding.dtype for each in reversed(held)}
    return {
        box: dtype
        for box, dtype in boxes.items()
        if not any(other != box and overlap(box, other) == box for other in boxes)
    }


def _tile(box: Box) -> Tile:
    return Tile(tuple(start for start, _ in box), tuple(stop - start for start, stop in box))


def _shares(offers: list[dict[Listed, _Offer]], rank: int) -> dict[Listed, tuple[str, set[Box]]]:
    """The tensors to join, each with the engine's dtype and the boxes that this rank gives. Replicas give none."""
    shares = {}
    for tensor in dict.fromkeys(tensor for offer in offers for tensor in offer):
        holders = {number: offer[tensor] for number, offer in enumerate(offers) if tensor in offer}
        if set.intersection(*(each.wholes for each in holders.values())):
            continue
        givers = {box: number for number, each in reversed(holders.items()) for box in each.boxes}
        dtypes = {dtype for each in holders.values() for dtype in each.boxes.values()}
        if len(dtypes) == 1 and tiles_exactly(tensor.shape, list(map(_tile, givers))):
            shares[tensor] = dtypes.pop(), {box for box, giver in givers.items() if giver == rank}
    return shares


def _as_box(held: HeldSlice) -> torch.Tensor:
    assert held.view is not None, "only live slices are joined"
    return held.view.reshape(_tile(held.holding.box).sizes)


def _shard(tensor: Listed, dtype: str, boxes: set[Box], held: Sequence[HeldSlice]) -> Tensor:
    first = {each.holding.box: each for each in reversed(held) if each.holding.box in boxes}
    pieces = [Piece(_tile(box).offsets, _as_box(each)) for box, each in first.items()]
    shard = shard_of(tensor.shape, getattr(torch, LIBRARY_NAME[dtype]), pieces)
    return in_dtype(with_shards([from_torch(tensor.name, shard)])[0], tensor.dtype)


def _part_of_share(held: HeldSlice, given: Sequence[HeldSlice], workers: Workers) -> str:
    """The digest that the joined tensor has in this slice's box, if this rank gave that part of it."""
    tensor, box, dtype = held.holding
    giver = next((each for each in given if overlap(box, each.holding.box) == box or each is held), None)
    if giver is None:
        return ""
    if giver is held and dtype == tensor.dtype:
        return held.digest
    corner = _tile(giver.holding.box).offsets
    inner = tuple((start - at, stop - at) for (start, stop), at in zip(box, corner, strict=True))
    part = box_of(from_torch(tensor.name, _as_box(giver)), inner)
    # The join narrowed the values to the listed dtype, and the receipt must be true of what it digested.
    return digests_of([in_dtype(in_dtype(part, tensor.dtype), dtype)], workers)[0]
