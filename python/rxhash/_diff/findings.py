"""The items that a comparison lists: a `Finding` for what differs, an `Unchecked` for what it leaves out."""

from __future__ import annotations

import dataclasses
import enum
from typing import Any, NamedTuple, TypeAlias

#: What `values=True` measures. Users read it as plain JSON, with counts, floats, an index and nulls.
Statistics: TypeAlias = dict[str, Any]
#: Every value of `Finding.cause`, in the order of the report.
CAUSE_NAMES = (
    *("sliced", "padded", "repeated", "permuted", "scaled", "offset", "reinterpreted", "truncated"),
    *("quantized", "merged", "converted"),
)
#: In the detail of a finding about an optimizer, these words come last, with the name of the parameter.
OF_PARAMETER = "of the parameter "


@dataclasses.dataclass(frozen=True, slots=True)
class Finding:
    """One tensor that differs.

    `name` is the expected side's, if it has one. `other` is the actual side's name when that
    differs, or for `swapped` the expected tensor whose content it holds. `values` holds the
    statistics that `values=True` asks for. `cause` says more than `kind`, where that is proved on every element.
    """

    kind: str
    name: str
    other: str | None = None
    detail: str = ""
    values: Statistics | None = dataclasses.field(default=None, hash=False)
    cause: str | None = None


def _restore(finding: Finding, state: list[object]) -> None:
    """The first release pickled no cause."""
    for field, value in zip(dataclasses.fields(finding), [*state, None], strict=False):
        object.__setattr__(finding, field.name, value)


Finding.__setstate__ = _restore  # type: ignore[attr-defined]


class Weight(enum.IntEnum):
    """How much something that was not checked may matter. The report lists them in this order."""

    #: A key of a config that differs between the sides.
    DIFFERS = enum.auto()
    #: Something that looks wrong, with a note that says why.
    SUSPECT = enum.auto()
    #: A file that may hold weights or training state.
    STATE = enum.auto()
    #: A buffer or plain value that could not be compared.
    VALUE = enum.auto()
    #: Any other file.
    OTHER = enum.auto()
    #: A README, a log, a library's version or the like.
    MINOR = enum.auto()


class Unchecked(NamedTuple):
    """A file, key or value that the verdict does not cover."""

    name: str
    weight: Weight = Weight.VALUE
    detail: str = ""
    #: For a key of a JSON file, that file.
    file: str = ""
