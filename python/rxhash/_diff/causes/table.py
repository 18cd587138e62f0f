"""The causes that can explain why two paired tensors differ, in the order in which they are tried.

To add one, write a module in this folder and give it a line in `CAUSES`. The module has one public
function, `explain(pair: ExaminedPair) -> Explanation | None`, which returns None unless it has proved
its cause. `reordered.py` is a short example.
"""

from __future__ import annotations

from typing import NamedTuple


class Cause(NamedTuple):
    #: The module is given by name, because importing it loads NumPy, which a match should not wait for.
    module: str
    #: What findings and `allow` call it.
    kind: str
    #: Its character in the map of layers. A cause without one is not drawn.
    mark: str = ""
    #: Whether the report may suggest allowing it: every element is shown to come from the expected one.
    is_benign: bool = False
    #: Whether no value moves, so that `values=True` has nothing to measure.
    keeps_values: bool = False


CAUSES = (
    Cause("strict_limit", "changed", mark="#"),
    Cause("widened", "widened", is_benign=True, keeps_values=True),
    Cause("rounded", "rounded", mark="~", is_benign=True),
    Cause("reshaped", "reshaped", mark="T", is_benign=True, keeps_values=True),
    Cause("zeroed", "zeroed", mark="0"),
    Cause("swapped", "swapped", mark="S"),
    Cause("reordered", "reordered", mark="R"),
    Cause("reinterpreted", "changed", mark="#"),
    Cause("truncated", "changed", mark="#"),
    Cause("scaled", "changed", mark="#"),
    Cause("offset", "changed", mark="#"),
    Cause("permuted", "changed", mark="#"),
    Cause("sliced", "changed", mark="#"),
    Cause("repeated", "changed", mark="#"),
    Cause("padded", "changed", mark="#"),
    Cause("changed", "changed", mark="#"),  # This fits every pair, so it must stay last.
)

#: The report lists the kinds in this order, in which the unexplained `changed` comes last.
BY_KIND = {cause.kind: cause for cause in sorted(CAUSES, key=lambda cause: cause.kind == "changed")}
