"""`tree` digests of tensors whose ranks each hold a run of their bytes. No weights are gathered.

A rank hashes the leaves that lie inside its run. The bytes before its first leaf boundary go to the
rank where that leaf starts, which is less than a leaf for each boundary.
"""

from __future__ import annotations

import bisect
import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from .. import _native
from .._hashing.digests import TensorHasher, leaf_digests
from .._hashing.pieces import Piece
from .._hashing.workers import Workers
from .._tensor.base import Tensor
from .collectives import Ranks

LEAF = _native.LEAF


class Run(NamedTuple):
    start: int
    stop: int
    #: The first is its source, and the others are replicas.
    ranks: list[int]
    #: On those ranks: a tensor with its bytes, and where they start in that tensor.
    tensor: Tensor | None = None
    offset: int = 0


class RowDigests:
    """`tensors` describe the wholes, and each one's runs are in order and cover it."""

    def __init__(
        self, team: Ranks, work: Workers, tensors: Sequence[Tensor], runs: Sequence[list[Run]]
    ) -> None:
        self._team, self._work, self._tensors, self._runs = team, work, tensors, runs
        self._own = [(n, run) for n, own in enumerate(runs) for run in own if run.tensor is not None]
        self._leaves: dict[int, bytearray] = {}
        self._tails: dict[int, bytes] = {}
        self._received: list[Any] = []
        #: By a tensor's number and a run's start: a digest of that run, if it has replicas.
        self.checks: dict[tuple[int, int], bytes] = {}

    def exchange(self) -> None:
        if self._tensors:
            heads = self._team.exchange(self._hash_inner_leaves)
            self._received = self._team.exchange(lambda: self._close_leaves(heads))

    def _hash_inner_leaves(self) -> list[Any]:
        pieces, heads = [], [list[Any]() for _ in range(self._team.size)]
        for slot, (number, run) in enumerate(self._own):
            assert run.tensor is not None
            first = min(-(-run.start // LEAF) * LEAF, run.stop)
            last = (
                run.stop if run.stop == self._tensors[number].nbytes else max(run.stop // LEAF * LEAF, first)
            )
            pieces.append(
                Piece(slot, run.tensor, run.offset + first - run.start, run.offset + last - run.start)
            )
        self._work.expect(sum(piece.stop - piece.start for piece in pieces))
        self._leaves = leaf_digests(pieces, self._work)
        for (slot, tensor, first, last), (number, run) in zip(pieces, self._own, strict=True):
            head = bytes(tensor.read(run.offset, first))
            self._tails[slot] = bytes(tensor.read(last, run.offset + run.stop - run.start))
            if len(run.ranks) > 1:
                self.checks[number, run.start] = hashlib.sha256(
                    head + self._leaves[slot] + self._tails[slot]
                ).digest()
            if head and run.ranks[0] == self._team.rank:
                leaf_start, runs = run.start // LEAF * LEAF, self._runs[number]
                opener = runs[bisect.bisect_right(runs, leaf_start, key=lambda each: each.start) - 1]
                heads[opener.ranks[0]].append((number, opener.start, run.start, head))
        return heads

    def _close_leaves(self, heads: list[Any]) -> list[Any]:
        endings: dict[tuple[int, int], bytes] = {}
        for number, opener, _, head in sorted(each for own in heads for each in own):
            endings[number, opener] = endings.get((number, opener), b"") + head
        messages = [list[Any]() for _ in range(self._team.size)]
        for slot, (number, run) in enumerate(self._own):
            if run.ranks[0] == self._team.rank:
                if tail := self._tails[slot]:
                    self._leaves[slot] += hashlib.sha256(
                        tail + endings.get((number, run.start), b"")
                    ).digest()
                messages[number % self._team.size].append((number, run.start, bytes(self._leaves[slot])))
        return messages

    def rows(self) -> list[_native.Row]:
        """The digests of the tensors that this rank was given to finish."""
        leaves: dict[int, list[bytes]] = {}
        for number, _, digests in sorted(each for own in self._received for each in own):
            leaves.setdefault(number, []).append(digests)
        hasher = TensorHasher("tree", [self._tensors[number] for number in leaves])
        for slot, (number, parts) in enumerate(leaves.items()):
            whole = self._tensors[number]
            hasher.take_leaves(Piece(slot, whole, 0, whole.nbytes), b"".join(parts))
        return hasher.finish(self._work).rows()
