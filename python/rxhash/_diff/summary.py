"""The plain facts of a finished comparison. A `Diff` wraps them, and the report is written from them."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

from .causes.table import BY_KIND
from .findings import Finding, Unchecked

#: Every kind of finding, in the order of the report.
KINDS = ("missing", "unexpected", "renamed", *BY_KIND, "buffer", "extra", "unchecked")


class Movement(NamedTuple):
    """How far a model moved as a whole. Pickles name this module for it."""

    #: The L2 norms of all errors and of all expected values, over `summed` tensors.
    error_norm: float
    norm: float
    summed: int
    #: The tensors whose values are equal on both sides, or only rounded to another dtype.
    unmoved: tuple[str, ...]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Summary:
    """Pickles store these fields by name, so don't rename one, and give every new one a default."""

    findings: list[Finding]
    #: The two sides' digests, each as `scheme:hex`.
    expected: str
    actual: str
    #: How many pairs of tensors were compared.
    compared: int
    #: How many files, keys and values the verdict does not cover.
    unchecked: int
    #: The options that each side was digested with, under "expected" and "actual".
    options: Mapping[str, Mapping[str, object]]
    #: The expected side's names, for the map of layers.
    names: tuple[str, ...] = ()
    #: False if a side has only digests, which limits the causes that can be found.
    has_bytes: bool = True
    #: The findings that `allow` accepts.
    allowed: frozenset[Finding] = frozenset()
    #: What `unchecked` counts. It is empty in a result that the first release pickled.
    unchecked_entries: tuple[Unchecked, ...] = ()
    #: Whether any tensor that was compared has an element.
    compared_values: bool = True
    #: Whether `values=True` was given.
    measured: bool = False
    #: Sentences about the likely cause, which the report shows instead of its usual advice.
    remarks: tuple[str, ...] = ()
    #: Which library's rules related a module to a checkpoint, if any did.
    followed: str = ""
    #: Sentences about how the comparison was made, which the report shows after its advice.
    notes: tuple[str, ...] = ()
    #: The ranks of an engine that have a finding.
    ranks: tuple[int, ...] = ()
    #: For some findings' names, a form that says more to a reader.
    labels: Mapping[str, str] = dataclasses.field(default_factory=dict)
    #: It is measured only with `values=True`, and only where most tensors differ.
    movement: Movement | None = None

    @property
    def passes(self) -> bool:
        """Whether some value was compared and every finding is allowed."""
        return self.compared > 0 and self.compared_values and self.allowed.issuperset(self.findings)
