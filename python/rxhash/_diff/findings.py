"""What a comparison found, apart from how it is shown."""

from __future__ import annotations

import dataclasses
import enum
from typing import Any, NamedTuple

KINDS = (
    "missing",
    "unexpected",
    "renamed",
    "widened",
    "rounded",
    "reshaped",
    "zeroed",
    "swapped",
    "reordered",
    "changed",
    "buffer",
    "extra",
)


@dataclasses.dataclass(frozen=True, slots=True)
class Finding:
    """One tensor that differs.

    `name` is the expected side's, if it has one. `other` is the actual side's name when that
    differs, or for `swapped` the expected tensor whose content it holds. `values` holds the
    statistics that `values=True` asks for.
    """

    kind: str
    name: str
    other: str | None = None
    detail: str = ""
    values: dict[str, Any] | None = dataclasses.field(default=None, hash=False)


class Weight(enum.IntEnum):
    """How much something that was not checked may matter. The report lists them in this order."""

    DIFFERS = enum.auto()
    SUSPECT = enum.auto()
    STATE = enum.auto()
    VALUE = enum.auto()
    OTHER = enum.auto()
    MINOR = enum.auto()


class Unchecked(NamedTuple):
    """A file, key or value that the verdict does not cover."""

    name: str
    weight: Weight = Weight.VALUE
    detail: str = ""
    #: For a key of a JSON file, that file.
    file: str = ""


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison:
    """What a `Diff` holds. The report is written from this."""

    findings: list[Finding]
    _expected: str
    _actual: str
    _compared: int
    _unchecked: int
    _options: dict[str, Any]
    #: The expected side's names, for the map of layers.
    _names: tuple[str, ...] = ()
    _has_bytes: bool = True
    _allowed: frozenset[Finding] = frozenset()
    #: A result that an earlier release pickled has only their count, in `_unchecked`.
    _unchecked_entries: tuple[Unchecked, ...] = ()
    #: Whether any tensor that was compared has an element.
    _compared_values: bool = True
    #: Whether `values=True` was given.
    _measured: bool = False
    #: What the report adds about the cause.
    _remarks: tuple[str, ...] = ()

    @property
    def unchecked(self) -> list[str]:
        """The files, keys and values that the verdict does not cover, with those that matter most first."""
        return [entry.name for entry in self._unchecked_entries]

    @property
    def identical(self) -> bool:
        return not self.findings

    def to_dict(self) -> dict[str, Any]:
        """The result as plain JSON values."""
        return {
            "identical": self.identical,
            "passed": passes(self),
            "expected": self._expected,
            "actual": self._actual,
            "compared": self._compared,
            "unchecked": self._unchecked,
            "unchecked_names": self.unchecked,
            "options": self._options,
            "findings": [
                {
                    "kind": f.kind,
                    "name": f.name,
                    "other": f.other,
                    "detail": f.detail,
                    "allowed": f in self._allowed,
                }
                | ({"values": f.values} if f.values else {})
                for f in self.findings
            ],
        }


def passes(diff: Comparison) -> bool:
    return diff._compared > 0 and diff._compared_values and diff._allowed.issuperset(diff.findings)
