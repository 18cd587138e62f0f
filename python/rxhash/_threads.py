"""Background work that may block on the network. Its threads never keep the process from exiting."""

from __future__ import annotations

import itertools
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


def background(job: Callable[[], T]) -> Future[T]:
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(job())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="rxhash-fetch", daemon=True).start()
    return future


def ahead(jobs: Iterable[Callable[[], T]], count: int) -> Iterator[T]:
    """The jobs' results in order, with up to `count` of them running or waiting to be taken."""
    started = map(background, jobs)
    running = deque(itertools.islice(started, count))
    while running:
        result = running.popleft().result()
        running.extend(itertools.islice(started, 1))
        yield result
