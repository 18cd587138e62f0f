"""The hook by which a caller expects something other than the expected side's own tensors, as a merge."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import TypeAlias

from .findings import Finding
from .pairing.pairs import Pairing
from .sides import Side


@dataclasses.dataclass
class Revision:
    """The verdict on the tensors that the caller judged by itself. The rest are compared as usual."""

    #: The names of the pairs, and of the actual side's unpaired tensors, that it judged.
    judged: set[str] = dataclasses.field(default_factory=set)
    findings: list[Finding] = dataclasses.field(default_factory=list)
    #: Those of the findings that are as they should be.
    allowed: set[Finding] = dataclasses.field(default_factory=set)
    notes: tuple[str, ...] = ()


#: It is given the expected side, the actual side, their pairs, and whether to measure values.
Reviser: TypeAlias = Callable[[Side, Side, Pairing, bool], Revision]
