"""What a module must give to add a file format: a `Format`, whose `read` returns a `Shard`."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from .. import _native
from .._errors import FormatError
from .._io.inputs import RANGE, REQUESTS, Input, RandomAccess
from .._tensor.base import Access
from .._tensor.source import Group, Reading

#: How a zip archive starts, with members and without.
ZIP_MAGICS = (b"PK\3\4", b"PK\5\6")


class Shard:
    """One file of weights, opened."""

    #: Set for a safetensors file.
    header: _native.Header | None = None
    #: Set for a GGUF file.
    gguf_metadata: dict[str, object] | None = None

    def __init__(self, group: Group) -> None:
        self._group = group

    def group(self, in_bulk: bool = False) -> Group:
        return self._group

    def names(self) -> list[str]:
        return [*(tensor.name for tensor in self._group.tensors), *self._group.extras]


class Format(NamedTuple):
    #: The suffixes of its files, without the dot.
    suffixes: tuple[str, ...]
    #: Among the files of one folder, the lowest rank is the checkpoint.
    rank: int
    #: Takes a file's name in lower case, and its first bytes.
    recognises: Callable[[str, bytes], bool]
    read: Callable[[Input, Reading], Shard]


def access_to(opened: Input) -> Access | None:
    """How ranges of a file in a store are best fetched."""
    return Access(RANGE, REQUESTS, opened.background) if opened.background else None


def require_file(opened: Input, kind: str) -> RandomAccess:
    """For a format that can't be read from front to back."""
    if opened.file is None:
        raise FormatError(f"{opened.label}: a {kind} file can't be read in one pass. Save it to disk first.")
    return opened.file
