"""Any number of ranks as threads of one process. All of rxhash runs as it is, apart from the wire."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from rxhash._ranks.collectives import Ranks


class World:
    def __init__(self, size):
        self.barrier = threading.Barrier(size, timeout=600)
        self.outboxes = [None] * size
        self.ranks = [SimulatedRank(self, rank, size) for rank in range(size)]

    def run(self, job):
        """Each rank's result of `job(ranks)`, or its error."""
        with ThreadPoolExecutor(len(self.ranks)) as threads:
            running = [threads.submit(job, each) for each in self.ranks]
            return [each.exception() or each.result() for each in running]


class SimulatedRank(Ranks):
    def __init__(self, world, rank, size):
        self._world = world
        self.rank = rank
        self.size = size
        self.global_ranks = list(range(size))
        self.process_group = self
        #: All that has arrived, and how many bytes it has sent, in each collective.
        self.arrived = []
        self.sent = []

    def reaches(self, device):
        return True

    def all_to_all(self, sent, sizes, expected):
        world = self._world
        self.sent.append((sent.device.type, sent.nbytes))
        world.outboxes[self.rank] = sent.cpu().numpy(), [0, *itertools.accumulate(sizes)]
        world.barrier.wait()
        parts = [data[ends[self.rank] : ends[self.rank + 1]] for data, ends in world.outboxes]
        received = torch.from_numpy(np.concatenate(parts))
        world.barrier.wait()
        assert list(map(len, parts)) == expected
        if self.rank == 0:
            self.arrived.append(received)
        return received.to(sent.device)


class Replay(SimulatedRank):
    """The first rank alone, which gets again what it got from the others."""

    def __init__(self, size, arrived):
        super().__init__(None, 0, size)
        self.arrived = iter(arrived)

    def all_to_all(self, sent, sizes, expected):
        return next(self.arrived)
