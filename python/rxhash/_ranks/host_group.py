"""Finds a way for the ranks of any process group to exchange bytes between their hosts.

Over NCCL the bytes would pass through GPU memory, and a rank that dies would leave the others waiting
until the watchdog ends their processes. Over gloo they get an exception at once.
"""

from __future__ import annotations

import datetime
import weakref
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist

from .._base.text import first_line
from .._errors import warn

if TYPE_CHECKING:  # A torch that is built without its distributed part has none.
    from torch._C._distributed_c10d import Store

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
