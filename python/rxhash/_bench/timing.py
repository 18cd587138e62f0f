"""Times several contenders in turns, and checks the answer of every run."""

from __future__ import annotations

import platform
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypedDict

from .. import _native
from .._errors import MismatchError


class Contender(NamedTuple):
    """One way to do the work that is timed."""

    run: Callable[[], object]
    #: Judges the result of each run, off the clock.
    is_right: Callable[[Any], bool]
    #: Runs before each run, off the clock.
    prepare: Callable[[], object] = lambda: None


class Timing(NamedTuple):
    """How long each run of one contender took."""

    seconds: list[float]

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    @property
    def spread(self) -> float:
        """Half the range of the runs, as a share of the median."""
        return (max(self.seconds) - min(self.seconds)) / 2 / self.median


def race(contenders: Mapping[str, Contender], rounds: int, budget: float = float("inf")) -> dict[str, Timing]:
    """Run each contender once in each round, so that a busy spell of the machine hits all alike.

    After three rounds, it stops early when `budget` seconds have passed.
    """
    timings = {name: Timing([]) for name in contenders}
    deadline = time.perf_counter() + budget
    for done in range(rounds):
        if done >= 3 and time.perf_counter() > deadline:
            break
        for name, contender in contenders.items():
            contender.prepare()
            start = time.perf_counter()
            result = contender.run()
            timings[name].seconds.append(time.perf_counter() - start)
            if not contender.is_right(result):
                raise MismatchError(f"{name} gave a wrong digest, so its time means nothing.")
            del result
    return timings


class Machine(TypedDict):
    """What a reader must know to compare timings with their own."""

    cpu: str
    threads: int
    kernel: str
    rxhash: str


def machine() -> Machine:
    cpu = platform.processor() or platform.machine()
    try:
        with open("/proc/cpuinfo") as file:
            fields = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in file)}
        cpu = f"{fields['model name']} (family {fields['cpu family']}, model {fields['model']})"
    except (OSError, KeyError):
        pass  # Only Linux on x86 has these fields.
    return {
        "cpu": cpu,
        "threads": _native.default_threads(),
        "kernel": _native.kernel()[0],
        "rxhash": _native.VERSION,
    }
