"""The one read-ahead: a few jobs are kept under way while the oldest one's result is used."""

from __future__ import annotations

import functools
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Self, TypeVar

T = TypeVar("T")
Item = TypeVar("Item")

#: How long to wait, in seconds, for threads whose connections have been closed. Ctrl-C must feel prompt.
_PATIENCE, _PATIENCE_ON_INTERRUPT = 60.0, 0.5


def ahead(started: Iterable[Callable[[], T]], depth: int) -> Iterator[T]:
    """The results of jobs, in order. Taking an item of `started` starts a job, and calling it waits for that.

    A job is started only once the result from `depth` jobs earlier has been used, so `depth` buffers
    can take turns.
    """
    under_way: deque[Callable[[], T]] = deque()
    for wait in started:
        under_way.append(wait)
        if len(under_way) == depth:
            yield under_way.popleft()()
    while under_way:
        yield under_way.popleft()()


class Background:
    """Threads for jobs that wait for a disk or the network. Leaving the `with` block waits for them all.

    An executor's threads would keep the process from exiting while a server is silent, and these don't.
    """

    def __init__(self) -> None:
        self._threads: set[threading.Thread] = set()

    def start(self, job: Callable[[], T]) -> Callable[..., T]:
        """Start the job, and return a function that waits for its result, and may be given a timeout."""
        from concurrent.futures import Future  # It loads logging, which a local digest should not wait for.

        future: Future[T] = Future()

        def run() -> None:
            try:
                future.set_result(job())
            except BaseException as error:
                future.set_exception(error)

        self._threads.difference_update([each for each in self._threads.copy() if not each.is_alive()])
        thread = threading.Thread(target=run, name="rxhash-fetch", daemon=True)
        thread.start()
        self._threads.add(thread)
        return future.result

    def map(self, job: Callable[[Item], T], items: Iterable[Item], depth: int) -> Iterator[T]:
        return ahead((self.start(functools.partial(job, item)) for item in items), depth)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        deadline = time.monotonic() + (_PATIENCE_ON_INTERRUPT if kind is KeyboardInterrupt else _PATIENCE)
        while self._threads:
            self._threads.pop().join(max(deadline - time.monotonic(), 0))
