"""Lets one rank read any range of a sharded tensor, while the others wait and send it the bytes that it asks for."""

from __future__ import annotations

import functools
import math
import threading
from collections.abc import Callable, Hashable
from typing import NamedTuple, TypeAlias, TypeVar, cast

import numpy as np

from .._errors import StateError
from .._hashing.digester import Digested, Digester
from .._hashing.options import NO_RULES
from .._hashing.transforms import Transforms
from .._tensor.base import Tensor
from .._tensor.mosaic import ByteGrid, Tile
from .._tensor.source import Group, Source
from .._tensor.views import renamed
from .collectives import Ranks, portable
from .digest import digest_opened
from .model import GlobalTensor
from .opening import share_listings, tiles_of
from .team import Team

T = TypeVar("T")

#: The most bytes that are under way at once.
_MOST = 8 << 20
#: A smaller read brings a whole block, since the search for a cause makes many that lie close together.
_BLOCK = 256 << 10
_KEPT_BLOCKS = 64


class _Wanted(NamedTuple):
    """A range of the bytes of the tensor that has this number."""

    number: int
    start: int
    stop: int


class _Patch(NamedTuple):
    """Bytes that fill `selection` in a block of this shape, which starts at `place` in the wanted range."""

    place: int
    shape: list[int]
    selection: tuple[slice, ...]
    data: bytes


_Reply: TypeAlias = list[_Patch] | Exception


class _Served(Tensor):
    __slots__ = ("_number", "_team", "_tie")

    def __init__(self, whole: GlobalTensor, number: int, team: AllRanks, tie: Hashable | None) -> None:
        super().__init__(whole.name, whole.dtype, whole.shape, whole.nbytes, whole.from_numpy)
        self._number = number
        self._team = team
        self._tie = tie

    def identity(self) -> Hashable | None:
        return self._tie

    def read(self, start: int, stop: int) -> memoryview:
        if stop - start >= _BLOCK or start == stop:
            return self._team.fetch(_Wanted(self._number, start, stop))
        parts = []
        for first in range(start - start % _BLOCK, stop, _BLOCK):
            block = self._team.fetch_block(_Wanted(self._number, first, min(first + _BLOCK, self.nbytes)))
            parts.append(block[max(start - first, 0) : stop - first])
        return memoryview(b"".join(parts))


class Joined(NamedTuple):
    #: The whole model's tensors, with this rank's own buffers and values.
    group: Group
    #: The parts that this rank holds of each.
    tiles: dict[str, list[tuple[Tile, Tensor]]]


