"""The threads, devices and progress of one call, which every step of the call shares."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import TypeAlias

from .. import _native
from .._base.text import shown
from .._errors import FormatError, WrongTypeError

#: Takes the bytes done and the bytes known of so far.
Progress: TypeAlias = Callable[[int, int], object]


class Workers:
    def __init__(
        self, threads: int | None = None, progress: Progress | None = None, on_device: bool = False
    ) -> None:
        if threads is None:
            threads = _native.default_threads()
        elif not hasattr(threads, "__index__") or threads < 1:
            raise FormatError(f"threads is {shown(threads)}. Give 1 or more, or None for all cores.")
        if progress is not None and not callable(progress):
            raise WrongTypeError("progress must be a function that takes the bytes done and the total.")
        self.threads = min(operator.index(threads), 1 << 20)
        self.progress, self.on_device = progress, on_device
        self.done = self.total = 0
        #: Set when one of several threads has failed, so that the others stop too.
        self.abandoned = False

    def expect(self, nbytes: int) -> None:
        self.total += nbytes

    def advance(self, nbytes: int) -> None:
        self.done += nbytes
        self._report(0)

    def _report(self, more: int) -> None:
        if self.abandoned:
            raise KeyboardInterrupt
        if self.progress:
            self.progress(self.done + more, max(self.total, self.done + more))

    @property
    def run(self) -> _native.Run:
        """The settings for one call of the core. Call `advance` when it returns."""
        return self.threads, self._report if self.progress else None

    def sha256_each(self, spans: Sequence[_native.Span], nbytes: int) -> list[str]:
        digests = _native.sha256_each(spans, self.run)
        self.advance(nbytes)
        return digests
