"""The base of objects that hold descriptors, connections or threads."""

from __future__ import annotations

import contextlib
import types
from typing import Self


class Closing:
    """Releases what is in `resources`, newest first, when it is closed or its `with` block ends."""

    def __init__(self) -> None:
        self.resources = contextlib.ExitStack()

    def close(self) -> None:
        self.resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: types.TracebackType | None
    ) -> None:
        self.resources.__exit__(kind, error, trace)
