"""Carries out a rank's plan: it hashes what lies here, moves the rest, and joins the digests of the leaves."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
import torch

from .. import _native
from .._frameworks.torch.tensors import from_torch
from .._hashing.delivery import deliver
from .._hashing.digests import TensorHasher, hash_tensors, leaf_digests, valid_names
from .._hashing.gpu.leaves import Stager, kernels_for, launch_leaves
from .._hashing.gpu.rows import DeviceRows
from .._hashing.workers import Batch, Piece, Workers
from .._tensor.base import Tensor
from .._tensor.numbers import Array
from .._tensor.views import cast_to, renamed
from .collectives import Ranks
from .model import GlobalTensor
from .plan import HashingPlan, Round, leaves_in

T = TypeVar("T")


def _as_digests(data: bytes | bytearray) -> Array:
    return np.frombuffer(data, np.uint8).reshape(-1, 32)


def listing_of(scheme: str, tensors: Iterable[GlobalTensor | Tensor]) -> _native.Table:
    with valid_names():
        return _native.Table(
            scheme, [(each.name, each.dtype, each.shape, each.nbytes, "0" * 64) for each in tensors]
        )


class _Packer:
    """Writes the bytes of pieces to a buffer. For each slot, `shifts` has the place of its tensor's first byte."""

    is_serial = False

    def __init__(self, out: bytearray, shifts: Sequence[int]) -> None:
        self._out = memoryview(out)
        self._shifts = shifts

    def take(self, batch: Batch, run: _native.Run) -> None:
        for (slot, _, start, stop), span in zip(*batch, strict=True):
            self._out[self._shifts[slot] + start : self._shifts[slot] + stop] = _native.read(span)

    def take_leaves(self, piece: Piece, digests: bytes) -> None:
        raise AssertionError("Its workers hash nothing on a device.")


class Holdings:
    """This rank's tiles, as numbered rows: those of `columns`, and then `tensors`. It takes the columns over."""

    def __init__(self, columns: _native.Columns, tensors: Sequence[Tensor], workers: Workers) -> None:
        self._columns = columns
        self._workers = workers
        self._objects = dict(enumerate(tensors, len(columns)))
        self._is_on_host = np.ones(len(columns) + len(tensors), bool)
        for row, tensor in self._objects.items():
            # A progress function could free borrowed memory while the core reads it.
            span = None if workers.progress and tensor.access().is_borrowed else tensor.span(0, tensor.nbytes)
            columns.add_span(("", tensor.dtype, tensor.shape, tensor.nbytes), b"" if span is None else span)
            self._is_on_host[row] = span is not None
        found = columns.on_devices()
        self._on_devices = DeviceRows(found) if found else None
        #: The rows that are not proved to be finite, if the workers take clues.
        self.suspects = set(np.flatnonzero(~self._is_on_host).tolist())
        if self._on_devices:
            is_on_device = self._on_devices.numbers >= 0
            self._is_on_host &= ~is_on_device
            if workers.takes_clues:
                self.suspects.update(self._on_devices.suspects(self._values, is_on_device))

    @functools.cached_property
    def _values(self) -> list[torch.Tensor]:
        return [getattr(each, "_local_tensor", each) for each in self._columns.values()]

    @functools.cached_property
    def _listing(self) -> list[_native.Row]:
        return self._columns.listing().rows()

    def tensor(self, row: int) -> Tensor:
        if row not in self._objects:
            name, dtype, *_ = self._listing[row]
            stored = from_torch(name, self._values[row])
            self._objects[row] = stored if stored.dtype == dtype else cast_to(stored, dtype)
        return self._objects[row]

    def _pieces(self, ranges: Array) -> list[Piece]:
        return [
            Piece(slot, self.tensor(row), *ends) for slot, (row, *ends) in enumerate(ranges[:, :3].tolist())
        ]

    def leaves(self, ranges: Array) -> Array:
        """The digests of the leaves of ranges, each of which is a row, a start and a stop."""
        workers = self._workers
        lengths = ranges[:, 2] - ranges[:, 1]
        counts = leaves_in(lengths)
        workers.expect(int(lengths.sum()))
        digests = np.empty((counts.sum(), 32), np.uint8)
        is_done = self._is_on_host[ranges[:, 0]]
        launches = self._on_devices.launch(ranges) if self._on_devices and workers.on_device else []
        found, suspects = self._columns.leaves(ranges[is_done], workers.run, workers.takes_clues)
        self.suspects |= suspects
        digests[np.repeat(is_done, counts)] = _as_digests(found)
        for is_taken, fetch in launches:
            digests[np.repeat(is_taken, counts)] = fetch()
            is_done |= is_taken
        workers.advance(int(lengths[is_done].sum()))
        if not is_done.all():
            rest = leaf_digests(self._pieces(ranges[~is_done]), workers)
            digests[np.repeat(~is_done, counts)] = _as_digests(b"".join(rest.values()))
        return digests

    def packed(self, sends: Array, size: int) -> torch.Tensor:
        is_on_host = self._is_on_host[sends[:, 0]]
        packed, suspects = self._columns.pack(sends[is_on_host], size, self._workers.takes_clues)
        self.suspects |= suspects
        if not is_on_host.all():
            rest = sends[~is_on_host]
            packer = _Packer(packed, (rest[:, 3] - rest[:, 1]).tolist())
            deliver(self._pieces(rest), packer, Workers(self._workers.threads))
        return torch.from_numpy(np.frombuffer(packed, np.uint8))

    def pack_on_device(self, sends: Array, out: torch.Tensor, stager: Stager) -> None:
        for row, start, stop, at in sends.tolist():
            if self._is_on_host[row]:
                out[at : at + stop - start].copy_(
                    self.packed(np.array([[row, start, stop, 0]]), stop - start)
                )
            else:
                stager.write(Piece(0, self.tensor(row), start, stop), out[at : at + stop - start])


