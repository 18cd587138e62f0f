"""What `scan` returns. Pickles name this module."""

from __future__ import annotations

import dataclasses
import math
from typing import Any, NoReturn

from .._diff.findings import Unchecked
from .checksums.outcome import Checksum
from .problem import Problem
from .report import report_text, verdict
from .values import TensorValues


def _as_json(problem: Problem) -> dict[str, str | None]:
    return {"kind": problem.kind, "name": problem.name, "other": problem.other, "detail": problem.detail}


@dataclasses.dataclass(frozen=True, repr=False)
class Scan:
    """What a scan found. `str()` gives the report, with its notes."""

    #: What can't be healthy.
    problems: list[Problem]
    #: Every tensor whose values were counted, under each of its names.
    tensors: dict[str, TensorValues]
    _notes: list[Problem]
    _unchecked: list[Unchecked]
    #: The number of tensors, in which tied ones count once.
    _scanned: int
    _checksums: tuple[Checksum, ...] = ()

    @property
    def healthy(self) -> bool:
        return not self.problems

    def to_dict(self) -> dict[str, Any]:
        """The result as plain JSON values."""
        return {
            "healthy": self.healthy,
            "scanned": self._scanned,
            "problems": list(map(_as_json, self.problems)),
            "notes": list(map(_as_json, self._notes)),
            "unchecked": len(self._unchecked),
            "unchecked_names": [each.name for each in self._unchecked],
            "checksums": [each._asdict() for each in self._checksums],
            "tensors": {
                # The norm of float64 values can overflow, and JSON has no infinity.
                name: {key: value if math.isfinite(value) else None for key, value in vars(values).items()}
                for name, values in self.tensors.items()
            },
        }

    def _verdict(self) -> str:
        return verdict(self.problems, len(self._notes), self._scanned, len(self._unchecked), self._checksums)

    def __str__(self) -> str:
        return report_text(
            self._verdict(), self.problems + self._notes, self.tensors, self._unchecked, self._checksums
        )

    def __repr__(self) -> str:
        return f"<Scan: {self._verdict()}>"

    def __bool__(self) -> NoReturn:
        raise TypeError("A Scan is neither true nor false. Test its .healthy.")
