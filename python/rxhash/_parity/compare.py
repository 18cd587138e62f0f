"""Compares the outputs in two files, which is the work of `rxhash parity`."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from .._base.parsing import JsonObject
from .._base.text import is_url, label_of, quoted
from .._errors import FormatError
from .alignment import Mask, differences_of_form, read_mask, same_shape
from .batches import read_batch
from .files import read_mask_file, read_pair
from .pair import AlignedBatches, read_sides
from .replies import check_tokens
from .statistics import check_tolerances, describe_drift, describe_failure, error_report


class FileParity(NamedTuple):
    """How the outputs in two files compare."""

    #: What `parity_errors` gives for all the compared values together.
    errors: JsonObject
    #: A message for each name whose values are outside the tolerances.
    failures: list[str]
    #: Differences of shape or dtype, which don't fail the check.
    notes: list[str]
    #: The names in the files that were not compared.
    unchecked: list[str]
    #: What to know of errors that are within the tolerances, such as a bias.
    drift: list[str]

    @property
    def is_identical(self) -> bool:
        return bool(self.errors["bitwise_equal"]) and not self.notes

    def to_dict(self) -> JsonObject:
        return self.errors | {
            "bitwise_equal": self.is_identical,
            "passed": not self.failures,
            "notes": self.notes,
            "unchecked": len(self.unchecked),
            "unchecked_names": self.unchecked,
        }


def _read_named(values: Mapping[str, tuple[object, object]], mask: Mask | None) -> dict[str, AlignedBatches]:
    """The pair of each name that has values."""
    if len(values) == 1:
        return {name: read_sides(*sides, mask) for name, sides in values.items()}
    pairs = {}
    for name, (reference, actual) in values.items():
        try:
            ours, theirs = read_batch(reference, "reference"), read_batch(actual, "actual")
            if len(ours.column) or len(theirs.column):
                pairs[name] = read_sides(ours, theirs, mask)
        except FormatError as error:
            raise FormatError(f"In {quoted(name)}: {error} Or pick what to compare with --key.") from None
    return pairs


def _together(pairs: list[AlignedBatches], mask: Mask | None) -> AlignedBatches:
    if len(pairs) == 1:
        return pairs[0]
    ours, theirs = (
        read_batch(side, "") for side in ([p.reference for p in pairs], [p.actual for p in pairs])
    )
    # The pairs line up one by one, so the reference's rows can number the positions of both sides.
    theirs = theirs._replace(rows=ours.rows, nesting=ours.nesting)
    return (
        read_sides(ours, theirs)
        if mask is None
        else AlignedBatches(ours, theirs, np.tile(mask.kept, len(pairs)))
    )


def _mask_failures(masks: list[Mask]) -> list[str]:
    """Two files that each hold the mask must agree on it, or one would hide what the other counts."""
    if len(masks) < 2:
        return []
    ours, theirs = masks
    if not same_shape(ours.batch, theirs.batch):
        raise FormatError("The two masks differ in shape. Save the one to use alone, and give it to --mask.")
    if not (differs := ours.kept != theirs.kept).any():
        return []
    return [
        f"The masks differ at {np.count_nonzero(differs):,} of {len(differs):,} positions, first at "
        f"{ours.batch.position(int(differs.argmax()))}. The reference's mask was used."
    ]


def compare_files(
    reference: str, actual: str, key: str | None, atol: float, rtol: float, mask: str | None = None
) -> FileParity:
    """Compare the values that `key` picks, or all if it is None. `mask` is a file, or a name in these two."""
    check_tolerances(atol, rtol)
    is_file = mask is not None and (is_url(mask) or (os.path.exists(mask) and not os.path.isdir(mask)))
    with contextlib.ExitStack() as resources:
        outputs = read_pair((reference, actual), key, resources, None if is_file else mask)
        given = [read_mask_file(mask, resources)] if mask and is_file else outputs.masks
        mismatches: list[str] = []
        try:
            masks = [read_mask(each) for each in given]
            failures, notes, used = _mask_failures(masks), list[str](), masks[0] if masks else None
            checks = [check_tokens(*rows, used.kept if used else None) for rows in outputs.rows]
            failures += (mismatches := [each.mismatch for each in checks if each.mismatch][:1])
            pairs = _read_named(outputs.pairs, used)
            for name in outputs.named_as_ids & pairs.keys():
                pairs[name].take_for_ids()
            whole = _together([*pairs.values()], used)
            errors, is_alone = error_report(whole, atol, rtol), len(pairs) == 1
            for name, pair in pairs.items():
                where = "" if is_alone else f"In {quoted(name)}: "
                notes += (where + note for note in differences_of_form(pair.reference, pair.actual))
                failure = describe_failure(pair, atol, rtol, errors if is_alone else None)
                if failure:
                    failures.append(where + "\n".join(failure))
            drift = describe_drift(whole, errors) if is_alone and not failures else []
        except FormatError as error:
            under = f", with the mask {label_of(mask)}" if mask else ""
            cause = " ".join([*mismatches, str(error)])
            raise FormatError(f"{label_of(reference)} against {label_of(actual)}{under}: {cause}") from None
    unchecked = outputs.unchecked + ["tokens"] * any(each.is_partial for each in checks)
    errors["bitwise_equal"] &= not mismatches
    return FileParity(errors, failures, notes, unchecked, drift)
