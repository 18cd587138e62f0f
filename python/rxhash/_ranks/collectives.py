"""Sends values between ranks. An error on one rank is raised on all, so that none is left waiting."""

from __future__ import annotations

import contextlib
import datetime
import itertools
import os
import pickle
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, cast

import torch
import torch.distributed as dist

from .._base.text import first_line
from .._errors import RxhashError, StateError, warn
from .._native import default_threads

if TYPE_CHECKING:
    from torch._C._distributed_c10d import Store


# Sets up the process group for `torchrun ... -m rxhash hash --distributed`.


@contextlib.contextmanager
def launched_group() -> Iterator[int]:
    """Join the group that the launcher describes, and yield this process's rank."""
    if not all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")):
        raise StateError(
            "--distributed needs a launcher. Run: torchrun --nproc-per-node N -m rxhash hash "
            "--distributed SOURCE"
        )
    if "RXHASH_THREADS" not in os.environ:  # The ranks of one machine share its cores.
        os.environ["RXHASH_THREADS"] = str(
            max(default_threads() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)), 1)
        )
    dist.init_process_group("gloo")
    try:
        yield dist.get_rank()
    finally:
        dist.destroy_process_group()


# Finds a way for the ranks of any process group to exchange bytes between their hosts.
#
# Over NCCL the bytes would pass through GPU memory, and a rank that dies would leave the others waiting until
# the watchdog ends their processes. Over gloo they get an exception at once.

#: How long a rank waits for a slower one. This is torch's default for gloo.
PATIENCE = datetime.timedelta(minutes=30)
#: How long the ranks try to connect, once all of them are there.
CONNECTING = datetime.timedelta(seconds=60)

_TWINS: weakref.WeakKeyDictionary[dist.ProcessGroup, dist.ProcessGroup | None] = weakref.WeakKeyDictionary()


def _share(store: Store, topic: str, rank: int, size: int, text: str) -> list[str]:
    """Wait until every rank has put its text in the store, and return them all."""
    keys = [f"{topic}/{each}" for each in range(size)]
    store.set(keys[rank], text)
    store.wait(keys, PATIENCE)
    return [value.decode() for value in store.multi_get(keys)]


def _connect(store: Store, rank: int, size: int) -> dist.ProcessGroup:
    # `new_group` must be called by the ranks outside the group too. With `use_local_synchronization` it
    # hangs if the members have joined different numbers of groups, and it changes the names of later ones.
    gloo, kind = dist.ProcessGroupGloo(store, rank, size, CONNECTING), dist.ProcessGroup.BackendType.GLOO
    gloo._set_default_timeout(PATIENCE)
    twin = dist.ProcessGroup(store, rank, size)
    twin._set_default_backend(kind)
    twin._register_backend(torch.device("cpu"), kind, gloo)
    return twin


def _gloo_twin(group: dist.ProcessGroup) -> dist.ProcessGroup | None:
    rank, size, shared = group.rank(), group.size(), dist.distributed_c10d._get_process_group_store(group)
    # A store can outlive its group, and still hold the addresses of an earlier one with the same name.
    store = torch._C._distributed_c10d.PrefixStore(f"rxhash/{shared.add(f'rxhash/turn/{rank}', 1)}", shared)
    twin, failure = None, "" if dist.is_gloo_available() else "this torch has no gloo"
    if not any(failures := _share(store, "arrived", rank, size, failure)):
        try:
            twin = _connect(store, rank, size)
        except RuntimeError as error:
            failure = first_line(error) or "no connection"
        failures = _share(store, "connected", rank, size, failure)
    if not any(failures):
        return twin
    warn(
        f"The ranks could not connect over gloo ({next(filter(None, failures))}), so digests are exchanged "
        "through the GPUs. Set GLOO_SOCKET_IFNAME to a network interface that joins the machines."
    )
    return None


def host_group(group: dist.ProcessGroup) -> dist.ProcessGroup | None:
    """A group of the same ranks that carries CPU tensors. All of them get one, or all get None.

    The first call for a group is collective, among its members only.
    """
    if "cpu:" in dist.get_backend_config(group):
        return group
    if group not in _TWINS:
        _TWINS[group] = _gloo_twin(group)
    return _TWINS[group]


T = TypeVar("T")
Kept = TypeVar("Kept")


@contextlib.contextmanager
def _communicating() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError) as raised:
        # torch logs a failed collective, and that raises a ValueError for a group that it did not make.
        error = raised if isinstance(raised, RuntimeError) else raised.__context__
        if not isinstance(error, RuntimeError):
            raise
        raise StateError(
            f"A rank stopped answering, so there is no digest ({first_line(error)}). See its log, and "
            "run again."
        ) from None


