"""The plain facts of a finished comparison. A `Diff` wraps them, and the report is written from them.

Pickles name this module, and store each class's fields in order, so a new field goes last and has a default.
"""

from __future__ import annotations

import enum
from collections.abc import Mapping
from typing import NamedTuple

from .findings import Difference, Unchecked


class Movement(NamedTuple):
    """How far a model moved as a whole."""

    #: The L2 norms of all errors and of all expected values, over `summed` tensors.
    error_norm: float
    norm: float
    summed: int
    #: The tensors whose values are equal on both sides, or only rounded to another dtype.
    unmoved: tuple[str, ...]


class OptimizerEntry(NamedTuple):
    """What is known of an entry of an optimizer's state, which torch gives only a number."""

    parameter: str
    #: The entry's name, with the parameter in the place of the number.
    label: str


class SignatureFacts(NamedTuple):
    #: The SHA-256 of the public key as PEM.
    key: str
    files_compared: int
    #: The signed files whose bytes were not checked.
    files_unchecked: tuple[str, ...]
    #: What the verdict adds if it covers less than was signed.
    scope: str = ""


class StepSpan(NamedTuple):
    """The first and the last step at which a run had some tensors of a checkpoint. Both are None if it never did."""

    first: int | None
    last: int | None
    names: list[str]


class LogFacts(NamedTuple):
    """The record of a run's log that a checkpoint was compared with, which is the one most like it."""

    run: int
    step: int
    #: Whether a resume or a new run went back before that record.
    is_replaced: bool
    spans: tuple[StepSpan, ...]


class Advice(enum.Enum):
    """Which options the caller has, so that a report suggests no other."""

    SOURCES = enum.auto()
    ENGINE = enum.auto()
    NONE = enum.auto()


class Context(NamedTuple):
    """What was compared, and how. None of it changes the verdict."""

    #: The two sides, each as its `scheme:hex` if it has one.
    expected: str
    actual: str
    #: The options that each side was digested with, under "expected" and "actual".
    options: Mapping[str, Mapping[str, object]]
    advice: Advice = Advice.SOURCES
    #: The expected side's names, for the map of layers.
    names: tuple[str, ...] = ()
    #: False if a side has only digests, which limits the causes that can be found.
    has_bytes: bool = True
    #: Whether `values=True` was given.
    measured: bool = False
    #: Why two sides can be equal though their digests are not, such as a library's rules for loading.
    followed: str = ""
    #: Sentences about the likely cause, which the report shows instead of its usual advice.
    remarks: tuple[str, ...] = ()
    #: Sentences about how the comparison was made, which the report shows after its advice.
    notes: tuple[str, ...] = ()
    optimizer_entries: Mapping[str, OptimizerEntry] = {}
    #: It is measured only with `values=True`, and only where most tensors differ.
    movement: Movement | None = None
    signature: SignatureFacts | None = None
    #: Whether a config or another setting was compared. None where the verdict says its scope in another way.
    compared_settings: bool | None = None
    log: LogFacts | None = None


class Summary(NamedTuple):
    """Only `conclude` makes one, apart from the migration of those that older releases stored."""

    passes: bool
    differences: list[Difference]
    #: How many pairs of tensors, and under a signature of files, were compared.
    compared: int
    #: Whether any of them has an element.
    compared_values: bool
    outside: tuple[Unchecked, ...]
    #: The first release stored this count without the entries.
    outside_count: int
    context: Context

    @property
    def failing(self) -> list[Difference]:
        return [each for each in self.differences if not each.is_accepted]