class HashedShare(NamedTuple):
    """What one rank has found."""

    #: Those of its share of the tensors. The ranks' shares follow each other.
    digests: bytes
    #: A digest of all that it has in common with each set of replicas.
    replicas: dict[Hashable, bytes]
    #: The numbers of the tensors that it has not proved to be finite.
    suspects: list[int]


class Steps:
    """Runs steps between collectives that carry no error. After one fails, the rank only goes through the motions."""

    def __init__(self) -> None:
        self._error: Exception | None = None

    def __call__(self, step: Callable[[], T]) -> T | None:
        if self._error is None:
            try:
                return step()
            except Exception as error:
                self._error = error
        return None

    def raise_error(self) -> None:
        """Call it within a collective that carries errors."""
        if self._error is not None:
            raise self._error


class LeafJoiner:
    """Gives each rank a run of the tensors, whose `tree` digests it makes from those of their leaves."""

    def __init__(self, ranks: Ranks, tensors: Sequence[GlobalTensor | Tensor]) -> None:
        counts = leaves_in(np.array([each.nbytes for each in tensors], np.int64))
        work = np.concatenate([[0], (counts + 4).cumsum()])
        bounds = np.searchsorted(work, np.arange(ranks.size + 1) * work[-1] // ranks.size)
        self._bounds = np.concatenate([[0], counts.cumsum()]).astype(np.int64)[bounds]
        self._listing = listing_of("tree", tensors[bounds[ranks.rank] : bounds[ranks.rank + 1]])

    def exchange(
        self, ranks: Ranks, leaves: tuple[Array, Array] | None, workers: Workers
    ) -> Callable[[], bytes]:
        """`leaves` are their numbers in the whole model and their digests, or None if this rank has failed."""
        sizes = [-1] * ranks.size
        if leaves is not None:
            numbers, digests = leaves
            order = np.argsort(numbers, kind="stable")
            sizes = np.diff(np.searchsorted(numbers[order], self._bounds)).tolist()
            sent = np.column_stack([numbers[order], digests.view(np.int64)[order]])
        expected = ranks.counts(sizes)
        if min(expected) < 0:
            return bytes
        received = ranks.all_to_all(torch.from_numpy(sent), sizes, expected).numpy()

        def join() -> bytes:
            in_order = received[np.argsort(received[:, 0], kind="stable")]
            assert np.array_equal(in_order[:, 0], np.arange(*self._bounds[ranks.rank : ranks.rank + 2]))
            return _native.join_leaves(
                self._listing, in_order[:, 1:].tobytes(), (workers.threads, None)
            ).digests()

        return join


class LiveHashing:
    """One digest of a model whose tensors lie in the ranks' memory. Every rank takes the same steps."""

    def __init__(self, ranks: Ranks, plan: HashingPlan, workers: Workers) -> None:
        self._ranks = ranks
        self._plan = plan
        self._workers = workers
        self._steps = Steps()
        self._own_leaves = _as_digests(b"")

    def _assembled(self, each: Round, received: torch.Tensor) -> bytes:
        self._workers.expect(int((each.pieces[:, 3] - each.pieces[:, 2]).sum()))
        return _native.interleave(received.numpy(), each.copies, each.size)

    def _exchange(self, each: Round, holdings: Holdings | None) -> torch.Tensor:
        size = sum(each.sent)
        sent = self._steps(lambda: holdings.packed(each.sends, size) if holdings else None)
        sent = torch.empty(size, dtype=torch.uint8, device="cpu") if sent is None else sent
        return self._ranks.all_to_all(sent, each.sent, each.received)

    def _leaves_on_host(self, each: Round, holdings: Holdings | None) -> Array | None:
        received = self._exchange(each, holdings)

        def hash_pieces() -> Array:
            data = _native.Columns()
            data.add_span(("", "U8", (each.size,), each.size), self._assembled(each, received))
            ranges = each.pieces[:, 1:] * (0, 1, 1)
            digests, _ = data.leaves(ranges, self._workers.run, False)
            self._workers.advance(int((ranges[:, 2] - ranges[:, 1]).sum()))
            return _as_digests(digests)

        return self._steps(hash_pieces)

    def _leaves_on_device(self, each: Round, holdings: Holdings | None, device: torch.device) -> Array | None:
        kernels = kernels_for(device)
        assert kernels is not None, "every rank has said that it has them"
        sent = torch.empty(sum(each.sent), dtype=torch.uint8, device=device)
        self._steps(lambda: holdings.pack_on_device(each.sends, sent, Stager(kernels)) if holdings else None)
        received = self._ranks.all_to_all(sent, each.sent, each.received)

        def hash_pieces() -> Array:
            if not each.size:
                return _as_digests(b"")
            out = received.new_empty(each.size)
            for start, to, run, count, step in each.copies.tolist():
                out.as_strided((count, run), (step, 1), to).copy_(
                    received[start : start + run * count].view(count, run)
                )
            _, _, starts, stops = each.pieces.T
            spans = np.stack([out.data_ptr() + starts, stops - starts], axis=1)
            return launch_leaves(kernels, "hash_leaves", spans).cpu().numpy()

        return self._steps(hash_pieces)

    def by_leaves(
        self, holdings: Holdings | None, joiner: LeafJoiner, device: torch.device | None
    ) -> Callable[[], bytes]:
        plan = self._plan
        moved = []
        for each in plan.rounds:
            if device is None:
                moved.append(self._leaves_on_host(each, holdings))
            else:
                moved.append(self._leaves_on_device(each, holdings, device))

        def all_leaves() -> tuple[Array, Array]:
            numbers = [plan.given_leaves, *(plan.leaves_of(each.pieces) for each in plan.rounds)]
            return np.concatenate(numbers), np.concatenate([self._own_leaves[plan.is_given], *moved])

        return joiner.exchange(self._ranks, self._steps(all_leaves), self._workers)

    def serially(
        self, holdings: Holdings | None, scheme: str, tensors: Sequence[GlobalTensor]
    ) -> Callable[[], bytes]:
        plan = self._plan
        share = plan.shares[self._ranks.rank]
        slots = {number: slot for slot, number in enumerate(share[: plan.moved_here])}
        hasher = self._steps(lambda: TensorHasher(scheme, [tensors[number].outline() for number in slots]))

        def take(each: Round, received: torch.Tensor) -> None:
            assert hasher is not None
            data = memoryview(self._assembled(each, received))
            # The core takes one piece of a tensor at a time.
            layers: list[dict[int, memoryview]] = []
            for number, _, start, stop in each.pieces.tolist():
                if not layers or slots[number] in layers[-1]:
                    layers.append({})
                layers[-1][slots[number]] = data[start:stop]
            for layer in layers:
                hasher.update(layer.items(), self._workers)

        for each in plan.rounds:
            self._steps(functools.partial(take, each, self._exchange(each, holdings)))

        def finish() -> bytes:
            assert hasher is not None
            assert holdings is not None
            whole = [
                renamed(holdings.tensor(plan.row_of(number)), each.name) if each.nbytes else each.outline()
                for number in share[plan.moved_here :]
                for each in [tensors[number]]
            ]
            return (
                hasher.finish(self._workers).digests() + hash_tensors(scheme, whole, self._workers).digests()
            )

        return finish

    def hold(self, columns: _native.Columns, tensors: Sequence[Tensor]) -> Holdings | None:
        """It also hashes what lies here."""

        def hash_here() -> Holdings:
            holdings = Holdings(columns, tensors, self._workers)
            self._own_leaves = holdings.leaves(self._plan.ranges)
            return holdings

        return self._steps(hash_here)

    def share(self, holdings: Holdings | None, finish: Callable[[], bytes]) -> HashedShare:
        """Call it within a collective."""
        self._steps.raise_error()
        assert holdings is not None
        plan = self._plan
        replicas = {
            key: hashlib.sha256(self._own_leaves[own]).digest() for key, own in plan.replicated.items()
        }
        suspects = holdings.suspects if self._workers.takes_clues else ()
        return HashedShare(
            finish(), replicas, [plan.tensor_of[row] for row in suspects if row in plan.tensor_of]
        )

    def parts(self) -> dict[Hashable, bytes]:
        """A digest of each tile that has been hashed here, by its tensor's name and itself."""
        ranges = self._plan.ranges
        digests = np.split(self._own_leaves, leaves_in(ranges[:, 2] - ranges[:, 1]).cumsum())
        found: dict[Hashable, bytes] = {}
        for part, leaves in zip(self._plan.parts, digests, strict=False):
            found[part] = hashlib.sha256(found.get(part, b"") + leaves.tobytes()).digest()
        return found
