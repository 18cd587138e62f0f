"""What a comparison says about one item.

A `Difference` holds the facts of an item that differs, and a `Finding` is its public form, with those facts in
words. An `Unchecked` names an item that lies outside the verdict. Pickles name this module for all of them.
"""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Iterable
from typing import Any, NamedTuple, TypeAlias

#: What `values=True` measures. Users read it as plain JSON, with counts, floats, an index and nulls.
Statistics: TypeAlias = dict[str, Any]
#: Which part of a tensor differs, also as plain JSON.
Where: TypeAlias = dict[str, Any]

#: Every value of `Finding.kind`, in the order of the report.
KINDS = (
    *("missing", "unexpected", "renamed", "widened", "rounded", "reshaped", "zeroed", "swapped", "reordered"),
    *("changed", "buffer", "extra", "setting", "unchecked"),
)
#: The kinds in which no value moves, so that `values=True` has nothing to measure.
KEEP_VALUES = ("widened", "reshaped")
#: Every value of `Finding.cause`, in the order of the report.
CAUSE_NAMES = (
    *("sliced", "padded", "repeated", "permuted", "scaled", "offset", "reinterpreted", "truncated"),
    *("quantized", "merged", "converted"),
)
#: The causes that a healthy model has. Every other cause is damage.
HEALTHY_CAUSES = ("quantized", "merged", "converted")


@dataclasses.dataclass(frozen=True, slots=True)
class Finding:
    """One difference. A tensor that is both renamed and rounded has two.

    `name` is the expected side's, if it has one. `other` is the actual side's name when that
    differs, or for `swapped` the expected tensor whose content it holds. `values` holds the
    statistics that `values=True` asks for. `cause` says more than `kind`, where that is proved on every element.
    `where` says which part of a `changed` tensor differs, if both sides' bytes can be read.
    """

    kind: str
    name: str
    other: str | None = None
    detail: str = ""
    values: Statistics | None = dataclasses.field(default=None, hash=False)
    cause: str | None = None
    where: Where | None = dataclasses.field(default=None, hash=False, compare=False)

    def __reduce__(self) -> tuple[object, ...]:
        return Finding, (self.kind, self.name, self.other, self.detail, self.values, self.cause, self.where)


def _restore(finding: Finding, state: list[Any]) -> None:
    Finding.__init__(finding, *state)


# Releases up to 0.1 pickled a list of fields. Python 3.11 overwrites this method if the class defines it.
Finding.__setstate__ = _restore  # type: ignore[attr-defined]


class Flaw(NamedTuple):
    """The NaN and infinities that an item has gained."""

    nan: bool = False
    infinite: bool = False
    #: False if the expected values were not at hand, so that they may have had the same.
    is_new: bool = True
    #: Whether nothing else differs in the item.
    is_all: bool = False

    @property
    def is_found(self) -> bool:
        return self.nan or self.infinite


FINITE = Flaw()


class Difference(NamedTuple):
    """The facts behind a `Finding`. Pickles store the fields in order, so a new one goes last."""

    kind: str
    name: str
    other: str | None = None
    #: The judge's particulars, for the reader. No code looks into them.
    note: str = ""
    values: Statistics | None = None
    cause: str | None = None
    #: None if nobody has looked for NaN and infinity in it.
    flaw: Flaw | None = None
    #: The rank or the server on which it was found, if there are several.
    place: str = ""
    #: The ranks of an engine that have it.
    ranks: tuple[int, ...] = ()
    #: Whether the actual tensor should be a plain copy of the expected one, and has its dtype and shape.
    is_plain: bool = False
    #: Whether `values=True` would have something to say about it.
    can_be_measured: bool = False
    #: Whether it is a scale or the like, whose quantised weight has a difference of its own that says more.
    is_part: bool = False
    #: Whether it is about a signed file.
    is_file: bool = False
    #: For a cast, the dtype that it ends in.
    dtype: str = ""
    #: The kinds that stand for a new dtype or shape that came with it. `allow` must name those too.
    comes_with: tuple[str, ...] = ()
    #: For a setting, its expected and its actual value as JSON, or the parts of two long ones where they differ.
    both_values: tuple[object, object] | None = None
    #: `conclude` sets these two. The second has the rules that are lacking, where `allow` has its own kind.
    is_accepted: bool = False
    lacks: tuple[str, ...] = ()
    where: Where | None = None
    #: Whether the actual tensor holds the expected elements or codes, in some other order.
    is_rearranged: bool = False

    @property
    def label(self) -> str:
        """What a report calls it."""
        return self.cause or self.kind

    @property
    def has_flaw(self) -> bool:
        return self.flaw is not None and self.flaw.is_found

    @property
    def has_new_values(self) -> bool:
        """Whether nothing proves that its values come from the expected ones, so that they may be NaN."""
        return self.kind in ("changed", "buffer") and self.cause in (None, "reinterpreted")


def by_kind(differences: Iterable[Difference]) -> list[Difference]:
    return sorted(differences, key=lambda each: (KINDS.index(each.kind), each.name))


class Weight(enum.IntEnum):
    """How much something outside the verdict may matter. The report lists them in this order."""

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
    """A file, key, value or tied name that the verdict does not cover."""

    name: str
    weight: Weight = Weight.VALUE
    detail: str = ""
    #: For a key of a JSON file, that file.
    file: str = ""


def in_report_order(entries: Iterable[Unchecked]) -> tuple[Unchecked, ...]:
    distinct = {entry.name: entry for entry in entries}.values()
    # The model's own config comes before a trainer's state, and a file before those in subfolders.
    return tuple(
        sorted(distinct, key=lambda each: (each.weight, each.file != "config.json", "/" in each.name))
    )