def portable(error: Exception) -> Exception:
    """A copy of the error that other ranks can unpickle, or else a plain error with its message."""
    with contextlib.suppress(Exception):
        copy: Exception = pickle.loads(pickle.dumps(error))
        return copy
    return RxhashError(f"{type(error).__name__}: {first_line(error)}")


class _Failure(NamedTuple):
    error: Exception


#: The latest collectives. A thread of gloo's holds each for a moment after it is done. If that thread were the
#: last to let go, it would need the interpreter to free the tensors, and that aborts a process that is exiting.
_RECENT: deque[object] = deque(maxlen=16)


class Ranks:
    """The ranks of a process group, numbered within that group.

    The values that they exchange are pickled, as in torch's own object collectives.
    """

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        if not (dist.is_available() and dist.is_initialized()):
            raise StateError(
                "There is no process group. Call torch.distributed.init_process_group first, or use "
                "rxhash.digest."
            )
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        if self.rank < 0:
            raise StateError("This rank is not in the group. Call it only on the group's members.")
        self.process_group = group or cast(dist.ProcessGroup, dist.group.WORLD)
        self.global_ranks: list[int] = dist.get_process_group_ranks(self.process_group)
        with _communicating():
            on_hosts = host_group(self.process_group)
        self._group = on_hosts or group
        self._device = torch.device("cpu") if on_hosts else torch.accelerator.current_accelerator()

    def _raise(self, errors: list[Exception | None], own: Exception | None) -> None:
        failed = [(rank, error) for rank, error in zip(self.global_ranks, errors, strict=True) if error]
        if failed:
            rank, error = failed[0]
            if len(failed) < self.size and isinstance(error, RxhashError) and error.args:
                error.args = (f"Rank {rank}: {error.args[0]}", *error.args[1:])
            elif len(failed) < self.size:
                error.add_note(f"This happened on rank {rank}.")
            raise error from own

    def reaches(self, device: torch.device) -> bool:
        """Whether the group can carry this device's tensors."""
        return f"{device.type}:" in dist.get_backend_config(self.process_group)

    def all_to_all(self, sent: torch.Tensor, sizes: list[int], expected: list[int]) -> torch.Tensor:
        """What arrives is on the device of `sent`, which is emptied. A rank that has failed must still call it."""
        home = sent.device
        group = self._group if sent.is_cpu else self.process_group
        sent = sent.to(self._device) if sent.is_cpu else sent
        received = sent.new_empty((sum(expected), *sent.shape[1:]))
        with _communicating():
            work = dist.all_to_all_single(received, sent, expected, sizes, group, async_op=True)
            _RECENT.append(work)
            work.wait()
        result = received.detach().to(home)
        # The work keeps these two tensors, but need not keep their memory.
        sent.data = sent.new_empty(0)
        received.data = received.new_empty(0)
        return result

    def counts(self, own: list[int]) -> list[int]:
        """Send a number to each rank, and return each rank's to this one."""
        ones = [1] * self.size
        return self.all_to_all(torch.tensor(own, device="cpu"), ones, ones).tolist()

    def _swap(self, messages: list[bytes]) -> list[memoryview]:
        """Send a message to each rank, and return each rank's to this one. It empties `messages`."""
        sizes = list(map(len, messages))
        sent = torch.frombuffer(bytearray().join(messages), dtype=torch.uint8)
        messages.clear()
        expected = self.counts(sizes)
        data = self.all_to_all(sent, sizes, expected).numpy().data
        return [data[start:stop] for start, stop in itertools.pairwise([0, *itertools.accumulate(expected)])]

    def _collective(self, step: Callable[[], list[bytes]]) -> list[Any]:
        """`step` pickles a value for each rank. If it fails, its error is sent to all in their place."""
        error = None
        try:
            messages = step()
        except Exception as raised:
            error = raised
            messages = [pickle.dumps(_Failure(portable(raised)))] * self.size
        values = list(map(pickle.loads, self._swap(messages)))
        if _Failure in map(type, values):
            self._raise([each.error if isinstance(each, _Failure) else None for each in values], error)
        return values

    def gather(self, step: Callable[[], T]) -> list[T]:
        """Run `step` here, and return every rank's result."""
        return self._collective(lambda: [pickle.dumps(step())] * self.size)

    def keep_and_gather(self, step: Callable[[], tuple[Kept, T]]) -> tuple[Kept, list[T]]:
        """As `gather`, for a step whose first result stays on this rank."""
        kept: list[Kept] = []

        def to_share() -> T:
            own, shared = step()
            kept.append(own)
            return shared

        gathered = self.gather(to_share)
        return kept[0], gathered

    def exchange(self, step: Callable[[], list[T]]) -> list[T]:
        """`step` gives a value for each rank. Return the value that each rank had for this one."""
        return self._collective(lambda: list(map(pickle.dumps, step())))
