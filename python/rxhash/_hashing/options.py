"""The options that `digest` and all functions built on it share."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from .._base.globs import Globs
from .workers import Progress

Replacement: TypeAlias = str | Callable[[re.Match[str]], str]
Rename: TypeAlias = Mapping[str, Replacement] | Callable[[str], str] | None
Split: TypeAlias = Mapping[str, tuple[int, Sequence[tuple[str, int | None]]]] | None
#: A dtype by its name or as a library's own object, or globs with a dtype for each.
CastTo: TypeAlias = object


class DigestOptions(NamedTuple):
    """`rxhash.digest` describes each of them."""

    scheme: str = "tree"
    rename: Rename = None
    split: Split = None
    include: Globs = None
    exclude: Globs = None
    cast: CastTo = None
    variant: str | None = None
    lenient: bool = False
    on_device: bool = False
    threads: int | None = None
    progress: Progress | None = None
    whole: bool = False
    as_saved: bool = False

    def are_plain(self) -> bool:
        """Whether they leave the tensors as they are, and ask for nothing but digests."""
        given = self.rename, self.split, self.include, self.exclude, self.cast, self.progress
        return all(each is None for each in given) and not (self.on_device or self.whole or self.as_saved)

    @classmethod
    def among(cls, arguments: Mapping[str, Any]) -> DigestOptions:
        """Pick them from a public function's `locals()`, which saves it from listing them a second time.

        An option that the function doesn't take keeps its default.
        """
        return cls._make(map(arguments.get, cls._fields, _DEFAULTS))


_DEFAULTS = DigestOptions()
