"""`rxhash.scan`."""

from __future__ import annotations

import contextlib
import math
import posixpath
from collections.abc import Callable

from .._base.parsing import Globs
from .._base.text import first_line, listed
from .._diff.findings import Unchecked, Weight
from .._errors import FormatError
from .._hashing.digester import Digester
from .._hashing.options import DigestOptions
from .._hashing.workers import Progress
from .._manifest import Recorded
from .._tensor.base import ZERO_3
from .._tensor.source import ITERABLE
from .checks.table import CHECKS
from .checksums.audit import Audit
from .checksums.megatron import KIND as INTEGRITY
from .checksums.outcome import Checksum
from .inventory import CountedTensor, Inventory
from .problem import Problem
from .reading import take_inventory
from .result import Scan
from .values import TensorValues


def _require_values(inventory: Inventory) -> None:
    if any(entry.elements and not entry.is_unsaved for entry in inventory.entries):
        return
    if any(tensor.nbytes for tensor in inventory.quantized):
        return
    if any(not entry.elements for entry in inventory.entries):
        remedy = f"Its tensors are empty. {ZERO_3}"
    elif inventory.is_partial:
        remedy = "Change include= (--include) or exclude= (--exclude) so that some tensors remain."
    elif inventory.unchecked:
        names = listed(each.name or "the object in it" for each in inventory.unchecked)
        remedy = f"A scan can't look into {names}. Give weights."
    elif inventory.source.label == ITERABLE:
        remedy = "An iterator can be read only once. Give a new one."
    else:
        remedy = "Check that it is the file, folder or object that holds the weights."
    raise FormatError(
        f"There are no values to scan in {inventory.source.label}, and a check of nothing never passes. {remedy}"
    )


def _values(entry: CountedTensor) -> TensorValues:
    nan, infinite, zeros, largest, norm = entry.survey
    return TensorValues(nan, infinite, zeros, largest, norm / math.sqrt(entry.finite or 1))


def _result(
    found: list[Problem],
    tensors: dict[str, TensorValues],
    unchecked: list[Unchecked],
    scanned: int,
    checksums: list[Checksum],
    path_of: Callable[[str], str] = str,
) -> Scan:
    """`path_of` gives the name that the checksums have for an unchecked file."""
    # A file that is as it was saved may have been saved with NaN in it, so the report still says so.
    unscanned = {path_of(each.name) for each in unchecked if each.weight is Weight.STATE}
    checksums = [
        each._replace(detail="its values were not scanned")
        if each.status == "ok" and each.file in unscanned
        else each
        for each in checksums
    ]
    judged = {each.file for each in checksums if each.status in ("ok", "failed")}
    # A list of checksums that was used is accounted for too.
    judged |= {
        posixpath.join(posixpath.dirname(each.file), each.kind)
        for each in checksums
        if each.kind == INTEGRITY and each.status == "ok"
    }
    unchecked = [
        each for each in unchecked if path_of(each.name) not in judged or each.weight is Weight.SUSPECT
    ]
    differing = [each for each in checksums if each.status in ("failed", "stale")]
    found = [
        Problem("checksum", each.file, None, each.detail, each.status == "stale") for each in differing
    ] + found
    problems, notes = ([each for each in found if each.is_note is wanted] for wanted in (False, True))
    return Scan(problems, tensors, notes, unchecked, scanned, tuple(checksums))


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
    """Look for NaN, infinity, matrices of zeros, copied tensors and files that fail their own checksums.

    The source and the options are as for `digest`. A broken model is not an exception: look at `.healthy`.
    """
    options = DigestOptions.among(locals())
    digester = Digester(options)
    audit = Audit(source, options, digester.workers)
    with contextlib.ExitStack() as resources:
        try:
            # A manifest is opened as one under any name, so that it is refused below.
            opened = resources.enter_context(digester.open(source, is_expected=True))
            is_manifest = isinstance(opened, Recorded)
            inventory = None if is_manifest else take_inventory(opened, digester, audit.needs_digests)
        except (FormatError, OSError) as error:
            if not (checksums := audit.after_error(error)):
                raise
            unread = Unchecked("all tensors", Weight.SUSPECT, first_line(error))
            return _result([], {}, [unread], 0, checksums)
        if inventory is None:
            raise FormatError(
                "The source is a manifest, which holds digests and no values to scan. Give the weights."
            )
        digester.transforms.check_matched()
        _require_values(inventory)
        found = [problem for check in CHECKS for problem in check(inventory)]
        checksums = audit.after_scan(inventory)
        opened.check_unchanged()
    tensors = {entry.name: _values(entry) for entry in inventory.entries}
    tensors |= {alias: tensors[name] for alias, name in inventory.aliases.items() if name in tensors}
    scanned = len(inventory.entries) + len(inventory.quantized)
    return _result(found, tensors, inventory.unchecked, scanned, checksums, audit.path_of)
