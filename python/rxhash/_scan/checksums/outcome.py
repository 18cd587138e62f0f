"""What became of one checksum."""

from __future__ import annotations

from typing import Literal, NamedTuple, TypeAlias

from ..._base.text import first_line

#: A `stale` checksum differs, but there is a sign that the fault is its own and not the file's.
Status: TypeAlias = Literal["ok", "failed", "stale", "unchecked"]


class Checksum(NamedTuple):
    #: The file that it covers or, for a manifest, the manifest.
    file: str
    kind: str
    status: Status
    detail: str = ""


def unreadable(file: str, kind: str, error: Exception) -> Checksum:
    cause = error.strerror if isinstance(error, OSError) and error.strerror else first_line(error)
    return Checksum(file, kind, "unchecked", f"it can't be read ({cause})")
