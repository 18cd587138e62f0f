"""The SHA-256 of many files of a folder, several at a time."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

from .._hashing.whole_files import hash_input
from .._hashing.workers import Progress, Workers
from .._io.folders import Folder


def one_at_a_time(progress: Progress | None) -> Progress | None:
    """Several threads report, and a progress function need not expect that."""
    if not callable(progress):
        return progress
    lock = threading.Lock()

    def report(done: int, total: int) -> None:
        with lock:
            progress(done, total)

    return report


@contextlib.contextmanager
def hashing(folder: Folder, paths: Iterable[str], workers: Workers) -> Iterator[Callable[[], dict[str, str]]]:
    """Start on the files, and yield a function that waits for their digests."""

    def digest(path: str) -> str:
        with folder.open(path) as opened:
            return hash_input(opened, workers)

    with ThreadPoolExecutor(workers.threads) as threads:
        try:
            jobs = {path: threads.submit(digest, path) for path in paths}
            yield lambda: {path: job.result() for path, job in jobs.items()}
        except BaseException:
            workers.abandoned = True
            threads.shutdown(cancel_futures=True)
            raise
