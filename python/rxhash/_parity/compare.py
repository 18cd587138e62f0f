"""Compares the outputs in two files, which is the work of `rxhash parity`."""

from __future__ import annotations

import contextlib
from typing import NamedTuple

from .._base.json_types import JsonObject
from .._base.text import label_of, quoted
from .._errors import FormatError
from .alignment import differences_of_form, read_aligned, read_named
from .files import read_pair
from .statistics import describe_mismatch, error_report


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


def compare_files(reference: str, actual: str, key: str | None, atol: float, rtol: float) -> FileParity:
    """Compare the values that `key` picks, or all of them if it is None."""
    failures, notes = list[str](), list[str]()
    with contextlib.ExitStack() as resources:
        outputs = read_pair((reference, actual), key, resources)
        try:
            pairs, whole = read_named(outputs.pairs)
            errors = error_report(*read_aligned(reference=whole[0], actual=whole[1]))
            for name, (ours, theirs) in pairs.items():
                where = f"In {quoted(name)}: " if len(pairs) > 1 else ""
                notes += (where + note for note in differences_of_form(ours, theirs))
                if mismatch := describe_mismatch(ours, theirs, atol, rtol):
                    failures.append(where + mismatch)
        except FormatError as error:
            raise FormatError(f"{label_of(reference)} against {label_of(actual)}: {error}") from None
    return FileParity(errors, failures, notes, outputs.unchecked)
