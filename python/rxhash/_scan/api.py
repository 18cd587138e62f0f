"""`rxhash.scan`."""

from __future__ import annotations

import math

from .._base.globs import Globs
from .._base.text import listed
from .._errors import FormatError
from .._hashing.digester import Digester
from .._hashing.options import DigestOptions
from .._hashing.workers import Progress
from .._manifest import Recorded
from .._tensor.base import ZERO_3
from .._tensor.source import ITERABLE
from .checks.table import CHECKS
from .inventory import Entry, Inventory
from .reading import take_inventory
from .result import Scan
from .values import TensorValues


def _require_values(inventory: Inventory) -> None:
    if any(entry.elements and not entry.is_unsaved for entry in inventory.entries):
        return
    if any(not entry.elements for entry in inventory.entries):
        remedy = f"Its tensors are empty. {ZERO_3}"
    elif inventory.is_partial:
        remedy = "Widen include or exclude."
    elif inventory.unchecked:
        names = listed(each.name or "the object in it" for each in inventory.unchecked)
        remedy = f"A scan can't look into {names}. Give weights."
    elif inventory.source.label == ITERABLE:
        remedy = "An iterator can be read only once. Give a new one."
    else:
        remedy = "Check that it is the right one."
    raise FormatError(
        f"There are no values to scan in {inventory.source.label}, and a check of nothing never passes. {remedy}"
    )


def _values(entry: Entry) -> TensorValues:
    nan, infinite, zeros, largest, norm = entry.survey
    return TensorValues(nan, infinite, zeros, largest, norm / math.sqrt(entry.finite or 1))


def scan(
    source: object,
    *,
    include: Globs = None,
    exclude: Globs = None,
    variant: str | None = None,
    lenient: bool = False,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Scan:
    """Look for NaN, infinity, matrices of zeros and copied tensors, with nothing to compare against.

    The source and the options are as for `digest`. A broken model is not an exception: look at `.healthy`.
    """
    digester = Digester(DigestOptions.among(locals()))
    with digester.open(source, is_expected=True) as opened:  # A manifest is refused here, under any name.
        if isinstance(opened, Recorded):
            raise FormatError(
                "The source is a manifest, which holds digests and no values to scan. Give the weights."
            )
        inventory = take_inventory(opened, digester)
        digester.transforms.check_matched()
        _require_values(inventory)
        found = [problem for check in CHECKS for problem in check(inventory)]
        opened.check_unchanged()
    tensors = {entry.name: _values(entry) for entry in inventory.entries}
    tensors |= {alias: tensors[name] for alias, name in inventory.aliases.items() if name in tensors}
    problems, notes = ([each for each in found if each.is_note is wanted] for wanted in (False, True))
    return Scan(problems, tensors, notes, inventory.unchecked, len(inventory.entries))
