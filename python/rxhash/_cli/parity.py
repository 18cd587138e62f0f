"""`rxhash parity`"""

import click

from .._errors import FormatError, MismatchError
from .._outputs import read_pair
from .._text import label_of
from ..parity import assert_parity, parity_errors
from .flags import json_flag
from .output import MISMATCH, print_json


@click.command("parity")
@click.argument("reference")
@click.argument("actual")
@click.option("--atol", type=float, default=0.0, help="Absolute tolerance. Default: 0.")
@click.option("--rtol", type=float, default=0.0, help="Tolerance relative to the reference. Default: 0.")
@click.option("--key", metavar="NAME", help="The JSON key or the tensor to compare.")
@json_flag
def command(reference: str, actual: str, atol: float, rtol: float, key: str | None, as_json: bool) -> int:
    """Compare two sets of outputs in JSON, .npy or safetensors files."""
    sides, failure = read_pair((reference, actual), key), None
    try:
        errors = parity_errors(*sides)
        assert_parity(*sides, atol=atol, rtol=rtol)
    except MismatchError as error:
        failure = str(error)
    except FormatError as error:
        raise FormatError(f"{label_of(reference)} against {label_of(actual)}: {error}") from None
    if as_json:
        print_json(errors | {"passed": failure is None})
    elif failure:
        print(f"DIFFERENT: {failure}")
    elif errors["bitwise_equal"]:
        print(f"IDENTICAL: {errors['count']:,} values, bit for bit.")
    else:
        print(
            f"WITHIN TOLERANCE: {errors['count']:,} values, and the largest error is "
            f"{errors['max_abs'] or 0:.3g}."
        )
    return MISMATCH if failure else 0
