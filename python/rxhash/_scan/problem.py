"""What a check reports."""

from __future__ import annotations

import dataclasses


@dataclasses.dataclass(frozen=True, slots=True)
class Problem:
    """One thing that is wrong with a tensor or a file, or that may be.

    `kind` is `nan`, `inf`, `zeros`, `huge`, `copy`, `setting` or `checksum`.
    For a copy, `other` is the first tensor with those bytes. For a checksum, `name` is the file,
    and for a setting the file or a key in it.
    """

    kind: str
    name: str
    other: str | None = None
    #: Problems with equal details share a line of the report, so a detail holds no count.
    detail: str = ""
    #: True if a healthy model may have this too, so that it does not fail the scan.
    is_note: bool = False
