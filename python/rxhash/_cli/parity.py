"""`rxhash parity`"""

import contextlib
from typing import Any

import click

from .._base.text import label_of, listed, quoted
from .._errors import FormatError, MismatchError
from .._parity.batches import differences_of_form, read_named
from .._parity.files import read_pair
from ..parity import assert_parity, parity_errors
from .flags import json_flag
from .output import MISMATCH, print_json


def _verdict(errors: dict[str, Any], failures: list[str], has_notes: bool) -> str:
    if failures:
        return "DIFFERENT: " + "\n".join(failures)
    if errors["bitwise_equal"] and not has_notes:
        return f"IDENTICAL: {errors['count']:,} values, bit for bit."
    return f"WITHIN TOLERANCE: {errors['count']:,} values, and the largest error is {errors['max_abs'] or 0:.3g}."


@click.command("parity")
@click.argument("reference")
@click.argument("actual")
@click.option("--atol", type=float, default=0.0, help="Absolute tolerance. Default: 0.")
@click.option("--rtol", type=float, default=0.0, help="Tolerance relative to the reference. Default: 0.")
@click.option("--key", metavar="NAME", help="The JSON key or the tensor to compare. Default: all.")
@json_flag
def command(reference: str, actual: str, atol: float, rtol: float, key: str | None, as_json: bool) -> int:
    """Compare two sets of outputs in JSON, .npy, .pt or safetensors files."""
    resources = click.get_current_context().with_resource(contextlib.ExitStack())
    outputs, failures, notes = read_pair((reference, actual), key, resources), [], list[str]()
    try:
        pairs, whole = read_named(outputs.pairs)
        errors = parity_errors(*whole)
        for name, pair in pairs.items():
            where = f"In {quoted(name)}: " if len(pairs) > 1 else ""
            notes += (where + note for note in differences_of_form(*pair))
            try:
                assert_parity(*pair, atol=atol, rtol=rtol)
            except MismatchError as error:
                failures.append(f"{where}{error}")
    except FormatError as error:
        raise FormatError(f"{label_of(reference)} against {label_of(actual)}: {error}") from None
    if as_json:
        errors["bitwise_equal"] &= not notes
        left_out = {"unchecked": len(outputs.unchecked), "unchecked_names": outputs.unchecked}
        print_json(errors | {"passed": not failures, "notes": notes} | left_out)
    else:
        print(_verdict(errors, failures, bool(notes)), *notes, sep="\n")
        if outputs.unchecked:
            print(f"Not compared: {listed(outputs.unchecked, 20)}.")
    return MISMATCH if failures else 0
