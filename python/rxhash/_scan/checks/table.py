"""The checks of a scan, in the order in which their results are reported.

To add one, write a module in this folder and give its `check` a line here. A check may read
`inventory.source`, and adds to `inventory.unchecked` whatever it could not look at.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable

from ..inventory import Inventory
from ..problem import Problem
from . import copies, not_finite, scales, zeros

CHECKS: tuple[Callable[[Inventory], Iterable[Problem]], ...] = (
    not_finite.check,
    scales.check,
    zeros.check,
    copies.check,
)