class AllRanks(Team):
    """The ranks of the default process group."""

    def __init__(self) -> None:
        self.ranks = Ranks(None)
        #: Each tensor that can be asked for, with the tiles that this rank sends of it.
        self._offered: list[tuple[GlobalTensor, list[tuple[Tile, Tensor]]]] = []
        #: The reading rank's threads take turns, since the others answer one request at a time.
        self._turn = threading.Lock()
        self._is_reading = False
        self._failure: Exception | None = None
        self._blocks: dict[_Wanted, memoryview] = {}

    def together(self, step: Callable[[], T]) -> T:
        return self.ranks.keep_and_gather(lambda: (step(), None))[0]

    def on_each_rank(self, step: Callable[[], T]) -> list[T]:
        return self.ranks.gather(step)

    def deciding_ranks(self, standpoint: Callable[[], str]) -> list[int]:
        first: dict[str, int] = {}
        for rank, each in enumerate(self.ranks.gather(standpoint)):
            first.setdefault(each, rank)
        return list(first.values())

    def digest_stored(self, digester: Digester, source: Source) -> Digested:
        return digest_opened(self.ranks, digester, source, is_stored=True)

    def digest_shards(self, digester: Digester, source: Source) -> Digested:
        manifest = digest_opened(self.ranks, digester, source, is_stored=False).manifest
        # Judges look behind a cast, so it is applied to the whole tensor and not to each shard.
        rules = digester.options.rules
        uncast = Digester(digester.options._replace(rules=rules._replace(cast=())), digester.workers)
        group = self.join(uncast, source).group
        group = Transforms(NO_RULES._replace(cast=rules.cast)).apply(group)
        return Digested(manifest, lambda: group.tensors + group.buffers)

    def tensors(self, digester: Digester, source: Source) -> list[Tensor]:
        # The digest proves that replicas agree, of which only one is read.
        digested = self.digest_shards(digester, source)
        return [each for each in digested.tensors() if each.name in digested.manifest.tensors]

    def join(self, digester: Digester, source: Source) -> Joined:
        opened, model = share_listings(self.ranks, lambda: (digester, source), is_stored=False)
        wholes = model.tensors
        tiles = {each.name: tiles_of(each) for each in opened.group.tensors}
        ties = {each.name: each.identity() for each in opened.group.tensors}
        tensors = []
        for whole in wholes:
            own = tiles.get(whole.name, [])
            if own and len(whole.holders) == 1:
                tensors.append(renamed(own[0][1], whole.name))
            else:
                tensors.append(_Served(whole, len(self._offered), self, ties.get(whole.name)))
            sent = [(tile, data) for tile, data in own if whole.holders[tile][0] == self.ranks.rank]
            self._offered.append((whole, sent))
        group = Group(tensors, opened.group.buffers, opened.group.extras, dict(model.aliases))
        return Joined(group, {whole.name: tiles.get(whole.name, []) for whole in wholes})

    def _reply(self, wanted: _Wanted) -> _Reply:
        """An error goes only to the reader, since every other rank must go on waiting for it."""
        whole, tiles = self._offered[wanted.number]
        grid = ByteGrid(whole.shape, whole.nbytes)
        patches = []
        try:
            for tile, data in tiles:
                for place, shape, selection, first, last in grid.overlaps(tile, wanted.start, wanted.stop):
                    patches.append(_Patch(place, shape, selection, bytes(data.read(first, last))))
        except Exception as error:
            return portable(error)
        return patches

    def _round(self, reader: int, own: _Wanted | None) -> list[_Reply] | None:
        """Every rank's reply to what the reader wants. None once it wants nothing more."""
        wanted = self.ranks.gather(lambda: own)[reader]
        if wanted is None:
            return None
        replies: list[_Reply] = [[] for _ in range(self.ranks.size)]
        replies[reader] = self._reply(wanted)
        return self.ranks.exchange(lambda: replies)

    def _fetch_into(self, out: np.ndarray, wanted: _Wanted) -> None:
        with self._turn:
            if not self._is_reading:
                raise StateError("A sharded tensor was read while the other ranks were not waiting for that.")
            replies = self._round(self.ranks.rank, wanted) or []
        for reply in replies:
            if isinstance(reply, Exception):
                self._failure = reply
                raise reply
            for place, shape, selection, data in reply:
                target = out[place : place + math.prod(shape)].reshape(shape)[selection]
                target[...] = np.frombuffer(data, np.uint8).reshape(target.shape)

    def fetch(self, wanted: _Wanted) -> memoryview:
        out = np.empty(wanted.stop - wanted.start, np.uint8)
        for start in range(wanted.start, wanted.stop, _MOST):
            piece = _Wanted(wanted.number, start, min(start + _MOST, wanted.stop))
            self._fetch_into(out[start - wanted.start :], piece)
        return out.data

    def fetch_block(self, wanted: _Wanted) -> memoryview:
        block = self._blocks.get(wanted)
        if block is None:
            if len(self._blocks) >= _KEPT_BLOCKS:
                self._blocks = {}
            block = self.fetch(wanted)
            self._blocks[wanted] = block
        return block

    def _as_reader(self, step: Callable[[], T]) -> T:
        self._is_reading = True
        self._failure = None
        try:
            result = step()
        finally:
            with self._turn:
                self._is_reading = False
                self._round(self.ranks.rank, None)
        if self._failure:  # The step may have taken it for a sign of something else.
            raise self._failure
        return result

    def _serve(self, reader: int) -> None:
        while self._round(reader, None) is not None:
            pass

    def on_rank(self, rank: int, step: Callable[[], T]) -> T:
        is_reader = rank == self.ranks.rank
        own = functools.partial(self._as_reader, step) if is_reader else functools.partial(self._serve, rank)
        return cast("T", self.ranks.gather(own)[rank])
